"""A callable with its arguments, and the state that it is run in."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import NnperfError, brief
from ...core.results import Result, TensorInfo
from ..paths import portable_path
from . import values
from .sources import Owner, owner_of


def has_torch() -> bool:
    return "torch" in sys.modules


def using_threads(count: int) -> contextlib.AbstractContextManager[None]:
    """Each change empties torch's cache of kernels, so hold it for as long as a call is timed."""
    if not has_torch():
        return contextlib.nullcontext()
    from ..torch import state

    return state.using_threads(count)


@dataclass(frozen=True, eq=False)
class Invocation:
    """It is the case of a call, too."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    setup: Callable[[], object] | None = None
    is_module: bool = False
    """Whether it is a torch module itself, which runs as its export would: in eval mode, and with no gradients."""

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        function = getattr(function, "_orig_mod", function)
        name: str = getattr(function, "__qualname__", None) or type(function).__name__
        return name.rpartition("<locals>.")[2]

    @functools.cached_property
    def inputs(self) -> list[tuple[str, Any]]:
        """Positional arguments go by their position, so that renaming a parameter changes no input."""
        named = {f"arg{index}": value for index, value in enumerate(self.args)} | dict(self.kwargs)
        return [leaf for name, value in named.items() for leaf in values.leaves(value, name)]

    @functools.cached_property
    def infos(self) -> tuple[TensorInfo, ...]:
        return tuple(values.describe(name, value, is_input=True) for name, value in self.inputs)

    def prepare(self, *, is_recorded: bool = False) -> None:
        """`is_recorded` says that the call will be counted or profiled."""
        if self.setup:
            self.setup()

    def completed(self, counts: Result) -> Result:
        """The counts of the call just made, with what only it can know."""
        return counts

    def advice(self, error: BaseException, *, is_in_own_code: bool) -> str:
        if isinstance(error, TypeError) and not is_in_own_code:
            return "A tuple of inputs is passed by position, a dict by keyword, and anything else as one argument."
        return "It is called many times: if a call uses something up, renew that in setup=."

    def __call__(self) -> Any:
        """A generator or a coroutine has done nothing yet, so it is run to its end."""
        result = self.function(*self.args, **self.kwargs)
        if inspect.isgenerator(result):
            return list(result)
        return _awaited(result) if inspect.iscoroutine(result) or inspect.isasyncgen(result) else result

    @contextlib.contextmanager
    def running(self, threads: int, root: Path) -> Iterator[None]:
        """Whatever the call raises becomes a message with the user's own lines."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(using_threads(threads))
            if self.is_module:
                stack.enter_context(sys.modules["torch"].no_grad())
            try:
                yield
            except NnperfError:
                raise
            except (Exception, SystemExit) as error:
                raise NnperfError(_failure(self, error, root)) from error

    @contextlib.contextmanager
    def borrowed(self, threads: int) -> Iterator[None]:
        """Afterwards, modes, gradients and random states are as they were."""
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            if has_torch():
                from ..torch import state

                stack.enter_context(state.left_as_found([value for _, value in self.inputs]))
                stack.enter_context(state.without_compile_traces())
            stack.enter_context(using_threads(threads))
            self.evaluate()
            yield

    def evaluate(self) -> None:
        """Puts a module in eval mode. Not by `eval`, which an exported program's module refuses."""
        module: Any = self.function
        for part in module.modules() if self.is_module else ():
            if getattr(part, "training", False):
                part.training = False

    def on_device(self, device: str) -> Invocation:
        """Only a module can be moved."""
        if not self.is_module:
            return self
        from ..torch import state

        module, (args, kwargs) = state.on_device(self.function, (self.args, dict(self.kwargs)), device)
        return replace(self, function=module, args=args, kwargs=kwargs)


def _awaited(pending: Any) -> Any:
    import asyncio

    async def whole() -> Any:
        return await pending if inspect.iscoroutine(pending) else [item async for item in pending]

    if asyncio._get_running_loop():
        getattr(pending, "close", bool)()
        raise NnperfError("A coroutine cannot be run inside a running event loop. Measure it from a plain `def` test.")
    return asyncio.run(whole())


def _failure(call: Invocation, error: BaseException, root: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [
        f"  {portable_path(frame.filename, root)}:{frame.lineno} in {frame.name}: {frame.line}"
        for frame in frames
        if owner_of(frame.filename) is Owner.PROJECT
    ]
    name, fix = call.name, call.advice(error, is_in_own_code=bool(lines))
    if any(frame.f_code is Invocation.prepare.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
        name, fix = f"The setup of {name}", "It is called before each call, with no arguments."
    return "\n".join([f"{name} raised {type(error).__name__}: {brief(error)}", *lines[-5:], fix])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if has_torch():
        sys.modules["torch"].default_generator.manual_seed(seed)
