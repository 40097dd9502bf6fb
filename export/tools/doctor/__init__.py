"""The checks behind `trtrnn doctor`: what is installed, and whether each runtime works."""
