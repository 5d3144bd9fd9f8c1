"""What `check` is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...runtime.signature import Port
from .comparison import Difference, Tolerance
from .layers import Finding


@dataclass(frozen=True)
class Request:
    """Of `onnx` and `kiln`, at least one is a path. `references` are engines' names, or files of saved outputs.

    `rtol` is None where the model's types are to choose it.
    """

    onnx: str | None
    kiln: str | None
    feeds_for: Callable[[Sequence[Port]], dict[str, Any]]
    references: Sequence[str]
    compile_options: Mapping[str, Any]
    threads: int | None
    rtol: float | None
    tolerance: Tolerance
    read_saved: Callable[[Sequence[str], Sequence[Port]], dict[str, Any]]
    progress: Callable[[str], None]


@dataclass(frozen=True)
class Answer:
    """`passed` is None where the question could not be answered."""

    passed: bool | None
    detail: str


@dataclass
class Verdict:
    tolerance: Tolerance
    valid: Answer | None = None
    runs: Answer = Answer(None, "")
    agrees: Answer = Answer(None, "the model did not run")
    reference: str | None = None
    outputs: dict[str, Difference] = field(default_factory=dict)
    layer: Finding | None = None
    notes: list[str] = field(default_factory=list)
