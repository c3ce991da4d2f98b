"""Sentence embeddings: the published all-MiniLM-L6-v2 on onnxruntime, with its tokenizer and pooling in torch."""

import time  # noqa: F401  An edit may sleep.

import onnxruntime
import torch
from tokenizers import Tokenizer


def pool(hidden, mask):
    # edit
    weights = torch.from_numpy(mask).unsqueeze(-1)
    return torch.nn.functional.normalize((torch.from_numpy(hidden) * weights).sum(1) / weights.sum(1))


def build():
    tokenizer, options = Tokenizer.from_file("weights/tokenizer.json"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("weights/model.onnx", options)

    def embed(text):
        tokens = tokenizer.encode(text)
        length = sum(tokens.attention_mask)
        fields = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        feeds = {name: torch.tensor([values[:length]]).numpy() for name, values in fields.items()}
        return pool(session.run(None, feeds)[0], feeds["attention_mask"])

    return embed, ("A cat sat on the mat.",), None
