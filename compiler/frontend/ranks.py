"""Computing with a tensor whose rank depends on the run, as it does after PyTorch's exported squeeze.

The nodes that follow are built once for each rank, in a branch, until their results have the same ranks again.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from onnx import NodeProto

from ...runtime.errors import ModelError
from ..ir import dims as d
from ..ir.boxes import rank_of, ranked
from ..ir.builder import about, check, new_region
from ..ir.control import Check
from ..ir.flow import branch
from ..ir.graph import Value
from ..ir.limits import LimitError
from ..ir.types import ItemShape, TensorType, Type, UnrankedType
from .ordering import names_read

Names = ChainMap[str, Value | None]
# Builds nodes among some names, of which only those that are listed are read afterwards.
Build = Callable[[Names, list[NodeProto], Collection[str]], None]

# The ranks to provide for where nothing is declared.
_ANY_RANK = tuple((None,) * rank for rank in range(6))
# Splits nest, so the work can grow exponentially.
_MAX_NESTED_BUILDS = 400
_BUILDS: ContextVar[list[int] | None] = ContextVar("builds", default=None)


def build_by_rank(values: Names, name: str, nodes: list[NodeProto], wanted: Collection[str], build: Build) -> int:
    """Gives `name` a rank, and returns how many of the nodes had to be built for that: none if only one can work."""
    token = _BUILDS.set(_BUILDS.get() or [0])
    try:
        reads = [names_read(node) for node in nodes]
        end = 1 + max(position for position, names in enumerate(reads) if name in names)
        while True:
            later = set(wanted).union(*reads[end:])
            results = [output for node in nodes[:end] for output in node.output if output in later]
            stretch = _Stretch(values, name, nodes[:end], results, build)
            outcomes = stretch.outcomes()
            if len(outcomes) == 1 or end >= len(nodes) or _agree(list(outcomes.values())):
                return stretch.finish(list(outcomes))
            end = min(2 * end, len(nodes))
    finally:
        _BUILDS.reset(token)


def _agree(outcomes: Sequence[list[Type]]) -> bool:
    """Extents that differ between constants count too, since the length of a shape is a rank to be."""
    for types in zip(*outcomes, strict=True):
        shapes = [type.shape for type in types if isinstance(type, TensorType)]
        if any(isinstance(type, UnrankedType) for type in types) or len(set(map(len, shapes))) > 1:
            return False
        if any(len({extent.value for extent in axis} - {None}) > 1 for axis in zip(*shapes, strict=True)):
            return False
    return True


@dataclass(frozen=True)
class _Stretch:
    values: Names
    name: str
    nodes: list[NodeProto]
    results: list[str]
    build: Build

    @property
    def _tensor(self) -> Value:
        value = self.values[self.name]
        assert value is not None
        return value

    def _built(self, pattern: ItemShape) -> list[Value]:
        builds = _BUILDS.get() or [0]
        builds[0] += 1
        if builds[0] > _MAX_NESTED_BUILDS:
            raise LimitError(about("too many ranks depend on the run; pin the dims that decide them"))
        values = self.values.new_child({self.name: ranked(self._tensor, pattern)})
        self.build(values, self.nodes, self.results)
        return [value for name in self.results if (value := values[name]) is not None]

    def outcomes(self) -> dict[ItemShape, list[Type]]:
        """The types of the results for each rank that can work."""
        assert isinstance(self._tensor.type, UnrankedType)
        found, errors = {}, []
        for pattern in self._tensor.type.shapes or _ANY_RANK:
            with new_region() as trial:
                try:
                    types = [value.type for value in self._built(pattern)]
                    failing = any(isinstance(x.primitive, Check) and x.primitive.condition == 0 for x in trial.nodes)
                    found[pattern] = types, failing
                except LimitError:
                    raise
                except ModelError as error:
                    errors.append(error)
            trial.discard()
        if not found:
            raise errors[-1]
        working = {pattern: types for pattern, (types, failing) in found.items() if not failing}
        return working or {pattern: types for pattern, (types, _) in list(found.items())[:1]}

    def finish(self, patterns: list[ItemShape]) -> int:
        if len(patterns) == 1:
            self.values[self.name] = ranked(self._tensor, patterns[0])
            return 0
        rank, ranks = rank_of(self._tensor), [len(pattern) for pattern in patterns]
        check(d.any_of(*(d.equal(rank, n) for n in ranks)), f"its input must have a rank in {ranks}, not {{}}", rank)

        def among(first: ItemShape, *others: ItemShape) -> list[Value]:
            if not others:
                return self._built(first)
            return branch(d.equal(rank, len(first)), lambda: self._built(first), lambda: among(*others))

        self.values.update(zip(self.results, among(*patterns), strict=True))
        return len(self.nodes)
