"""The implementation of torchops.ort, which runs ONNX Runtime on torch tensors."""
