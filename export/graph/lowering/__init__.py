"""Writing each of trtrnn's nodes as the standard operators that its attributes call for."""
