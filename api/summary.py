"""What a compilation comes to at some sizes of its inputs. Every .kiln records it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..compiler.ir.control import Check, If, Inputs, Loop, Yield
from ..compiler.ir.dims import Dim, Symbol
from ..compiler.ir.fused import Fused
from ..compiler.ir.graph import Node, Region
from ..compiler.ir.integers import as_dim
from ..compiler.ir.substitution import Substitution
from ..compiler.ir.types import TensorType
from ..compiler.kernel import ir
from ..compiler.lowering.host import Program
from ..compiler.lowering.timing import operations_of
from ..compiler.routines.tracing import Routine
from ..runtime.abi import Service
from .seeded import usual_shapes

InputShapes = Mapping[str, Sequence[int]]


def kind_of(node: Node) -> str:
    return node.primitive.kind if isinstance(node.primitive, Fused) else "routine"


def kernels_in(graph: Region) -> list[Node]:
    return [node for node in graph.walk() if isinstance(node.primitive, Fused | Routine)]


class Sizes:
    """Follows the host program's arithmetic on one thread. A size that only a run can tell is None.

    The inputs have the `given` shapes; or the tops of their `ranges`; or the shapes of seeded inputs.
    """

    def __init__(
        self,
        graph: Region,
        program: Program,
        given: InputShapes | None = None,
        ranges: Mapping[Dim, range] | None = None,
    ) -> None:
        entry = graph.nodes[0]
        assert isinstance(entry.primitive, Inputs)
        shapes = {**usual_shapes(entry.primitive.ports, {}), **(given or {})}
        inputs = zip(entry.primitive.ports, entry.outputs, strict=True)
        tensors = {port.name: value.shape for port, value in inputs if isinstance(value.type, TensorType)}
        self._known: dict[Any, int] = {ir.THREADS.symbol: 1}
        for name, shape in tensors.items():
            for extent, size in zip(shape, shapes[name], strict=False):
                if isinstance(extent.atom, Symbol):
                    self._known[extent.symbol] = ranges[extent][-1] if ranges and extent in ranges else size
        self.shapes = {name: list(map(self.of, shape)) for name, shape in tensors.items()}

        self.arena: int | None = 0
        for statement in program.entry.body:
            if isinstance(statement, ir.Let) and statement.target not in self._known:
                if (value := self.of(as_dim(statement.value))) is not None:
                    self._known[statement.target] = value
            elif isinstance(statement, ir.Request) and statement.service is Service.ARENA:
                self.arena = self.of(as_dim(*statement.arguments))
            elif isinstance(statement, ir.Request) and statement.service is Service.DEVICE:
                self.arena = None
        checks = (node.primitive for node in graph.nodes if isinstance(node.primitive, Check))
        self.are_accepted = all(self.of(check.condition) != 0 for check in checks)

    def of(self, x: Dim) -> int | None:
        if x.value is not None or not x.leaves <= self._known.keys():
            return x.value
        known: dict[Any, int] = {leaf: self._known[leaf] for leaf in x.leaves}
        return Substitution({leaf.dim: value for leaf, value in known.items()}).dim(x).value


def summarise(graph: Region, sizes: Sizes) -> dict[str, Any]:
    """`operations` leaves out what depends on the values of the inputs, and is then only a lower bound."""
    counts = list(_operations(graph, sizes))
    return {
        "kernels": dict(Counter(map(kind_of, kernels_in(graph))).most_common()),
        "shapes": sizes.shapes,
        "operations": sum(filter(None, counts)) if sizes.are_accepted else None,
        "operations_are_all": None not in counts,
        "arena_bytes": sizes.arena if sizes.are_accepted else None,
    }


def _operations(region: Region, sizes: Sizes) -> Iterator[int | None]:
    for node in region.nodes:
        match node.primitive:
            case Fused():
                yield sizes.of(operations_of(node))
            case If(condition=condition):
                is_taken = sizes.of(condition)
                yield from [None] if is_taken is None else _operations(node.regions[not is_taken], sizes)
            case Loop(trips=trips, enter=enter):
                (body,) = node.regions
                end = body.nodes[-1].primitive
                is_counted = isinstance(end, Yield) and (end.again is None or sizes.of(end.again)) and sizes.of(enter)
                times = sizes.of(trips) if is_counted else None
                yield from (count and (None if times is None else count * times) for count in _operations(body, sizes))
