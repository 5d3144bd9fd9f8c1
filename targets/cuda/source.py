"""A launch as the source of a Numba function. It calls the names that `intrinsics` defines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...compiler.ir.dims import dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Computed
from ...compiler.ir.terms import Leaf
from ...compiler.kernel import ir
from .expressions import Expressions, element_name
from .statements import (
    AtomicMax,
    AwaitCopies,
    Barrier,
    CommitCopies,
    Grid,
    LoadMatrices,
    Mma,
    Move,
    Shared,
    Shuffle,
    StartCopy,
)

FUNCTION = "kernel"


@dataclass(frozen=True)
class Source:
    """Every parameter is one word: a pointer to the type named in `pointees`, or an integer where that is None."""

    text: str
    pointees: tuple[str | None, ...]
    threads: int

    def named(self, name: str) -> str:
        return self.text.replace(FUNCTION, name, 1)


def print_source(grid: Grid, parameters: list[Leaf | Computed], number_of_message: Callable[[str], int]) -> Source:
    out = Expressions(number_of_message)
    names = [out.define(leaf) for leaf in parameters]
    out.lines.append(f"{out.define(grid.block)} = block_number()")
    out.lines.append(f"{out.define(grid.thread)} = thread_number()")
    _block(out, grid.body)
    text = "\n    ".join([f"def {FUNCTION}({', '.join(names)}):", *out.lines]) + "\n"
    pointees = tuple(element_name(leaf.dtype) if isinstance(leaf, ir.Buffer) else None for leaf in parameters)
    return Source(text, pointees, grid.threads)


def _block(out: Expressions, block: ir.Block) -> None:
    for statement in block:
        out.begin_statement()
        if (line := _statement(out, statement)) is not None:
            out.lines.append(line)


def _statement(out: Expressions, s: ir.Statement) -> str | None:
    """Returns its last line, unless that is written already."""
    match s:
        case ir.Definition():
            value = _definition(out, s)
            return f"{out.define(s.target)} = {value}"
        case ir.Assign():
            return f"{out.name_of(s.variable)} = {out.value(s.value)}"
        case ir.Store() if s.mask == 1:
            value = out.value(s.value.cast(DType.u8) if s.value.dtype is DType.bool else s.value)
            return f"store({out.name_of(s.buffer)}, {out.dim(s.offset)}, {value})"
        case ir.Store():
            with out.nested(f"if {out.truth(s.mask)}"):
                _block(out, [ir.Store(s.buffer, s.offset, s.value, dim(1))])
        case ir.Evaluate():
            out.value(s.value)
        case ir.For():
            _loop(out, s)
        case ir.Branch():
            clauses: list[str] = []
            with out.nested(f"if {out.value(s.condition)}", clauses):
                _block(out, s.body)
            if s.otherwise:
                with out.nested("else", clauses):
                    _block(out, s.otherwise)
            out.lines.extend(clauses)
        case ir.Break() | ir.Return():
            return type(s).__name__.lower()
        case Barrier():
            return "barrier()"
        case Move():
            return f"move({out.pointer(s.destination)}, {out.pointer(s.source)}, {s.size})"
        case AtomicMax():
            return f"atomic_max({out.pointer(s.address)}, {out.value(s.value)})"
        case StartCopy():
            return f"start_copy({out.pointer(s.destination)}, {out.pointer(s.source)}, {out.dim(s.is_stored)})"
        case CommitCopies():
            return "commit_copies()"
        case AwaitCopies():
            return f"await_copies({s.pending})"
        case LoadMatrices():
            return f"load_{'transposed_' * s.transposes}matrices({out.pointer(s.words)}, {out.pointer(s.row)})"
        case Mma():
            name = f"mma_{s.dtypes[0]}_{s.dtypes[1]}{'_in_halves' * s.in_halves}"
            return f"{name}({', '.join(map(out.pointer, (s.sums, s.left, s.right)))})"
        case _:
            assert isinstance(s, ir.Prefetch), f"{type(s).__name__} was left for the GPU"
    return None


def _definition(out: Expressions, s: ir.Definition) -> str:
    match s:
        case ir.Declare() | ir.Let():
            return out.value(s.value)
        case ir.Point():
            return out.pointer(s.address, s.target.dtype)
        case ir.Local() | Shared():
            return f"{type(s).__name__.lower()}({max(s.size, 1)}, {element_name(s.target.dtype)})"
    assert isinstance(s, Shuffle), f"{type(s).__name__} was left for the GPU"
    return f"shuffle({out.value(s.value)}, {s.distance})"


def _loop(out: Expressions, s: ir.For) -> None:
    """Not a `range`, which costs Numba far more to compile, and a division at run time."""
    start, stop, counter, end = out.dim(s.start), out.dim(s.stop), out.fresh(s.counter.name), out.fresh("end")
    out.lines.append(f"{counter} = {start}")
    if s.stop.value is None:  # The body may change a variable that it came from.
        out.lines.append(f"{end} = {stop}")
    with out.nested(f"while lt({counter}, {end if s.stop.value is None else stop})"):
        out.define(s.counter, counter)
        _block(out, s.body)
        out.lines.append(f"{counter} = add({counter}, {s.step})")
