"""The names that printed kernels call.

Numba's own operators widen integers, promote to float64 and fuse multiplies with adds, any of which would change
results, and they take it several times as long to compile. Each function here is one instruction instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_builtin
from numba.cuda.typing.templates import AbstractTemplate, infer_global

from .statements import RUN_BYTES

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_Build = Callable[..., Any]

TYPES = {
    "boolean": types.boolean,
    "f32": types.float32,
    "f64": types.float64,
    **{f"i{bits}": getattr(types, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(types, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
NAMESPACE: dict[str, Any] = {**TYPES, "inf": math.inf, "nan": math.nan}


def _define(name: str, result: Callable[..., Any], build: _Build, literal: int | None = None) -> None:
    """`result` gives the type from the operands'. `build` gets LLVM's builder, all those types, and the operands.

    The operand numbered `literal` must be a number in the source, and is then part of its type. Numba's own
    `@intrinsic` would serve, but it reloads every registry for each call that it types.
    """

    def function() -> None: ...

    def generic(_: Any, given: tuple[Any, ...], keywords: Any) -> Any:
        if literal is not None and not isinstance(given[literal], types.IntegerLiteral):
            return None
        return result(*map(types.unliteral, given))(*given)

    def generate(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        value = build(builder, _Types(context, signature.args, signature.return_type), *args)
        return context.get_dummy_value() if signature.return_type is types.void else value

    template = type(name, (AbstractTemplate,), {"key": function, "generic": generic})
    infer_global(function, types.Function(template))
    lower_builtin(function, types.VarArg(types.Any))(generate)
    NAMESPACE[name] = function


class _Types:
    def __init__(self, context: Any, operands: tuple[Any, ...], result: Any) -> None:
        self.operands, self.result = operands, context.get_value_type(result)
        self.is_signed = bool(operands) and getattr(operands[0], "signed", False)
        self.is_float = bool(operands) and isinstance(operands[0], types.Float)
        self.result_is_signed = getattr(result, "signed", False)
        self.converted = lambda builder, x: context.cast(builder, x, types.unliteral(operands[0]), result)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _assembly(builder: Any, text: str, constraints: str, result: Any, *args: Any, is_collective: bool = False) -> Any:
    code = ir.InlineAsm(ir.FunctionType(result, [arg.type for arg in args]), text, constraints, is_collective)
    return builder.call(code, args, attrs=("convergent",) if is_collective else ())


def _first(*operands: Any) -> Any:
    return operands[0]


def _always(type: Any) -> Callable[..., Any]:
    return lambda *_: type


# Arithmetic


def _libdevice(name: str) -> _Build:
    """`name` has {} where a float's differs from a double's, or else ends in f for a float."""

    def build(builder: Any, _: _Types, *args: Any) -> Any:
        is_single = args[0].type == _F32
        spelt = name.format("f" if is_single else "d") if "{}" in name else name + "f" * is_single
        return _call(builder, f"__nv_{spelt}", args[0].type, *args)

    return build


def _by_kind(floating: _Build, signed: str, unsigned: str) -> _Build:
    def build(builder: Any, given: _Types, *args: Any) -> Any:
        if given.is_float:
            return floating(builder, given, *args)
        return getattr(builder, signed if given.is_signed else unsigned)(*args)

    return build


def _instruction(name: str) -> _Build:
    return lambda builder, _, *args: getattr(builder, name)(*args)


def _comparison(sign: str) -> _Build:
    def build(builder: Any, given: _Types, a: Any, b: Any) -> Any:
        integers = builder.icmp_signed if given.is_signed else builder.icmp_unsigned
        return (builder.fcmp_ordered if given.is_float else integers)(sign, a, b)

    return build


_BINARY = {
    "add": _by_kind(_instruction("fadd"), "add", "add"),
    "sub": _by_kind(_instruction("fsub"), "sub", "sub"),
    "mul": _by_kind(_libdevice("{}mul_rn"), "mul", "mul"),  # With a rounding named, it is never fused.
    "div": _by_kind(_instruction("fdiv"), "sdiv", "udiv"),
    "rem": _by_kind(_libdevice("fmod"), "srem", "urem"),
    "shr": _by_kind(_instruction("lshr"), "ashr", "lshr"),
    "shl": _instruction("shl"),
    "and_": _instruction("and_"),
    "or_": _instruction("or_"),
    "xor": _instruction("xor"),
    "pow": _libdevice("pow"),
}
_UNARY = {"abs": "fabs", "round": "rint", "sqrt": "{}sqrt_rn"}
_UNARY |= {name: name for name in ("floor", "ceil", "exp", "expm1", "log", "log1p", "tanh", "erf", "atan")}

for _name, _build in _BINARY.items():
    _define(_name, _first, _build)
for _name, _function in _UNARY.items():
    _define(_name, _first, _libdevice(_function))
for _name, _sign in {"eq": "==", "lt": "<", "le": "<="}.items():
    _define(_name, _always(types.boolean), _comparison(_sign))
_define("fma", _first, _libdevice("fma"))
_define("not_", _first, _instruction("not_"))
_define("neg", _first, _by_kind(lambda builder, _, x: builder.fsub(x.type(-0.0), x), "neg", "neg"))
_define("select", lambda _, a, b: a, _instruction("select"))


# Dims, which are all i64


def _quotient(bits: int) -> _Build:
    def build(builder: Any, _: _Types, a: Any, b: Any) -> Any:
        return builder.zext(builder.udiv(*(builder.trunc(x, ir.IntType(bits)) for x in (a, b))), _I64)

    return build


def _flag(sign: str) -> _Build:
    return lambda builder, _, x: builder.zext(builder.icmp_signed(sign, x, _I64(0)), _I64)


def _extreme(sign: str) -> _Build:
    return lambda builder, _, a, b: builder.select(builder.icmp_signed(sign, a, b), a, b)


_define("quotient", _always(types.int64), _quotient(64))
_define("quotient32", _always(types.int64), _quotient(32))
_define("negative", _always(types.int64), _flag("<"))
_define("zero", _always(types.int64), _flag("=="))
_define("min", _always(types.int64), _extreme("<"))
_define("max", _always(types.int64), _extreme(">"))
_define("broadcast", _first, lambda builder, _, a, b: builder.select(builder.icmp_signed("==", b, _I64(1)), a, b))
_define("truth", _always(types.boolean), lambda builder, _, x: builder.icmp_signed("!=", x, x.type(0)))


# Conversions


def _named_type(_: Any, type: Any) -> Any:
    return type.instance_type


def _saturate(builder: Any, given: _Types, x: Any, _: Any) -> Any:
    source = "float" if x.type == _F32 else "double"
    target = ("" if given.result_is_signed else "u") + ("int" if given.result == _I32 else "ll")
    return _call(builder, f"__nv_{source}2{target}_rz", given.result, x)


def _converter(instruction: str, constraints: str) -> _Build:
    return lambda builder, given, x: _assembly(builder, f"{instruction} $0, $1;", constraints, given.result, x)


_define("bitcast", _named_type, lambda builder, given, x, _: builder.bitcast(x, given.result))
_define("convert", _named_type, lambda builder, given, x, _: given.converted(builder, x))
_define("saturate", _named_type, _saturate)
_define("from_half", _always(types.float32), _converter("cvt.f32.f16", "=f,h"))
_define("to_half", _always(types.uint16), _converter("cvt.rn.f16.f32", "=h,f"))


# Memory


def _pointer_to_named(_: Any, type: Any) -> Any:
    return types.CPointer(type.instance_type)


def _local(builder: Any, given: _Types, *_: Any) -> Any:
    slot = cgutils.alloca_once(builder, ir.ArrayType(given.result.pointee, given.operands[0].literal_value))
    slot.align = RUN_BYTES
    return builder.bitcast(slot, given.result)


def _shared(builder: Any, given: _Types, *_: Any) -> Any:
    type, module = ir.ArrayType(given.result.pointee, given.operands[0].literal_value), builder.module
    array = ir.GlobalVariable(module, type, f"shared{len(module.globals)}", _SHARED_SPACE)
    array.linkage, array.align, array.initializer = "internal", RUN_BYTES, type(ir.Undefined)
    return builder.bitcast(builder.addrspacecast(array, type.as_pointer()), given.result)


def _move(builder: Any, given: _Types, destination: Any, source: Any, _: Any) -> None:
    size, element = given.operands[2].literal_value, source.type.pointee
    element = element if element in (_F32, ir.DoubleType()) else _I32
    whole = ir.VectorType(element, size // (8 if element == ir.DoubleType() else 4)).as_pointer()
    value = builder.load(builder.bitcast(source, whole), align=size)
    builder.store(value, builder.bitcast(destination, whole), align=size)


def _fail(builder: Any, _: _Types, record: Any, message: Any, *numbers: Any) -> None:
    exchange = builder.cmpxchg(record, _I64(0), message, "monotonic", "monotonic")
    with builder.if_then(builder.extract_value(exchange, 1)):
        for position, number in enumerate(numbers, 1):
            builder.store(number, builder.gep(record, [_I64(position)]))


_define("local", _pointer_to_named, _local, literal=0)
_define("shared", _pointer_to_named, _shared, literal=0)
_define("pointer", _pointer_to_named, lambda builder, given, x, _: builder.inttoptr(x, given.result))
_define("recast", _pointer_to_named, lambda builder, given, x, _: builder.bitcast(x, given.result))
_define("address", _always(types.int64), lambda builder, _, x: builder.ptrtoint(x, _I64))
_define("advance", _first, lambda builder, _, x, offset: builder.gep(x, [offset]))
_define("load", lambda x, _: x.dtype, lambda builder, _, x, offset: builder.load(builder.gep(x, [offset])))
_define("store", _always(types.void), lambda builder, _, x, at, value: builder.store(value, builder.gep(x, [at])))
_define("move", _always(types.void), _move, literal=2)
_define(
    "atomic_max", _always(types.void), lambda builder, _, x, value: builder.atomic_rmw("max", x, value, "monotonic")
)
_define("fail", _always(types.void), _fail)


# Threads


def _register(name: str) -> _Build:
    return lambda builder, _: builder.zext(_call(builder, f"llvm.nvvm.read.ptx.sreg.{name}", _I32), _I64)


def _shuffle(builder: Any, _: _Types, x: Any, distance: Any) -> Any:
    every_lane, butterfly, last_lane = _I32(-1), _I32(3), _I32(31)
    result = ir.LiteralStructType([_I32, ir.IntType(1)])
    arguments = every_lane, butterfly, x, builder.trunc(distance, _I32), last_lane
    return builder.extract_value(_call(builder, "llvm.nvvm.shfl.sync.i32", result, *arguments), 0)


_define("block_number", _always(types.int64), _register("ctaid.x"))
_define("thread_number", _always(types.int64), _register("tid.x"))
_define("barrier", _always(types.void), lambda builder, _: _call(builder, "llvm.nvvm.barrier0", ir.VoidType()))
_define("shuffle", _first, _shuffle)


# Tensor cores, and the ways to them


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def _words_at(builder: Any, start: Any, count: int) -> list[Any]:
    return [builder.load(builder.gep(start, [_I64(i)])) for i in range(count)]


def _store_fields(builder: Any, start: Any, fields: Any) -> None:
    for position in range(len(fields.type)):
        builder.store(builder.extract_value(fields, position), builder.gep(start, [_I64(position)]))


def _address_in(builder: Any, space: int, pointer: Any) -> Any:
    """Within that state space; in shared memory it takes 32 bits."""
    address = builder.ptrtoint(builder.addrspacecast(pointer, pointer.type.pointee.as_pointer(space)), _I64)
    return builder.trunc(address, _I32) if space == _SHARED_SPACE else address


def _on_memory(builder: Any, text: str, constraints: str, result: Any, *args: Any) -> Any:
    """LLVM keeps it in order with barriers, loads and stores."""
    clobbering = f"{constraints},~{{memory}}".lstrip(",")
    return _assembly(builder, text, clobbering, result, *args, is_collective=True)


def _start_copy(builder: Any, _: _Types, destination: Any, source: Any, is_stored: Any) -> None:
    addresses = _address_in(builder, _SHARED_SPACE, destination), _address_in(builder, _GLOBAL_SPACE, source)
    source_bytes = builder.mul(builder.trunc(is_stored, _I32), _I32(RUN_BYTES))
    text = f"cp.async.cg.shared.global [$0], [$1], {RUN_BYTES}, $2;"
    _on_memory(builder, text, "r,l,r", ir.VoidType(), *addresses, source_bytes)


def _await_copies(builder: Any, given: _Types, _: Any) -> None:
    _on_memory(builder, f"cp.async.wait_group {given.operands[0].literal_value};", "", ir.VoidType())


def _load_matrices(modifier: str) -> _Build:
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {_registers(0, 4)}, [$4];"

    def build(builder: Any, _: _Types, words: Any, row: Any) -> None:
        result, address = ir.LiteralStructType([_I32] * 4), _address_in(builder, _SHARED_SPACE, row)
        _store_fields(builder, words, _on_memory(builder, text, "=r,=r,=r,=r,r", result, address))

    return build


def _add_product(builder: Any, instruction: str, sums: Any, left: list[Any], right: list[Any], count: int = 4) -> None:
    counts = [count, len(left), len(right), count]
    operands = map(_registers, itertools.accumulate(counts, initial=0), counts)
    kind = "f" if sums.type.pointee == _F32 else "r"
    constraints = ",".join([f"={kind}"] * count + ["r"] * len(left + right) + [kind] * count)
    text = f"mma.sync.aligned.{instruction} {', '.join(operands)};"
    result = ir.LiteralStructType([sums.type.pointee] * count)
    totals = _assembly(
        builder, text, constraints, result, *left, *right, *_words_at(builder, sums, count), is_collective=True
    )
    _store_fields(builder, sums, totals)


def _mma(instruction: str) -> _Build:
    def build(builder: Any, _: _Types, sums: Any, left: Any, right: Any) -> None:
        words = _words_at(builder, left, 4) + _words_at(builder, right, 2)
        if "tf32" in instruction:  # The tensor cores would only drop the last bits.
            singles = [builder.bitcast(word, _F32) for word in words]
            words = [_assembly(builder, "cvt.rna.tf32.f32 $0, $1;", "=r,f", _I32, x) for x in singles]
        _add_product(builder, instruction, sums, words[:4], words[4:])

    return build


def _mma_in_halves(builder: Any, _: _Types, sums: Any, left: Any, right: Any) -> None:
    a, b = _words_at(builder, left, 4), _words_at(builder, right, 2)
    _add_product(builder, "m16n8k8.row.col.f32.f16.f16.f32", sums, a[:2], b[:1])
    _add_product(builder, "m16n8k8.row.col.f32.f16.f16.f32", sums, a[2:], b[1:])


def _mma_bytes_in_halves(types: str) -> _Build:
    """Turing's instruction has half the rows too."""

    def build(builder: Any, _: _Types, sums: Any, left: Any, right: Any) -> None:
        a, b = _words_at(builder, left, 4), _words_at(builder, right, 2)
        for deeper, lower in itertools.product(range(2), repeat=2):
            own = builder.gep(sums, [_I64(2 * lower)])
            _add_product(builder, f"m8n8k16.row.col.s32.{types}.s32", own, [a[2 * deeper + lower]], [b[deeper]], 2)

    return build


def _pair(type: str) -> _Build:
    """The instruction takes the upper half first."""
    text = f"cvt.rn.{type}x2.f32 $0, $1, $2;"
    return lambda builder, _, low, high: _assembly(builder, text, "=r,f,f", _I32, high, low)


_VOID = _always(types.void)
_define("start_copy", _VOID, _start_copy)
_define("commit_copies", _VOID, lambda builder, _: _on_memory(builder, "cp.async.commit_group;", "", ir.VoidType()))
_define("await_copies", _VOID, _await_copies, literal=0)
_define("load_matrices", _VOID, _load_matrices(""))
_define("load_transposed_matrices", _VOID, _load_matrices(".trans"))
_define("mma_f16_f16_in_halves", _VOID, _mma_in_halves)
_define("mma_f32_f32", _VOID, _mma("m16n8k8.row.col.f32.tf32.tf32.f32"))
for _type in ("f16", "bf16"):
    _define(f"mma_{_type}_{_type}", _VOID, _mma(f"m16n8k16.row.col.f32.{_type}.{_type}.f32"))
    _define(f"pair_of_{_type}", _always(types.uint32), _pair(_type))
for (_left, _a), (_right, _b) in itertools.product({"i8": "s8", "u8": "u8"}.items(), repeat=2):
    _define(f"mma_{_left}_{_right}", _VOID, _mma(f"m16n8k32.row.col.s32.{_a}.{_b}.s32"))
    _define(f"mma_{_left}_{_right}_in_halves", _VOID, _mma_bytes_in_halves(f"{_a}.{_b}"))
