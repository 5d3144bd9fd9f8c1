"""The memory plan, made as the host program is written.

What has a size that is known on entry lies in the arena, at an offset that is computed on entry. The rest takes
counted heap blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...runtime.abi import ALIGNMENT, Service
from ..ir import dims as d
from ..ir.arithmetic import equal
from ..ir.dims import Dim, Shape
from ..ir.dtypes import DType
from ..ir.limits import MAX_ELEMENTS
from ..ir.scalars import Expr, Message, lift, make
from ..ir.terms import Leaf
from ..ir.types import TensorType
from ..kernel import ir
from ..kernel.builder import KernelBuilder
from .arena import Arena, Tenant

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


def _unwrapped(extent: Dim) -> Expr:
    """In floating point, where a product cannot wrap around to a small size."""
    if extent.atom:
        return lift(extent, DType.f64)
    total = lift(0, DType.f64)
    for atoms, coefficient in extent.terms:
        total += math.prod((lift(atom.dim, DType.f64) for atom in atoms), start=lift(float(coefficient), DType.f64))
    return total


class Memory:
    def __init__(self, k: KernelBuilder, known_on_entry: Iterable[Leaf]) -> None:
        """The arena is laid out at the builder's present position."""
        self._k, self._known, self._entry = k, frozenset(known_on_entry), k.bookmark()
        self.arena, self._start = Arena(), ir.Variable("arena_start", DType.i64)
        self._offsets: dict[Tenant, ir.Variable] = {}
        self._shapes: dict[Dim, tuple[Shape, str]] = {}  # To check on entry, by their sizes.
        self._origin = ""  # Whom memory is for.
        self._origins_by_size: dict[Dim, str] = {}
        self._is_laying_out = False
        self._is_reached = d.dim(1)  # As far as the entry can tell.

    def work_for(self, origins: tuple[str, ...]) -> None:
        self._origin = ", ".join(origins[:_MOST_ORIGINS])

    @contextmanager
    def only_if(self, condition: Dim) -> Iterator[None]:
        """A branch that the inputs' extents rule out takes no room: it may be there to keep a tensor small."""
        outer = self._is_reached
        if condition.leaves <= self._known:
            self._is_reached = d.less(0, outer * condition)
        yield
        self._is_reached = outer

    def acquire(self, type: TensorType, escapes: bool = False) -> Place:
        """A value that `escapes` outlives its place in the program, so liveness cannot free it."""
        self.require_sane(type.shape)
        if escapes or not self._is_known(type.shape):
            block = self.obtain(Service.ALLOCATE, type.bytes)
            return Place(block, owner=block)
        tenant = self.arena.admit(self._is_reached * d.round_up(d.maximum(type.bytes, 0), ALIGNMENT), self._origin)
        self._origins_by_size.setdefault(tenant.size, self._origin)
        offset = self._offsets.setdefault(tenant, ir.Variable(f"offset_{len(self._offsets)}", DType.i64))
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
            if self._is_laying_out:
                self._k.request(Service.BLAME, self._largest_tenant())
            elif self._origin:
                self._k.request(Service.BLAME, _text(self._origin))
            self._k.emit(ir.Return())
        return address

    def _largest_tenant(self) -> Expr:
        most, name = self._k.variable(0), self._k.variable(_text("the arena"))
        for size, origin in self._origins_by_size.items():
            with self._k.branch(most.value < size):
                self._k.assign(most, size)
                self._k.assign(name, _text(origin or "the arena"))
        return name.value

    def _is_known(self, shape: Shape) -> bool:
        return all(extent.leaves <= self._known for extent in shape)

    def require_sane(self, *shapes: Shape) -> None:
        """Keeps their sizes so far below 2**63 that offsets and sums of bytes cannot overflow; on entry if it can."""
        for shape in dict.fromkeys(shapes):
            if self._is_known(shape):
                factors = shape if self._is_reached == 1 else (self._is_reached, *shape)
                self._shapes.setdefault(d.product(factors), (factors, self._origin))
            else:
                self._check_size(shape, self._origin)

    def _check_size(self, shape: Shape, origin: str) -> None:
        if math.prod(extent.high for extent in shape) > MAX_ELEMENTS:
            count = math.prod(map(_unwrapped, shape), start=lift(1, DType.f64))
            self._k.require(count <= MAX_ELEMENTS, Message(": ".join(filter(None, (origin, _TOO_LARGE)))))

    def lay_out_arena(self) -> None:
        with self._entry():
            for shape, origin in self._shapes.values():
                self._check_size(shape, origin)
            if not self._offsets:
                return
            self._is_laying_out = True
            offsets, size = self.arena.lay_out(functools.cache(lambda x: self._k.bind(x, "height")))
            self._k.emit(ir.Declare(self._start, self.obtain(Service.ARENA, size)))
            for tenant, variable in self._offsets.items():
                self._k.emit(ir.Declare(variable, lift(offsets[tenant])))
