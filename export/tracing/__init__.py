"""The part of the exporter that runs and traces PyTorch code. Importing it imports torch."""
