"""What the runners need of CUDA: devices, streams, arrays and the driver."""
