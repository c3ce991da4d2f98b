"""A stand-in for onnxruntime-gpu, written from its documented behaviour. The arithmetic runs on the CPU.

* CUDA is listed as available whether or not it can start, and a session that cannot start it is built on the CPU.
* A bound run only queues work, in the worst case; `synchronize_outputs` waits for it.
* The first runs are slow, while algorithms are searched.
* In the profile, a node's duration is the time to queue it. `Kernel` events, if the build has CUPTI, follow their node.
* Why a provider did not start is written only to the standard error. Only tensors can be bound.
* A session with compiled nodes cannot be saved.
"""

import json
import os
import time
from pathlib import Path

import onnxruntime as ort

CUDA, TENSORRT, CPU = "CUDAExecutionProvider", "TensorrtExecutionProvider", "CPUExecutionProvider"
WORK_S, COPY_S, QUEUE_US, KERNEL_US = 0.010, 0.004, 7, 3000


class Gpu:
    def __init__(self, monkeypatch):
        self.starts, self.has_cupti, self.on_cpu, self.now, self.sessions = True, False, set(), 0.0, []
        real = ort.InferenceSession
        monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
        monkeypatch.setattr(ort, "preload_dlls", lambda: None, raising=False)
        monkeypatch.setattr(ort, "InferenceSession", lambda *args, **options: Session(self, real, *args, **options))
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)


class Binding:
    def __init__(self, session):
        self.session, self.inputs, self.outputs = session, {}, {}

    def bind_ortvalue_input(self, name, value):
        self.session.gpu.now += COPY_S
        self.inputs[name] = value.numpy()

    def bind_output(self, name, device_type="cpu", device_id=0):
        assert all(each.type.startswith("tensor") for each in self.session.get_outputs() if each.name == name)
        self.outputs[name] = device_type, device_id

    def synchronize_inputs(self):
        pass

    def synchronize_outputs(self):
        self.session.wait()


class Session:
    def __init__(self, gpu, real, path, options, providers, provider_options, enable_fallback):
        self.gpu, self.options, self.runs, self.queued, self.binding = gpu, provider_options[0], 0, 0.0, None
        self.providers = providers if gpu.starts and int(self.options.get("device_id", 0)) < 2 else [CPU]
        self.every_option = provider_options
        if not gpu.starts and providers[0] != CPU:
            os.write(2, b"Failed to load library with error: libcudnn.so.9: cannot open shared object file\n")
        if self.providers[0] == TENSORRT and options.optimized_model_filepath:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes.")
        self.inner = real(path, options, providers=[CPU])
        self.get_outputs, self.disable_fallback = self.inner.get_outputs, self.inner.disable_fallback
        gpu.sessions.append(self)

    def get_providers(self):
        return self.providers

    def io_binding(self):
        self.binding = Binding(self)
        return self.binding

    def queue(self, feeds):
        self.runs += 1
        self.queued += WORK_S * {1: 100, 2: 20, 3: 5, 4: 2}.get(self.runs, 1)
        return self.inner.run(None, feeds)

    def wait(self):
        self.gpu.now, self.queued = self.gpu.now + self.queued, 0.0

    def run(self, names, feeds, options):
        outputs = self.queue(feeds)
        self.wait()
        self.gpu.now += COPY_S
        return outputs

    def run_with_iobinding(self, binding, options):
        self.queue(binding.inputs)

    def end_profiling(self):
        path, events = Path(self.inner.end_profiling()), []
        for event in json.loads(path.read_text()):
            events.append(event)
            if not event["name"].endswith("_kernel_time") or event["args"]["op_name"] in self.gpu.on_cpu:
                continue
            event["args"]["provider"], event["dur"] = self.providers[0], min(event["dur"], QUEUE_US)
            if self.providers[0] == TENSORRT:
                event["name"], event["args"]["op_name"] = "TRTKernel_graph_0_kernel_time", "TRTKernel_graph_0"
            elif self.gpu.has_cupti:
                args = {"op_name": event["args"]["op_name"], "parent_name": event["name"], "stream": "7"}
                half = {
                    "cat": "Kernel",
                    "name": "gemm",
                    "pid": -1,
                    "tid": -1,
                    "ts": event["ts"],
                    "dur": KERNEL_US // 2,
                    "args": args,
                }
                events += [half, half, half | {"name": "MemcpyHostToDevice", "args": {}}]
        path.write_text(json.dumps(events))
        return str(path)
