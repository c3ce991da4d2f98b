"""From whatever the user passes to a subject and its case. Each kind of subject is imported only when it is needed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import NnperfError
from ..core.settings import Settings
from .base import Case, Subject

if TYPE_CHECKING:
    from .call.invocation import Invocation

_CONVERTED_PACKAGES = frozenset(("tensorflow", "keras", "tf_keras"))
_OF_GRAPHS = ("optimization", "provider_options", "session_options", "outputs", "twin", "baseline_python")


@dataclass(frozen=True)
class Given:
    """What the user says of a subject, beside the settings."""

    source: Any
    inputs: Any = None
    dims: Any = None
    setup: Any = None
    is_old: bool = False
    """The old side of a pair, which need not have a use for all that was written for the new side."""


def _torch_classes(kind: type) -> set[str]:
    """This avoids importing torch to ask it."""
    return {each.__name__ for each in kind.__mro__ if each.__module__.startswith("torch.")}


def _is_module(source: Any) -> bool:
    is_saved_program = isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".pt2")
    return is_saved_program or not _torch_classes(type(source)).isdisjoint(("Module", "ExportedProgram"))


def is_call(source: Any, settings: Settings) -> bool:
    if _is_module(source):
        return settings.runtime == "torch"
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return callable(source) and packages.isdisjoint(_CONVERTED_PACKAGES)


def as_invocation(given: Given, root: Path) -> Invocation:
    from .call.subject import invocation
    from .paths import find_file

    source = given.source
    if isinstance(source, type) and "Module" in _torch_classes(source):
        raise NnperfError(f"{source.__name__} is a class. Pass a module that is made from it: {source.__name__}(...).")
    if isinstance(source, str | os.PathLike):
        from .torch.arguments import load_program

        source = load_program(find_file(source, root, "model"))
    return invocation(source, given.inputs, given.setup, root, is_module=_is_module(source))


def _refuse_misplaced(given: Given, settings: Settings) -> None:
    """A project's settings may be meant for its other tests. Those of this very call must apply to it."""
    own = settings.given_in_call()
    if is_call(given.source, settings):
        if misplaced := [name for name in _OF_GRAPHS if name in own] + ([] if given.dims is None else ["dims"]):
            raise NnperfError(
                f"{misplaced[0]} applies to a graph, and this is a call, which sets up its own inputs and sessions. "
                "Leave it out."
            )
    elif own.get("runtime") == "torch":
        raise NnperfError('runtime="torch" takes a torch module or an exported program. Leave it out for this model.')
    elif given.setup is not None:
        raise NnperfError('setup applies to a call. Pass a function, or a torch module with runtime="torch".')


def load(given: Given, settings: Settings, root: Path) -> tuple[Subject, Case]:
    if not given.is_old:
        _refuse_misplaced(given, settings)
    if is_call(given.source, settings):
        from .call.subject import load_call

        call = as_invocation(given, root)
        return load_call(call, settings, root), call
    from .onnx.subject import load_onnx

    return load_onnx(given.source, given.inputs, given.dims, settings, root, is_old=given.is_old)
