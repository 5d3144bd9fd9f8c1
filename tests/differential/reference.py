"""The arbiter: `onnx.reference` node by node, and how far rounding could move its answer.

A correct implementation gives the exact result for slightly different operands, slightly changed. So the graph is
run again with noise of that size around each node that may round otherwise. How far an output then moves is its
tolerance: none at all if every step is exact, and any if it sits on a discontinuity.
"""

import math

import ml_dtypes
import numpy as np
from differential.data import HALVES, is_float
from differential.growing import OPSET
from differential.meanings import MEANINGS, Undefined
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

# These give the same bits in every implementation, given the same operands.
_MOVING = """Abs ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor And Or Xor Not Compress Concat
    ConcatFromSequence ConstantOfShape DepthToSpace Equal Expand Flatten Floor Ceil Round Gather GatherElements GatherND
    Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual MatMulInteger Neg NonZero Pad Range Reshape SequenceAt
    SequenceConstruct SequenceErase SequenceInsert Shape Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu
    CenterCropPad ConvInteger OneHot ReverseSequence
    Unsqueeze Where"""
# So do these, but for the sign of a zero.
_CHOOSING = "Clip GlobalMaxPool Max MaxPool Min ReduceMax ReduceMin Relu Sign ThresholdedRelu"
# These round once, so they are exact only on exact operands, and not in half precision, which may be computed wider.
_ROUNDING = "Add Cast DequantizeLinear Div LeakyRelu Mod Mul PRelu Reciprocal Sqrt Sub"
MOVING, CHOOSING, ROUNDING = (set(names.split()) for names in (_MOVING, _CHOOSING, _ROUNDING))
# The errors of these are relative to their largest result: in Winograd's patch, or in a tail that is flushed.
_BLURRING = {"Attention", "Conv", "Gelu", "GRU", "LSTM", "RNN"}
_UNITS_OF_NOISE = 2
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
# By docs/accuracy.md, how far a factor may move: relative to the norm of its block, and to the block's largest term.
_STEPS = {"high": (1 / 65400, 0), "medium": (1 / 65400, 1 / 254)}
_LONGEST_BLOCK = 512


def _most_terms(op, x, *others):
    """Roughly the length of the longest sum."""
    if op in ("MatMul", "Gemm", "CumSum", "Softmax", "LogSoftmax", "Attention", "GRU", "LSTM", "RNN"):
        return max(x.shape)
    if op.startswith("Conv"):
        return math.prod(others[0].shape[1:])
    return x.size if op.startswith(("Reduce", "Global", "Einsum")) or op.endswith("Normalization") else 1


def _has_integer_zero(x):
    return not is_float(x.dtype) and not x.all()


class Reference:
    def __init__(self, model, precision="highest"):
        self._graph, self._evaluators, self._precision = model.graph, {}, precision

    def values(self, feeds, trial=None):
        """Those of the main graph, by name. Trials come in pairs, with opposite noise."""
        self._trial, self._rng, self._inexact = trial, np.random.default_rng((trial or 0) // 2), set()
        self._from_shapes = set()
        with np.errstate(all="ignore"):
            return self._run(self._graph, dict(feeds))

    def outputs(self, feeds, trial=None):
        values = self.values(feeds, trial)
        return [values[x.name] for x in self._graph.output]

    def _run(self, graph, values):
        values |= {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        for node in graph.node:
            operands = [values[name] if name else None for name in node.input]
            attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
            attributes = {name: x.decode() if isinstance(x, bytes) else x for name, x in attributes.items()}
            if node.op_type in ("If", "Loop", "Scan"):
                self._inexact.update(node.output)
                results = getattr(self, f"_{node.op_type.lower()}")(values, *operands, **attributes)
            else:
                results = self._node(node, operands, attributes)
            values.update(zip(node.output, results, strict=False))
        return values

    def _call(self, graph, outer, *arguments):
        self._inexact.update(x.name for x in graph.input)
        values = self._run(graph, outer | dict(zip((x.name for x in graph.input), arguments, strict=True)))
        return [values[x.name] for x in graph.output]

    def _if(self, values, condition, *, then_branch, else_branch):
        return self._call(then_branch if condition.item() else else_branch, values)

    def _loop(self, values, limit, going, *state, body):
        history = []
        while len(history) < limit and going:
            going, *results = self._call(body, values, np.array(len(history)), going, *state)
            state = results[: len(state)]
            history.append(results[len(state) :])
        return [*state, *map(np.stack, zip(*history, strict=True))]

    def _scan(self, values, state, x, *, body, scan_input_axes, scan_input_directions, scan_output_directions, **_):
        (axis,), history = scan_input_axes, []
        for item in np.moveaxis(x, axis, 0)[:: -1 if scan_input_directions[0] else 1]:
            state, result = self._call(body, values, state, np.asarray(item))
            history.append(result)
        return [state, np.stack(history[:: -1 if scan_output_directions[0] else 1], axis)]

    def _node(self, node, operands, attributes):
        op, is_tainted = node.op_type, not self._inexact.isdisjoint(node.input)
        if is_tainted:
            self._inexact.update(node.output)
        if op == "Shape" or not self._from_shapes.isdisjoint(node.input):
            self._from_shapes.update(node.output)
        # docs/accuracy.md leaves this open: n / n may have been cancelled.
        if op in ("Div", "Mod") and node.input[1] in self._from_shapes and _has_integer_zero(operands[1]):
            raise Undefined
        if op in MOVING or not (is_float(operands[0].dtype) or op in ROUNDING):
            return self._apply(node, operands, attributes)
        if op in CHOOSING or op in ROUNDING:
            (result,) = self._apply(node, operands, attributes)
            if op in CHOOSING:
                return [self._with_any_zero(result)]
            if is_tainted or (result.dtype in HALVES and op != "Cast"):
                self._inexact.update(node.output)
                return [self._noisy(result, result.dtype)]
            return [self._with_any_zero(result) if op == "Mod" else result]

        self._inexact.update(node.output)
        dtype = operands[0].dtype
        # What overflows on the way in float32 shows as a difference between the trials.
        working = np.float32 if dtype != np.float64 and (self._trial or 0) % 4 > 1 else np.float64
        terms = _most_terms(op, *operands)
        noisy = [self._noisy(x, dtype, working, terms) if x is not None and x.dtype == dtype else x for x in operands]
        if op == "Pow" and node.input[1] not in self._inexact:  # With noise in it, a negative base would give NaN.
            noisy[1] = operands[1].astype(noisy[1].dtype)
        if op in _PRODUCTS and self._precision != "highest":
            noisy = [self._rounded_as_a_factor(x) for x in noisy]
        results, blur = self._apply(node, noisy, attributes), op in _BLURRING
        # Gelu's bound in docs/accuracy.md counts no unit as less than that of 1.
        return [self._noisy(x, dtype, None, terms, blur, least=op == "Gelu") for x in results]

    def _rounded_as_a_factor(self, x):
        if x is None or not is_float(x.dtype) or self._trial is None:
            return x
        sizes = np.abs(x.astype(np.float64))
        largest = np.sort(sizes[np.isfinite(sizes)])[-_LONGEST_BLOCK:]
        of_norm, of_largest = _STEPS[self._precision]
        step = of_norm * np.linalg.norm(largest) + of_largest * largest.max(initial=0)
        # An infinity may become a NaN.
        moved = np.where(np.isinf(x) & (self._trial % 4 == 3), np.nan, x + step * self._signs(x.shape))
        return moved.astype(x.dtype)

    def _apply(self, node, operands, attributes):
        if node.op_type in MEANINGS:
            results = MEANINGS[node.op_type](*operands, **attributes)
            results = results if isinstance(results, list) else [results]
        else:
            if (key := node.output[0]) not in self._evaluators:
                names = [f"operand{n}" if name else "" for n, name in enumerate(node.input)]
                alone = helper.make_node(node.op_type, names, node.output, **attributes)
                self._evaluators[key] = ReferenceEvaluator(alone, opsets={"": OPSET})
            results = self._evaluators[key].run(None, {f"operand{n}": x for n, x in enumerate(operands)})
            if node.op_type.startswith(("Reduce", "CumSum")):  # NumPy widens sums of integers.
                results = [x.astype(operands[0].dtype) for x in results]
        return [x if isinstance(x, list) else np.asarray(x) for x in results]

    def _signs(self, shape):
        return self._rng.uniform(-1, 1, shape) * (-1) ** self._trial

    def _with_any_zero(self, x):
        if self._trial is None or not is_float(x.dtype):
            return x
        return np.where((x == 0) & (self._signs(x.shape) < 0), -x, x)

    def _noisy(self, x, precision, dtype=None, terms=1, blur=0, least=0):
        """In `dtype`, or else in `precision`."""
        if not is_float(x.dtype):
            return x
        wide = x.astype(np.float64)
        if self._trial is not None:
            info, is_half = ml_dtypes.finfo(precision), precision in HALVES
            size = abs(wide) + blur * np.abs(wide).max(initial=least, where=np.isfinite(wide))
            units = 1 if is_half else _UNITS_OF_NOISE * (1 + math.sqrt(terms) / 4)
            floor = float(info.smallest_subnormal if precision == np.float16 else info.smallest_normal)
            noise = self._signs(x.shape) * (size * (float(info.eps) * units) + floor)
            wide = np.where(np.isfinite(wide), wide + noise, wide)
            if is_half and dtype is None and self._trial % 2:  # It may have stayed finite in a wider type.
                wide = wide.clip(-float(info.max), float(info.max))
        return np.asarray(wide).astype(dtype or precision)
