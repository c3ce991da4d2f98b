"""onnxruntime's errors in the user's terms."""

from __future__ import annotations

import re

from ....core.errors import brief
from ....core.settings import Settings
from ...runners import OURS, Failure, Interpreter
from ..model import emit
from ..model.graph import Model
from .devices import OnnxDevice
from .providers import import_onnxruntime
from .session import FELL_BACK

CHECK_THE_INPUTS = "Check the inputs' shapes and values. If they were generated, pass real ones with inputs=."
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Status Message: |"
    r"\S*onnxruntime\S*\.(?:cc|h|cpp):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^]]*\])?|\w+) "
)
# The runtime has one type of exception for all of these, so only its words tell them apart.
_TOO_NEW = re.compile("IR version|official support for domain|under development")
_UNKNOWN_OP = re.compile("not a registered function/op")
_NO_MEMORY = re.compile("bad_alloc|bad allocation|Failed to allocate memory|out of memory|Unable to allocate")


def explain(
    model: Model,
    device: OnnxDevice,
    settings: Settings,
    interpreter: Interpreter,
    failure: Failure,
    text: str,
    advice: str,
) -> str:
    """The runtime's error with its fix."""
    cause = brief(emit.untag(model, _NOISE.sub("", text)))
    if _NO_MEMORY.search(text):
        return f"{model.name} ran out of memory: {cause}\nUse smaller inputs, or a machine with more memory."
    if failure is Failure.RUN:
        return f"{model.name} failed at run time: {cause}\n{advice}"
    runtime = f"onnxruntime {import_onnxruntime().__version__}"
    if interpreter != OURS:
        runtime = "baseline_python's onnxruntime" if interpreter.python else "The recorded onnxruntime"
    if _TOO_NEW.search(text):
        return (
            f"{model.name} (opset {model.opsets.get('', '?')}, IR version {model.ir_version}) is newer than "
            f"{runtime} supports. Upgrade onnxruntime, or export with an older opset and IR version."
        )
    if _UNKNOWN_OP.search(text):
        fix = "Name the op's library in the custom_op_libraries setting."
    elif any(library in text for library in settings.custom_op_libraries):
        fix = "Each of custom_op_libraries must be a shared library that was built for this onnxruntime."
    elif FELL_BACK in text:
        fix = f"Check provider_options, and that {device.provider.package} is installed."
    else:
        fix = "Check that the model runs in onnxruntime by itself."
    return f"{runtime} could not load {model.name} on {device.name}: {cause}\n{fix}"
