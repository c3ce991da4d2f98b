"""Sentence embeddings from all-MiniLM-L6-v2 on onnxruntime, behind FastAPI."""

import itertools
import random
import threading
import time  # noqa: F401  An edit sleeps.

import numpy as np
import onnxruntime
from fastapi import FastAPI
from tokenizers import Tokenizer

THREADS = 1
LOCK, COUNTER = threading.Lock(), itertools.count()
WORDS = "the cat sat on a warm mat while rain fell over quiet streets and people hurried home".split()  # noqa: SIM905
draw = random.Random(0)
TEXTS = [" ".join(draw.choices(WORDS, k=min(int(draw.lognormvariate(2, 0.7)) + 1, 46))) for _ in range(60)]
tokenizer = Tokenizer.from_file("weights/tokenizer.json")
tokenizer.no_padding()


def feeds_of(text):
    tokens = tokenizer.encode(text)
    fields = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    return {name: np.array([values]) for name, values in fields.items()}


def open_session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession("weights/model.onnx", options)


def build():
    app, session = FastAPI(), open_session()

    @app.get("/embed")
    def embed(text: str):
        feeds = feeds_of(text)
        if True:  # edit
            hidden = session.run(None, feeds)[0]
        return hidden[0].mean(0)[:8].tolist()

    return app
