"""One side of one round of the truth: a fresh process that holds a plain onnxruntime session.

Its arguments are the model, its inputs and the settings as JSON. It prints a line of JSON once the model has run, and
another, of CPU times, for each line of standard input, which gives a number of calls.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

LEVELS = {"all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL, "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL}


def status_bytes(field):
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith(field))
    return int(line.split()[1]) * 1024


def serve(model, inputs, optimization="all", outputs=None):
    feeds, options = dict(np.load(inputs)), ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = LEVELS[optimization]
    resident, started = status_bytes("VmRSS"), time.process_time()
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    results = session.run(outputs, feeds)
    opened = {
        "startup_s": time.process_time() - started,
        "finite": all(np.isfinite(each).all() for each in results),
        "outputs": sorted(outputs or [each.name for each in session.get_outputs()]),
    }
    print(json.dumps(opened), flush=True)
    for line in sys.stdin:
        session.run(outputs, feeds)  # The other side has just had the caches.
        times = []
        for _ in range(int(line)):
            started = time.process_time()
            session.run(outputs, feeds)
            times.append(time.process_time() - started)
        print(json.dumps({"times_s": times, "memory_bytes": status_bytes("VmHWM") - resident}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
