"""A function in plain Python."""

import re
import time  # noqa: F401  An edit may sleep.
from collections import Counter
from itertools import pairwise

WORDS = [f"{stem}{ending}" for stem in ("cat", "run", "quick", "token", "model") for ending in ("", "s", "ing", "ed")]
TEXT = " ".join(WORDS[index * index % len(WORDS)] for index in range(6000))


def split(text):
    return [word.lower() for word in re.findall(r"\w+", text)]


def stem(words):
    # edit
    return [word.removesuffix("ing").removesuffix("ed").rstrip("s") for word in words]


def build():
    def count_pairs(text):
        stems = stem(split(text))
        return Counter(pairwise(stems)).most_common(3)

    return count_pairs, (TEXT,), None
