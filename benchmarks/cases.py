"""The pull requests. None says whether it is worse: that is for the truth to measure."""

from typing import NamedTuple

from benchmarks import variants

TITLES = {"minilm": "MiniLM", "resnet": "ResNet-50", "dinov2": "DINOv2-small", "whisper": "Whisper-tiny's encoder"}


class Side:
    """A model file, by the name of its variant, and the keyword arguments that the test gives to `nnperf`."""

    def __init__(self, variant, **settings):
        self.variant, self.settings = variant, settings


class PullRequest(NamedTuple):
    title: str
    old: Side
    new: Side
    calls: int = 6  # The fewest timed calls of each side in a round of the truth.

    @property
    def model(self):
        return TITLES[variants.family(self.old.variant)]


_PUBLISHED, _EAGER = Side("minilm.published"), Side("minilm.eager")
_RESNET, _DINOV2, _WHISPER = Side("resnet.base"), Side("dinov2.eager"), Side("whisper.base")
_UNOPTIMISED = Side("resnet.base", optimization="none")

PULL_REQUESTS = {
    "minilm-retrain": PullRequest("Retrain", _PUBLISHED, Side("minilm.retrained")),
    "minilm-int8": PullRequest("Take the published int8 model", _PUBLISHED, Side("minilm.published_int8")),
    "minilm-fp16": PullRequest("Convert to fp16", _PUBLISHED, Side("minilm.fp16")),
    "minilm-optimiser": PullRequest("Run onnxruntime's transformer optimiser", _PUBLISHED, Side("minilm.optimised")),
    "minilm-sdpa": PullRequest("Eager attention to SDPA", _EAGER, Side("minilm.sdpa")),
    "minilm-exporter": PullRequest("Re-export with the other exporter", _EAGER, Side("minilm.dynamo")),
    "minilm-opset": PullRequest("Opset 14 to 17", Side("minilm.opset14"), _EAGER),
    "minilm-relu": PullRequest("GELU to ReLU", _EAGER, Side("minilm.relu")),
    "minilm-table": PullRequest("Expand a small weight into a table", _PUBLISHED, Side("minilm.table")),
    "minilm-rare": PullRequest("Much more work in one call of twenty", _PUBLISHED, Side("minilm.rare"), calls=60),
    "minilm-nan": PullRequest("All weights NaN", _PUBLISHED, Side("minilm.nan")),
    "minilm-output": PullRequest("Add a head as a second output", _PUBLISHED, Side("minilm.tagger")),
    "minilm-hidden-head": PullRequest(
        "Main head 4 times as wide, another output dropped",
        Side("minilm.heads"),
        Side("minilm.wide_head", outputs=["main"]),
    ),
    "resnet-retrain": PullRequest("Retrain", _RESNET, Side("resnet.retrained")),
    "resnet-qdq": PullRequest("Quantise to QDQ int8", _RESNET, Side("resnet.qdq")),
    "resnet-exporter": PullRequest("Re-export with the other exporter", _RESNET, Side("resnet.dynamo")),
    "resnet-unoptimised": PullRequest('`optimization` from "all" to "none"', _RESNET, _UNOPTIMISED),
    "resnet-optimised": PullRequest('`optimization` from "none" to "all"', _UNOPTIMISED, _RESNET),
    "resnet-silu": PullRequest("ReLU to SiLU", _RESNET, Side("resnet.silu")),
    "resnet-cancelling": PullRequest("Stray transposes that cancel", _RESNET, Side("resnet.cancelling")),
    "resnet-transposes": PullRequest("Stray transposes around convolutions", _RESNET, Side("resnet.transposed")),
    "resnet-small-head": PullRequest("New head: 1,000 classes to 10", _RESNET, Side("resnet.classes10")),
    "resnet-large-head": PullRequest("New head: 1,000 classes to 5,000", _RESNET, Side("resnet.classes5000")),
    "dinov2-sdpa": PullRequest("Eager attention to SDPA", _DINOV2, Side("dinov2.sdpa")),
    "dinov2-exporter": PullRequest("Re-export with the other exporter", _DINOV2, Side("dinov2.dynamo")),
    "whisper-opset": PullRequest("Opset 17 to 20", _WHISPER, Side("whisper.opset20")),
    "whisper-int8": PullRequest("Quantise MatMuls to dynamic int8", _WHISPER, Side("whisper.int8")),
}
