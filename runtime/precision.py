"""How much accuracy a model may trade for speed."""

from __future__ import annotations

from enum import StrEnum, auto

from .errors import Error


class Precision(StrEnum):
    """A permission, not an order: a target uses it only where that is faster."""

    HIGHEST = auto()  # float32.
    HIGH = auto()  # Products may round their operands to 11 bits or more.
    MEDIUM = auto()  # Products and the tensors between kernels may also be bfloat16 or float16.

    @staticmethod
    def named(name: object) -> Precision:
        if not isinstance(name, str) or name not in list(Precision):
            raise Error(f"unknown precision {name!r}; choose one of {', '.join(Precision)}")
        return Precision(name)
