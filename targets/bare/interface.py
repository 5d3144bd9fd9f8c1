"""The typed function that a C program calls, and the header that declares it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...runtime.abi import Kind, Status
from ...runtime.errors import Error, ModelError
from ...runtime.signature import DTYPE_NAMES, Port, Signature
from .services import MESSAGE_BYTES
from .state import StateLayout

_C_TYPES = {"float32": "float", "float64": "double"}
_STATUSES = (Status.OK, Status.BAD_INPUT, Status.OUT_OF_MEMORY, Status.BUFFER_TOO_SMALL)


@dataclass(frozen=True)
class Argument:
    """A port, under a name that C takes. `most` is how many elements it can have, if there is a limit."""

    name: str
    port: Port
    is_input: bool
    most: int | None

    @property
    def dims(self) -> tuple[int | str, ...]:
        return self.port.dims or ()

    @property
    def is_open(self) -> bool:
        return any(isinstance(extent, str) for extent in self.dims)

    def parameters(self) -> Iterator[str]:
        const = "const " if self.is_input else ""
        yield f"{const}{_c_type(self.port)} *{self.name}"
        if self.is_open and not self.is_input:
            yield f"size_t {self.name}_capacity"
        if self.is_open:
            yield f"{const}int64_t {self.name}_dims[{len(self.dims)}]"


@dataclass(frozen=True)
class Facts:
    """What a header tells. `arenas` has the bytes for up to so many threads, or nothing if there is no bound."""

    platform: str
    arenas: Mapping[int, int]
    most_threads: int
    stack_bytes: int
    state: StateLayout | None


def require_identifier(prefix: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise Error(f"the prefix {prefix!r} must be a letter followed by letters, digits or _")


def require_plain_tensors(signature: Signature, what: str) -> None:
    for port in signature.inputs + signature.outputs:
        if port.kind is not Kind.TENSOR or port.is_optional or port.dims is None or port.dtype.kind == "O":
            raise ModelError(
                f"{what} takes and gives only tensors of numbers with a known rank, but {port.name!r} is "
                f"{port.describe()}; compile a .kiln instead"
            )


def arguments_of(signature: Signature, limits: Sequence[int | None]) -> list[Argument]:
    """`limits` has one for each input and then for each output."""
    arguments, taken = [], set[str]()
    for position, (port, most) in enumerate(zip(signature.inputs + signature.outputs, limits, strict=True)):
        is_input = position < len(signature.inputs)
        name = "_".join(["in" if is_input else "out", *re.findall(r"[a-z0-9]+", port.name.lower())])[:48].rstrip("_")
        while not taken.isdisjoint(names := {name, f"{name}_dims", f"{name}_capacity"}):
            name += f"_{position}"
        taken |= names
        arguments.append(Argument(name, port, is_input, most))
    return arguments


def header(prefix: str, arguments: list[Argument], facts: Facts, cpu_check: str) -> str:
    upper = prefix.upper()
    ports = "\n".join(
        f"/* {_inert(x.port.name)}: {_inert(x.port.describe())} */"
        + ("" if x.most is None else f"\n#define {upper}_{x.name.upper()}_ELEMENTS {x.most}")
        for x in arguments
    )
    statuses = ", ".join(f"{upper}_{status.name} = {status.value}" for status in _STATUSES)
    rows = [*(", ".join(x.parameters()) for x in arguments), f"void *arena, size_t arena_bytes, {prefix}_error *error"]
    parameters = ",\n    ".join([f"{prefix}_state *state", *rows] if facts.state else rows)
    state = facts.state.declarations(prefix) if facts.state else ""
    pool = _pool(prefix, facts.most_threads, parameters) if facts.most_threads > 1 else ""
    return f"""\
/* A model that Tensorkiln compiled for {facts.platform}. Its object file needs no library. */
#ifndef {upper}_KILN_MODEL_H
#define {upper}_KILN_MODEL_H

#include <stddef.h>
#include <stdint.h>

{cpu_check}

#ifdef __cplusplus
extern "C" {{
#endif

{_arena_macros(upper, facts.arenas)}

/* The most stack that a run takes on any one thread, besides what a pool's own functions take. */
#define {upper}_STACK_BYTES {facts.stack_bytes}

/* Tensors are dense and row-major. Where a dim is open, ELEMENTS is the most that there can be. */
{ports}

enum {{ {statuses} }};

typedef struct {prefix}_error {{
    char message[{MESSAGE_BYTES}];
}} {prefix}_error;

{state}/* Runs the model on the calling thread. Unless it returns {upper}_OK, `error` says why; it may be null.
 * The arena is scratch memory for one call at a time. An output with open dims has room for `capacity` elements,
 * and its dims are written to `dims`. No output may overlap another argument. */
int {prefix}_run(
    {parameters});
{pool}
#ifdef __cplusplus
}}
#endif
#endif
"""


def _pool(prefix: str, most_threads: int, parameters: str) -> str:
    return f"""
/* The caller's threads, of which a run uses up to {most_threads}.
 * `run` calls `work(job, i)` for each i below `count`, on any threads and in any order, and returns once all those
 * calls have. `count` is never above `threads`. */
typedef struct {prefix}_pool {{
    size_t threads;
    void (*run)(void *context, void (*work)(void *job, size_t i), void *job, size_t count);
    void *context;
}} {prefix}_pool;

/* The same run, with the same results, on a pool. */
int {prefix}_run_on(
    const {prefix}_pool *pool,
    {parameters});
"""


def _arena_macros(upper: str, arenas: Mapping[int, int]) -> str:
    if not arenas:
        return (
            "/* This model's sizes have no bound, so choose an arena's size yourself, or use --dim NAME=LOW..HIGH. */"
        )
    *fewer, most = arenas
    if not fewer:
        return f"/* Enough for every run, at any alignment. */\n#define {upper}_ARENA_BYTES {arenas[1]}"
    choices = "".join(f"(threads) <= {count} ? {arenas[count]} : " for count in fewer if arenas[count] != arenas[most])
    return (
        "/* Enough for every run, at any alignment: on the calling thread, and on a pool. */\n"
        f"#define {upper}_ARENA_BYTES {arenas[1]}\n"
        f"#define {upper}_ARENA_BYTES_ON(threads) ({choices}{arenas[most]})"
    )


def _c_type(port: Port) -> str:
    """What C has no type for goes as its bits."""
    name = DTYPE_NAMES[port.dtype_code]
    if name in _C_TYPES:
        return _C_TYPES[name]
    return f"{'' if port.dtype.kind == 'i' else 'u'}int{8 * port.dtype.itemsize}_t"


def _inert(text: str) -> str:
    """A model's text, as it can stand in a comment."""
    return re.sub(r"[^A-Za-z0-9_.,:\[\] -]", "_", text)
