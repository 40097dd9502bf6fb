"""Exporting a PyTorch module to an ONNX file. No other part of the exporter needs torch."""
