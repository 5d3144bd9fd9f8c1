"""WebAssembly as a CPU with vectors of 16 bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...compiler.kernel.ir import Kernel
from ...runtime.errors import Error
from ...runtime.format import Image
from ...runtime.precision import Precision
from ..cpu.gemm.microkernels.wasm import SIMD128
from ..cpu.machines import Machine
from ..cpu.target import CpuTarget
from ..llvm.machine_code import Processor
from ..llvm.text import Features
from .spelling import respelt

# What every browser has had since Safari 16.4.
SIMD = Processor(
    "wasm32-unknown-unknown", "mvp", "+simd128,+atomics,+bulk-memory,+mutable-globals,+nontrapping-fptoint,+sign-ext"
)
RELAXED_SIMD = replace(SIMD, features=f"{SIMD.features},+relaxed-simd")
WASM32 = Machine(
    name="wasm32",
    examples="Browsers and Node, as a JavaScript module",
    cpu=None,
    processor=RELAXED_SIMD,
    features=Features(fma=True, half_conversions=False),
    vector_bytes=16,
    cache_bytes=512 * 1024,
    microkernels=SIMD128,
)


@dataclass(frozen=True)
class WasmTarget(CpuTarget):
    form = "module"

    def llvm(self, entry: Kernel) -> str:
        return respelt(super().llvm(entry))

    def image(self, entry: Kernel) -> Image:
        raise Error("wasm32 makes a JavaScript module and no .kiln; use `tensorkiln compile MODEL --target wasm32`")


def find_wasm_targets(names: Sequence[object], compact: bool, precision: Precision) -> list[WasmTarget]:
    if WASM32.name not in names:
        return []
    if any(name != WASM32.name for name in names):
        raise Error("wasm32 makes a JavaScript module, which holds no other target; compile for it alone")
    return [WasmTarget(WASM32, compact, precision)]
