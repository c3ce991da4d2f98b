"""Notes that hold in every run of a test. The terminal shows them only under `-v`, or where they matter."""

ONLY_OPS = "Only the ops of torch, JAX and onnxruntime are counted. The arithmetic of numpy and of plain Python is not."
COMPILED = "The counts are those of the uncompiled computation. The times are the compiled one's."
TRAINS = "A call is run many times, so a training step does train its model."
CPU_CLOCK, WALL_CLOCK = "CPU time was compared.", "Wall time was compared."


def unknown_op_times(framework: str) -> str:
    return f"The time of each {framework} op is unknown, since its framework does not report it."


STANDING = frozenset((ONLY_OPS, COMPILED, TRAINS, CPU_CLOCK, WALL_CLOCK, unknown_op_times("jax")))
