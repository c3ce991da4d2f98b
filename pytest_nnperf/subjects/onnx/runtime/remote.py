"""Sessions in another interpreter, and so on another onnxruntime."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import NnperfError, brief
from ..model import dtypes
from . import session
from .session import Spec


def _storable(array: dtypes.Array, kind: int) -> dtypes.Array:
    """A form that plain numpy loads without pickle."""
    if kind == dtypes.STRING:
        return array.astype(str)
    return array if kind in dtypes.NATIVE else array.view(f"u{array.itemsize}")


class Interpreter:
    def __init__(self, python: str, inputs: Mapping[str, tuple[dtypes.Array, int]], folder: Path) -> None:
        self.python, self._log = python, folder / "interpreter.log"
        self._kinds = [(name, kind) for name, (_, kind) in inputs.items()]
        self._numbers = itertools.count()
        np.savez(folder / "inputs.npz", *(_storable(*each) for each in inputs.values()))
        # run_path keeps the script's folder off sys.path, and our PYTHONPATH must not lend it our onnxruntime.
        start = "import runpy, sys; del sys.argv[0], sys.path[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
        command = [shutil.which(python) or python, "-c", start, session.__file__, str(folder / "inputs.npz")]
        own = {"PYTHONPATH", "PYTHONHOME"} if python != sys.executable else set()
        environment = {name: value for name, value in os.environ.items() if name not in own}
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
                )
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def _unusable(self, cause: object) -> NnperfError:
        return NnperfError(
            f"baseline_python {self.python!r} cannot be used: {brief(cause)}. "
            "Give the python of an environment that has numpy and the old onnxruntime."
        )

    def request(self, number: int, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps([number, method, arguments]), file=self._process.stdin, flush=True)
            reply = json.loads(self._process.stdout.readline())
            error = reply.get("error")
        except (OSError, ValueError, AttributeError):
            lines = self._log.read_text(errors="replace").strip().splitlines()
            raise self._unusable(lines[-1] if lines else "it stopped without an answer") from None
        if error is not None:
            raise self._unusable(error) if "No module named" in error else RuntimeError(error)
        return reply["result"]

    def open(self, spec: Spec) -> RemoteSession:
        number = next(self._numbers)
        return RemoteSession(self, number, *self.request(number, "open", asdict(spec), self._kinds))

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()


class RemoteSession:
    """Has the methods of `Session`."""

    def __init__(self, interpreter: Interpreter, number: int, start_s: float, version: str) -> None:
        self._interpreter, self._number = interpreter, number
        self.start_s, self.version = start_s, version

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self._interpreter.request(self._number, method, *arguments)
