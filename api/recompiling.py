"""A compiled model that can follow its pickle to another kind of CPU. Nothing here imports the compiler until then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..runtime import _native
from ..runtime.errors import Error
from ..runtime.format import Cpu
from ..runtime.model import Model
from .origin import Origin


class CompiledModel(Model):
    """`options` are the arguments of `compile` that decide its code."""

    def __init__(self, model: Model, origin: Origin, options: dict[str, Any]) -> None:
        super().__init__(model._file, model._threads or None)
        self._origin, self._options = origin, options

    def __reduce__(self) -> tuple[Any, ...]:
        restore, arguments, *state = super().__reduce__()
        # The caller chose a GPU, or a CPU that is not this one, and gets that wherever it goes.
        if self._facts["target"].startswith("cuda") or not self._runs_here:
            return restore, arguments, *state
        return _arrive, (restore, arguments, self._origin, self._options, _instruction_sets()), *state


def _instruction_sets() -> list[int]:
    return [int(cpu) for cpu in Cpu if _native.cpu_runs(cpu)]


def _arrive(
    restore: Callable[..., Model], arguments: tuple[Any, ...], origin: Origin, options: dict[str, Any], home: list[int]
) -> Model:
    model = restore(*arguments)
    is_at_home = home == _instruction_sets() or (options["target"] != "host" and model._runs_here)
    try:
        if not is_at_home and (source := origin.source()) is not None:
            from .compiling import compile

            here: dict[str, Any] = {"target": "host", "threads": model._threads or None}
            return compile(source, **options | here)
    except (Error, ImportError):  # This Python may lack a custom operator, or the compiler's libraries.
        if not model._runs_here:
            raise
    return CompiledModel(model, origin, options)
