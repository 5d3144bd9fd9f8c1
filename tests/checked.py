"""The checked build, in which a kernel that leaves its buffers or reads what nothing wrote cannot go unnoticed.

The memory plan is the real one, but memory is poisoned whenever it changes hands. For each launch, the host program
calls back here to move every buffer (operands, weights, results and scratch) up against a guard page.
"""

import ctypes
import mmap
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from support import require_linux
from tensorkiln.api.compilation import assemble
from tensorkiln.compiler.ir import dims as d
from tensorkiln.compiler.ir.dtypes import DType
from tensorkiln.compiler.ir.fused import Fused
from tensorkiln.compiler.ir.indexing import dot
from tensorkiln.compiler.ir.primitives import Concat, Constant
from tensorkiln.compiler.ir.scalars import lift
from tensorkiln.compiler.kernel.ir import CALL, THREADS
from tensorkiln.compiler.lowering import blocks
from tensorkiln.compiler.lowering.host import Host
from tensorkiln.compiler.lowering.memory import Memory
from tensorkiln.compiler.routines.tracing import Routine
from tensorkiln.runtime.abi import CallField, Service

_GUARD_BYTES, _LEAST_ROOM, _MARGIN = 1 << 24, 1 << 22, 256


class _Slot:
    """Room between two guards. What it holds touches one, and has a margin of poison on its other side."""

    def __init__(self, room):
        self.room = room + -room % mmap.PAGESIZE
        self._pages = mmap.mmap(-1, self.room + 2 * _GUARD_BYTES, access=mmap.ACCESS_COPY)
        self._start = np.frombuffer(self._pages, np.uint8).ctypes.data + _GUARD_BYTES
        for guard in (self._start - _GUARD_BYTES, self._start + self.room):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(_GUARD_BYTES), 0) == 0

    def hold(self, source, size, mode):
        address = self._start + (self.room - size if mode.guards_end else 0)
        self._margin, self._poison = address - _MARGIN if mode.guards_end else address + size, mode.poison
        ctypes.memset(self._margin, mode.poison, _MARGIN)
        return ctypes.memmove(address, source, size)

    def is_margin_whole(self):
        return ctypes.string_at(self._margin, _MARGIN) == bytes([self._poison]) * _MARGIN


class Mode(NamedTuple):
    guards_end: bool
    poison: int


# As a float, one poison is NaN and the other is huge, which survives the comparisons that drop a NaN.
MODES = Mode(True, 0xFF), Mode(False, 0x7B), Mode(True, 0x7B), Mode(False, 0xFF)


class _Hook(IntEnum):
    """Further entries of the runtime's table."""

    POISON = len(Service)
    LEND = auto()
    RECLAIM = auto()


class _Warden:
    """What the host program calls, through a function table of its own. It serves one run at a time."""

    def __init__(self):
        self.mode, self.faults, self._slots, self._lent = MODES[0], [], [], []
        signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
        self._table = (signature * (max(_Hook) + 1))()
        for hook in _Hook:
            self._table[hook] = signature(getattr(self, hook.name.lower()))

    def install(self, k):
        """Writes the code that puts the longer table in the place of the runtime's."""
        usual = k.buffer_at(CALL[CallField.TABLE], DType.i64)
        longer = k.buffer_at(lift(ctypes.addressof(self._table)), DType.i64)
        with k.loop(0, len(Service)) as entry:
            k.store(longer, entry, usual[entry])
        k.store(CALL, CallField.TABLE, longer.address())

    def call(self, k, hook, address=0, size=0, is_written=False):
        """Writes the call."""
        return k.request(hook, address, size, int(is_written))

    def poison(self, call, address, size, _):
        return ctypes.memset(address, self.mode.poison, max(size, 0)) or 0

    def lend(self, call, address, size, is_written):
        size, slot = max(size, 0), self._slots.pop() if self._slots else None
        if slot is None or slot.room < size + _MARGIN:
            slot = _Slot(max(size + _MARGIN, _LEAST_ROOM))
        self._lent.append((slot, address, copy := slot.hold(address, size, self.mode), size, is_written))
        return copy

    def reclaim(self, call, count, *_):
        for _ in range(count):
            slot, address, copy, size, is_written = self._lent.pop()
            if is_written:
                ctypes.memmove(address, copy, size)
            elif ctypes.string_at(address, size) != ctypes.string_at(copy, size):
                self.faults.append("a kernel wrote to an operand, or its operand and its result overlap")
            if not slot.is_margin_whole():
                self.faults.append("a kernel wrote outside a buffer")
            self._slots.append(slot)
        return 0


_WARDEN = _Warden()


class _PoisonedMemory(Memory):
    def acquire(self, type, *arguments):
        place = super().acquire(type, *arguments)
        _WARDEN.call(self._k, _Hook.POISON, place.address, type.bytes)
        return place

    def release(self, place):
        if place.slot:
            _WARDEN.call(self._k, _Hook.POISON, place.address, place.slot.size)
        super().release(place)


class _CheckedHost(Host):
    def __init__(self, graph, target):
        super().__init__(graph, target)
        _WARDEN.install(self.k)
        self.memory, self._current = _PoisonedMemory(self.k, [*graph.nodes[0].primitive.binds, THREADS.symbol]), None

    def _output(self, position, type):
        _WARDEN.call(self.k, _Hook.POISON, address := super()._output(position, type), type.bytes)
        return address

    def _node(self, node):
        self._current = node if isinstance(node.primitive, Fused | Routine) else None
        super()._node(node)
        self._current = None

    def launch(self, kernel, operands, further, sizes=None):
        if sizes:
            self._block = [self.k.bind(lift(sizes[x])) for x in (blocks.ROWS, blocks.COLUMNS, blocks.PITCH)]
        super().launch(kernel, operands, further, sizes)

    def _spans(self, kernel):
        """The bytes that the kernel may touch in each buffer, and whether it may write to them."""
        if (node := self._current) is None:  # The copy of a block, for a sequence.
            (*shape, pitch), size = self._block, kernel.buffers[0].dtype.bytes
            return [(d.product(shape) * size, False), (_reach(shape, (pitch, 1)) * size, True)]
        spans = [(x.tensor.bytes, False) for x in node.inputs]
        for x in node.outputs:
            whole = x.uses[0].output if x.uses and isinstance(x.uses[0].primitive, Concat) else None
            spans.append((x.tensor.bytes if whole is None else _reach(x.shape, whole.strides) * x.dtype.bytes, True))
        for buffer in kernel.buffers[len(spans) :]:
            if buffer in kernel.scratch:
                spans.append((kernel.scratch[buffer] * buffer.dtype.bytes, True))
            else:
                number, packing = kernel.packed[buffer]
                spans.append((packing(node.inputs[number].made_by(Constant).array).nbytes, False))
        return spans

    def _call(self, kernel, addresses):
        """A result that overwrites an operand shares its loan, as it shares its memory."""
        places = list(zip(kernel.buffers, addresses, self._spans(kernel), strict=True))
        used = {(address, size): is_written for x, address, (size, is_written) in places if x in kernel.free}
        loans = {place: _WARDEN.call(self.k, _Hook.LEND, *place, is_written) for place, is_written in used.items()}
        super()._call(kernel, [loans.get((address, size), address) for _, address, (size, _) in places])
        _WARDEN.call(self.k, _Hook.RECLAIM, len(loans))


def _reach(shape, strides):
    """From a strided block's first element to past its last."""
    return d.less(0, d.product(shape)) * (dot([extent - 1 for extent in shape], strides) + 1)


def _guarded(value):
    """The host program itself reads some inputs, so they lie at a guard for the whole run."""
    if isinstance(value, list):
        return list(map(_guarded, value))
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return value
    dense = np.require(value, requirements="C")
    address = _WARDEN.lend(None, dense.ctypes.data, dense.nbytes, False)
    memory = (ctypes.c_uint8 * dense.nbytes).from_address(address)
    memory.original = dense  # Kept alive, to be compared with its copy after the run.
    return np.ndarray(dense.shape, dense.dtype, memory)


class CheckedModel:
    """Runs like a `Model`. A stray access is a segmentation fault or an AssertionError, or shows as poison."""

    def __init__(self, compilation, threads=1):
        require_linux()
        self.program = _CheckedHost(compilation.graph, compilation.target).write()
        self._model = assemble(self.program, compilation.target, compilation.signature, {}, threads)

    def run(self, feeds, mode=MODES[0]):
        _WARDEN.mode, _WARDEN.faults = mode, []
        guarded = {name: _guarded(value) for name, value in feeds.items()}
        try:
            outputs = self._model.run(guarded)
        finally:
            _WARDEN.reclaim(None, len(_WARDEN._lent))
        assert not _WARDEN.faults, _WARDEN.faults[0]
        return outputs
