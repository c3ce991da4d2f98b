"""What each input and output of a decoder is for, and the small inputs of one step. A worker needs no onnx for this."""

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
    """What a past input and its present output have in common."""
    found = _CACHE.fullmatch(name)
    return found[2] if found and found[1] == tense and name not in ROLES else None


def is_of_the_encoder(key: str) -> bool:
    """These keys and values are computed in prefill, and never grow."""
    return "encoder" in key or "cross" in key


@dataclass(frozen=True)
class Ports:
    driven: dict[str, tuple[str, list[int | None]]]
    """The numpy type and the declared shape of each input that follows from the tokens."""
    past: dict[str, str]
    present: dict[str, str]
    """These two give names by the cache's keys."""
    logits: str

    def of_step(self, tokens: Any, past: int) -> dict[str, Any]:
        """`tokens` are all so far, of which the cache holds `past`."""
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
