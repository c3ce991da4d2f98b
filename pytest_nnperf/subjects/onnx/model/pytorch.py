"""Exporting torch modules and exported programs to ONNX."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import onnx
import torch
from torch.utils import _pytree as pytree

from ....core.errors import NnperfError, brief
from ....core.files import cache_folder
from ....core.settings import Settings
from ....core.units import format_shape
from ...frameworks.torch.arguments import load_program, module_arguments, quietly
from ...frameworks.torch.modules import memory_of
from . import export_cache
from .graph import Parameter
from .provenance import REWRITE_KEY, SCOPES_KEY, STACK_KEY
from .untrained import WeightPerturber

_EAGER_HINT = 'Or measure it in torch itself, with runtime="torch".'
_CAUSE_LINES, _CAUSE_WIDTH = 12, 1500
_FOLDS_BATCH_NORM = ("Conv", "ConvTranspose", "Gemm")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_PRODUCTS = ("linear", "matmul", "mm", "einsum", "conv", "attention", "lstm", "gru", "rnn")
Steps = Counter[tuple[str, str]]


def _caller() -> FrameType:
    """The innermost frame outside torch."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    return frame


def _eager_steps(module: Any, args: Any, kwargs: Any) -> Steps | None:
    """How often each line calls each torch function in an eager run. None if the run fails or is unlike an export.

    Libraries skip ops at some sizes in eager mode only, so in their code only matmuls and similar ops are counted.
    """
    steps, functions = Steps(), set[str]()

    def intercept(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame, name = _caller(), getattr(function, "__name__", "")
        file, result = frame.f_code.co_filename, function(*args, **(kwargs or {}))
        functions.update(frame.f_code.co_names)
        is_user_code = "-packages" not in file and file != __file__
        if any(product in name for product in _PRODUCTS) or (is_user_code and isinstance(result, torch.Tensor)):
            steps[name, "" if file == __file__ else f"{Path(file).name}:{frame.f_lineno}"] += 1
        return result

    try:
        with torch.no_grad(), type("Watch", (torch.overrides.TorchFunctionMode,), {"__torch_function__": intercept})():
            module(*args, **kwargs)
    except Exception:  # The export, or the count at this size, will report the error more clearly.
        return None
    return steps if functions.isdisjoint(("cond", "while_loop", "is_exporting", "is_in_onnx_export")) else None


def _batch_experts(module: Any) -> None:
    """Switches transformers' experts to the batched kernel, which has the same MACs but can be exported to ONNX."""
    for part in module.modules():
        if hasattr(part, "num_experts") and hasattr(getattr(part, "config", None), "_experts_implementation"):
            part.config._experts_implementation = "batched_mm"


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[Any]:
    """Yields an eval-mode copy that shares the parameters, so that `forward` cannot change the user's module."""
    modes = {part: part.training for part in module.modules()}
    try:
        stand_in = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    except Exception:  # A module may hold anything, such as a lock or a computed weight.
        stand_in = module
    else:
        _batch_experts(stand_in)
    try:
        yield stand_in.eval()
    finally:
        for part, training in modes.items():
            part.training = training


def _export_error(name: str, error: BaseException) -> NnperfError:
    """An error with the root cause and the user's line, in place of the exporter's pages of advice."""
    place = ""
    while True:
        traceback = error.__traceback__
        while traceback:
            code = traceback.tb_frame.f_code
            file = Path(code.co_filename)
            if code.co_name == "forward" and {"torch", "onnxscript"}.isdisjoint(file.parts):
                place = f" at {file.name}:{traceback.tb_lineno}"
            traceback = traceback.tb_next
        if error.__cause__ is None:
            break
        error = error.__cause__
    fix = "Check the example inputs, and that torch.export.export accepts the module."
    cause = brief(error, lines=_CAUSE_LINES, width=_CAUSE_WIDTH)
    if "data-dependent" in str(error):
        cause = brief(error, lines=2, width=300)  # The rest is advice on debugging torch.
        fix = "The module branches on a tensor's value. Write that with torch.cond or torch.where."
    return NnperfError(f"torch could not export {name}{place}: {type(error).__name__}: {cause}\n{fix} {_EAGER_HINT}")


def _nudge_untrained(program: Any) -> None:
    from onnxscript import ir

    nudger, parameters = WeightPerturber(), set(program.exported_program.graph_signature.parameters)
    done: dict[object, Any] = {}  # Tied weights stay equal.
    for name, value in program.model.graph.initializers.items():
        weight = getattr(value.const_value, "raw", None)
        is_learned = name in parameters or name.endswith(("running_mean", "running_var"))
        if is_learned and isinstance(weight, torch.Tensor) and weight.is_floating_point():
            key = weight.data_ptr(), weight.shape
            if key not in done:
                done[key] = nudger.perturbed(weight.detach().cpu().float().numpy(), torch.finfo(weight.dtype).eps)
            if done[key] is not None:
                value.const_value = ir.tensor(done[key].astype(value.const_value.dtype.numpy()), name=name)


def _dynamic_shapes(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any], axes: list[list[int]]) -> Any:
    shapes = torch.export.ShapesCollection()
    for tensor, open_axes in zip(_tensors(source, args, kwargs), axes, strict=True):
        shapes[tensor] = dict.fromkeys(open_axes, torch.export.Dim.DYNAMIC)
    return shapes.dynamic_shapes(source, args, kwargs)


def _convert(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any], axes: list[list[int]]) -> onnx.ModelProto:
    """Exports to ONNX and optimises the graph. `axes` lists the dynamic axes of each input tensor."""
    is_dynamic = any(axes) and isinstance(source, torch.nn.Module)
    dynamic = _dynamic_shapes(source, args, kwargs, axes) if is_dynamic else None
    if args and isinstance(args[-1], dict) and not kwargs:
        args = (*args, {})  # The exporter would read a trailing dict as keyword arguments.
    program = torch.onnx.export(
        source, args, kwargs=kwargs, dynamic_shapes=dynamic, dynamo=True, optimize=False, verbose=False
    )
    _nudge_untrained(program)
    # Folding a BatchNorm into the layer before it leaves that layer with the BatchNorm's scope and stack.
    layers = {}
    for node in program.model.graph:
        before = node.inputs[0].producer() if node.op_type == "BatchNormalization" else None
        if before is not None and before.op_type in _FOLDS_BATCH_NORM:
            layers[node.metadata_props.get(SCOPES_KEY)] = dict(before.metadata_props)
    program.optimize()
    for node in program.model.graph:
        if node.op_type in _FOLDS_BATCH_NORM and (own := layers.get(node.metadata_props.get(SCOPES_KEY))):
            node.metadata_props.update({key: own[key] for key in (SCOPES_KEY, STACK_KEY) if key in own})
            node.metadata_props.pop(REWRITE_KEY, None)
    proto: onnx.ModelProto = program.model_proto
    return proto


def _open_axes(name: str, examples: Sequence[list[Any]]) -> list[list[int]]:
    """For each input tensor, the axes on which the examples differ."""
    if len({tuple(tensor.ndim for tensor in tensors) for tensors in examples}) > 1:
        raise NnperfError(
            f"{name} is exported once, so each size needs the same tensors, of the same rank. {_EAGER_HINT}"
        )
    return [
        [axis for axis in range(tensors[0].ndim) if len({tensor.shape[axis] for tensor in tensors}) > 1]
        for tensors in zip(*examples, strict=True)
    ]


def _without_cache(source: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` with `use_cache` off by default: transformers returns its cache as an object, and a graph cannot."""
    keeps_cache = getattr(getattr(source, "config", None), "use_cache", False)
    if keeps_cache and "use_cache" in inspect.signature(source.forward).parameters:
        return {**kwargs, "use_cache": kwargs.get("use_cache", False)}
    return kwargs


def _copied(arguments: Any) -> Any:
    """The arguments with their tensors cloned, because `forward` may change its inputs in place."""
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)


def _refuse_other_paths(source: Any, traced: Arguments, others: Sequence[Arguments]) -> None:
    """Checks that inputs of all sizes take the same path through `forward`, since an export records only one."""

    def steps(arguments: Arguments) -> Steps | None:
        args, kwargs = _copied(arguments)
        with _evaluating(source) as module:
            return _eager_steps(module, args, _without_cache(source, kwargs))

    exported = steps(traced)
    for other in others:
        if exported is not None and (taken := steps(other)) is not None and taken != exported:
            name, place = next(step for step in (*taken, *exported) if exported[step] != taken[step])
            shapes = ", ".join(format_shape(tuple(tensor.shape)) for tensor in _tensors(source, *other))
            raise NnperfError(
                f"{type(source).__name__} takes another path for inputs of {shapes} than for the largest, which "
                f"alone is exported: they differ at {place or name}. Give each path a sweep of its own. {_EAGER_HINT}"
            )


class Export(NamedTuple):
    proto: onnx.ModelProto
    name: str
    inputs: list[list[Any]]
    """The tensors of each example, in order."""
    parameters: tuple[Parameter, ...]


def _parameters(source: Any) -> tuple[Parameter, ...]:
    is_module = isinstance(source, torch.nn.Module)
    named = source.named_parameters(remove_duplicate=False) if is_module else source.named_parameters()
    norms = {name.rpartition(".")[0] for name, _ in source.named_buffers() if name.endswith("running_var")}
    holders: dict[object, tuple[list[str], int]] = {}
    for name, tensor in named:
        if not torch.nn.parameter.is_lazy(tensor):
            holders.setdefault(memory_of(tensor), ([], tensor.numel()))[0].append(name.rpartition(".")[0])
    return tuple(Parameter(tuple(modules), size, modules[0] in norms) for modules, size in holders.values())


def export(source: Any, inputs: Sequence[Any], settings: Settings, root: Path) -> Export:
    """Exports one model that accepts every example in `inputs`, or reads it from the export cache."""
    if isinstance(source, Path):
        source = load_program(source)
    is_program = isinstance(source, torch.export.ExportedProgram)
    name = "exported program" if is_program else type(source).__name__
    if not is_program and not isinstance(source, torch.nn.Module):
        raise NnperfError(f"A torch {name} is not a model. Pass the torch.nn.Module.")
    if isinstance(source, torch.jit.ScriptModule):
        raise NnperfError(
            f"torch's exporter does not take TorchScript. Pass the torch.nn.Module that it was made from. {_EAGER_HINT}"
        )
    arguments = [module_arguments(source, each, root) for each in inputs]
    tensors = [_tensors(source, *each) for each in arguments]
    axes = _open_axes(name, tensors)
    # torch treats an axis of size 0 or 1 as fixed, so the largest example is the one to trace.
    *others, traced = sorted(arguments, key=lambda each: sum(tensor.numel() for tensor in _tensors(source, *each)))
    args, kwargs = traced[0], _without_cache(source, traced[1])

    def prepared() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(source) if is_program else _evaluating(source)

    folder = cache_folder(settings.cache_dir, "exports")
    with quietly():
        if others and not is_program:
            _refuse_other_paths(source, traced, others)
        with prepared() as module:
            key = export_cache.fingerprint(module, _copied(args), _copied(kwargs), axes)
        proto = export_cache.fetch(folder, key)
        if proto is None:
            try:
                with prepared() as module:
                    proto = _convert(module, _copied(args), _copied(kwargs), axes)
            except Exception as error:
                raise _export_error(name, error) from None
            export_cache.store(folder, key, proto)
    return Export(proto, name, tensors, _parameters(source))


def input_tensors(source: Any, inputs: Any, root: Path) -> list[Any]:
    return _tensors(source, *module_arguments(source, inputs, root))


def _tensors(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensor arguments in the order of the graph's inputs. Other arguments become constants of the graph."""
    if isinstance(source, torch.export.ExportedProgram):
        spec = source.call_spec.in_spec
        _, order = pytree.tree_unflatten([None] * spec.num_leaves, spec)
        kwargs = {key: kwargs[key] for key in order if key in kwargs} | kwargs
    return [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
