"""The command line and the programs behind it. No other package imports these."""
