"""The timer signal that samples a call's lines must not harm the call."""

import subprocess
import sys

import pytest

HAS_SIGNAL_STACK = """
import ctypes
from pytest_nnperf.subjects.call.sampler import LineChooser, Sampler

def has_signal_stack():
    stack = (ctypes.c_size_t * 3)()
    ctypes.CDLL(None).sigaltstack(None, stack)
    return stack[0] != 0

print(has_signal_stack())
with Sampler(LineChooser(())).sampling():
    print(has_signal_stack())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no timer signal")
def test_signals_get_their_own_stack_since_a_kernel_may_have_moved_the_threads_into_the_heap():
    output = subprocess.check_output([sys.executable, "-E", "-c", HAS_SIGNAL_STACK], text=True)
    assert output.split() == ["False", "True"]
