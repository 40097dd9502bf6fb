"""Errors, atomic file writes and tensor specs, which every other layer of the exporter uses."""
