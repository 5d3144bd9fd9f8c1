"""Reverse-mode differentiation. A primitive says what one element or term is, so one rule serves them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..ir import arithmetic as a
from ..ir import tensors as t
from ..ir.builder import refusal
from ..ir.dims import Index
from ..ir.dtypes import FLOATS, DType
from ..ir.graph import Node, Value
from ..ir.indexing import flatten
from ..ir.primitives import Elements, Mapping, Reduction
from ..ir.scalars import Expr, const
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .tracing import routine

# From the result and the arguments: the derivative by each argument.
_SLOPES: dict[str, Callable[..., tuple[Expr | float, ...]]] = {
    "cast": lambda y, x: (1,),
    "add": lambda y, p, q: (1, 1),
    "sub": lambda y, p, q: (1, -1),
    "mul": lambda y, p, q: (q, p),
    "div": lambda y, p, q: (1 / q, -y / q),
    "fma": lambda y, p, q, r: (q, p, 1),
    "neg": lambda y, x: (-1,),
    "abs": lambda y, x: (a.where(a.equal(x, 0), x, x / y),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (x + 1),),
    "tanh": lambda y, x: (1 - y * y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * a.exp(-x * x),),
    "sin": lambda y, x: (a.cos(x),),
    "cos": lambda y, x: (-a.sin(x),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "pow": lambda y, p, q: (q * a.power(p, q - 1), y * a.log(p)),
    **dict.fromkeys(("floor", "ceil", "round"), lambda y, x: (0,)),
}


def gradients(nodes: Sequence[Node], y: Value, xs: Sequence[Value]) -> list[Value]:
    """Of the sum of `y`. `nodes` are all that lead to it from `xs`, in order."""
    varying, steps = set(xs), []
    for node in nodes:
        inputs = [x for inner in (node, *(n for region in node.regions for n in region.walk())) for x in inner.inputs]
        if not varying.isdisjoint(inputs) and (not node.outputs or any(x.dtype in FLOATS for x in node.outputs)):
            if not isinstance(node.primitive, Mapping | Reduction):
                raise refusal(f"it cannot differentiate {', '.join(node.origins)}")
            varying.add(node.output)
            steps.append(node)
    found = {y: t.full(y.shape, 1, y.dtype.compute)}
    for node in reversed(steps):
        if node.output in found:
            wanted = [position for position, x in enumerate(node.inputs) if x in varying]
            for position, part in zip(wanted, _pull_back(node, found[node.output], wanted), strict=True):
                x = node.inputs[position]
                found[x] = found[x] + part if x in found else part
    return [t.cast(found[x], x.dtype) if x in found else t.full(x.shape, 0, x.dtype) for x in xs]


def _pull_back(node: Node, gradient: Value, wanted: list[int]) -> list[Value]:
    primitive, operands = node.primitive, [gradient, node.output, *node.inputs]
    types = [TensorType(node.inputs[position].dtype.compute, node.inputs[position].shape) for position in wanted]

    def differentiate(k: KernelBuilder, *buffers: Buffer) -> None:
        weights, results, *sources = map(_dense, buffers, operands)
        sums = {buffers[2 + position]: total for position, total in zip(wanted, buffers[len(operands) :], strict=True)}
        for total, type in zip(sums.values(), types, strict=True):
            with k.loop(0, type.size) as i:
                k.store(total, i, 0)
        with k.nest(gradient.shape) as index:
            weight = k.variable(weights[index], hint="weight")
            if isinstance(primitive, Mapping):
                _spread(k, primitive.of(*sources)[index], weight.value, sums)
                return
            assert isinstance(primitive, Reduction)
            if primitive.combiner not in ("add", "max", "min"):
                raise refusal(f"it cannot differentiate {', '.join(node.origins)}")
            with k.nest(primitive.extents(*(x.type for x in sources))) as inner:
                term = primitive.term(index, inner, *sources)
                if primitive.combiner == "add":
                    _spread(k, term, weight.value, sums)
                    return
                with k.branch(a.equal(term, results[index])):  # The first of a tie takes it all.
                    _spread(k, term, weight.value, sums)
                    k.assign(weight, 0)

    return routine(differentiate, operands, types)


def _dense(buffer: Buffer, x: Value) -> Elements:
    def element(index: Index) -> Expr:
        return buffer[flatten(index, x.shape)]

    return Elements(x.tensor, element)


def _spread(k: KernelBuilder, x: Expr, weight: Expr, sums: dict[Buffer, Buffer]) -> None:
    """Adds `weight` times the derivative of `x` to the sum for each element that it loads."""
    if x.leaves.isdisjoint(sums) or x.op == "fault" or (x.dtype not in FLOATS and x.op != "bitcast"):
        return
    weight = weight.cast(x.dtype.compute if x.dtype in FLOATS else DType.f64)
    if x.op == "load":
        if x.attr in sums:
            k.store(sums[x.attr], x.dims[0], sums[x.attr][x.dims[0]] + weight)
    elif x.op in ("select", "when", "max", "min"):
        first, second = x.args[-2:]
        condition = first > second if x.op == "max" else first < second if x.op == "min" else x.args[0]
        for holds in k.either(condition):
            _spread(k, first if holds else second, weight, sums)
    elif x.op in _SLOPES:
        for argument, slope in zip(x.args, _SLOPES[x.op](x, *x.args), strict=True):
            if not argument.leaves.isdisjoint(sums):
                # Where the weight is 0 the result was not used, and its slope may be no number.
                _spread(k, argument, k.let(a.where(a.equal(weight, 0), const(0, weight.dtype), weight * slope)), sums)
    else:
        raise refusal(f"it cannot differentiate the operation {x.op}")
