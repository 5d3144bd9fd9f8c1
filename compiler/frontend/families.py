"""Imports only the files of `ops/` that a model needs, since all of them would add a fifth to a small compilation."""

from __future__ import annotations

import functools
import pkgutil
from importlib import import_module

from ...runtime.forking import holding_forks
from . import ops

# What each file defines for numbers, in ONNX's own domain from this opset on. For anything else, all are imported.
FIRST_OPSET = 7
OPERATORS: dict[str, str] = {
    "activations": (
        "Celu Elu GeGLU Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu Shrink Sigmoid Softplus Softsign "
        "SwiGLU Swish ThresholdedRelu"
    ),
    "arithmetic": (
        "Abs Add And Atan BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Clip Cos Div Equal Erf Exp Expm1 "
        "Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Log1p Max Mean Min Mul Neg Not Or Pow "
        "Reciprocal Round Sign Sin Sqrt Sub Sum Tanh Where Xor"
    ),
    "attention": "Attention",
    "blocks": "DepthToSpace EyeLike OneHot ReverseSequence SpaceToDepth Trilu",
    "casts": "BitCast Cast CastLike Identity",
    "constants": "Constant ConstantOfShape Range",
    "contrib_attention": "Attention MultiHeadAttention QAttention",
    "contrib_layers": (
        "BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul GatedAdd "
        "GatedRMSNorm Gelu GemmFastGelu QEmbedLayerNormalization QuickGelu SimplifiedLayerNormalization "
        "SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul"
    ),
    "contrib_quantized": (
        "DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulIntegerToFloat NhwcMaxPool QGemm QLinearAdd "
        "QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul "
        "QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere"
    ),
    "control": "If Loop Scan",
    "convolutions": "CausalConvWithState Conv",
    "einsum": "Einsum",
    "elimination": "Det Inverse",
    "encoders": "CastMap CategoryMapper DictVectorizer LabelEncoder OneHotEncoder ZipMap",
    "experts": "GroupedMatMul",
    "features": "ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer Normalizer Scaler",
    "forerunners": (
        "Affine ConvTransposeWithDynamicPads Crop DynamicSlice ExpandDims GatherND GridSample ImageScaler Pad "
        "ParametricSoftplus Range Scale ScaledTanh Trilu UnfoldTensor Unique"
    ),
    "gathers": "Compress Gather GatherElements GatherND NonZero",
    "gguf": "DequantizePacked",
    "grouped_attention": "GroupQueryAttention",
    "hashing": "MurmurHash3",
    "integer_products": "ConvInteger MatMulInteger QLinearConv QLinearMatMul",
    "linear": "CDist Gemm MatMul MatMulInteger16",
    "linear_attention": "LinearAttention LinearAttentionGate",
    "linear_models": "LinearClassifier LinearRegressor SVMClassifier SVMRegressor",
    "losses": "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    "mixtures": "MoE QMoE",
    "ngrams": "TfIdfVectorizer",
    "normalization": (
        "BatchNormalization GroupNormalization Hardmax InstanceNormalization LRN LayerNormalization LogSoftmax "
        "LpNormalization MeanVarianceNormalization RMSNormalization Softmax"
    ),
    "packed_weights": "GatherBlockQuantized MatMulBnb4 MatMulNBits",
    "padding": "CenterCropPad Pad",
    "pooling": "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool",
    "quantization": "DequantizeLinear DynamicQuantizeLinear QuantizeLinear",
    "random": "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "recurrent": "GRU LSTM RNN",
    "reductions": (
        "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare"
    ),
    "regions": "MaxRoiPool RoiAlign",
    "remainders": "Mod",
    "requirements": "Require",
    "reshaping": "Reshape",
    "resize": "Resize Upsample",
    "rotary": "MRotaryEmbedding RotaryEmbedding",
    "sampling": "AffineGrid CropAndResize DeformConv GridSample",
    "scans": "CumProd CumSum LogCumSumExp",
    "scatters": "Scatter ScatterElements ScatterND TensorScatter",
    "sequences": (
        "ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty "
        "SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence"
    ),
    "shapes": "Concat Expand Flatten Shape Size Slice Split Squeeze Tile Transpose Unsqueeze",
    "signals": "BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT",
    "sorting": "TopK Unique",
    "strings": "RegexFullMatch StringConcat StringNormalizer",
    "suppression": "NonMaxSuppression",
    "time_warping": "DynamicTimeWarping",
    "tokens": "StringSplit Tokenizer",
    "training": "Adagrad Adam Gradient Momentum",
    "transposed": "Col2Im ConvTranspose MaxUnpool",
    "trees": "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
    "trigonometry": "Acos Acosh Asin Asinh Atanh Cosh Sinh Tan",
}  # fmt: skip


def import_for(domain: str, name: str, opset: int, has_strings: bool) -> None:
    is_listed = not has_strings and (domain != "" or opset >= FIRST_OPSET)
    if not (is_listed and _import_listed(name)):
        import_all()


@functools.cache
def _import_listed(name: str) -> bool:
    families = [family for family, names in OPERATORS.items() if name in names.split()]
    for family in families:
        _import(family)
    return bool(families)


@functools.cache
def import_all() -> None:
    for family in pkgutil.iter_modules(ops.__path__):
        _import(family.name)


def _import(family: str) -> None:
    with holding_forks():
        import_module(f".{family}", ops.__name__)
