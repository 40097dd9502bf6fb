"""The CUDA support that the runners share: devices, streams, arrays and driver versions."""
