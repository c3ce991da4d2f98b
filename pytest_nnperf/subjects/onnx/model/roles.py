"""What each op does with each of its inputs. Positions come from the ONNX and onnxruntime op specifications."""

from __future__ import annotations

from collections.abc import Set

from .graph import Model, Node


def _slots(**groups: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """A table of input positions by op type. Each keyword is a list of op types, joined by underscores."""
    return {op_type: slots for names, slots in groups.items() for op_type in names.split("_")}


SHAPING = _slots(
    Reshape_Expand_Squeeze_Unsqueeze_Split_TopK_Upsample_CenterCropPad_AffineGrid_ExpandDims=(1,),
    ReduceL1_ReduceL2_ReduceLogSum_ReduceLogSumExp_ReduceMax_ReduceMean=(1,),
    ReduceMin_ReduceProd_ReduceSum_ReduceSumSquare=(1,),
    SplitToSequence_SequenceAt_SequenceErase_Compress_OneHot_Unpack=(1,),
    ConstantOfShape_HannWindow_HammingWindow_BlackmanWindow_If_NonZero=(0,),
    MaxUnpool_SequenceInsert_ConvTransposeWithDynamicPads_MatMulFpQ4=(2,),
    Tile_DFT_Col2Im_RelativePositionBias=(1, 2),
    Loop_MelWeightMatrix=(0, 1),
    Pad_STFT=(1, 3),
    Range=(0, 1, 2),
    Resize=(1, 2, 3),
    Slice_DynamicSlice=(1, 2, 3, 4),
    CropAndResize=(3,),
    GroupQueryAttention_Attention_DecoderMaskedSelfAttention=(6,),
    DecoderMaskedMultiHeadAttention_SparseAttention=(7,),
    MultiHeadAttention=(8,),
    PagedAttention=(5, 6),
)
"""Inputs whose values decide a shape, a branch or a loop's trip count."""

SETTINGS = _slots(
    Pow_CastLike=(1,),
    Clip_Dropout=(1, 2),
    Pad_OneHot=(2,),
    NonMaxSuppression=(2, 3, 4),
    MelWeightMatrix=(2, 3, 4),
)
"""Inputs that configure an op, as an attribute would."""

SCALES = _slots(
    QuantizeLinear_DequantizeLinear_QLinearReduceMean=(1, 2),
    QLinearConv_QLinearMatMul_QLinearAdd_QLinearMul=(1, 2, 4, 5, 6, 7),
    QLinearSigmoid_QLinearLeakyRelu_QLinearSoftmax_QLinearAveragePool_QLinearGlobalAveragePool=(1, 2, 3, 4),
    MatMulInteger_ConvInteger_DynamicQuantizeMatMul_GatherBlockQuantized=(2, 3),
    MatMulIntegerToFloat=(2, 3, 4, 5),
    MatMulNBits_MatMulBlockQuantizedFp4Weight=(2, 3, 4),
    MatMulBnb4_MatMulPacked=(2,),
    MatMulBlockQuantizedFp8Weight=(2, 3),
    MatMulNBitsMlp_MatMulNBitsQkv=(4, 7, 10),
    QGemm=(1, 2, 4, 5, 7, 8),
    QAttention=(3, 4, 6, 7),
    QLinearWhere=(2, 3, 5, 6, 7, 8),
    QLinearConcat=tuple(slot for slot in range(300) if slot % 3 != 2),
    DynamicQuantizeLSTM=(8, 9, 10, 11),
    QEmbedLayerNormalization=tuple(range(8, 18)),
    QMoE=(3, 6, 9, 11, 12, 13),
)
"""Quantisation scales and zero points."""

LEARNED = _slots(
    Conv_ConvTranspose_FusedConv_NhwcConv_NhwcFusedConv=(1, 2),
    InstanceNormalization_LayerNormalization_GroupNormalization=(1, 2),
    Gemm_FusedGemm=(0, 1, 2),
    MatMul_FusedMatMul_MatMulInteger_ConvInteger=(0, 1),
    PRelu_RMSNormalization=(1,),
    BatchNormalization=(1, 2, 3, 4),
    LSTM_GRU_RNN=(1, 2, 3, 7),
    DequantizeLinear=(0,),
    QLinearConv=(3, 8),
    QGemm=(3, 6),
)
"""Inputs that take a weight or a bias, whatever its type and size."""

INDEXING = _slots(
    Gather_GatherElements_GatherND_GatherBlockQuantized_GatherPacked_Scatter_ScatterElements_ScatterND_MaxUnpool=(1,),
    NegativeLogLikelihoodLoss_SoftmaxCrossEntropyLoss_SequenceAt_ArrayFeatureExtractor=(1,),
    EmbedLayerNormalization_QEmbedLayerNormalization=(0, 1),
    OneHot=(0,),
    RoiAlign_TensorScatter=(2,),
)
"""Inputs that must be valid positions in another tensor."""

MASKING = _slots(
    Where_Not=(0,),
    And_Or_Xor=(0, 1),
    Attention_DecoderMaskedSelfAttention=(3,),
    MultiHeadAttention=(4,),
)
"""Inputs that mask the elements of another tensor."""

EXPERT_WEIGHTS = _slots(MoE=(2, 4, 6), QMoE=(2, 5, 8))
"""The weights of the experts' layers: fc1, fc2 and fc3."""

LOOKING_UP = frozenset({"Gather", "GatherElements", "GatherND", "ArrayFeatureExtractor"})
"""Ops that pick entries of their first input."""
REARRANGING = frozenset({"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand"})
"""Ops that pass on the values of their first input."""
SHAPE_ONLY_OPS = frozenset({"Shape", "Size"})
"""Ops that read the shape of their input and not its values."""
GENERATING = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
"""Ops that run a subgraph once for each token."""
WITH_VOCABULARIES = (
    "LabelEncoder", "CategoryMapper", "DictVectorizer", "OneHotEncoder", "ZipMap", "Imputer", "TfIdfVectorizer",
    "StringNormalizer",
)  # fmt: skip
"""Ops whose attributes come from the training data, however short they are."""
WITH_SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap", *GENERATING)
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)


def expert_bits(node: Node, slot: int) -> int:
    """The bits per weight of a QMoE layer. For a MoE it is 8, so that `elements * 8 // bits` counts the weights."""
    if node.op_type != "QMoE":
        return 8
    layer = EXPERT_WEIGHTS["QMoE"].index(slot) + 1
    return int(node.attr(f"fc{layer}_expert_weight_bits") or node.attr("expert_weight_bits") or 4)


def uses(model: Model, tensor: int, through: Set[str] = REARRANGING) -> list[tuple[Node, int]]:
    """The nodes and input positions that a tensor's values reach, following the ops in `through`."""
    found, pending = [], [tensor]
    while pending:
        for node, slot in model.consumers.get(pending.pop(), ()):
            if slot == 0 and node.op_type in through and node.outputs and node.outputs[0] in model.consumers:
                pending.append(node.outputs[0])
            else:
                found.append((node, slot))
    return found


def stored_source(model: Model, tensor: int, through: Set[str] = REARRANGING) -> int | None:
    """The stored tensor that this one comes from through the ops in `through` and DequantizeLinear, if any."""
    while (node := model.producers.get(tensor)) and (node.op_type in through or node.op_type == "DequantizeLinear"):
        tensor = node.inputs[0]
    return tensor if tensor in model.stored else None


def shaping_tensors(model: Model) -> set[int]:
    """Every tensor whose values affect a shape, a branch or a loop's trip count."""
    sources: dict[int, list[int]] = {}
    pending = []
    for node in model.nodes:
        pending += [node.inputs[slot] for slot in SHAPING.get(node.op_type, ()) if slot < len(node.inputs)]
        for graph in node.graphs.values():
            loop = node.op_type == "Loop"
            results = graph.outputs[1:] if loop else graph.outputs  # A loop's body returns its condition first.
            for outer, inner in zip(node.outputs, results, strict=False):
                sources.setdefault(outer, []).append(inner)
            if loop:
                pending += graph.outputs[:1]
                for inner, *origins in zip(graph.inputs[1:], node.inputs[1:], graph.outputs, strict=False):
                    sources[inner] = origins
    found: set[int] = set()
    while pending:
        tensor = pending.pop()
        if tensor and tensor not in found:
            found.add(tensor)
            producer = model.producers.get(tensor)
            if tensor in sources:
                pending += sources[tensor]
            elif producer and producer.op_type not in SHAPE_ONLY_OPS:
                pending += producer.inputs
    return found


def input_dependent(model: Model) -> set[int]:
    """Every tensor whose values, and not just whose shape, may follow from the values fed to the model."""
    found = set(model.required_inputs)
    for node in model.nodes:
        if node.graphs or node.op_type in RANDOM:
            found.update(node.outputs, *(graph.inputs for graph in node.graphs.values()))
        elif node.op_type not in SHAPE_ONLY_OPS and not found.isdisjoint(node.reads):
            found.update(node.outputs)
    return found
