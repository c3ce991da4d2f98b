"""Finding and reading the files that the user names, and making paths machine-independent for reports."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import NnperfError, brief, nearest
from ..core.results import Frame

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w-]*(\.\d[\w-]*)*")
"""A Hugging Face model id such as "org/Model-0.5B", in which a dot starts no file suffix."""


def find_file(path: str | os.PathLike[str], root: Path, what: str) -> Path:
    """The path resolved from the working directory, or else from `root`. Raises NnperfError if neither exists."""
    given = Path(os.path.expanduser(path))
    tried = list(dict.fromkeys((given.absolute(), root / given)))
    for candidate in tried:
        if os.path.exists(candidate):
            return candidate
    siblings = [each.name for place in tried if os.path.isdir(place.parent) for each in place.parent.iterdir()]
    meant = nearest(given.name, siblings)
    fix = "Check the path." if meant is None else f"Did you mean {meant!r}?"
    if what == "model" and meant is None and isinstance(path, str) and _HUB_ID.fullmatch(path):
        fix = (
            "If it is a Hugging Face model id, note that nothing is downloaded. Pass a file of it, as in "
            f"huggingface_hub.hf_hub_download({path!r}, 'onnx/model.onnx'), or the model itself, as in "
            f"transformers.AutoModel.from_pretrained({path!r})."
        )
    raise NnperfError(f"The {what} {str(path)!r} was not found. Looked for {' and '.join(map(str, tried))}. {fix}")


def holds_saved_model(folder: Path) -> bool:
    """Whether the folder holds a TensorFlow SavedModel, as binary or as text."""
    return any(folder.glob("saved_model.pb*"))


def read_npz(path: str | os.PathLike[str], root: Path) -> dict[str, Any]:
    found = find_file(path, root, "inputs file")
    try:
        with found.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise NnperfError(
            f"{found} is not an .npz file of plain arrays ({brief(error)}). Save it with numpy.savez(path, NAME=array)."
        ) from None


def read_npy(path: str | os.PathLike[str], root: Path) -> Any:
    found = find_file(path, root, "input file")
    try:
        with found.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise NnperfError(
            f"{found} is not an .npy file of a plain array ({brief(error)}). Save it with numpy.save(path, array)."
        ) from None


@lru_cache(maxsize=1024)
def portable_path(path: str, root: Path) -> str:
    """A machine-independent path: relative to its package or the project's root, or else just its last parts."""
    path = path.replace("\\", "/")
    if _INSTALLED.match(path):
        return _INSTALLED.sub("", path)
    if not re.match(r"/|[A-Za-z]:/", path):
        return path
    prefix = root.as_posix().rstrip("/") + "/"
    if path.startswith(prefix):
        return path.removeprefix(prefix)
    parts = [part for part in path.split("/") if part not in ("", ".", "..")] or [""]
    for package in ("torch", "pytest_nnperf"):
        if package in parts[:-1]:
            return "/".join(parts[parts.index(package) :])
    tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
    try:
        return next((tail for tail in tails if (root / tail).is_file()), parts[-1])
    except OSError:
        return parts[-1]


def source_of(stack: Sequence[Frame]) -> str | None:
    """The `file:line` to blame: the innermost that is not a framework's."""
    blamed = next((frame for frame in reversed(stack) if not frame.in_framework), None)
    return blamed and f"{blamed.file}:{blamed.line}"
