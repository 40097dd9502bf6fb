"""Tracing a PyTorch step into a program, and knowing when it must be traced again."""
