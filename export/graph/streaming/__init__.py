"""Turning a graph that takes whole sequences into one that takes them a chunk at a time."""
