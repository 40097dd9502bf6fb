"""The functions of standard operators that a runtime runs where it lacks trtrnn's kernels."""
