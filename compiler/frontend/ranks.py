"""Computing with a tensor whose rank depends on the run, as it does after PyTorch's exported squeeze.

The nodes that follow are built once for each rank, in a branch, until their results have the same ranks again.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from onnx import NodeProto

from ..ir.boxes import rank_of, ranked
from ..ir.builder import about
from ..ir.flow import switch
from ..ir.graph import Value
from ..ir.limits import LimitError
from ..ir.types import ItemShape, TensorType, Type, UnrankedType
from .cases import MAX_OPEN_RANK, working_cases
from .ordering import names_read

Names = ChainMap[str, Value | None]
# Builds nodes among some names, of which only those that are listed are read afterwards.
Build = Callable[[Names, list[NodeProto], Collection[str]], None]

_ANY_RANK = tuple((None,) * rank for rank in range(MAX_OPEN_RANK + 1))
# Splits nest, so the work can grow exponentially.
_MAX_NESTED_BUILDS = 400
_MAX_NESTED_SQUEEZES = 3
_NEEDS_A_RANK = "its input must have a rank"


@dataclass
class _Splits:
    """Those that are being built, one inside another."""

    depth: int = 0
    builds: int = 0


_SPLITS: ContextVar[_Splits | None] = ContextVar("splits", default=None)
_HAS_FIXED_RANKS = ContextVar("has_fixed_ranks", default=False)


def may_open_a_rank() -> bool:
    """Whether there is room for another split. An operator that can assume its rank instead should ask."""
    splits = _SPLITS.get() or _Splits()
    has_room = splits.depth < _MAX_NESTED_SQUEEZES and splits.builds < _MAX_NESTED_BUILDS // 2
    return has_room and not _HAS_FIXED_RANKS.get()


@contextmanager
def fixed_ranks() -> Iterator[None]:
    """For nodes that come one at a time, so that those which follow cannot be built again."""
    token = _HAS_FIXED_RANKS.set(True)
    try:
        yield
    finally:
        _HAS_FIXED_RANKS.reset(token)


def build_by_rank(values: Names, name: str, nodes: list[NodeProto], wanted: Collection[str], build: Build) -> int:
    """Gives `name` a rank, and returns how many of the nodes had to be built for that: none if only one can work."""
    splits = _SPLITS.get() or _Splits()
    token = _SPLITS.set(splits)
    splits.depth += 1
    try:
        reads = [names_read(node) for node in nodes]
        end = 1 + max(position for position, names in enumerate(reads) if name in names)
        while True:
            later = set(wanted).union(*reads[end:])
            results = [output for node in nodes[:end] for output in node.output if output in later]
            stretch = _Stretch(values, name, nodes[:end], results, build, splits)
            outcomes = stretch.outcomes()
            if len(outcomes) == 1 or end >= len(nodes) or _agree(list(outcomes.values())):
                return stretch.finish(list(outcomes))
            end = min(2 * end, len(nodes))
    finally:
        splits.depth -= 1
        _SPLITS.reset(token)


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
    splits: _Splits

    @property
    def _tensor(self) -> Value:
        value = self.values[self.name]
        assert value is not None
        return value

    def _built(self, pattern: ItemShape) -> list[Value]:
        self.splits.builds += 1
        if self.splits.builds > _MAX_NESTED_BUILDS:
            raise LimitError(about("too many ranks depend on the run; pin the dims that decide them"))
        values = self.values.new_child({self.name: ranked(self._tensor, pattern)})
        self.build(values, self.nodes, self.results)
        return [value for name in self.results if (value := values[name]) is not None]

    def outcomes(self) -> dict[ItemShape, list[Type]]:
        """The types of the results for each rank that can work."""
        assert isinstance(self._tensor.type, UnrankedType)
        return working_cases(self._tensor.type.shapes or _ANY_RANK, self._built)

    def finish(self, patterns: list[ItemShape]) -> int:
        if len(patterns) == 1:
            self.values[self.name] = ranked(self._tensor, patterns[0])
            return 0
        by_rank = {len(pattern): pattern for pattern in patterns}
        results = switch(rank_of(self._tensor), list(by_rank), lambda n: self._built(by_rank[n]), _NEEDS_A_RANK)
        self.values.update(zip(self.results, results, strict=True))
        return len(self.nodes)
