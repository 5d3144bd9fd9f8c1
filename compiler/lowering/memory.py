"""The memory plan, made as the host program is written.

What has a size that is known on entry lies in the arena, at an offset that is computed on entry. The rest takes
counted heap blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...runtime.abi import ALIGNMENT, Service
from ..ir import dims as d
from ..ir.arithmetic import equal
from ..ir.dims import Dim, Shape
from ..ir.dtypes import DType
from ..ir.scalars import Expr, Message, lift, make
from ..ir.terms import Leaf
from ..ir.types import TensorType
from ..kernel import ir
from ..kernel.builder import KernelBuilder
from .arena import Arena, Tenant

# Far beyond any memory, and far enough below 2**63 that sizes in bytes can be summed.
_MAX_ELEMENTS = 2**48
_TOO_LARGE = "a tensor would have over 2**48 elements; check the inputs that decide shapes"
_MOST_ORIGINS = 3


@dataclass(frozen=True)
class Place:
    """Where a value is. `owner` is the block on which it holds a reference, or else it may have an arena `slot`."""

    address: Expr
    owner: Expr | None = None
    slot: Tenant | None = None


def _text(words: str) -> Expr:
    return make("text", DType.i64, attr=words)


class Memory:
    def __init__(self, k: KernelBuilder, known_on_entry: Iterable[Leaf]) -> None:
        """The arena is laid out at the builder's present position."""
        self._k, self._known, self._entry = k, frozenset(known_on_entry), k.bookmark()
        self.arena, self._start = Arena(), ir.Variable("arena_start", DType.i64)
        self._offsets: dict[Tenant, ir.Variable] = {}
        self._shapes: dict[Shape, str | None] = {}
        self._origin: str | None = ""  # Whom memory is for. None while it is for the whole arena.
        self._origins_by_size: dict[Dim, str | None] = {}

    def work_for(self, origins: tuple[str, ...]) -> None:
        self._origin = ", ".join(origins[:_MOST_ORIGINS])

    def acquire(self, type: TensorType, escapes: bool = False) -> Place:
        """A value that `escapes` outlives its place in the program, so liveness cannot free it."""
        if escapes or not all(extent.leaves <= self._known for extent in type.shape):
            self.require_sane(type.shape)
            block = self.obtain(Service.ALLOCATE, type.bytes)
            return Place(block, owner=block)
        self._shapes.setdefault(type.shape, self._origin)
        tenant = self.arena.admit(d.round_up(d.maximum(type.bytes, 0), ALIGNMENT))
        self._origins_by_size.setdefault(tenant.size, self._origin)
        self._offsets[tenant] = offset = ir.Variable(f"offset_{len(self._offsets)}", DType.i64)
        return Place(self._start.value + offset.value, slot=tenant)

    def retain(self, place: Place) -> Expr:
        """A further reference. What has no owner is an input, a weight or an output, and lasts the whole run."""
        assert place.slot is None
        return lift(0) if place.owner is None else self._k.request(Service.RETAIN, place.owner)

    def release(self, place: Place) -> None:
        if place.owner is not None:
            self._k.request(Service.RELEASE, place.owner)
        elif place.slot:
            self.arena.evict(place.slot)

    def obtain(self, service: Service, *arguments: Expr | Dim | int) -> Expr:
        """Calls a service that allocates, and leaves the program if it could not."""
        address = self._k.request(service, *arguments)
        with self._k.branch(equal(address, 0)):
            if self._origin:
                self._k.request(Service.BLAME, _text(self._origin))
            elif self._origin is None:
                self._k.request(Service.BLAME, self._largest_tenant())
            self._k.emit(ir.Return())
        return address

    def _largest_tenant(self) -> Expr:
        most, name = self._k.variable(0), self._k.variable(_text("the arena"))
        for size, origin in self._origins_by_size.items():
            with self._k.branch(most.value < size):
                self._k.assign(most, size)
                self._k.assign(name, _text(origin or "the arena"))
        return name.value

    def require_sane(self, shape: Shape) -> None:
        """In floating point, where the product cannot wrap around to a small size."""
        if math.prod(extent.high for extent in shape) > _MAX_ELEMENTS:
            count = math.prod((lift(extent, DType.f64) for extent in shape), start=lift(1, DType.f64))
            self._k.require(count <= _MAX_ELEMENTS, Message(": ".join(filter(None, (self._origin, _TOO_LARGE)))))

    def lay_out_arena(self) -> None:
        if not self._offsets:
            return
        with self._entry():
            for shape, origin in self._shapes.items():
                self._origin = origin
                self.require_sane(shape)
            self._origin = None
            offsets, size = self.arena.lay_out(functools.cache(lambda x: self._k.bind(x, "height")))
            self._k.emit(ir.Declare(self._start, self.obtain(Service.ARENA, size)))
            for tenant, variable in self._offsets.items():
                self._k.emit(ir.Declare(variable, lift(offsets[tenant])))
