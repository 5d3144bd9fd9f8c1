"""Packs tensors into one arena, though their sizes are known only on entry.

The packing is done on typical sizes, and what is kept of it is only the order: of two tensors that live at the same
time, which lies above the other. On entry each drops onto the highest of those below it, so any sizes are safe.

That takes time for every pair that lives together. So in a crowd, newcomers lodge above all the rest instead, in
rooms that only a later one of just the same size uses again.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.substitution import TYPICAL_EXTENT, Substitution, estimate
from ..kernel.ir import THREADS

_ROUNDS, _NEGLIGIBLE_EXCESS = 4, 0.01
_CROWD = 128
_TYPICAL_THREADS = 2
# An open dim is often a batch of one, and often a length.
_TYPICAL_EXTENTS = (1, TYPICAL_EXTENT, 8 * TYPICAL_EXTENT)


@dataclass(eq=False)
class Tenant:
    """`neighbours` live at some time when it does. `elders` are those that lived when it came, for `origin`."""

    size: Dim
    elders: list[Tenant]
    neighbours: list[Tenant] = field(default_factory=list)
    origin: str = ""


Sizes = Mapping[Tenant, int]


class Arena:
    def __init__(self) -> None:
        self.tenants: list[Tenant] = []
        self._living: dict[Tenant, None] = {}
        self._rooms: dict[Tenant, None] = {}
        self._vacant: dict[Dim, list[Tenant]] = defaultdict(list)

    def admit(self, size: Dim, origin: str = "") -> Tenant:
        if self._vacant[size]:
            return self._vacant[size].pop()
        if len(self._living) == _CROWD:
            self._rooms[room := Tenant(size, [])] = None
            return room
        tenant = Tenant(size, list(self._living), list(self._living), origin)
        for other in self._living:
            other.neighbours.append(tenant)
        self.tenants.append(tenant)
        self._living[tenant] = None
        return tenant

    def evict(self, tenant: Tenant) -> None:
        if tenant in self._rooms:
            self._vacant[tenant.size].append(tenant)
        else:
            del self._living[tenant]

    def origin_of_peak(self) -> str:
        """Whom the tenant is for whose coming makes it the fullest."""
        crowd = functools.partial(_crowd, self._sizes(TYPICAL_EXTENT))
        return max(self.tenants, key=crowd).origin if self.tenants else ""

    def lay_out(self, name: Callable[[Dim], Dim]) -> tuple[dict[Tenant, Dim], Dim]:
        """Each tenant's offset, and the arena's size. `name` gives a symbol for a dim, which keeps the rest small."""
        offsets: dict[Tenant, Dim] = {}
        bits = {tenant: 1 << number for number, tenant in enumerate(self.tenants)}
        beneath: dict[Tenant, int] = {}  # As a set of bits.

        def rest_on(below: list[Tenant]) -> tuple[Dim, int]:
            """Only those count that do not lie beneath another of them."""
            covered = functools.reduce(int.__or__, (beneath[other] for other in below), 0)
            ends = [offsets[other] + name(other.size) for other in below if not covered & bits[other]]
            return _highest(ends, name), covered | sum(bits[other] for other in below)

        for tenant in self._best_order():
            offsets[tenant], beneath[tenant] = rest_on([other for other in tenant.neighbours if other in offsets])
        top = rest_on(self.tenants)[0]
        for size, rooms in _by_size(self._rooms).items():
            offsets |= {room: top + number * name(size) for number, room in enumerate(rooms)}
            top = name(top + len(rooms) * name(size))
        return offsets, top

    def _best_order(self) -> list[Tenant]:
        """From the bottom up. No one rule of thumb is always best, so several are tried on several sizes."""
        is_fixed = all(tenant.size.leaves <= THREADS.leaves for tenant in self.tenants)
        cases = [self._sizes(extent) for extent in _TYPICAL_EXTENTS[: 1 if is_fixed else None]]
        peaks = [peak(sizes) for sizes in cases]
        best, least = self.tenants, math.inf
        for order in (order for attempts in zip(*map(_attempts, cases), strict=True) for order in attempts):
            excess = sum(max(_ends(order, sizes).values()) / top - 1 for sizes, top in zip(cases, peaks, strict=True))
            if excess < least:
                best, least = order, excess
            if least <= _NEGLIGIBLE_EXCESS:
                break
        return best

    def _sizes(self, extent: int) -> Sizes:
        threads = Substitution({THREADS: _TYPICAL_THREADS})
        size = functools.cache(lambda x: max(estimate(threads.dim(x), extent), 1))
        return {tenant: size(tenant.size) for tenant in self.tenants}


def _highest(ends: list[Dim], name: Callable[[Dim], Dim]) -> Dim:
    """A few at a time, since `maximum` compares every pair."""
    ends, top = list(dict.fromkeys(ends)), d.ZERO
    for start in range(0, len(ends), 16):
        top = name(d.maximum(top, *ends[start : start + 16]))
    return top


def _by_size(tenants: Iterable[Tenant]) -> dict[Dim, list[Tenant]]:
    groups = defaultdict(list)
    for tenant in tenants:
        groups[tenant.size].append(tenant)
    return groups


def peak(sizes: Sizes) -> int:
    """The most that lives at once, which no arena can beat."""
    return max(map(functools.partial(_crowd, sizes), sizes))


def _crowd(sizes: Sizes, tenant: Tenant) -> int:
    return sizes[tenant] + sum(sizes[other] for other in tenant.elders)


def _attempts(sizes: Sizes) -> Iterator[list[Tenant]]:
    """After each round, those that ended above the peak get to choose their places first."""
    queues, top = _queues(sizes), peak(sizes)
    for _ in range(_ROUNDS):
        for queue in queues:
            yield (order := _pack(sizes, queue))
            ends = _ends(order, sizes)
            queue[:] = [x for x in queue if ends[x] > top] + [x for x in queue if ends[x] <= top]


def _queues(sizes: Sizes) -> list[list[Tenant]]:
    """Orders in which to choose places: the largest first, the longest-lived first, the most crowded moment first."""
    moments = sorted(sizes, key=lambda tenant: -_crowd(sizes, tenant))
    by_size = functools.partial(sorted, key=lambda tenant: -sizes[tenant])
    by_life = functools.partial(sorted, key=lambda tenant: -len(tenant.neighbours))
    by_moment = [
        list(dict.fromkeys(tenant for last in moments for tenant in rank([*last.elders, last])))
        for rank in (by_size, by_life)
    ]
    return [by_size(sizes), by_life(by_size(sizes)), *by_moment]


def _pack(sizes: Sizes, queue: list[Tenant]) -> list[Tenant]:
    """Gives each in turn the lowest gap that it fits, and returns them from the bottom up."""
    offsets: dict[Tenant, int] = {}
    for tenant in queue:
        offset = 0
        for start, size in sorted((offsets[other], sizes[other]) for other in tenant.neighbours if other in offsets):
            if offset + sizes[tenant] <= start:
                break
            offset = max(offset, start + size)
        offsets[tenant] = offset
    return sorted(offsets, key=offsets.__getitem__)


def _ends(order: list[Tenant], sizes: Sizes) -> dict[Tenant, int]:
    ends: dict[Tenant, int] = {}
    for tenant in order:
        ends[tenant] = max((ends.get(other, 0) for other in tenant.neighbours), default=0) + sizes[tenant]
    return ends
