"""The graph as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from ...runtime.signature import printable
from .control import Inputs
from .fused import Fused
from .graph import Node, Primitive, Region, Value
from .primitives import Constant
from .scalars import Message

_MAX_SHOWN_ELEMENTS = 8
# Parameters that the result's type already shows.
_IMPLIED = {"type", "types", "shape", "dtype", "extents"}


def print_graph(graph: Region) -> str:
    names: dict[Value, str] = defaultdict(lambda: f"%{len(names)}")
    return "".join(line + "\n" for line in _lines(graph, names))


def _lines(region: Region, names: dict[Value, str]) -> Iterator[str]:
    def declare(values: list[Value]) -> str:
        return ", ".join(f"{names[x]}: {x.type}{'' if x.innermost is None else f'@{x.innermost}'}" for x in values)

    if region.arguments:
        yield f"from {declare(region.arguments)}"
    for node in region.nodes:
        call = _call(node.primitive, [names[value] for value in node.inputs])
        origins = f"  # {printable(', '.join(node.origins))}" if node.origins else ""
        yield f"{declare(node.outputs)}{' = ' * bool(node.outputs)}{call}{origins}"
        yield from ("    " + line for line in _steps(node, names))
        for number, inner in enumerate(node.regions):
            if number:
                yield "else"
            yield from ("    " + line for line in _lines(inner, names))


def _steps(node: Node, names: dict[Value, str]) -> Iterator[str]:
    if isinstance(node.primitive, Fused):
        local = [names[value] for value in node.inputs]
        for number, step in enumerate(node.primitive.steps):
            yield f"t{number}: {step.type} = {_call(step.primitive, [local[n] for n in step.operands])}"
            local.append(f"t{number}")


def _call(primitive: Primitive, operands: list[str]) -> str:
    match primitive:
        case Constant(array):
            parameters = str(array.tolist()) if array.size <= _MAX_SHOWN_ELEMENTS else "..."
        case Inputs():
            parameters = ", ".join(repr(port.name) for port in primitive.ports)
        case Fused():
            parameters = ""
        case _:
            parameters = _parameter(primitive)
    return f"{type(primitive).__name__.lower()}{f'<{parameters}>' * bool(parameters)}({', '.join(operands)})"


def _parameter(item: object) -> str:
    if isinstance(item, Message):
        return ""
    if is_dataclass(item):
        names = [part.name for part in fields(item) if part.repr and part.name not in _IMPLIED]
        shown = {name: _parameter(getattr(item, name)) for name in names}
        shown = {name: text for name, text in shown.items() if text not in ("", "[]", "None", "highest")}
        return ", ".join(
            text if name in ("op", "window") or len(shown) == 1 else f"{name}={text}" for name, text in shown.items()
        )
    return f"[{', '.join(map(_parameter, item))}]" if isinstance(item, tuple) else str(item)
