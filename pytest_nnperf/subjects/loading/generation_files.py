"""From a file, a list of files or a folder to the phases of a generation."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError, suggest
from ...core.settings import Settings
from ...core.units import some_of
from ..base import SubjectGroup
from ..generation import genai, phases
from ..generation.pipeline import GenerationCase
from ..generation.subject import Phase
from ..onnx.model import decoder
from ..onnx.model.ports import ROLES
from ..onnx.subject import OnnxSubject, load_onnx
from ..paths import find_file, read_npz
from ..subject_arguments import Loader, SubjectArguments

_DECODERS = (
    ("decoder_model_merged.onnx",),
    ("decoder_model.onnx", "decoder_with_past_model.onnx"),
    ("model.onnx",),
    ("decoder_model.onnx",),
)
"""The sets of decoder files, as Optimum names them, and in the order that it prefers."""
_ENCODER, _AUDIO = "encoder_model.onnx", "input_features"
_SET_BY_THE_CONFIG = ("optimization", "provider_options", "session_options", "custom_op_libraries")


def _files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The model files to use from a folder, with a note if it holds others."""
    found = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    by_name = {path.name: path for path in found}
    if not found:
        raise NnperfError(
            f"{folder} holds no .onnx file. To measure it in torch, pass the model itself: "
            "transformers.AutoModelForCausalLM.from_pretrained(folder)."
        )
    names = next((each for each in _DECODERS if set(each) <= set(by_name)), tuple(by_name) if len(found) == 1 else ())
    if not names:
        raise NnperfError(f"{folder} holds {some_of(list(by_name))}. Pass a list of the files to use.")
    chosen = [by_name[name] for name in dict.fromkeys((_ENCODER, *names)) if name in by_name]
    note = f"Of the files in {folder.name}, it runs {', '.join(each.name for each in chosen)}. For others, list them."
    return chosen, [note] if len(chosen) < len(found) else []


def _audio(graphs: list[OnnxSubject]) -> dict[str, Any]:
    """Whisper takes only one size, which older exports leave open. Its config has it."""
    for graph in graphs:
        axes, file = decoder.axes_of(graph.model).get(_AUDIO, []), graph.model.file
        for path in (file.parent / "config.json", file.parent.parent / "config.json") if file and axes else ():
            try:
                config = json.loads(path.read_bytes())
                sizes = config["num_mel_bins"], 2 * config["max_source_positions"]
            except (OSError, ValueError, LookupError, TypeError):
                continue
            return {axis: size for axis, size in zip(axes[1:], sizes, strict=False) if isinstance(axis, str)}
    return {}


def _request(given: SubjectArguments, graphs: list[OnnxSubject], root: Path) -> GenerationCase:
    assert given.lengths
    inputs = read_npz(given.inputs, root) if isinstance(given.inputs, str | os.PathLike) else given.inputs
    inputs, dims = ({} if each is None else each for each in (inputs, given.dims))
    if not (isinstance(inputs, Mapping) and isinstance(dims, Mapping)):
        raise NnperfError(phases.ONLY_THE_REST)
    axes = {name: each for graph in graphs for name, each in decoder.axes_of(graph.model).items()}
    open_axes = [axis for each in axes.values() for axis in each if isinstance(axis, str)]
    for what, names, known in (("input", inputs, list(axes)), ("dynamic axis", dims, open_axes)):
        if not given.is_old and (unknown := [name for name in names if name not in known]):
            raise NnperfError(f"The model has no {what} {unknown[0]!r}. {suggest(unknown[0], known)}")
    if derived := [name for name in inputs if name in ROLES]:
        raise NnperfError(f"{derived[0]} follows from prompt_tokens and new_tokens. Leave it out of inputs.")
    return GenerationCase(given.lengths, inputs, _audio(graphs) | dict(dims))


def _refuse_misplaced(settings: Settings, is_genai: bool) -> None:
    own = settings.given_in_call()
    if "outputs" in own:
        raise NnperfError("outputs does not apply to a generation. Leave it out.")
    if is_genai and (misplaced := [name for name in _SET_BY_THE_CONFIG if name in own]):
        raise NnperfError(f"{misplaced[0]} does not reach onnxruntime-genai. Set it in {genai.CONFIG}.")
    if not is_genai and "genai_config" in own:
        raise NnperfError(f"genai_config applies to a folder that has a {genai.CONFIG}. Leave it out.")


def load(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    source, settings, notes = given.source, loader.settings, list[str]()
    sources = list(source) if isinstance(source, list | tuple) else [source]
    path = find_file(source, loader.root, "model") if isinstance(source, str | os.PathLike) else None
    is_genai = bool(path and (path / genai.CONFIG).is_file())
    if not given.is_old:
        _refuse_misplaced(settings, is_genai)
    if path and is_genai:
        file, settings = genai.read(path, settings)
        sources = [file]
    elif path and path.is_dir():
        sources, notes = _files_in(path)
    if not sources:
        raise NnperfError("The list of a generation's files is empty. Pass its decoder, and any encoder.")
    settings = replace(settings, outputs=())
    settings = settings if is_genai else settings.without("genai_config")
    graphs = [load_onnx(each, [None], settings, loader.root)[0] for each in sources]
    name = path.resolve().name if path and path.is_dir() else " and ".join(graph.name for graph in graphs)
    settings, request = graphs[0].settings, _request(given, graphs, loader.root)
    files, lengths, sides = tuple(graph.files for graph in graphs), request.lengths, []
    for label in phases.labels(lengths):
        own = phases.settings_for(label, lengths, settings)
        phase = Phase(name, label, files, own, loader.root, settings.genai_config)
        side = loader.counted(phase, request)
        sides.append(side._replace(counts=replace(side.counts, notes=(*notes, *side.counts.notes))))
    pipeline = phase.pipeline(request)
    return phases.group(
        sides, lengths, lambda step: pipeline.counts([pipeline.decode(step)], name), has_copy=phase.has_own_weights
    )
