"""Reading an onnxruntime-genai folder. Its config is stored in the baseline, so the old side runs with its own."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError, brief
from ...core.files import link_or_copy
from ...core.serial import parse_json
from ...core.settings import Settings
from ..onnx.runtime import devices
from ..runners import Failure, RunnerError

CONFIG = "genai_config.json"
SHARES_BUFFER = "search.past_present_share_buffer"
_SESSION = "model.decoder.session_options."
_FILENAME = "model.decoder.filename"
_PROVIDERS = _SESSION + "provider_options"
_THREADS = _SESSION + "intra_op_num_threads"
_OTHER_GRAPHS = re.compile(r"model\.(?!decoder\.filename)(\w+)\.(filename|pipeline)")
_NAMES_A_FILE = re.compile(r"library|path|profiling|filename|_dir|_file")
_MODEL_FOLDER = "model"


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix != _SESSION:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _nested(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted keys back into nested tables. The names of session options keep their own dots."""
    config: dict[str, Any] = {}
    for key, value in entries.items():
        *tables, name = key.split(".", _SESSION.count(".") if key.startswith(_SESSION) else -1)
        table = config
        for each in tables:
            table = table.setdefault(each, {})
        table[name] = value
    return config


def _device(entries: Mapping[str, Any]) -> str:
    providers = entries.get(_PROVIDERS) or [{"cpu": {}}]
    return str(next(iter(providers[0]))).lower()


def read(folder: Path, settings: Settings) -> tuple[Path, Settings]:
    """The path of the decoder's file, and the settings merged with those in the folder's config."""
    path = folder / CONFIG
    try:
        entries = dict(_flat(parse_json(path.read_bytes())))
        file, device = folder / entries.pop(_FILENAME, "model.onnx"), _device({**entries, **settings.genai_config})
    except (OSError, ValueError, TypeError, AttributeError, LookupError, StopIteration) as error:
        raise NnperfError(f"{path} cannot be used: {brief(error)}. Build the model again.") from None
    if other := next(filter(None, map(_OTHER_GRAPHS.fullmatch, entries)), None):
        raise NnperfError(
            f"{path} has more graphs than a decoder ({other[1]}). Pass its .onnx files in a list, or gate a function "
            "that generates."
        )
    if settings.device != "auto" and devices.choose(settings.device) != devices.choose(device):
        raise NnperfError(
            f"{path} runs the model on {device}, and device is {settings.device!r}. Change its provider_options, or "
            "pass the .onnx file."
        )
    own = {"device": device, "threads": entries.pop(_THREADS, None) or None}
    return file, settings.with_subjects_own(own, str(path)).under({"genai_config": entries})


def reserved_tokens(config: Mapping[str, Any]) -> int:
    """The length of the cache that the library allocates before the first token. It is 0 if the cache grows."""
    length = config.get("search.max_length") or config.get("model.context_length")
    return length if config.get(SHARES_BUFFER) and isinstance(length, int) else 0


@cache
def version() -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(metadata.packages_distributions().get("onnxruntime_genai", ["onnxruntime-genai"])[0])
    return "absent"


def write_folder(folder: Path, model: Path, settings: Settings, current: Mapping[str, Any], name: str) -> None:
    """Writes a folder that onnxruntime-genai can open, with a link to the model's folder.

    A baseline is untrusted, so entries that name files or providers always come from `current`, the working tree's.
    """
    if importlib.util.find_spec("onnxruntime_genai") is None:
        message = (
            f"{name} is a folder for onnxruntime-genai, which is not installed. Run: pip install onnxruntime-genai, "
            "or install our extra 'genai'. Or pass the .onnx file, to run it without that library and its config."
        )
        raise RunnerError(message, Failure.LOAD, name)

    def is_sensitive(key: str) -> bool:
        return key == _PROVIDERS or bool(_NAMES_A_FILE.search(key))

    entries = {key: value for key, value in settings.genai_config.items() if not is_sensitive(key)}
    entries |= {key: value for key, value in current.items() if is_sensitive(key)}
    entries |= {_FILENAME: f"{_MODEL_FOLDER}/{model.name}", _THREADS: settings.thread_count}
    entries |= {_SESSION + "session.force_spinning_stop": "1"}  # Spinning threads would slow the other side.
    folder.mkdir()
    link_or_copy(folder / _MODEL_FOLDER, model.parent)
    (folder / CONFIG).write_text(json.dumps(_nested(entries)))
