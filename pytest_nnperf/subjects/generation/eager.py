"""A transformers model's generation, in torch itself. Each phase is a call."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import greenlet
import torch

from ...core.errors import NnperfError
from ...core.results import DECODE, Result, TensorInfo
from ..base import Side, SubjectGroup
from ..call import values
from ..call.invocation import Invocation
from ..call.subject import load_call
from ..subject_arguments import Lengths, Loader, SubjectArguments
from . import phases

_OF_THE_PROMPT = ("input_ids", "decoder_input_ids", "attention_mask")
_SPECIAL_TOKENS = ("pad_token_id", "image_token_id", "video_token_id", "audio_token_id")
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_TURNED_OFF = ("penalty_alpha", "prompt_lookup_num_tokens", "assistant_early_exit", "max_time", "stop_strings")
_CACHE_NAMES = ("past_key_values", "cache_params", "cache", "state", "mems", "past_buckets_states")
_CACHE_RANK = 3


def _unwrapped(model: Any) -> Any:
    """The module whose forward `generate` calls, inside any compiled or PEFT wrapper."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _overrides(model: Any) -> dict[str, Any]:
    """The settings of the model's generation config that a greedy run of a fixed length has to replace."""
    config = getattr(model, "generation_config", None)
    wanted = _GREEDY | dict.fromkeys(_TURNED_OFF)
    return {name: value for name, value in wanted.items() if getattr(config, name, None) not in (None, value)}


def _tensors(held: Any, seen: set[int]) -> Iterator[Any]:
    """The tensors in a cache of any class. Small ones of integers are positions and lengths."""
    if id(held) in seen or isinstance(held, torch.nn.Module | type) or "config" in type(held).__name__.lower():
        return
    seen.add(id(held))
    if isinstance(held, torch.Tensor):
        yield from [held] if held.ndim >= _CACHE_RANK or (held.ndim > 1 and held.is_floating_point()) else []
        return
    inner = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else ()
    for each in (*inner, *getattr(held, "__dict__", {}).values()):
        yield from _tensors(each, seen)


def _plain_loop(model: Any, input_ids: Any, max_new_tokens: int, logits_processor: Any, **others: Any) -> None:
    """For a decoder that follows transformers' conventions and has no `generate`."""
    parameters, tokens, cache = inspect.signature(model.forward).parameters, input_ids, None
    name = next((each for each in _CACHE_NAMES if each in parameters), "past_key_values")
    options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
    for _ in range(max_new_tokens):
        new = tokens if cache is None else tokens[:, -1:]
        outputs = model(input_ids=new, attention_mask=torch.ones_like(tokens), **{name: cache}, **options)
        cache = next((outputs[each] for each in _CACHE_NAMES if each in outputs), None)
        tokens = torch.cat([tokens, logits_processor[0](tokens, outputs.logits[:, -1]).argmax(-1, True)], 1)


class Generation:
    """One run of `generate`, which does nothing until it is advanced.

    It runs in a greenlet, and a logits processor pauses it once a token's scores are known. A greenlet shares its
    thread, so torch's modes and the clocks see the generation as they would a plain call.
    """

    def __init__(self, model: Any, inputs: Mapping[str, Any], new_tokens: int) -> None:
        self.tokens, self.logits = 0, None
        self._model, self._inputs, self._new_tokens = model, inputs, new_tokens
        self._cache: list[Any] = []
        self._running = greenlet.greenlet(self._run)

    def _note_forward(self, module: Any, args: Any, kwargs: Mapping[str, Any], outputs: Any) -> None:
        """The cache is what the forward hands back for the next, or else what it was given and has changed."""
        made = outputs if isinstance(outputs, Mapping) else vars(outputs) if hasattr(outputs, "logits") else {}
        self.logits = made.get("logits")
        given = [kwargs.get(name) for name in _CACHE_NAMES if made.get(name) is None]
        self._cache = [*map(made.get, _CACHE_NAMES), *given]

    def _pause(self, tokens: Any, scores: Any) -> Any:
        self._running.parent.switch(scores)
        return scores

    def _run(self) -> None:
        options = {"max_new_tokens": self._new_tokens, "min_new_tokens": self._new_tokens} | _overrides(self._model)
        if not hasattr(self._model, "generate"):
            return _plain_loop(self._model, logits_processor=[self._pause], **self._inputs, **options)
        import transformers

        config = self._model.generation_config
        if self._model.config.is_encoder_decoder and config.decoder_start_token_id is config.bos_token_id is None:
            options["decoder_start_token_id"] = 0

        self._model.generate(
            **self._inputs, **options, logits_processor=transformers.LogitsProcessorList([self._pause])
        )

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        """`generate` turns gradients off for as long as it is paused, which must not reach the caller."""
        hook = _unwrapped(self._model).register_forward_hook(self._note_forward, with_kwargs=True)
        self._running.parent = greenlet.getcurrent()
        with hook, torch.no_grad():
            yield

    def advance(self) -> Any:
        """Runs until the next token's scores are known, and returns the model's own logits for it."""
        with self._inside():
            scores = self._running.switch()
        if self._running.dead:
            raise NnperfError(
                f"The generate method of {type(self._model).__name__} ended after {self.tokens} of {self._new_tokens} "
                "tokens, or takes no logits processor, so it cannot be divided into steps. Gate it as a plain call: "
                "nnperf(lambda: model.generate(...))."
            )
        self.tokens += 1
        return scores if self.logits is None else self.logits[:, -1]

    def cache(self) -> list[Any]:
        return list(_tensors(self._cache, set()))

    def close(self) -> None:
        if self._running:
            with self._inside():
                self._running.throw()
        self._cache, self.logits = [], None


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
    for name in _overrides(model):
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
