"""A transformers model's generation, in torch itself. Each phase is a call."""

from __future__ import annotations

import copy
import inspect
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
from ..given import Lengths, SubjectArguments
from ..loader import Loader
from . import phases

_CACHE_RANK = 3
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def _tensors(held: Any, seen: set[int]) -> Iterator[Any]:
    """The tensors in a cache. It is searched, since its classes differ between releases of transformers."""
    if id(held) in seen:
        return
    seen.add(id(held))
    if isinstance(held, torch.Tensor):
        yield from [held] if held.ndim >= _CACHE_RANK else []
    elif isinstance(held, list | tuple | dict) or "cache" in type(held).__module__:
        inner = (
            held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else vars(held).values()
        )
        for each in inner:
            yield from _tensors(each, seen)


class _Greedy(torch.nn.Module):  # type: ignore[misc]
    """A greedy generation loop. One call is a prefill or, given `steps`, the next step of decoding."""

    def __init__(self, model: Any, steps: int) -> None:
        super().__init__()
        self.model, self.steps, self.recorded_step = model, steps, steps
        self.state: dict[str, Any] = {}
        self._prefilled: dict[str, Any] = {}
        self._done = 0
        parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "past_key_values")
        self._options: dict[str, Any] = {
            "use_cache": getattr(getattr(model, "generation_config", None), "use_cache", None) is not False
        }
        self._options |= {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def _advance(self) -> Any:
        state, tokens = self.state, self.state["tokens"]
        new = tokens if state["cache"] is None else tokens[:, -1:]
        if "encoded" in state:
            inputs = {"decoder_input_ids": new, "encoder_outputs": state["encoded"]}
        else:
            inputs = {"input_ids": new, "attention_mask": torch.ones_like(tokens)}
        outputs = self.model(**inputs, **{self._cache_name: state["cache"]}, **self._options)
        logits = outputs.logits[:, -1]
        state["cache"] = next((outputs[name] for name in _CACHE_NAMES if name in outputs), None)
        state["tokens"], state["logits"] = torch.cat([tokens, logits.argmax(-1, True)], 1), outputs.logits.shape
        return logits

    def _prefill(self, prompt: Any, features: Any = None) -> Any:
        self.state = {"tokens": prompt, "cache": None}
        if self.model.config.is_encoder_decoder:
            self.state["encoded"] = self.model.get_encoder()(prompt if features is None else features)
            self.state["tokens"] = prompt[:, :1] if features is None else prompt
        return self._advance()

    def prepare(self, arguments: tuple[Any, ...], *, is_recorded: bool) -> None:
        """Brings decoding to the next step, or to the one that is counted and profiled."""
        if not self.steps:
            self.state = {}
            return
        if not self._prefilled:
            self._prefill(*arguments)
            self._prefilled, self._done = self.state, self.steps
        if self._done >= (self.recorded_step if is_recorded else self.steps):
            self.state, self._done = copy.deepcopy(self._prefilled), 0
        while is_recorded and self._done < self.recorded_step - 1:
            self()

    def forward(self, *arguments: Any) -> Any:
        self._done += 1
        return self._advance() if self.steps else self._prefill(*arguments)


@dataclass(frozen=True, eq=False)
class _Phase(Invocation):
    lengths: Lengths = field(default_factory=Lengths)

    @property
    def loop(self) -> Any:
        return self.function

    @property
    def name(self) -> str:
        return type(self.loop.model).__name__

    @cached_property
    def infos(self) -> tuple[TensorInfo, ...]:
        features = (values.describe(self.loop.model.main_input_name, each, is_input=True) for each in self.args[1:])
        return (*phases.infos(self.lengths), *features)

    def prepare(self, *, is_recorded: bool = False) -> None:
        self.loop.prepare(self.args, is_recorded=is_recorded)

    def completed(self, counts: Result) -> Result:
        state = self.loop.state
        cache = list(_tensors(state["cache"], set()))
        logits = counts.outputs[0]._replace(name="logits", shape=tuple(state["logits"]))
        infos = (values.describe(f"cache.{index}", each, is_input=False) for index, each in enumerate(cache))
        counts = replace(counts, outputs=(logits, *infos), kv_cache_bytes=sum(each.nbytes for each in cache))
        beams = getattr(getattr(self.loop.model, "generation_config", None), "num_beams", None) or 1
        note = f"The model's config asks for {beams} beams, and this is greedy. To measure them, gate its generate."
        return replace(counts, notes=(*counts.notes, note)) if beams > 1 else counts

    def advice(self, error: BaseException, *, is_in_own_code: bool) -> str:
        config, needed = self.loop.model.config, self.lengths.prompt_tokens + self.lengths.steps
        most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        if most and needed > most:
            return f"It has {most} positions, and prompt_tokens and new_tokens need {needed}. Lower them."
        return "Check that the model's own generate runs."


def _features(model: Any, given: SubjectArguments, batch: int) -> list[Any]:
    """What an encoder reads in place of the prompt."""
    name, config, inputs = model.main_input_name, model.config, dict(given.inputs or {})
    features = inputs.pop(name, None) if name != "input_ids" else None
    if inputs:
        raise NnperfError(f"{next(iter(inputs))} is no input that a generation can be given. Leave it out.")
    if name == "input_ids":
        return []
    if features is None and not hasattr(config, "num_mel_bins"):
        raise NnperfError(f"{type(model).__name__} reads {name}. Pass inputs={{{name!r}: tensor}}.")
    if features is None:
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        features = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return [torch.as_tensor(features).to(model.device, model.dtype)]


def invocation(given: SubjectArguments, phase: str) -> _Phase:
    model, lengths = given.source, given.lengths
    assert lengths
    if phase not in phases.labels(lengths):
        raise NnperfError("it measures no such phase there.")
    if given.setup is not None:
        raise NnperfError("A generation takes no setup. Leave it out.")
    if not isinstance(given.inputs, Mapping | None):
        raise NnperfError(phases.ONLY_THE_REST)
    prompt = torch.tensor(phases.prompt(lengths, getattr(model.config, "vocab_size", None)), device=model.device)
    loop = _Greedy(model, lengths.steps if phase == DECODE else 0)
    return _Phase(loop, (prompt, *_features(model, given, lengths.batch)), {}, is_module=True, lengths=lengths)


def load(given: SubjectArguments, loader: Loader) -> SubjectGroup:
    lengths, sides = given.lengths, list[Side]()
    assert lengths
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
