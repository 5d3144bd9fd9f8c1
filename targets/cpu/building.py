"""From recipes to machine code, a kernel at a time: out of the cache, by a worker, or here."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...compiler.ir.dims import Dim, Symbol
from ...compiler.ir.lazy import cached_property
from ...compiler.ir.terms import Leaf
from ...compiler.kernel.fingerprint import fingerprint
from ...compiler.kernel.ir import Block, Buffer, Kernel, Launch, Packing, statements
from ...compiler.lowering.kernels import Recipe
from ..llvm.functions import ENTRY
from ..llvm.linker import link
from ..llvm.machine_code import compile_object
from ..llvm.units import Unit, entry_unit, kernel_unit
from ..llvm.workers import Job, Pool

if TYPE_CHECKING:
    from .target import CpuTarget


@dataclass(frozen=True)
class Declaration:
    """All that a host program needs to know of a kernel. `function` is its name in its object."""

    name: str
    function: str
    buffers: list[Buffer]
    symbols: list[Symbol]
    free: list[Leaf]
    scratch: dict[Buffer, Dim]
    packed: dict[Buffer, tuple[int, Packing]]
    may_fail: bool


class Prebuilt(Kernel):
    """A kernel that has its object, or soon will. Its statements are written again only if someone asks."""

    def __init__(self, recipe: Recipe, target: CpuTarget, declaration: Declaration, code: bytes | Job[bytes]) -> None:
        self._recipe = recipe
        self._target = target
        self.declaration = declaration
        self.code = code
        self.key: str | None = None  # To keep it under, if the cache lacks it.
        self.name = declaration.name
        self.buffers = declaration.buffers
        self.symbols = declaration.symbols
        self.free = set(declaration.free)
        self.scratch = declaration.scratch
        self.packed = declaration.packed
        self.may_fail = declaration.may_fail

    @cached_property
    def body(self) -> Block:
        return self._recipe.write(self._target).body

    @property
    def _form(self) -> Hashable:
        return self._recipe


class Builder:
    """Writes the kernels of one program, with the help of the pool."""

    def __init__(self, target: CpuTarget, pool: Pool) -> None:
        self._target = target
        self._pool = pool
        self._keys: dict[Recipe, str] = {}
        self._cached: dict[Recipe, bytes] = {}
        self._jobs: dict[Recipe, Job[tuple[Declaration, bytes] | None]] = {}

    def foresee(self, recipes: Sequence[Recipe]) -> None:
        store = self._pool.store
        for recipe in recipes:
            if store and (name := fingerprint(recipe)):
                self._keys[recipe] = f"kernel {name} for {self._target!r}"
                if record := store.read(self._keys[recipe]):
                    self._cached[recipe] = record
                    continue
            self._jobs[recipe] = self._pool.defer(Job(_build, recipe, self._target))

    def write(self, recipe: Recipe) -> Kernel:
        if record := self._cached.get(recipe):
            return Prebuilt(recipe, self._target, *pickle.loads(record))
        job = self._jobs.get(recipe)
        if job and not self._pool.withdraw(job) and (built := self._pool.result(job)):
            kernel = Prebuilt(recipe, self._target, *built)
        else:
            # The program waits only for the declaration, so LLVM's part is left to whoever is free.
            written = recipe.write(self._target)
            if (emitted := _emit(written, self._target)) is None:
                return written
            declaration, unit = emitted
            kernel = Prebuilt(recipe, self._target, declaration, self._pool.queue(_compiling(unit, self._target)))
        kernel.key = self._keys.get(recipe)
        return kernel


def _build(recipe: Recipe, target: CpuTarget) -> tuple[Declaration, bytes] | None:
    if (emitted := _emit(recipe.write(target), target)) is None:
        return None
    declaration, unit = emitted
    return declaration, compile_object(unit.source, target.machine.processor)


def _emit(kernel: Kernel, target: CpuTarget) -> tuple[Declaration, Unit] | None:
    """None for a kernel that does not stand alone, or whose packings would be others in another process."""
    if any(isinstance(s, Launch) for s in statements(kernel.body)) or fingerprint(kernel.packed) is None:
        return None
    unit = kernel_unit(kernel, target.machine.features, _nothing_to_launch)
    free = [leaf for leaf in (*kernel.buffers, *kernel.symbols) if leaf in kernel.free]
    parts = kernel.buffers, kernel.symbols, free, kernel.scratch, kernel.packed, kernel.may_fail
    return Declaration(kernel.name, unit.name, *parts), unit


def _nothing_to_launch(kernel: Kernel) -> str:
    raise AssertionError(f"{kernel.name} is launched by a kernel that stands alone")


def _compiling(unit: Unit, target: CpuTarget) -> Job[bytes]:
    return Job(compile_object, unit.source, target.machine.processor)


def build_image(entry: Kernel, target: CpuTarget, pool: Pool) -> tuple[bytes, int]:
    """The code and where it starts. Kernels lie in the order of their first launches, wherever they came from."""
    features = target.machine.features
    objects: dict[str, bytes | Job[bytes]] = {}
    prebuilt: list[Prebuilt] = []
    names: dict[Kernel, str] = {}

    def name_of(kernel: Kernel) -> str:
        if isinstance(kernel, Prebuilt):
            prebuilt.append(kernel)
            objects.setdefault(kernel.declaration.function, kernel.code)
            return kernel.declaration.function
        if kernel not in names:
            unit = kernel_unit(kernel, features, name_of)
            names[kernel] = unit.name
            if unit.name not in objects:
                objects[unit.name] = pool.queue(_compiling(unit, target))
        return names[kernel]

    host = _compile_host(entry_unit(entry, features, name_of), target, pool)
    # Workers take these from the front.
    code = {name: x if isinstance(x, bytes) else pool.result(x) for name, x in reversed(objects.items())}
    for kernel in prebuilt:
        if pool.store and kernel.key:
            pool.store.write(kernel.key, pickle.dumps((kernel.declaration, code[kernel.declaration.function])))
    return link([*(code[name] for name in objects), host], ENTRY)


def _compile_host(unit: Unit, target: CpuTarget, pool: Pool) -> bytes:
    """It holds no weights, so a model that differs only in those has the same."""
    key = f"host for {target!r}\n{unit.source}"
    if pool.store and (code := pool.store.read(key)):
        return code
    code = compile_object(unit.source, target.machine.processor)
    if pool.store:
        pool.store.write(key, code)
    return code
