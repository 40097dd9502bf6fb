"""The compiler that turns a step function into a program. Only `cell.pytorch` needs torch."""
