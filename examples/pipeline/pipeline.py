"""A small sentence embedder: a tokenizer in Python, a transformer in torch, and pooling."""

import re
import zlib

import torch
from torch import nn

VOCABULARY, WIDTH = 4096, 128
encoder = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True))


def tokenize(text):
    return [zlib.crc32(word.encode()) % VOCABULARY for word in re.findall(r"\w+", text.lower())]


def encode(texts):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(tokenize(text)) for text in texts], batch_first=True)
    return encoder(tokens).mean(1)


@torch.inference_mode()
def embed(texts):
    encoder.eval()
    return nn.functional.normalize(encode(texts))
