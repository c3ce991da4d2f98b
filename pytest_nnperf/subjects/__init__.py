"""What can be measured. Only this package knows about onnx, onnxruntime and torch."""
