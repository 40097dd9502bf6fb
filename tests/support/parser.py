"""Giving a file to TensorRT's own parser, without trtrnn's builder."""

import trtrnn
from trtrnn.export.runtime.tensorrt.backend import errors, tensorrt


def parsed_by_tensorrt(path):
    """Parse a file as a user's own program does, and return TensorRT's objects."""
    trtrnn.export.register_plugins(trt := tensorrt("rtx"))
    builder = trt.Builder(errors(trt).logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, errors(trt).logger)
    parser.parse_from_file(str(path))
    errors(trt).take()
    return trt, builder, network, parser
