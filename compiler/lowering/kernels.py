"""From the nodes of the graph to kernels. Layers that differ only in their open sizes share one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from ..ir.dims import Shape, Symbol
from ..ir.fused import Fused, Step
from ..ir.graph import Node, Value, substituted
from ..ir.integers import as_dim
from ..ir.primitives import Concat, Slice
from ..ir.scalars import Expr, lift
from ..ir.substitution import Substitution
from ..kernel.ir import Kernel, Launch, statements
from ..routines.tracing import Routine
from .group import Group, Operand
from .parameters import Parameters
from .reductions import lower_reductions
from .target import Target


class Recipe(Hashable, Protocol):
    """All that a kernel follows from, besides the target. It can be sent to another process, and names the kernel."""

    def write(self, target: Target) -> Kernel: ...


@dataclass(frozen=True)
class GroupRecipe:
    fused: Fused
    operands: tuple[Operand, ...]
    result_strides: Shape

    def write(self, target: Target) -> Kernel:
        group = Group(target.builder(self.fused.kind), self.fused, self.operands, self.result_strides)
        target.bind(group)
        if not self.fused.reductions:
            target.lower_map(group)
        elif not target.lower_anchor(group):
            lower_reductions(group, target.is_vectorised)
        return group.k.finish()


@dataclass(frozen=True)
class Traced:
    """The recipe of a kernel that is written already."""

    kernel: Kernel

    def write(self, target: Target) -> Kernel:
        return self.kernel


class Instance(Kernel):
    """A shared kernel with the arguments of one layer. It only launches that, so a host may do so in its place."""

    def __init__(self, shared: Kernel, arguments: dict[Symbol, Expr]) -> None:
        self.shared = shared
        self.arguments = tuple(arguments.get(symbol, lift(symbol.dim)) for symbol in shared.symbols)
        addresses = tuple(x.address() if x in shared.free else lift(0) for x in shared.buffers)
        sizes = {leaf for size in shared.scratch.values() for leaf in size.leaves}
        actual = Substitution({symbol.dim: as_dim(x) for symbol, x in arguments.items() if symbol in sizes})
        scratch = {buffer: actual.dim(size) for buffer, size in shared.scratch.items()}
        launch = Launch(shared, addresses, self.arguments)
        super().__init__(shared.name, shared.buffers, [launch], scratch, shared.packed)


class Kernels:
    """Writes each recipe once. `write` may have that done elsewhere."""

    def __init__(self, target: Target, write: Callable[[Recipe], Kernel] | None = None) -> None:
        self._target = target
        self._write = write or (lambda recipe: recipe.write(target))
        self._lower_routine = functools.cache(target.lower_routine)
        self._operands: dict[Value, Operand] = {}
        self._general: dict[Recipe, tuple[Recipe, dict[Symbol, Expr]]] = {}
        self._written: dict[Recipe, Kernel] = {}
        self._instances: dict[Recipe, Kernel] = {}

    def recipes(self, nodes: Iterable[Node]) -> list[Recipe]:
        """Those that `of` will ask for, in order."""
        recipes = (self._recipe(node) for node in nodes if isinstance(node.primitive, Fused | Routine))
        return list(dict.fromkeys(self._generalised(recipe)[0] for recipe in recipes))

    def of(self, node: Node) -> Kernel:
        """The kernel of a fused group or a routine."""
        return self.lower(self._recipe(node))

    def lower(self, recipe: Recipe) -> Kernel:
        if (kernel := self._instances.get(recipe)) is None:
            general, arguments = self._generalised(recipe)
            if (kernel := self._written.get(general)) is None:
                kernel = self._written[general] = self._write(general)
            kernel = self._instances[recipe] = Instance(kernel, arguments) if arguments else kernel
        return kernel

    def _recipe(self, node: Node) -> Recipe:
        if isinstance(node.primitive, Routine):
            if node.primitive.meaning is not None:
                return Traced(self._lower_routine(node.primitive, tuple(map(self._operand, node.inputs))))
            return Traced(node.primitive.kernel)
        assert isinstance(node.primitive, Fused)
        return GroupRecipe(node.primitive, tuple(map(self._operand, node.inputs)), stored_in(node.output).strides)

    def _operand(self, value: Value) -> Operand:
        if value not in self._operands:
            self._operands[value] = Operand.of(value)
        return self._operands[value]

    def _generalised(self, recipe: Recipe) -> tuple[Recipe, dict[Symbol, Expr]]:
        if not self._target.is_vectorised:  # A GPU's launcher finds the arguments itself.
            return recipe, {}
        if (known := self._general.get(recipe)) is None:
            known = self._general[recipe] = _generalised(recipe)
        return known


def stored_in(value: Value) -> Value:
    """The parts of a concat are written in place."""
    user = value.uses[0]
    return user.output if isinstance(user.primitive, Concat) else value


def _generalised(recipe: Recipe) -> tuple[Recipe, dict[Symbol, Expr]]:
    if isinstance(recipe, Traced):
        kernel = recipe.kernel
        if any(isinstance(statement, Launch) for statement in statements(kernel.body)):
            return recipe, {}
        parameters = Parameters(kernel.symbols.__contains__)
        return Traced(parameters.kernel(kernel)), parameters.arguments
    parameters = Parameters()
    if isinstance(recipe, GroupRecipe):
        # These come in the same order in every layer, which the factors of a product do not.
        for operand in recipe.operands:
            parameters.dims(operand.type.shape)
    general = substituted(recipe, parameters)
    if isinstance(general, GroupRecipe) and type(general.fused) is Fused:
        steps = tuple(_starting_anywhere(step, general.operands, parameters) for step in general.fused.steps)
        general = replace(general, fused=replace(general.fused, steps=steps))
    return general, parameters.arguments


def _starting_anywhere(step: Step, operands: tuple[Operand, ...], parameters: Parameters) -> Step:
    """Where a slice of a stored tensor starts is only an offset, and may be all that tells many kernels apart."""
    view = step.primitive
    if not isinstance(view, Slice) or step.operands[0] >= len(operands) or operands[step.operands[0]].is_constant:
        return step
    starts = (
        parameters.parameter(lift(start), 0, extent.high).dim if (start.value or 0) > 0 else start
        for start, extent in zip(view.starts, operands[step.operands[0]].type.shape, strict=True)
    )
    return replace(step, primitive=replace(view, starts=tuple(starts)))
