"""A model made ready to run: written to a scratch folder, with its inputs, its device and its settings."""

from __future__ import annotations

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....core import scratch
from ....core.errors import NnperfError, brief
from ....core.settings import Settings
from ..model import emit
from ..model.graph import Model
from ..model.inputs import Feeds
from .devices import Device
from .providers import import_onnxruntime
from .remote import Interpreter
from .session import Session

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Status Message: |"
    r"\S*onnxruntime\S*\.(?:cc|h|cpp):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^]]*\])?|\w+) "
)


class LoadError(NnperfError):
    """The runtime refused the model."""


class RunError(NnperfError):
    """The model loaded, and failed on its inputs."""


class Running:
    """An open session whose failures are told in the user's terms."""

    def __init__(self, stage: Stage, session: Any) -> None:
        self._stage, self._session = stage, session
        self.start_s: float = session.start_s
        self.version: str = session.version

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._session, method)(*arguments)
        except NnperfError:
            raise
        except Exception as error:  # onnxruntime's exceptions share no base class.
            raise RunError(
                f"{self._stage.model.name} failed at run time: {self._stage.explain(error)}\n"
                "Check the inputs' shapes and values. If they were generated, pass real ones with inputs=."
            ) from None

    def measure(self, calls: int, dropped: int = 0, *, with_copies: bool = False) -> list[tuple[float, float]]:
        """Wall and CPU seconds for each call."""
        return [(wall, cpu) for wall, cpu in self._ask("measure", calls, dropped, with_copies)]

    def outputs(self) -> list[tuple[list[int] | None, bool]]:
        return [(shape, finite) for shape, finite in self._ask("outputs")]

    def end_profiling(self) -> Path:
        return Path(self._ask("end_profiling"))

    def close(self) -> None:
        self._session.close()


class Stage:
    """Opens sessions of one model, here or in the interpreter `python`. Use it as a context manager."""

    def __init__(
        self,
        model: Model,
        feeds: Feeds,
        device: Device,
        settings: Settings,
        *,
        python: str | None = None,
        observing: bool = False,
    ) -> None:
        import_onnxruntime()
        self.model, self.device, self.settings = model, device, settings
        self._inputs = {name: (feeds.arrays[name], dtype) for name, (dtype, _) in feeds.types.items()}
        self._numbers = itertools.count()
        with contextlib.ExitStack() as cleanup:
            try:
                self.folder = cleanup.enter_context(scratch.folder())
                emit.write(model, self.folder / "model.onnx", observing=observing)
            except OSError as error:
                raise NnperfError(
                    f"Could not write a working copy of {model.name} under {tempfile.gettempdir()}: "
                    f"{error.strerror}. Free some space, or point TMPDIR at a folder that has it."
                ) from None
            self._interpreter = None
            if python:
                self._interpreter = Interpreter(python, self._inputs, self.folder)
                cleanup.callback(self._interpreter.close)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Stage:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def scratch(self, stem: str) -> str:
        """A path that no other session of this model uses."""
        return str(self.folder / f"{stem}{next(self._numbers)}")

    def explain(self, error: Exception) -> str:
        return brief(emit.untag(self.model, _NOISE.sub("", str(error))))

    @contextlib.contextmanager
    def open(self, **extra: Any) -> Iterator[Running]:
        """`extra` overrides fields of `Spec`."""
        spec = self.device.spec(self.folder / "model.onnx", self.settings, **extra)
        try:
            session = self._interpreter.open(spec) if self._interpreter else Session(spec, self._inputs)
        except NnperfError:
            raise
        except Exception as error:
            raise LoadError(self._refusal(error)) from None
        running = Running(self, session)
        try:
            yield running
        finally:
            running.close()

    def _refusal(self, error: Exception) -> str:
        text, model = str(error), self.model
        runtime = (
            "baseline_python's onnxruntime" if self._interpreter else f"onnxruntime {import_onnxruntime().__version__}"
        )
        if "IR version" in text or "official support for domain" in text or "under development" in text:
            return (
                f"{model.name} (opset {model.opsets.get('', '?')}, IR version {model.ir_version}) is newer than "
                f"{runtime} supports. Upgrade onnxruntime, or export with an older opset and IR version."
            )
        fix = "Check that the model runs in onnxruntime by itself."
        if "not a registered function/op" in text:
            fix = "Name the op's library in the custom_op_libraries setting."
        elif any(library in text for library in self.settings.custom_op_libraries):
            fix = "Each of custom_op_libraries must be a shared library that was built for this onnxruntime."
        elif "fell back" in text:
            fix = f"Check provider_options, and that {self.device.provider.package} is installed."
        return f"{runtime} could not load {model.name} on {self.device.name}: {self.explain(error)}\n{fix}"
