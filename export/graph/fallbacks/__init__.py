"""The functions of standard operators that stand in for trtrnn's nodes in a stock runtime."""
