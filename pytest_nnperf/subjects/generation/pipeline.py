"""The graphs of a generation, and the inputs of each at each step. A graph runs only if counting it requires that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import NnperfError
from ...core.results import Result, Shape, TensorInfo
from ...core.units import bits_of
from ..onnx.model import decoder
from ..onnx.model.graph import Axis
from ..onnx.model.inputs import Feeds
from ..onnx.model.ports import ROLES, Ports, is_cross_attention
from ..onnx.subject import OnnxSubject
from ..subject_arguments import Lengths
from . import genai, phases

ENCODER_MASK, ENCODED = "encoder_attention_mask", "encoder_hidden_states"
Count = Callable[[OnnxSubject, Feeds], Result]


@dataclass(frozen=True, eq=False)
class GenerationCase:
    """The lengths, inputs and dims at which a generation is measured."""

    lengths: Lengths
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """The inputs that are not derived from the tokens, such as an encoder's audio."""
    dims: Mapping[str, int] = field(default_factory=dict)

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        return phases.infos(self.lengths)


class GraphStep(NamedTuple):
    """One run of one graph."""

    graph: OnnxSubject
    feeds: Feeds
    counts: Result


def ports_of(graph: OnnxSubject) -> Ports:
    ports = decoder.ports(graph.model)
    assert ports
    return ports


class GraphRoles(NamedTuple):
    encoder: OnnxSubject | None
    first: OnnxSubject
    later: OnnxSubject
    """The decoder for the steps after prefill. It may be the same graph as `first`."""

    @classmethod
    def of(cls, graphs: Sequence[OnnxSubject]) -> GraphRoles:
        """Assigns each graph its role, from its inputs and outputs. Raises NnperfError if they are not one model."""
        encoders = [each for each in graphs if decoder.ports(each.model) is None]
        decoders = sorted((each for each in graphs if each not in encoders), key=lambda each: len(ports_of(each).past))
        names = ", ".join(each.name for each in graphs)
        if not decoders:
            raise NnperfError(f"There is no decoder in {names}: one takes input_ids, and has an output called logits.")
        if len(encoders) > 1 or len(decoders) > 2 or (len(decoders) == 2 and ports_of(decoders[0]).past):
            raise NnperfError(
                f"{names} are not one model. Pass a decoder, or one without a past and one with, and any encoder."
            )
        first, later = decoders[0], decoders[-1]
        if not encoders and {ENCODED, ENCODER_MASK} & set(decoder.axes_of(first.model)):
            raise NnperfError(f"{first.name} needs its encoder. Pass their folder, or a list of both files.")
        if lost := [name for key, name in ports_of(later).past.items() if key not in ports_of(first).present]:
            raise NnperfError(
                f"{later.name} takes {lost[0]}, and {first.name} has no such present output. "
                "Export it with its cache, and pass the decoder without a past too, if there is one."
            )
        return cls(next(iter(encoders), None), first, later)


class Pipeline:
    def __init__(self, graphs: GraphRoles, request: GenerationCase, count: Count) -> None:
        self._graphs, self._request, self._count = graphs, request, count
        self._lengths = request.lengths

    def _step(self, graph: OnnxSubject, inputs: Mapping[str, Any]) -> GraphStep:
        axes, batch = decoder.axes_of(graph.model), self._lengths.batch
        leading = {dims[0]: batch for name, dims in axes.items() if name not in inputs and dims}
        known = {name: value for name, value in {**self._request.inputs, **inputs}.items() if name in axes}
        dims = {axis: size for axis, size in leading.items() if isinstance(axis, str)} | dict(self._request.dims)
        feeds = graph.case(known, dims, is_old=True)
        return GraphStep(graph, feeds, self._count(graph, feeds))

    @cached_property
    def prompt(self) -> Any:
        model = self._graphs.first.model
        logits = next(each for each in model.graph.outputs if model.names[each] == ports_of(self._graphs.first).logits)
        width = (model.axes(logits) or ["unknown"])[-1]
        config = self._graphs.first.settings.genai_config
        avoided = np.hstack([config.get(f"model.{name}_token_id", -1) for name in ("pad", "eos")]).tolist()
        return np.array(phases.prompt(self._lengths, width if isinstance(width, int) else None, avoided))

    @cached_property
    def _encoding(self) -> GraphStep | None:
        encoder = self._graphs.encoder
        if encoder is None:
            return None
        axes = decoder.axes_of(encoder.model)
        if "input_ids" not in axes:
            return self._step(encoder, {})
        shapes = dict.fromkeys(("attention_mask", "token_type_ids"), self.prompt.shape)
        return self._step(encoder, shapes | {"input_ids": self.prompt.tolist()})

    @cached_property
    def start(self) -> Any:
        """The decoder's first tokens. If an encoder reads the prompt, there is just one."""
        return self.prompt[:, :1] if self._encoding and "input_ids" in self._encoding.feeds.types else self.prompt

    @cached_property
    def _encoded(self) -> dict[str, Shape]:
        if self._encoding is None:
            return {}
        shape = _known_shape(self._encoding.counts.outputs[0], self._encoding.graph.name)
        return {ENCODED: shape, ENCODER_MASK: shape[:2]}

    def _empty_cache_shape(self, graph: OnnxSubject, name: str, axes: list[Axis]) -> Shape:
        attention, length_axis = decoder.attention_of(graph.model, name), decoder.length_axis(axes)
        window = attention.attr("local_window_size") if attention and attention.attr("sliding_window_cache") else 0
        known = self._head_sizes | dict(self._request.dims)
        batch_axis = next((index for index, axis in enumerate(axes) if isinstance(axis, str)), None)

        def size(index: int, axis: Axis) -> int:
            if isinstance(axis, int):
                return axis
            if index == length_axis:
                return int(window)
            if axis not in known and index != batch_axis:
                raise NnperfError(f"{graph.name} does not say how large {axis!r} is. Give it: dims={{{axis!r}: 64}}.")
            return known.get(axis, self._lengths.batch)

        return tuple(size(*each) for each in enumerate(axes))

    @cached_property
    def _head_sizes(self) -> dict[str, int]:
        return decoder.head_sizes(self._graphs.first.model, self._request.dims)

    @cached_property
    def prefill(self) -> list[GraphStep]:
        graph, ports = self._graphs.first, ports_of(self._graphs.first)
        axes = decoder.axes_of(graph.model)
        empty = {name: self._empty_cache_shape(graph, name, axes[name]) for name in ports.past.values()}
        last = self._step(graph, self._encoded | empty | ports.of_step(self.start, 0))
        return [self._encoding, last] if self._encoding else [last]

    def cache_after(self, step: GraphStep) -> dict[str, TensorInfo]:
        """The cache tensors after a step, by key. Outputs that no later step reads are left out."""
        outputs, present = {each.name: each for each in step.counts.outputs}, ports_of(step.graph).present
        is_first = step is self.prefill[-1]
        earlier = {} if is_first else self.cache_after(self.prefill[-1])
        return {
            key: outputs[present[key]] if is_first or (key in present and not is_cross_attention(key)) else earlier[key]
            for key in ports_of(self._graphs.later).past
        }

    def decode(self, step: int, buffer: int | None = None) -> GraphStep:
        """The decoding step with this number, counting from 1. `buffer` is the length of a fixed-size cache, if any."""
        graph, ports = self._graphs.later, ports_of(self._graphs.later)
        axes, cached = decoder.axes_of(graph.model), self.start.shape[1] + step - 1
        tokens = np.resize(self.start, (self._lengths.batch, cached + 1))
        cache = {key: list(_known_shape(each, graph.name)) for key, each in self.cache_after(self.prefill[-1]).items()}
        growing = {key: decoder.length_axis(axes[ports.past[key]]) for key in cache if not is_cross_attention(key)}

        def run(length_of: Callable[[str, int], int]) -> GraphStep:
            for key, axis in growing.items():
                if axis is not None:
                    cache[key][axis] = length_of(key, axis)
            shapes = {ports.past[key]: tuple(shape) for key, shape in cache.items()}
            return self._step(graph, self._encoded | shapes | ports.of_step(tokens, cached if cache else 0))

        truncated = {key: cache[key][axis] for key, axis in growing.items() if axis is not None}
        truncated = {key: length for key, length in truncated.items() if length != self.start.shape[1]}
        found = run(lambda key, axis: truncated.get(key, buffer or cached))
        after = {key: _known_shape(each, graph.name) for key, each in self.cache_after(found).items()}
        if any(axis is not None and after[key][axis] < cache[key][axis] for key, axis in growing.items()):
            return run(lambda key, axis: min(after[key][axis], cache[key][axis]))  # The graph keeps only a window.
        return found

    def cache_bytes(self, step: GraphStep, reserved_tokens: int = 0) -> int:
        """The size of the cache after a step. A tensor that grows with the tokens has room for `reserved_tokens`."""
        graph, bits = self._graphs.later, 0
        axes, past = decoder.axes_of(graph.model), ports_of(graph).past
        for key, tensor in self.cache_after(step).items():
            shape, own = list(_known_shape(tensor, graph.name)), axes[past[key]]
            axis = decoder.length_axis(own) if reserved_tokens else None
            if axis is not None and not self._empty_cache_shape(graph, past[key], own)[axis]:  # It is no window.
                shape[axis] = max(shape[axis], reserved_tokens)
            bits += math.prod(shape) * bits_of(tensor.dtype)
        return bits // 8

    def counts(self, steps: Sequence[GraphStep], name: str) -> Result:
        """The counts of one phase, whose outputs are the logits and the cache."""
        labels = ("encoder", "decoder")[-len(steps) :]
        joined = phases.in_turn({label: step.counts for label, step in zip(labels, steps, strict=True)})
        cache, logits = self.cache_after(steps[-1]).values(), ports_of(steps[-1].graph).logits
        first = self.prefill[0]
        own = {*ROLES, ENCODER_MASK, ENCODED, *ports_of(self._graphs.first).past.values()}
        return replace(
            joined,
            model=name,
            inputs=(*self._request.infos, *(each for each in first.feeds.infos if each.name not in own)),
            outputs=(*(each for each in joined.outputs if each.name == logits), *cache),
            kv_cache_bytes=self.cache_bytes(steps[-1], genai.reserved_tokens(first.graph.settings.genai_config)),
        )


def _known_shape(tensor: TensorInfo, name: str) -> Shape:
    if tensor.shape is None:
        raise NnperfError(
            f"The shape of {tensor.name} in {name} cannot be worked out. Check that the model takes so many tokens, "
            "and that `nnperf profile` counts all its ops."
        )
    return tensor.shape
