import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It only counts if set before onnxruntime is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Otherwise its threads spin in each process that imports numpy.

pytest_plugins = ["pytester"]
collect_ignore = ["examples/pipeline"]  # It is a project of its own.
