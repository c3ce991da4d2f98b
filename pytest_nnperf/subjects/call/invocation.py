"""A callable with its arguments, and the state that it is run in."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import random
import sys
import traceback
from collections import abc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import numpy.random  # If numpy imported it on first use, every test would seem to use numpy.

from ...core.errors import InternalError, NnperfError, brief
from ...core.results import Result, TensorInfo
from ..frameworks.interface import Wait, Watched
from ..paths import portable_path
from ..runners import Sample
from . import frameworks, keys, values
from .completion import completed, look_for_a_loop_again
from .sources import Owner, owner_of
from .values import ContainerWalk, or_else

if TYPE_CHECKING:
    from ..serving.clients import Clients

_MUTABLE_CONTAINERS = (abc.MutableSequence, abc.MutableMapping, abc.MutableSet)


class _Contents(NamedTuple):
    leaves: list[tuple[str, Any]]
    containers: list[tuple[str, Any]]


class _Copies:
    """Copies of the arguments for a call that consumes them. The first call gets some, to find out if it does."""

    def __init__(self) -> None:
        self.arguments: tuple[tuple[Any, ...], Mapping[str, Any]] | None = None
        self._are_needed = True

    def renew(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if not self._are_needed:
            return
        loaded, given = frameworks.loaded(), (args, kwargs)
        if self.arguments is None or any(each.was_consumed(self.arguments) for each in loaded):
            copied = functools.reduce(lambda value, each: each.copied(value), loaded, given)
            self.arguments, self._are_needed = (None, False) if copied is given else (copied, True)
        else:
            self.arguments, self._are_needed = None, False


@dataclass(frozen=True, eq=False)
class Invocation:
    """A callable with its arguments. It also serves as the `Case` of a call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    setup: Callable[[], object] | None = None
    is_module: bool = False
    """Whether it is a torch module itself, which runs as its export would: in eval mode, and with no gradients."""
    only_sample: Sample | None = field(default=None, kw_only=True)
    """The time of a call that may be made only once in a session, and that has been made."""
    is_as_written: ClassVar[bool] = False
    """Whether it is never refused for doing its work only once, and its result and its state are left alone."""

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        function = getattr(function, "_orig_mod", function)
        name: str = getattr(function, "__qualname__", None) or type(function).__name__
        return name.rpartition("<locals>.")[2]

    def _contents(self, *, names_keys: bool) -> _Contents:
        """Positional arguments are named by position, so that a parameter can be renamed."""
        walk, names = ContainerWalk(names_keys=names_keys), [f"arg{index}" for index in range(len(self.args))]
        names += keys.names_of(self.kwargs, _parameters(self.function)) if names_keys and self.kwargs else self.kwargs
        named = zip(names, (*self.args, *self.kwargs.values()), strict=True)
        return _Contents([leaf for name, value in named for leaf in walk.leaves(value, name)], walk.containers)

    @functools.cached_property
    def inputs(self) -> list[tuple[str, Any]]:
        """The leaves of its arguments, with their paths."""
        return self._contents(names_keys=True).leaves

    @functools.cached_property
    def _unnamed(self) -> _Contents:
        return self._contents(names_keys=False)

    @functools.cached_property
    def input_values(self) -> list[Any]:
        return [value for _, value in self._unnamed.leaves]

    @functools.cached_property
    def input_ids(self) -> frozenset[int]:
        return frozenset(map(id, self.input_values))

    @functools.cached_property
    def filled_inputs(self) -> list[Any]:
        """The mutable containers among its inputs that held something when this was first asked for."""
        found = (value for _, value in itertools.chain(*self._unnamed))
        return [each for each in found if isinstance(each, _MUTABLE_CONTAINERS) and or_else(0, len, each)]

    def path_of(self, value: Any) -> str:
        """The path of a leaf or a container among its inputs."""
        paths = (path for path, each in itertools.chain(*self._contents(names_keys=True)) if each is value)
        return next(paths, "arguments")

    @functools.cached_property
    def infos(self) -> tuple[TensorInfo, ...]:
        return tuple(values.describe(name, value, is_input=True) for name, value in self.inputs)

    def read_inputs(self, root: Path, *, describes: bool = False) -> None:
        """Looks at the inputs now, before any call has changed them, and so that no timed call pays for it."""
        look_for_a_loop_again()
        with self._explaining_errors(root):
            _ = describes and self.infos, self.input_ids, self.filled_inputs

    def prepare(self, *, is_recorded: bool = False) -> None:
        """Runs the setup before a call. `is_recorded` says that the call will be counted or profiled."""
        if self.setup:
            self.setup()
        self._copies.renew(self.args, self.kwargs)

    def close(self) -> None:
        """Ends whatever its calls have left running."""

    def completed(self, counts: Result, count: Callable[[Invocation], Result]) -> Result:
        """The counts of the call just made, with what only it can know. `count` runs and counts another."""
        return counts

    def clients(self, count: int, wait: Wait) -> Clients:
        """The clients that send its requests. Only a service has any."""
        raise NnperfError(f"{self.name} is not served there.")

    def failure(self, error: BaseException, root: Path) -> NnperfError:
        """The error that the user is shown for an exception of the call."""
        frames = traceback.extract_tb(error.__traceback__)
        codes = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        lines = [
            f"  {portable_path(frame.filename, root)}:{frame.lineno} in {frame.name}: {frame.line}"
            for frame in frames
            if owner_of(frame.filename) is Owner.PROJECT
        ]
        is_in_setup = type(self).prepare.__code__ in codes
        if not (lines or is_in_setup or codes & {caller.__code__ for caller in _CALLERS}):
            return InternalError.of(error)
        name, fix = self.name, self.advice(error, is_in_own_code=bool(lines))
        if is_in_setup and self.setup:
            name, fix = f"The setup of {name}", "It is called before each call, with no arguments."
        return NnperfError("\n".join([f"{name} raised {type(error).__name__}: {brief(error)}", *lines[-5:], fix]))

    def advice(self, error: BaseException, *, is_in_own_code: bool) -> str:
        if isinstance(error, TypeError) and not is_in_own_code:
            return "A tuple of inputs is passed by position, a dict by keyword, and anything else as one argument."
        return "It is called many times: if a call uses something up, renew that in setup=."

    def __call__(self) -> Any:
        """Makes the call. A coroutine or a lazy iterator has done nothing yet, so it is run to its end."""
        args, kwargs = self._copies.arguments or (self.args, self.kwargs)
        result = self.function(*args, **kwargs)
        return result if self.is_as_written else completed(result, self.input_ids)

    def is_bare(self) -> bool:
        """Makes the call, and tells whether it needs nothing around it: no setup, no copies and no completion."""
        self.prepare()
        args, kwargs = self._copies.arguments or (self.args, self.kwargs)
        result = self.function(*args, **kwargs)
        is_complete = completed(result, self.input_ids) is result
        return is_complete and not (self.setup or self._copies.arguments) and type(self).prepare is Invocation.prepare

    def repeat(self, calls: int) -> None:
        """Makes a bare call so many times, with as little between the calls as Python allows."""
        function, args, kwargs = self.function, self.args, self.kwargs
        function = functools.partial(function, *args, **kwargs) if args or kwargs else function
        for _ in itertools.repeat(None, calls):
            function()

    @functools.cached_property
    def _copies(self) -> _Copies:
        return _Copies()

    def watched(self) -> Watched:
        """The call as its next run will be."""
        args, kwargs = self._copies.arguments or (self.args, self.kwargs)
        names = [*_parameters(self.function), *(f"arg{index}" for index in range(len(args)))] if args else []
        return Watched(self.function, self.input_values, dict(zip(names, args, strict=False)) | dict(kwargs))

    def with_setup(self) -> Any:
        """Runs the setup, and then makes the call."""
        self.prepare()
        return self()

    @contextlib.contextmanager
    def running(self, root: Path) -> Iterator[None]:
        """The state to make calls in. Whatever they raise becomes a message with the user's own lines."""
        with contextlib.ExitStack() as stack:
            for framework in frameworks.loaded():
                stack.enter_context(framework.running(Watched(self.function, self.input_values)))
            if self.is_module:
                stack.enter_context(sys.modules["torch"].no_grad())
            stack.enter_context(self._explaining_errors(root))
            yield

    @contextlib.contextmanager
    def _explaining_errors(self, root: Path) -> Iterator[None]:
        try:
            yield
        except NnperfError:
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error, root) from error

    @contextlib.contextmanager
    def restoring_state(self, *, is_exact: bool) -> Iterator[None]:
        """Afterwards, modes, gradients and random states are as they were. See `Framework.restoring_state`."""
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for framework in () if self.is_as_written else frameworks.loaded():
                stack.enter_context(framework.restoring_state(self.input_values, is_exact=is_exact))
            module: Any = self.function
            for part in module.modules() if self.is_module else ():
                if getattr(part, "training", False):  # An exported program's module refuses `eval`.
                    part.training = False
                    stack.callback(setattr, part, "training", True)
            yield

    def on_device(self, device: str) -> Invocation:
        """The same call on another device, if it is a module. Any other call chooses its own."""
        if not self.is_module:
            return self
        from ..frameworks.torch import state

        module, (args, kwargs) = state.on_device(self.function, (self.args, dict(self.kwargs)), device)
        return replace(self, function=module, args=args, kwargs=kwargs)


def _parameters(function: Any) -> Collection[str]:
    with contextlib.suppress(TypeError, ValueError):  # A native function may have no signature.
        return inspect.signature(getattr(function, "forward", function)).parameters
    return ()


def wait_for(waiters: Sequence[Wait], result: Any) -> None:
    """Waits for the work that frameworks have queued. An error in the user's asynchronous work is raised only now."""
    for wait in waiters:
        wait(result)


_CALLERS = (Invocation.__call__, Invocation.is_bare, Invocation.repeat, wait_for)
"""An exception that comes through one of these is the user's."""
