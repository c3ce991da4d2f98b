"""The roles of a decoder's inputs and outputs, and the inputs of one step. Workers use this without onnx."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

TOKENS, MASK = "tokens", "mask"
ROLES = {
    **dict.fromkeys(("input_ids", "decoder_input_ids"), TOKENS),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask"), MASK),
    **dict.fromkeys(("position_ids", "cache_position"), "positions"),
    **dict.fromkeys(("num_logits_to_keep", "logits_to_keep"), "one"),
    **dict.fromkeys(("total_sequence_length", "current_sequence_length", "total_seq_len"), "total"),
    "past_sequence_length": "past",
    "seqlens_k": "last",
    "token_type_ids": "zeros",
    "use_cache_branch": "has_past",
}
_CACHE = re.compile(r"(past|present)(?:_key_values?)?[._]?(.*)")


def cache_key(name: str, tense: str) -> str | None:
    """The part of the name that a past input shares with its present output. None if it is not a cache tensor."""
    found = _CACHE.fullmatch(name)
    return found[2] if found and found[1] == tense and name not in ROLES else None


def is_cross_attention(key: str) -> bool:
    """Whether a cache entry is for cross-attention. Those are computed in prefill and never grow."""
    return "encoder" in key or "cross" in key


@dataclass(frozen=True)
class Ports:
    driven: dict[str, tuple[str, list[int | None]]]
    """The numpy type and the declared shape of each input that follows from the tokens."""
    past: dict[str, str]
    present: dict[str, str]
    """`past` maps each cache key to an input's name, and `present` maps it to an output's name."""
    logits: str

    def of_step(self, tokens: Any, past: int) -> dict[str, Any]:
        """The non-cache inputs of one step. `tokens` is the sequence so far, of which `past` are cached."""
        batch, total = tokens.shape
        new = tokens[:, past:]
        scalars = {"one": 1, "total": total, "past": past, "last": total - 1, "has_past": past > 0}
        arrays = {}
        for name, (dtype, declared) in self.driven.items():
            role = ROLES[name]
            if role in scalars:
                array = np.full([size or batch for size in declared], scalars[role])
            elif role == "positions":
                array = np.broadcast_to(
                    np.arange(past, total), [*(each or batch for each in declared[:-1]), total - past]
                )
            else:
                array = np.ones_like(tokens) if role == MASK else new if role == TOKENS else np.zeros_like(new)
            arrays[name] = array.astype(dtype, order="C")
        return arrays
