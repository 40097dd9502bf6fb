"""Lifting the recurrences that a file writes in other operators into nodes that hold a program."""
