"""Holds an import to the limits on its work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnx import NodeProto

from ..ir.builder import about
from ..ir.limits import MAX_NESTING, LimitError, OutOfSteps, steps_for

_SPARE_BUILDS, _BUILDS_PER_NODE = 2_000, 100


@dataclass
class Progress:
    """What all the scopes of one import share. Loops, and ranks that depend on the run, build their nodes several
    times, and where they nest that multiplies."""

    builds_left: float = math.inf
    depth: int = 0

    @staticmethod
    def of(nodes: int) -> Progress:
        return Progress(_SPARE_BUILDS + _BUILDS_PER_NODE * nodes)

    @contextmanager
    def building(self, node: NodeProto, is_counted: bool) -> Iterator[None]:
        self.builds_left -= is_counted
        if self.builds_left < 0 or self.depth > MAX_NESTING:
            raise LimitError(about("it lies within too many loops, calls or ranks; flatten the model"))
        self.depth += 1
        try:
            with steps_for(len(node.input) + len(node.output)):
                yield
        except OutOfSteps as error:
            raise LimitError(about(str(error))) from None
        finally:
            self.depth -= 1
