"""A kernel's stub: the function on the host that takes its place, and queues its launches."""

from __future__ import annotations

from collections.abc import Iterator

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Symbol, dim
from ...compiler.ir.dtypes import FLOATS, DType
from ...compiler.ir.scalars import Computed, Expr, find, lift, walk
from ...compiler.ir.substitution import Substitution
from ...compiler.ir.terms import Leaf, Term, of_kind
from ...compiler.kernel import ir
from ...compiler.kernel.verifier import verify
from ...runtime.abi import Service
from ...runtime.errors import ModelError
from .expressions import FAULT
from .launches import cut, with_blocks
from .package import MAX_ARGUMENTS, Operation, Package
from .source import print_source
from .statements import ARCHITECTURE, Grid


def device_arguments(operation: Operation, *arguments: Expr | Dim | int) -> list[Expr]:
    """Those of `Service.DEVICE`, which always takes four."""
    return [lift(x) for x in (operation.value, *arguments, 0, 0, 0)[:4]]


def stub_of(kernel: ir.Kernel, package: Package) -> ir.Kernel:
    verify(kernel)

    def rewrite(block: ir.Block, architectures: list[int]) -> Iterator[ir.Statement]:
        for s in block:
            if isinstance(s, Grid):
                yield from _launch(kernel.name, s, package, architectures)
            else:
                sides = zip(s.blocks, _reaching(s, architectures), strict=True)
                yield with_blocks(s, [list(rewrite(*side)) for side in sides])

    body = list(rewrite(cut(kernel), list(package.architectures)))
    if ARCHITECTURE.symbol in kernel.free:
        request = _request(Operation.IMAGE)
        body = [request, ir.Let(ARCHITECTURE.symbol, request.target.value), *body]
    return ir.Kernel(kernel.name, kernel.buffers, body, kernel.scratch, kernel.packed)


def _reaching(s: ir.Statement, architectures: list[int]) -> list[list[int]]:
    """For each of its blocks, the architectures on which it can run."""
    if not isinstance(s, ir.Branch) or s.condition.leaves != ARCHITECTURE.leaves:
        return [architectures for _ in s.blocks]
    taking = [number for number in architectures if Substitution({ARCHITECTURE: number}).expr(s.condition).attr]
    return [taking, [number for number in architectures if number not in taking]]


def _request(operation: Operation, *arguments: Expr | Dim | int) -> ir.Request:
    return ir.Request(ir.Variable("answer", DType.i64), Service.DEVICE, tuple(device_arguments(operation, *arguments)))


def _launch(name: str, grid: Grid, package: Package, architectures: list[int]) -> Iterator[ir.Statement]:
    inside = list(ir.statements(grid.body))
    terms = [part for s in inside for part in s.parts() if isinstance(part, Term)]
    given = ir.free_leaves(grid.body) - {grid.block, grid.thread}
    words: dict[Leaf | Computed, Expr] = {atom: lift(atom.dim) for atom in _host_extents(terms, given)}
    prelude: ir.Block = []
    for leaf in of_kind(Leaf, given):
        if isinstance(leaf, ir.Variable):
            word = d.symbol(f"bits_{leaf.name}", -(2**63), 2**63 - 1)
            bits = DType[f"u{8 * leaf.dtype.bytes}"] if leaf.dtype in FLOATS else leaf.dtype
            words[word.symbol] = _as(leaf.value, bits).cast(DType.i64)
            prelude.append(ir.Declare(leaf, _as(lift(word).cast(bits), leaf.dtype)))
        else:
            assert isinstance(leaf, ir.Buffer | Symbol)
            words[leaf] = leaf.address() if isinstance(leaf, ir.Buffer) else lift(leaf.dim)
    if find("fault", *terms):
        yield (request := _request(Operation.FAULT))
        words[FAULT] = request.target.value
    if len(words) > MAX_ARGUMENTS:
        raise ModelError(f"a kernel needs {len(words)} arguments, but a GPU takes {MAX_ARGUMENTS}; compile for 'host'")

    whole = with_blocks(grid, [prelude + grid.body])
    number = package.number_of_kernel(name, print_source(whole, list(words), package.number_of_message), architectures)
    yield ir.Local(arguments := ir.Buffer("arguments", DType.i64), max(len(words), 1))
    for position, value in enumerate(words.values()):
        yield ir.Store(arguments, dim(position), value, dim(1))
    yield _request(Operation.LAUNCH, number, grid.count, arguments.address())
    if any(isinstance(s, ir.Return) for s in inside) and FAULT in words:
        yield _request(Operation.READ)  # It may have left its results unwritten, so nothing may follow a fault.


def _host_extents(terms: list[Term], given: set[Leaf]) -> list[Computed]:
    """Those that every thread would compute alike, some of them in float64: the length of a Range, for one."""
    symbols = set(of_kind(Symbol, given))
    return [x for x in walk(*terms) if isinstance(x, Computed) and x.leaves <= symbols and not find("fault", x)]


def _as(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype is dtype else x.bitcast(dtype)
