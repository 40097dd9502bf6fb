"""Errors, atomic file writes, safe text and tensor specs, which every other layer uses."""
