"""An ONNX model as a subject: reading it, counting it and running it."""
