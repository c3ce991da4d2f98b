"""The `Program` of a generation: the greedy decoding loop (ours or onnxruntime-genai's) and its timing."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, NamedTuple

import numpy as np

from ..onnx.model.ports import Ports, is_cross_attention
from ..onnx.runtime import session
from ..onnx.runtime.session import Session, as_array, is_finite

preload = session.preload


class _Decoder(NamedTuple):
    session: Session
    ports: Ports


class _State(NamedTuple):
    tokens: Any
    carried: dict[str, Any]
    """Inputs that stay the same from step to step, by name."""
    cache: dict[str, Any]
    logits: Any


class _OwnLoop:
    """`prefill` starts afresh and chooses a token, `step` chooses the next, and `rewind` returns to the first."""

    def __init__(self, tokens: Any, encoder: dict[str, Any] | None, decoders: list[dict[str, Any]]) -> None:
        self._start = tokens
        self._encoder = encoder and session.open_runner(**encoder)
        opened = [_Decoder(session.open_runner(**each["session"]), Ports(**each["ports"])) for each in decoders]
        self._first, self._later = opened[0], opened[-1]
        self._given = self._first.session.values()

    def _advance(self, decoder: _Decoder, state: _State) -> _State:
        ports, cached = decoder.ports, state.tokens.shape[1] - 1 if state.cache else 0
        past = {ports.past[key]: value for key, value in state.cache.items()}
        outputs = decoder.session.step(state.carried | past | ports.of_step(state.tokens, cached), ports.logits)
        made = (key for key in self._later.ports.past if key in ports.present)
        cache = {key: outputs[ports.present[key]] for key in made if not (state.cache and is_cross_attention(key))}
        logits = as_array(outputs[ports.logits])
        logits = logits[:, -1].copy() if logits.ndim == 3 else logits
        tokens = np.concatenate([state.tokens, logits.argmax(-1)[:, None]], 1)
        return _State(tokens, state.carried, state.cache | cache, logits)

    def prefill(self) -> None:
        carried = dict(self._given)
        if isinstance(self._encoder, Session):
            carried["encoder_hidden_states"] = next(iter(self._encoder.step(self._encoder.values()).values()))
        self._state = self._prefilled = self._advance(self._first, _State(self._start, carried, {}, None))

    def step(self) -> None:
        self._state = self._advance(self._later, self._state)

    def rewind(self) -> None:
        self._state = self._prefilled

    def logits(self) -> Any:
        return self._state.logits


class _GenaiLoop:
    def __init__(self, tokens: Any, folder: str, max_length: int) -> None:
        import onnxruntime_genai as genai

        if hasattr(genai, "disable_telemetry_events"):
            genai.disable_telemetry_events()
        self._genai, self._prompt, self._model = genai, tokens.astype(np.int32), genai.Model(folder)
        self._options = genai.GeneratorParams(self._model)
        self._options.set_search_options(
            batch_size=len(tokens), min_length=max_length, max_length=max_length, do_sample=False, num_beams=1
        )
        self._generator: Any = None

    def prefill(self) -> None:
        self._generator = None  # So that two caches are never held at once.
        self._generator = self._genai.Generator(self._model, self._options)
        self._generator.append_tokens(self._prompt)
        self.step()

    def step(self) -> None:
        self._generator.generate_next_token()

    def rewind(self) -> None:
        with contextlib.suppress(RuntimeError):  # Rewinding fails for a batch and for some kinds of cache.
            self._generator.rewind_to(self._prompt.shape[1] - 1)
            self._generator.append_tokens(self._prompt[:, -1:].copy())
            return self.step()
        return self.prefill()

    def logits(self) -> Any:
        logits = self._generator.get_output("logits")
        return logits[:, -1] if logits.ndim == 3 else logits


class PhaseRunner:
    """Times one prefill per call or, given `steps`, one decoding step. The prefill or rewind before it is not timed."""

    def __init__(self, loop: _OwnLoop | _GenaiLoop, steps: int, runtime: str, opening: tuple[float, float]) -> None:
        self._loop, self._steps, self._calls = loop, steps, 0
        self.runtime, self.opening = runtime, opening

    def _once(self) -> tuple[float, float]:
        if self._steps and self._calls % self._steps == 0:
            (self._loop.rewind if self._calls else self._loop.prefill)()
        self._calls += 1
        cpu_start, wall_start = time.thread_time(), time.perf_counter()
        (self._loop.step if self._steps else self._loop.prefill)()
        return time.perf_counter() - wall_start, time.thread_time() - cpu_start

    def run(self, calls: int, dropped: int = 0, with_copies: bool = False) -> list[tuple[float, float]]:
        return [self._once() for _ in range(dropped + calls)][dropped:]

    def outputs(self) -> list[tuple[str, list[int], bool]]:
        self._once()
        logits = self._loop.logits()
        return [("logits", list(logits.shape), is_finite(logits))]

    def save_outputs(self, path: str) -> None:
        self._once()
        np.savez(path, **{"0": self._loop.logits()})

    def close(self) -> None:
        vars(self).pop("_loop", None)


def open_runner(**arguments: Any) -> PhaseRunner | Session:
    """Opens a `PhaseRunner`, or a plain session if given a `spec`, since profiling uses plain sessions."""
    return session.open_runner(**arguments) if "spec" in arguments else _open_phase(**arguments)


def _open_phase(tokens: list[list[int]], steps: int, runtime: str, **loop: Any) -> PhaseRunner:
    wall_start, cpu_start = time.perf_counter(), time.thread_time()
    opened = (_GenaiLoop if "folder" in loop else _OwnLoop)(np.array(tokens), **loop)
    opening = time.perf_counter() - wall_start, time.thread_time() - cpu_start
    if not runtime:  # Another interpreter has its own.
        modules = ("onnxruntime", "onnxruntime_genai") if "folder" in loop else ("onnxruntime",)
        runtime = " under genai ".join(sys.modules[name].__version__ for name in modules)
    return PhaseRunner(opened, steps, runtime, opening)
