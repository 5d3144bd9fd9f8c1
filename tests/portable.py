"""Any CPU's micro-kernels in plain arithmetic, since the checked build runs only on this one."""

from dataclasses import dataclass, replace

from tensorkiln.targets.llvm.dots import Instruction, spelt_out
from tensorkiln.targets.llvm.instructions import shuffle


@dataclass(frozen=True)
class _TwoByTwo:
    """Two rows by two columns, each of two words."""

    dot: object

    def __call__(self, body, left, right, total):
        for word in (0, 1):
            rows = shuffle(body, left, left, [word, word, 2 + word, 2 + word])
            columns = shuffle(body, right, right, [word, 2 + word] * 2)
            total = self.dot(body, rows, columns, total)
        return total


def runnable_here(microkernel):
    instruction = microkernel.instruction
    # This one saturates, which only the real thing shows.
    if instruction is None or instruction.name == "vpmaddubsw":
        return microkernel
    dot = spelt_out(instruction.name, microkernel.a, microkernel.b).emit
    emit = _TwoByTwo(dot) if instruction.name.endswith("mmla") else dot
    return replace(microkernel, instruction=Instruction(instruction.name, emit))
