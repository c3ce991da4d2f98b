import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It only counts if set before onnxruntime is imported.

pytest_plugins = ["pytester"]
collect_ignore = ["examples/pipeline"]  # It is a project of its own.
