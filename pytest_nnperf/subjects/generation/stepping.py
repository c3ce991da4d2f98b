"""Running a model's own `generate` one token at a time.

It runs in a greenlet, and a logits processor pauses it once a token's scores are known. A greenlet shares its thread,
so torch's modes and the clocks see the generation as they would a plain call.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import greenlet
import torch

from ...core.errors import NnperfError

GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_TURNED_OFF = ("penalty_alpha", "prompt_lookup_num_tokens", "assistant_early_exit", "max_time", "stop_strings")
_CACHE_NAMES = ("past_key_values", "cache_params", "cache", "state", "mems", "past_buckets_states")
_CACHE_RANK = 3


def unwrapped(model: Any) -> Any:
    """The module whose forward `generate` calls, inside any compiled or PEFT wrapper."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def overrides(model: Any) -> dict[str, Any]:
    """The settings of the model's generation config that a greedy run of a fixed length has to replace."""
    config = getattr(model, "generation_config", None)
    wanted = GREEDY | dict.fromkeys(_TURNED_OFF)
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
    """One run of `generate`, which does nothing until it is advanced."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], new_tokens: int) -> None:
        self.tokens, self.logits = 0, None
        self._model, self._inputs, self._new_tokens = model, inputs, new_tokens
        self._cache: list[Any] = []
        self._running = greenlet.greenlet(self._run)

    def _note_forward(self, module: Any, args: Any, kwargs: Mapping[str, Any], outputs: Any) -> None:
        """The cache is what the forward hands back for the next, or else what it was given and has changed."""
        made = outputs if isinstance(outputs, Mapping) else vars(outputs) if hasattr(outputs, "logits") else {}
        self.logits = made.get("logits")
        self._cache = [made.get(name) for name in _CACHE_NAMES] + [
            kwargs.get(x) for x in _CACHE_NAMES if made.get(x) is None
        ]

    def _pause(self, tokens: Any, scores: Any) -> Any:
        self._running.parent.switch(scores)
        return scores

    def _run(self) -> None:
        options = {"max_new_tokens": self._new_tokens, "min_new_tokens": self._new_tokens} | overrides(self._model)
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
        hook = unwrapped(self._model).register_forward_hook(self._note_forward, with_kwargs=True)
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
