"""A stream's state in the caller's own struct, where each of its buffers has a fixed place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...compiler.ir.arithmetic import equal, where
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, lift
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL
from ...compiler.lowering.records import leave_on_failure
from ...runtime.abi import ALIGNMENT, NUMBER_MARK, WORD_BYTES, Status, StreamField
from ...runtime.errors import ModelError
from .budget import Budget
from .procedures import State, refuse_if


class StateLayout:
    """The first buffer is the header."""

    def __init__(self, budget: Budget, open_dims: Sequence[str]) -> None:
        sizes = [budget.state_buffers.get(number, 0) for number in range(max(budget.state_buffers) + 1)]
        if None in sizes:
            raise ModelError(
                "an object file keeps its state in memory of a fixed size; pin or bound the open dims, "
                f"{list(open_dims)}, as in --dim batch=1 --dim past=0..512"
            )
        rooms = (size + -size % ALIGNMENT for size in sizes if size is not None)
        *self._starts, self.bytes = itertools.accumulate(rooms, initial=0)

    def buffer(self, k: KernelBuilder, number: Expr, size: Expr) -> Expr:
        """The service that generated code asks."""
        start = end = lift(0)
        for candidate, (first, last) in enumerate(itertools.pairwise([*self._starts, self.bytes])):
            start = k.let(where(equal(number, candidate), first, start))
            end = k.let(where(equal(number, candidate), last, end))
        text = f"the state needs a buffer of {NUMBER_MARK} bytes, but has one of {NUMBER_MARK}"
        refuse_if(k, size > end - start, Status.OUT_OF_MEMORY, text, size, end - start)
        return CALL[State.STREAM] + start

    def declarations(self, prefix: str) -> str:
        upper = prefix.upper()
        return f"""\
/* What one conversation or signal keeps from run to run. One that is zeroed is new, and an assignment copies it.
 * It serves one call at a time, and a run that fails leaves it as it was. Runs are fastest if it is aligned to 64. */
typedef struct {prefix}_state {{
    int64_t runs, length[2], can_truncate[2];
    int64_t buffers[{self.bytes // WORD_BYTES - len(StreamField)}];
}} {prefix}_state;

static inline void {prefix}_reset({prefix}_state *state) {{ state->runs = state->length[0] = 0; }}

/* How many positions its caches hold. */
static inline int64_t {prefix}_length(const {prefix}_state *state) {{ return state->length[state->runs & 1]; }}

/* Keeps the first `length` positions. It is refused if the model has state that each run replaces. */
static inline int {prefix}_truncate({prefix}_state *state, int64_t length) {{
    if (state->runs && !state->can_truncate[state->runs & 1]) return {upper}_BAD_INPUT;
    if (length < 0 || length > {prefix}_length(state)) return {upper}_BAD_INPUT;
    state->length[state->runs & 1] = length;
    return {upper}_OK;
}}

"""


def count_the_run(k: KernelBuilder) -> None:
    """That makes what it wrote the present state."""
    leave_on_failure(k)
    header = k.buffer_at(CALL[State.STREAM], DType.i64)
    k.store(header, StreamField.RUNS, header[StreamField.RUNS] + 1)
