"""Kernels as LLVM functions. The body of a parallel loop becomes a task of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...compiler.ir.dims import Symbol
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr
from ...compiler.ir.terms import Leaf, of_kind
from ...compiler.kernel import ir
from ...compiler.kernel.verifier import verify
from ...runtime.abi import Service
from .expressions import Expressions
from .indices import in_memory
from .instructions import binary, convert, operate
from .text import Body, Features, Module, Operand, literal, type_name

ENTRY = "kiln_entry"
# Gives the name of a kernel's function, which it has seen to be defined or declared.
Namer = Callable[[ir.Kernel], str]


def emit_module(entry: ir.Kernel, features: Features) -> str:
    """A whole program."""
    module = Module(features)
    define_entry(module, entry, _defining(module))
    return str(module)


def define_entry(module: Module, entry: ir.Kernel, name_of: Namer) -> None:
    """Its buffers arrive as words, as `kiln_entry` of the runtime's abi.h has them."""
    verify(entry)
    function = _Function(module, name_of, ENTRY, entry.body)
    for buffer in entry.buffers:
        function.indices.define(buffer, function.body.name(f"inttoptr i64 %{buffer.name} to ptr"))
    function.block(entry.body)
    function.finish([f"i64 %{buffer.name}" for buffer in entry.buffers], "dso_local")


def define_kernel(module: Module, kernel: ir.Kernel, name_of: Namer, name: str, linkage: str) -> None:
    verify(kernel)
    function = _Function(module, name_of, name, kernel.body)
    types = parameter_types(kernel)
    for position, leaf in enumerate(types):
        function.receive(leaf, f"%arg{position}")
    function.block(kernel.body)
    function.finish([f"{type} %arg{position}" for position, type in enumerate(types.values())], linkage)


def parameter_types(kernel: ir.Kernel) -> dict[Leaf, str]:
    """Of the buffers and symbols that it uses, which come after the call."""
    used = (leaf for leaf in (*kernel.buffers, *kernel.symbols) if leaf in kernel.free)
    return {leaf: "ptr" if isinstance(leaf, ir.Buffer) else "i64" for leaf in used}


def _defining(module: Module) -> Namer:
    names: dict[ir.Kernel, str] = {}

    def name_of(kernel: ir.Kernel) -> str:
        if kernel not in names:
            names[kernel] = f"{kernel.name}.{len(names)}"
            define_kernel(module, kernel, name_of, names[kernel], "internal")
        return names[kernel]

    return name_of


@dataclass(frozen=True)
class Procedure:
    """A function from words to a word, like those of the runtime's table. A `Return` in its body gives 0."""

    name: str
    parameters: tuple[ir.Variable, ...]
    body: ir.Block
    result: Expr


def emit_procedures(procedures: Sequence[Procedure], features: Features) -> str:
    module = Module(features)
    name_of = _defining(module)
    for procedure in procedures:
        function = _Function(module, name_of, procedure.name, procedure.body, "i64 0")
        for parameter in procedure.parameters:
            function.receive(parameter, f"%{parameter.name}")
        function.block(procedure.body)
        function.finish([f"i64 %{parameter.name}" for parameter in procedure.parameters], result=procedure.result)
    return str(module)


class _Function:
    def __init__(self, module: Module, name_of: Namer, name: str, block: ir.Block, early_result: str = "void") -> None:
        self._module = module
        self._name_of = name_of
        self._name = name
        self._early_result = early_result
        self._assigned = {s.variable for s in ir.statements(block) if isinstance(s, ir.Assign)}
        self.body = Body(module)
        self._expressions = Expressions(self.body)
        self.indices, self._evaluate = self._expressions.indices, self._expressions.evaluate
        self.indices.define(ir.CALL, "%call")
        self._exits: list[str] = []

    def finish(self, parameters: Sequence[str], linkage: str = "internal", result: Expr | None = None) -> None:
        self._expressions.begin_statement()
        type, returned = ("void", "void") if result is None else ("i64", str(self._evaluate(result)))
        head = f"define {linkage} {type} @{self._name}({', '.join(['ptr %call', *parameters])}) #0"
        self._module.functions.append(f"{head} {{\n{self.body.text()}\n  ret {returned}\n}}")

    def block(self, block: ir.Block) -> None:
        for statement in block:
            self._expressions.begin_statement()
            self._statement(statement)

    def _statement(self, s: ir.Statement) -> None:
        body, expressions = self.body, self._expressions
        match s:
            case ir.Declare():
                self._declare(s.target, self._evaluate(s.value))
            case ir.Assign():
                value = body.splat(self._evaluate(s.value), s.variable.width)
                body.do(f"store {value}, ptr {expressions.slots[s.variable]}")
            case ir.Let():
                self.indices.define(s.target, self._evaluate(s.value))
            case ir.Point():
                pointer = expressions.pointer(s.address)
                is_near = s.address.op == "address" and s.address.dims[0].value is not None
                is_shared = is_near and self._module.features.few_registers
                self.indices.define(s.target, pointer if is_shared else body.opaque(pointer))
            case ir.Local():
                array = f"[{s.size} x {type_name(in_memory(s.target.dtype))}]"
                self.indices.define(s.target, body.slot(array, self._module.features.stack_alignment))
            case ir.Request():
                self._declare(s.target, expressions.request(s.service, *map(self._evaluate, s.arguments)))
            case ir.Store() if s.mask == 1:
                expressions.accesses.store(s.buffer, s.offset, self._evaluate(s.value), None)
            case ir.Store():
                with expressions.under(self.indices.truth(s.mask)):
                    expressions.accesses.store(s.buffer, s.offset, self._evaluate(s.value), expressions.mask)
            case ir.Prefetch():
                read, second_level, data = (literal(flag, DType.i32) for flag in (0, 2, 1))
                body.intrinsic("prefetch.p0", "void", ("ptr", expressions.pointer(s.address)), read, second_level, data)
            case ir.Evaluate():
                self._evaluate(s.value)
            case ir.For():
                dtype = self.indices.type_for(s.start, s.stop, s.stop + s.step)
                self._loop(s.counter, self.indices.dim(s.start, dtype), self.indices.dim(s.stop, dtype), s.step, s.body)
            case ir.Parallel():
                self._parallel(s)
            case ir.Branch():
                condition, sides = self._evaluate(s.condition), []
                for block in s.blocks:
                    with body.nested(is_branch=True) as lines:
                        self.block(block)
                    sides.append(lines)
                body.choose(condition, *sides)
            case ir.Break() | ir.Return():
                leave = f"ret {self._early_result}" if isinstance(s, ir.Return) else f"br label %{self._exits[-1]}"
                body.do(leave, f"{body.label('dead')}:")
            case ir.Launch():
                self._launch(s)

    def _declare(self, variable: ir.Variable, value: Operand) -> None:
        value = self.body.splat(value, variable.width)
        # Instructions treat a constant float in ways of their own, which could change the sign of a zero.
        if variable not in self._assigned and (value.name.startswith("%") or variable.dtype is DType.i64):
            self._expressions.fixed[variable] = value
            return
        self._expressions.fixed.pop(variable, None)
        self._expressions.slots[variable] = slot = self.body.slot(value.type)
        self.body.do(f"store {value}, ptr {slot}")

    def _loop(self, counter: Symbol, start: Operand, stop: Operand, step: int, block: ir.Block) -> None:
        body = self.body
        slot, head, end = body.slot(start.type), body.label("loop"), body.label("done")
        self._exits.append(end)
        with body.nested() as lines:
            position = body.value(f"load {start.type}, ptr {slot}", start.dtype)
            self.indices.define(counter, convert(body, position, DType.i64))
            self.block(block)
            following = binary(body, "add nsw", position, literal(step, start.dtype))
            body.do(f"store {following}, ptr {slot}")
            body.do(f"br {operate(body, 'lt', following, stop)}, label %{head}, label %{end}")
        self._exits.pop()
        body.do(f"store {start}, ptr {slot}")
        body.do(f"br {operate(body, 'lt', start, stop)}, label %{head}, label %{end}", f"{head}:", *lines, f"{end}:")

    def _argument(self, leaf: Leaf) -> tuple[str, str]:
        """The type and the name by which a leaf's present value is handed to another function."""
        value = self._evaluate(leaf.value) if isinstance(leaf, ir.Variable) else self.indices.lookup(leaf)
        return (value.type, value.name) if isinstance(value, Operand) else ("ptr", value)

    def receive(self, leaf: Leaf, name: str) -> None:
        if isinstance(leaf, ir.Variable):
            self._declare(leaf, Operand(name, leaf.dtype, leaf.width))
        else:
            self.indices.define(leaf, name if isinstance(leaf, ir.Buffer) else Operand(name, DType.i64))

    def _parallel(self, s: ir.Parallel) -> None:
        body, task = self.body, _Function(self._module, self._name_of, self.body.label(f"{self._name}.task"), s.body)
        captured = of_kind(Leaf, ir.free_leaves(s.body) - {s.counter, s.worker})
        arguments = [self._argument(leaf) for leaf in captured]
        record = f"{{{', '.join(type for type, _ in arguments)}}}"
        closure, received = body.slot(record), task.body.name("inttoptr i64 %closure to ptr")

        def field(within: Body, pointer: str, position: int) -> str:
            return within.name(f"getelementptr {record}, ptr {pointer}, i32 0, i32 {position}")

        for position, (leaf, (type, name)) in enumerate(zip(captured, arguments, strict=True)):
            body.do(f"store {type} {name}, ptr {field(body, closure, position)}")
            task.receive(leaf, task.body.name(f"load {type}, ptr {field(task.body, received, position)}"))
        task.receive(s.worker, "%worker")
        task._loop(s.counter, Operand("%begin", DType.i64), Operand("%end", DType.i64), 1, s.body)
        task.finish(["i64 %closure", "i64 %begin", "i64 %end", "i64 %worker"])
        addresses = (self._expressions.address(pointer) for pointer in (f"@{task._name}", closure))
        self._expressions.request(Service.PARALLEL, *addresses, self.indices.dim(s.count), self.indices.dim(s.cost))

    def _launch(self, s: ir.Launch) -> None:
        kernel = s.kernel
        pairs = zip([*kernel.buffers, *kernel.symbols], s.addresses + s.arguments, strict=True)
        arguments = [
            f"ptr {self._expressions.pointer(x)}" if isinstance(leaf, ir.Buffer) else str(self._evaluate(x))
            for leaf, x in pairs
            if leaf in kernel.free
        ]
        self.body.do(f"call void @{self._name_of(kernel)}({', '.join(['ptr %call', *arguments])})")
