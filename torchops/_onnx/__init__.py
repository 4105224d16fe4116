"""The implementation of torchops.onnx, which translates each operator to standard ONNX."""
