"""Errors, atomic files and tensor specs, which every other layer of the exporter uses."""
