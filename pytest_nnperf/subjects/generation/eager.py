"""A transformers model's generation, in torch itself. Each phase is a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ...core.errors import NnperfError
from ...core.results import DECODE, Result, TensorInfo
from ..base import Side, SubjectGroup
from ..call import values
from ..call.invocation import Invocation
from ..call.subject import load_call
from ..subject_arguments import Lengths, Loader, SubjectArguments
from . import phases, stepping
from .stepping import Generation

_OF_THE_PROMPT = ("input_ids", "decoder_input_ids", "attention_mask")
_SPECIAL_TOKENS = ("pad_token_id", "image_token_id", "video_token_id", "audio_token_id")


class _Stepper(torch.nn.Module):  # type: ignore[misc]
    """The model's own generation. One call is a prefill or, with `decodes`, the next step of decoding."""

    def __init__(self, model: Any, lengths: Lengths, *, decodes: bool) -> None:
        super().__init__()
        self.model, self.recorded_step = model, lengths.steps
        self._lengths, self._decodes = lengths, decodes
        self.generation: Generation | None = None

    def close(self) -> None:
        if self.generation:
            self.generation.close()
        self.generation = None

    def prepare(self, inputs: Mapping[str, Any], *, is_recorded: bool) -> None:
        """Brings decoding to the next step, or to the one that is counted."""
        last = self.recorded_step if is_recorded else self._lengths.steps
        if not (self._decodes and self.generation and self.generation.tokens <= last):
            self.close()
            self.generation = Generation(self.model, inputs, self._lengths.new_tokens)
        while self._decodes and self.generation.tokens < (last if is_recorded else 1):
            self.generation.advance()

    def forward(self, **inputs: Any) -> Any:
        assert self.generation
        return self.generation.advance()


def _notes(model: Any) -> Iterator[str]:
    config = getattr(model, "generation_config", None)
    for name in stepping.overrides(model):
        asked = f"{config.num_beams} beams" if config and name == "num_beams" else f"{name}={getattr(config, name)!r}"
        yield f"The model's config asks for {asked}, and this is greedy. To measure that, gate its generate as a call."
    if hasattr(model, "_orig_mod"):
        yield "generate bypasses a compiled wrapper. To compile it, set model.forward = torch.compile(model.forward)."


@dataclass(frozen=True, eq=False)
class _Phase(Invocation):
    lengths: Lengths = field(default_factory=Lengths)

    @property
    def loop(self) -> Any:
        return self.function

    @property
    def name(self) -> str:
        return type(self.loop.model).__name__

    def close(self) -> None:
        self.loop.close()

    @cached_property
    def infos(self) -> tuple[TensorInfo, ...]:
        others = {name: each for name, each in self.kwargs.items() if name not in _OF_THE_PROMPT}
        return (*phases.infos(self.lengths), *(values.describe(*each, is_input=True) for each in others.items()))

    def prepare(self, *, is_recorded: bool = False) -> None:
        self.loop.prepare(self.kwargs, is_recorded=is_recorded)

    def completed(self, counts: Result, count: object) -> Result:
        generation = self.loop.generation
        cache, logits = generation.cache(), counts.outputs[0]._replace(name="logits")
        logits = logits if generation.logits is None else logits._replace(shape=tuple(generation.logits.shape))
        infos = (values.describe(f"cache.{index}", each, is_input=False) for index, each in enumerate(cache))
        counts = replace(counts, outputs=(logits, *infos), kv_cache_bytes=sum(each.nbytes for each in cache))
        return replace(counts, state_bytes=None, notes=(*counts.notes, *_notes(self.loop.model)))

    def advice(self, error: BaseException, *, is_in_own_code: bool) -> str:
        config, needed = self.loop.model.config, self.lengths.prompt_tokens + self.lengths.steps
        most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        if most and needed > most:
            return f"It has {most} positions, and prompt_tokens and new_tokens need {needed}. Lower them."
        if "input_ids" in self.kwargs and set(self.kwargs) - set(_OF_THE_PROMPT):
            return (
                "An image or a sound needs its placeholders in the prompt. Pass all that the processor gives as inputs."
            )
        return "Check that the model's own generate runs."


def _features(model: Any, batch: int) -> Any:
    """What an encoder reads in place of the prompt."""
    name, config = model.main_input_name, model.config
    if not hasattr(config, "num_mel_bins"):
        raise NnperfError(f"{type(model).__name__} reads {name}. Pass inputs={{{name!r}: tensor}}.")
    shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def _inputs(model: Any, given: Mapping[str, Any], lengths: Lengths) -> dict[str, Any]:
    """The arguments of `generate`: the user's, with a made-up prompt unless they hold one."""
    inputs, main, config = dict(given), model.main_input_name, model.config
    if main != "input_ids" and main not in inputs:
        inputs[main] = _features(model, lengths.batch)
    prompt = "decoder_input_ids" if main != "input_ids" and config.is_encoder_decoder else "input_ids"
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    special = [getattr(each, name, None) for each in (config, text) for name in _SPECIAL_TOKENS]
    inputs.setdefault(prompt, phases.prompt(lengths, getattr(text, "vocab_size", None), special))

    def placed(value: Any) -> Any:
        if not (hasattr(value, "shape") or value is inputs[prompt]):
            return value
        tensor = torch.as_tensor(value)
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else tensor.dtype)

    found = {name: placed(value) for name, value in inputs.items()}
    return found if prompt != "input_ids" else {"attention_mask": torch.ones_like(found[prompt])} | found


def _lengths(given: SubjectArguments) -> Lengths:
    """A prompt among the inputs gives its own length and batch."""
    assert given.lengths
    if not (isinstance(given.inputs, Mapping) and "input_ids" in given.inputs):
        return given.lengths
    shape = torch.as_tensor(given.inputs["input_ids"]).shape
    found = replace(given.lengths, batch=shape[0], prompt_tokens=shape[-1])
    for name in ("batch", "prompt_tokens"):
        if len(shape) != 2 or getattr(given.lengths, name) not in (getattr(Lengths, name), getattr(found, name)):
            raise NnperfError(
                f"input_ids has the shape {list(shape)}, and so sets batch and prompt_tokens. Leave those out."
            )
    return found


def invocation(given: SubjectArguments, phase: str) -> _Phase:
    model, lengths = given.source, _lengths(given)
    if phase not in phases.labels(lengths):
        raise NnperfError("it measures no such phase there.")
    if given.setup is not None:
        raise NnperfError("A generation takes no setup. Leave it out.")
    if not isinstance(given.inputs, Mapping | None):
        raise NnperfError(phases.ONLY_THE_REST)
    loop, inputs = _Stepper(model, lengths, decodes=phase == DECODE), _inputs(model, given.inputs or {}, lengths)
    return _Phase(loop, (), inputs, is_module=True, lengths=lengths)


def load(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    lengths, sides = _lengths(given), list[Side]()
    for label in phases.labels(lengths):
        call = invocation(given, label)
        subject = load_call(call, phases.settings_for(label, lengths, loader.settings), loader.root)
        sides.append(loader.counted(subject, call))
    last = subject.facts

    def count_at(step: int) -> Result:
        call.loop.recorded_step = step
        return subject.count(call, loader.start_worker)

    group = phases.group(sides, lengths, count_at, has_copy=False)
    call.loop.recorded_step, subject.files.facts = lengths.steps, last
    return group
