"""Noisy neighbours. Each is a process of its own that stops by itself after a time."""

import contextlib
import subprocess
import sys

_LOOP = (
    "import random, time, numpy\nend = time.monotonic() + {seconds}\n{setup}\nwhile time.monotonic() < end:\n {step}"
)
_BURN = ("", "sum(range(20000))")
_BURST = (
    "",
    "stop = time.monotonic() + random.uniform(0.02, 0.4)\n"
    " while time.monotonic() < stop: sum(range(20000))\n"
    " time.sleep(random.uniform(0.02, 0.4))",
)
_HOG = ("a, b = numpy.ones(1 << 25), numpy.ones(1 << 25)", "numpy.add(a, b, out=a)")
CONDITIONS = {"quiet": [], "two burners": [_BURN, _BURN], "bursts": [_BURST, _BURST], "memory hog": [_HOG]}
BESIDE = "other work"
"""A condition with no load of its own, for whatever you run at the same time."""
REPORTED = [*CONDITIONS, BESIDE]


@contextlib.contextmanager
def under(condition, seconds=1800):
    neighbours = [] if condition == BESIDE else CONDITIONS[condition]
    scripts = [_LOOP.format(seconds=seconds, setup=setup, step=step) for setup, step in neighbours]
    processes = [subprocess.Popen([sys.executable, "-c", script]) for script in scripts]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
