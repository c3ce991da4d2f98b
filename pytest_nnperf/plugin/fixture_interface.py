"""The fixture's entry points. pytest's own process and a call's worker each implement `_measure`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..core.checks import Comparison, Sweep
from ..core.results import Result
from ..subjects.subject_arguments import Lengths, Load, SubjectArguments


class Fixture:
    def __repr__(self) -> str:
        return "<nnperf fixture>"

    def _measure(
        self, given: SubjectArguments, name: str | None, reference: Any, settings: dict[str, Any]
    ) -> Comparison:
        raise NotImplementedError

    def __call__(
        self,
        model: Any,
        inputs: Any = None,
        *,
        name: str | None = None,
        dims: dict[str, int] | None = None,
        reference: Any = None,
        setup: Callable[[], object] | None = None,
        **settings: Any,
    ) -> Result:
        """Gates an ONNX, torch or TensorFlow model, or any callable.

        `inputs` holds a model's input arrays or a callable's arguments, and `dims` the sizes of a model's dynamic axes.
        `name` tells apart several models in one test. `reference` is a model to compare with in place of the baseline.
        `setup` runs before each call of a callable, untimed. Any other keyword is a setting, such as `threads`.

        Example: `nnperf(sorted, ([3, 1, 2],))`
        """
        __tracebackhide__ = True
        return self._measure(SubjectArguments(model, inputs, dims, setup), name, reference, settings).result

    def sweep(
        self,
        model: Any,
        inputs: Any = None,
        *,
        dims: Mapping[str, Any] | None = None,
        name: str | None = None,
        reference: Any = None,
        setup: Callable[[], object] | None = None,
        **settings: Any,
    ) -> Sweep:
        """Gates each combination of the sizes listed in `dims`. `inputs` may be a function of those sizes.

        Example: `nnperf.sweep("models/encoder.onnx", dims={"batch": 1, "sequence": [16, 64]})`
        """
        __tracebackhide__ = True
        return Sweep(self._measure(SubjectArguments.sweep(model, inputs, dims, setup), name, reference, settings))

    def generate(
        self,
        model: Any,
        inputs: Any = None,
        *,
        prompt_tokens: int = Lengths.prompt_tokens,
        new_tokens: int = Lengths.new_tokens,
        batch: int = Lengths.batch,
        dims: dict[str, int] | None = None,
        name: str | None = None,
        reference: Any = None,
        **settings: Any,
    ) -> Result:
        """Gates a language model's greedy generation: the first token, each later token, and the KV cache.

        The prompt is generated. `inputs` and `dims` are only for other inputs, such as an image or audio.

        Example: `nnperf.generate("models/smollm2", prompt_tokens=32, new_tokens=8)`
        """
        __tracebackhide__ = True
        given = SubjectArguments(model, inputs, dims, lengths=Lengths(prompt_tokens, new_tokens, batch))
        return self._measure(given, name, reference, settings).result

    def serve(
        self,
        model: Any,
        requests: Iterable[Any],
        *,
        clients: int = 4,
        rate: float | str | None = None,
        expected_statuses: Iterable[int] = (),
        name: str | None = None,
        reference: Any = None,
        **settings: Any,
    ) -> Result:
        """Gates throughput, p99 latency and CPU time per request, with several clients sending `requests` at once.

        Each request is an `inputs` or, for an ONNX model, a `dims`. With `rate`, that many arrive in a second.
        A response with an HTTP status of 400 or more fails the test, unless that status is in `expected_statuses`.

        Example: `nnperf.serve(str.split, ["short", "a longer text"], clients=4)`
        """
        __tracebackhide__ = True
        given = SubjectArguments(model, load=Load.of(requests, clients, rate, expected_statuses))
        return self._measure(given, name, reference, settings).result
