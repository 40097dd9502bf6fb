"""Exporting a model that takes whole sequences as a file that takes them a chunk at a time."""
