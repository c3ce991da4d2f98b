"""Traces in Kineto's Chrome format, modelled on real ones from H100 and MI300 GPUs. Times are in microseconds."""

MAIN, AUTOGRAD = 101, 102
BASE_NS = 1_700_000_000_000_000_000
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)"


def event(category, name, start, duration, thread, **arguments):
    arguments = {key.replace("external", "External id"): value for key, value in arguments.items()}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start,
        "dur": duration,
        "args": arguments,
    }


def op(name, start, duration, external, thread=MAIN):
    return event("cpu_op", name, start, duration, thread, external=external)


def launch(start, correlation, name="cudaLaunchKernel", thread=MAIN, duration=3, **arguments):
    category = "cuda_runtime" if name.startswith("cuda") else "cuda_driver"
    return event(category, name, start, duration, thread, correlation=correlation, **arguments)


def kernel(name, start, duration, correlation, stream=7, category="kernel"):
    return event(category, name, start, duration, stream, correlation=correlation, stream=stream, device=0)


def step(gemm=GEMM, gemm_us=100):
    """A forward on two streams, a Triton kernel, a captured graph, a backward on its own thread, and an `.item()`."""
    events = [
        op("aten::linear", 10, 30, 1),
        op("aten::addmm", 12, 25, 2),
        launch(20, 900, thread=4_000_000, external=2),  # Its thread is given by another kind of id.
        kernel(gemm, 50, gemm_us, 900),
        op("aten::add", 45, 10, 3),
        launch(48, 901),  # It has no external id.
        kernel(ADD, 100, 80, 901, stream=13),
        launch(60, 902, "cuLaunchKernel"),
        kernel("swish", 200, 40, 902),
        launch(70, 903, "cudaGraphLaunch"),
        kernel("triton_poi_fused_gelu_0", 240, 10, 903),
        kernel("triton_poi_fused_gelu_0", 250, 10, 903),
        op("autograd::engine::evaluate_function: AddmmBackward0", 80, 40, 4, AUTOGRAD),
        op("aten::mm", 85, 20, 5, AUTOGRAD),
        launch(90, 904, thread=AUTOGRAD, external=5),
        kernel(gemm, 300, gemm_us, 904),
        op("aten::item", 130, 300, 6),
        op("aten::_local_scalar_dense", 131, 298, 7),
        launch(135, 905, "cudaMemcpyAsync", external=7),
        kernel("Memcpy DtoH (Device -> Pinned)", 420, 2, 905, category="gpu_memcpy"),
        launch(140, 906, "cudaStreamSynchronize", duration=285, external=7),
        {"ph": "s", "cat": "ac2g", "id": 900, "ts": 20},
        {"ph": "M", "name": "thread_name", "tid": MAIN},
    ]
    return {"schemaVersion": 1, "baseTimeNanoseconds": BASE_NS, "traceEvents": events[::-1]}


def copy(api, name, blocked_us, external):
    """An op whose copy takes 3 us on the device, and starts only when an earlier kernel has ended."""
    events = [
        op("aten::_to_copy", 10, blocked_us + 20, 1),
        op("aten::copy_", 15, blocked_us + 10, 2),
        event("cuda_runtime", api, 20, blocked_us, MAIN, correlation=900, external=external),
        kernel(name, 15 + blocked_us, 3, 900, category="gpu_memcpy"),
    ]
    return {"traceEvents": events}
