"""Cuts a kernel into launches.

Only the end of a launch orders the threads of a whole grid, so each parallel loop is a launch of its own. What
lies around those loops runs on the host if it touches no memory, and otherwise in one block of the GPU.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TypeVar

from ...compiler.ir import dims as d
from ...compiler.ir.dims import dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import find, lift
from ...compiler.ir.terms import Leaf, Term
from ...compiler.kernel import ir
from ...compiler.kernel.ir import THREADS
from .lanes import across_threads, threads_for
from .statements import MAX_BLOCKS, Grid

THREADS_PER_BLOCK = 256
S = TypeVar("S", bound=ir.Statement)


def cut(kernel: ir.Kernel) -> ir.Block:
    """Statements for the host, among which each `Grid` stands for a launch."""
    assigned = {s.variable for s in ir.statements(kernel.body) if isinstance(s, ir.Assign)}
    return list(_cut(kernel.body, assigned))


def _cut(block: ir.Block, assigned: set[ir.Variable]) -> Iterator[ir.Statement]:
    position = 0
    while position < len(block):
        s, end = block[position], position + 1
        if not _suits_host(s, assigned):
            end = _end_of_serial_run(block, position, assigned)
            yield _teams(_counter("block", 1), dim(1), _serial(block[position:end]))
        elif isinstance(s, ir.Parallel):
            yield _grid_of(s)
        elif isinstance(s, Grid):
            yield s
        else:
            yield with_blocks(s, [list(_cut(inner, assigned)) for inner in s.blocks])
        position = end


def _suits_host(s: ir.Statement, assigned: set[ir.Variable]) -> bool:
    if find("load", *_terms(s)) or find("fault", *_terms(s)) or any(term.width > 1 for term in _terms(s)):
        return False
    match s:
        case Grid() | ir.Parallel() | ir.Let() | ir.Point():
            return True
        case ir.Declare():
            return s.target not in assigned and s.target.width == 1
        case ir.For() | ir.Branch():
            launches = any(isinstance(x, Grid | ir.Parallel) for x in ir.statements([s]))
            return launches and not _breaks_out(s.body) and not _returns_quietly([s])
    return False


def _terms(s: ir.Statement) -> list[Term]:
    return [part for part in s.parts() if isinstance(part, Term)]


def _breaks_out(block: ir.Block) -> bool:
    """Of the loop that the block is the body of."""
    branches = (inner for s in block if isinstance(s, ir.Branch) for inner in s.blocks)
    return any(isinstance(s, ir.Break) for s in block) or any(map(_breaks_out, branches))


def _end_of_serial_run(block: ir.Block, start: int, assigned: set[ir.Variable]) -> int:
    """It goes on until the rest can do without its registers, and the host can take over."""
    for end in range(start + 1, len(block)):
        defined: set[Leaf] = {leaf for s in block[start:end] for leaf in s.defines}
        if _returns_quietly(block[start:end]):
            break
        if _suits_host(block[end], assigned) and defined.isdisjoint(ir.free_leaves(block[end:])):
            return end
    return len(block)


def _returns_quietly(block: ir.Block) -> bool:
    """Without a fault, by which the host would know to skip the launches that follow."""
    inside = list(ir.statements(block))
    pairs = zip([None, *inside], inside, strict=False)
    return any(isinstance(s, ir.Return) and not isinstance(before, ir.Evaluate) for before, s in pairs)


def _counter(name: str, limit: d.DimLike) -> d.Symbol:
    return d.counter(f"launch_{name}", limit).symbol


def with_blocks(s: S, blocks: list[ir.Block]) -> S:
    new = copy.copy(s)
    for name, block in zip(("body", "otherwise"), blocks, strict=False):
        setattr(new, name, block)
    return new


def _serial(block: ir.Block) -> ir.Block:
    def loop(s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.Parallel):
            return ir.For(s.counter, dim(0), s.count, 1, body=[ir.Let(s.worker, lift(0)), *s.body])
        return with_blocks(s, [_serial(inner) for inner in s.blocks])

    return list(map(loop, block))


def _teams(block: d.Symbol, count: d.Dim, body: ir.Block) -> Grid:
    """Blocks with a thread for each lane of the body's vectors."""
    threads = threads_for(body)
    thread = _counter("thread", threads)
    return Grid(block, thread, count, threads, body=across_threads(body, thread.dim) if threads > 1 else body)


def _grid_of(s: ir.Parallel) -> Grid:
    """Usually a thread for each item, so that neighbours in memory are neighbours in a warp."""
    if s.worker in ir.free_leaves(s.body):  # Private scratch has room for only so many workers.
        loop = ir.For(s.counter, s.worker.dim, s.count, THREADS.high, body=s.body)
        return _teams(s.worker, d.minimum(s.count, THREADS.high), [loop])
    if threads_for(s.body) > 1:
        return _teams(s.counter, s.count, s.body)
    blocks = d.ceildiv(s.count, THREADS_PER_BLOCK)
    block, thread = _counter("block", d.minimum(blocks, MAX_BLOCKS)), _counter("thread", THREADS_PER_BLOCK)
    item = block.dim * THREADS_PER_BLOCK + thread.dim
    guarded = ir.Branch(lift(d.less(item, s.count), DType.bool), body=[ir.Let(s.counter, lift(item)), *s.body])
    return Grid(block, thread, blocks, THREADS_PER_BLOCK, body=[guarded])
