"""A cache of torch exports, keyed so that any edit to the module invalidates its entry.

The key comes from one eager run of the module: every torch call with its arguments and its Python stack, the text of
each source file on those stacks, and the values of all tensors that the module holds or reads. So it sees a changed
global, closure or helper as well as a changed layer, and costs a forward pass where an export takes seconds.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import re
import sys
import weakref
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError, EncodeError
from torch.utils import _pytree as pytree

from ....core.errors import NnperfError
from ....core.files import write_atomically

_REVISION = 1
_MAX_BYTES = 2 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ASKS_IF_EXPORTING = re.compile(rb"\bis_(in_onnx_export|exporting|compiling|tracing)\b")
_PLAIN = (bool, int, float, str, type(None))


class _Recorder:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.files: set[str] = set()
        self._count = 0
        self._numbers: dict[int, tuple[int, Any]] = {}

    def add(self, *items: object) -> None:
        self.digest.update(_ADDRESS.sub("", repr(items)).encode(errors="backslashreplace"))

    def add_tree(self, tree: Any, *, by_value: bool) -> None:
        """Adds a tree to the digest. Tensors are numbered, so that the data flow is part of the key."""
        leaves, structure = pytree.tree_flatten(tree)
        self.add(str(structure))
        for leaf in leaves:
            if isinstance(leaf, slice):
                self.add_tree((leaf.start, leaf.stop, leaf.step), by_value=by_value)
            elif not isinstance(leaf, torch.Tensor):
                self.add(leaf.tobytes() if hasattr(leaf, "tobytes") else leaf)
            else:
                known = self._numbers.get(id(leaf))
                if known is None or known[1]() is not leaf:
                    self._count += 1
                    self._numbers[id(leaf)] = known = (self._count, weakref.ref(leaf))
                    if by_value:
                        self.digest.update(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
                self.add(known[0], leaf.dtype, tuple(leaf.shape))

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code is not _run.__code__:
            self.add(frame.f_code.co_filename, frame.f_lineno)
            self.files.add(frame.f_code.co_filename)
            frame = frame.f_back
        self.add(function)
        self.add_tree((args, kwargs), by_value=True)
        result = function(*args, **kwargs)
        self.add_tree([leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)], by_value=False)
        return result


def _run(module: Any, args: Any, kwargs: Any, recorder: _Recorder) -> Any:
    def intercept(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return recorder.record(function, args, kwargs or {})

    with type("Recording", (torch.overrides.TorchFunctionMode,), {"__torch_function__": intercept})():
        return module(*args, **kwargs)


def fingerprint(source: Any, args: Any, kwargs: Any, open_axes: object = ()) -> str | None:
    """The cache key for the module and its inputs. None if no safe key exists, and it must not be cached."""
    recorder = _Recorder()
    try:
        recorder.add(_REVISION, torch.__version__, metadata.version("onnxscript"), onnx.__version__, open_axes)
        recorder.add_tree((args, kwargs), by_value=False)
        state = source.state_dict() if callable(source.state_dict) else source.state_dict
        recorder.add_tree(dict(state), by_value=True)
        if isinstance(source, torch.export.ExportedProgram):
            recorder.add_tree(dict(source.constants), by_value=True)
            recorder.add(
                str(source),
                [(node.meta.get("stack_trace"), node.meta.get("nn_module_stack")) for node in source.graph.nodes],
            )
            return recorder.digest.hexdigest()
        for name, part in source.named_modules():
            recorder.add(
                name, type(part), {key: value for key, value in vars(part).items() if isinstance(value, _PLAIN)}
            )
            with contextlib.suppress(TypeError, OSError):
                recorder.files.add(inspect.getfile(type(part)))
        recorder.add_tree(_run(source, args, kwargs, recorder), by_value=False)
    except Exception:  # The export that follows will report the error more clearly.
        return None
    # Code that only the exporter runs, such as the other branch of a torch.cond, is seen through its file.
    for file in sorted(recorder.files):
        if "_higher_order_ops" in file or "_dynamo" in file:
            return None
        with contextlib.suppress(OSError):
            text = Path(file).read_bytes()
            if "-packages" not in file and _ASKS_IF_EXPORTING.search(text):  # The eager run took another path.
                return None
            recorder.digest.update(text)
    return recorder.digest.hexdigest()


def fetch(folder: Path, key: str | None) -> onnx.ModelProto | None:
    """The cached export, or None. Each entry starts with a checksum, so a damaged one is only a miss."""
    if key is None:
        return None
    try:
        content = memoryview((folder / f"{key}.export").read_bytes())
        os.utime(folder / f"{key}.export")
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(payload).digest() != digest:
            return None
        return onnx.ModelProto.FromString(bytes(payload))
    except (OSError, DecodeError):
        return None


def store(folder: Path, key: str | None, proto: onnx.ModelProto) -> None:
    """Caches an export and evicts the least recently used entries over `_MAX_BYTES`. Write errors are ignored."""
    with contextlib.suppress(OSError, ValueError, EncodeError, NnperfError):
        if key is not None:
            content = proto.SerializeToString()
            write_atomically(folder / f"{key}.export", hashlib.sha256(content).digest() + content)
            total = 0
            for entry in sorted(folder.glob("*.export"), key=lambda path: -path.stat().st_mtime):
                total += entry.stat().st_size
                if total > _MAX_BYTES:
                    entry.unlink()
