"""Everything that runs a model on onnxruntime."""
