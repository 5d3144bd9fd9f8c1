"""What `compile` does for an object file: its system, its names, and its budgets of memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..api.compilation import Compilation
from ..api.objects import compile_object
from ..compiler.lowering.target import Target
from ..runtime.errors import Error
from ..targets.bare.objects import BareModel
from ..targets.bare.systems import BARE_METAL, SYSTEMS, System, host_system


def choose_system(target: Target, names: Sequence[str], system_name: str | None, float_abi: str | None) -> System:
    if target.form == "object":
        if system_name is not None:
            raise Error(f"{target.name} has no operating system; leave out --system")
        return BARE_METAL[float_abi or "hard"]
    if float_abi is not None:
        raise Error(f"--float-abi is for a Cortex-M, and {target.name} is not one")
    return host_system() if system_name is None and set(names) <= {"host"} else SYSTEMS[system_name or "linux"]


@dataclass(frozen=True)
class Budgets:
    """In bytes. `ram` holds the arena and the stack, and `flash` the code and the weights."""

    ram: int | None
    flash: int | None

    def breach(self, model: BareModel) -> str | None:
        if self.ram is not None and model.arena_bytes is None:
            return "the arena has no bound, so it cannot keep to --ram; bound the open dims, as in --dim batch=1..4"
        if self.ram is not None and (ram := (model.arena_bytes or 0) + model.stack_bytes) > self.ram:
            parts = f"{model.arena_bytes} of arena and {model.stack_bytes} of stack"
            peak = f" The peak is at {model.peak}: make that layer smaller, or quantize it." if model.peak else ""
            return f"the model needs {ram} bytes of RAM, {parts}, but --ram allows {self.ram}.{peak}"
        if self.flash is not None and model.flash_bytes > self.flash:
            return (
                f"the model needs {model.flash_bytes} bytes of flash, {model.weight_bytes} of them for weights, "
                f"but --flash allows {self.flash}. Quantize it, or make it smaller."
            )
        return None


def compile_within(budgets: Budgets, attempts: Iterable[Compilation], prefix: str, system: System) -> BareModel:
    """The first of the attempts that fits."""
    for compilation in attempts:
        model = compile_object(compilation, prefix, system)
        if not (breach := budgets.breach(model)):
            return model
    raise Error(breach)


def default_prefix(output: str) -> str:
    stem = os.path.splitext(os.path.basename(output))[0]
    return re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9_]", "_", stem))


def needs_of(model: BareModel) -> dict[str, Any]:
    return {f"{name}_bytes": getattr(model, f"{name}_bytes") for name in ("flash", "code", "arena", "stack")}
