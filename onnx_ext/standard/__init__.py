"""The operators' definitions in standard ONNX operators."""
