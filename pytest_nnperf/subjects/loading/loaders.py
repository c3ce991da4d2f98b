"""From whatever the user passes to counted sides. Each kind of subject is imported only when it is needed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ...core.errors import NnperfError
from ...core.results import Result
from ...core.settings import Settings
from ..base import Side, SubjectGroup
from ..subject_arguments import TENSORFLOW_PACKAGES, Loader, SubjectArguments, label_of, packages_of
from . import sweeping

if TYPE_CHECKING:
    from ..call.invocation import Invocation

_OF_GRAPHS = ("optimization", "provider_options", "session_options", "outputs", "twin")


def _torch_classes(kind: type) -> set[str]:
    """The names of the torch classes that a type derives from. This does not import torch."""
    return {each.__name__ for each in kind.__mro__ if each.__module__.startswith("torch.")}


def _is_module(source: Any) -> bool:
    is_saved_program = isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".pt2")
    return is_saved_program or not _torch_classes(type(source)).isdisjoint(("Module", "ExportedProgram"))


def is_call(given: SubjectArguments, settings: Settings) -> bool:
    source, packages = given.source, packages_of(given.source)
    if "keras" in packages and sys.modules["keras"].backend.backend() != "tensorflow":
        return callable(source)
    if _is_module(source):
        return settings.runtime == "torch" or given.lengths is not None
    return callable(source) and packages.isdisjoint(TENSORFLOW_PACKAGES)


def invocation_of(given: SubjectArguments, part: str, root: Path) -> Invocation:
    """The call of one size or phase, or the only one."""
    if given.lengths:
        from ..generation.eager import invocation

        return invocation(given, part)
    by_label = {label_of(sizes): sizes for sizes in given.sizes or [{}]}
    if part not in by_label:
        raise NnperfError(f"it measures {' and '.join(filter(None, by_label)) or 'no sweep'} there.")
    return _as_invocation(given.at(by_label[part]) if part else given, root)


def run_once(given: SubjectArguments, root: Path, *, is_exact: bool) -> None:
    """Makes a call that is measured elsewhere, since its test may go on to look at its effects."""
    if given.lengths or given.is_benchmark or _is_module(given.source):
        return
    for label in map(label_of, given.sizes or [{}]):
        call = invocation_of(given, label, root)
        call.read_inputs(root)
        with contextlib.closing(call), call.restoring_state(is_exact=is_exact), call.running(root):
            call.with_setup()


def _as_invocation(given: SubjectArguments, root: Path) -> Invocation:
    from ..call.subject import invocation
    from ..paths import find_file

    source = given.source
    if given.is_benchmark:
        return cast("Invocation", source)
    if isinstance(source, type) and "Module" in _torch_classes(source):
        raise NnperfError(f"{source.__name__} is a class. Pass a module that is made from it: {source.__name__}(...).")
    if isinstance(source, str | os.PathLike):
        from ..frameworks.torch.arguments import load_program

        source = load_program(find_file(source, root, "model"))
    of_inputs = partial(invocation, source, setup=given.setup, root=root, is_module=_is_module(source))
    if given.load:
        from ..serving.calls import ServedCall

        return ServedCall.of(given.load, of_inputs)
    return of_inputs(given.inputs)


def _refuse_misplaced(given: SubjectArguments, settings: Settings) -> None:
    """Raises NnperfError for a setting of this very call that cannot apply. A project's may be for other tests."""
    own = settings.given_in_call()
    if "genai_config" in own and not given.lengths:
        raise NnperfError("genai_config applies to a generation. Use nnperf.generate, or leave it out.")
    if is_call(given, settings):
        has_dims = given.dims is not None and not given.sizes
        if misplaced := [name for name in (*_OF_GRAPHS, "genai_config") if name in own] + ["dims"] * has_dims:
            raise NnperfError(
                f"{misplaced[0]} applies to a graph, and this is a call, which sets up its own inputs and sessions. "
                "Leave it out."
            )
    elif own.get("runtime") == "torch":
        raise NnperfError('runtime="torch" takes a torch module or an exported program. Leave it out for this model.')
    elif given.setup is not None:
        raise NnperfError('setup applies to a call. Pass a function, or a torch module with runtime="torch".')


LOADERS: list[Callable[[SubjectArguments, Loader], SubjectGroup | None]] = []
"""Loaders of further kinds of subject, which are asked first. Each returns None for what is not its kind."""


def load(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    if group := next(filter(None, (each(given, loader) for each in LOADERS)), None):
        return group
    if not given.is_old:
        _refuse_misplaced(given, loader.settings)
    if given.lengths:
        return _generation(given, loader)
    is_python = is_call(given, loader.settings)
    if given.load:
        return _service(given, loader, is_python)
    if not given.sizes:
        return SubjectGroup(((_call if is_python else _graph)(given, loader),))
    if not callable(given.inputs) and (is_python or _is_module(given.source)):
        axes = ", ".join([*given.dims, *given.sizes[0]])
        raise NnperfError(f"A call or a torch module sweeps through its inputs. Pass inputs=lambda {axes}: ...")
    return (_swept_call if is_python else _swept_graph)(given, loader)


def _call(given: SubjectArguments, loader: Loader) -> Side:
    from ..call.subject import load_call

    call = _as_invocation(given, loader.root)
    return loader.counted(load_call(call, loader.settings, loader.root, is_in_a_side=given.is_in_a_side), call)


def _graph(given: SubjectArguments, loader: Loader) -> Side:
    from ..onnx.subject import load_onnx

    subject, (inputs,) = load_onnx(given.source, [given.inputs], loader.settings, loader.root)
    return loader.counted(subject, subject.case(inputs, given.dims, is_old=given.is_old))


def _service(given: SubjectArguments, loader: Loader, is_python: bool) -> SubjectGroup:
    from ..serving.mix import ServiceGrouping

    if unused := [name for name in ("runs", "warmup", "delay") if name in loader.settings.given_in_call()]:
        raise NnperfError(f"{unused[0]} applies to single calls. Under load, set max_time, clients or rate instead.")
    grouping = ServiceGrouping()
    loader.settings = grouping.settings_for("", loader.settings)
    if is_python:
        return SubjectGroup((_call(given, loader),), grouping)
    from ..serving import graphs

    return SubjectGroup((graphs.load(given, loader),), grouping)


def _swept_call(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    def count_at(sizes: Mapping[str, int]) -> Result:
        with Loader(loader.settings, loader.root, loader.start_worker) as passing:
            return _call(given.at(sizes), passing).counts

    sides = sweeping.at_each_size(given, lambda index: _call(given.at(given.sizes[index]), loader))
    return sweeping.swept(given, sides, count_at, is_free=False)


def _swept_graph(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    from ..onnx.model.load import as_graph_inputs
    from ..onnx.subject import load_onnx

    each = [given.at(sizes) for sizes in given.sizes]
    examples = [one.inputs for one in each]
    subject, inputs = load_onnx(given.source, examples, loader.settings, loader.root)

    def side_at(index: int) -> Side:
        return loader.counted(subject, subject.case(inputs[index], each[index].dims, is_old=given.is_old))

    def count_at(sizes: Mapping[str, int]) -> Result:
        one = given.at(sizes)
        case = subject.case(as_graph_inputs(given.source, one.inputs, loader.root), one.dims, is_old=given.is_old)
        return subject.count_without_running(case)

    sides = sweeping.at_each_size(given, side_at)
    if not callable(given.inputs) and (axis := sweeping.idle_axis(given.sizes, sides)):
        raise NnperfError(f"{subject.name} gets the same inputs at every size of {axis}. Check that name in dims.")
    return sweeping.swept(given, sides, count_at, is_free=not callable(given.inputs))


def _generation(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    if is_call(given, loader.settings):
        if not (_is_module(given.source) and getattr(given.source, "can_generate", bool)()):
            raise NnperfError(
                f"{getattr(given.source, '__name__', type(given.source).__name__)} is no model that generates. "
                "Pass ONNX files, their folder, or a transformers model such as AutoModelForCausalLM gives. "
                "Any other call goes to nnperf itself."
            )
        from ..generation import eager

        return eager.load(given, loader)
    from . import generation_files

    return generation_files.load(given, loader)
