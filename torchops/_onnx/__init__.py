"""The ONNX form of each operator, behind torchops.onnx."""
