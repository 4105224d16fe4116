"""The bridge to ONNX Runtime, behind torchops.ort."""
