"""One conversation, or one signal: the state that a model keeps from run to run."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _native
from .errors import Error, InputError

if TYPE_CHECKING:
    from .model import Model

_MAX_LENGTH = 1 << 62


class Stream:
    """From `Model.stream`. It serves one thread at a time, and a run that fails leaves it as it was."""

    def __init__(self, model: Model, state: _native.Stream) -> None:
        self._model = model
        self._state = state

    @property
    def length(self) -> int:
        """How many positions its caches hold. It is 0 if no state grows."""
        return self._state.length()

    def run(self, feeds: Mapping[str, Any], *, out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        """Like `Model.run`, without the inputs and the outputs that are state."""
        return self._model._run(feeds, out, None, self._state)

    def reset(self) -> None:
        """Start again, as a new stream would."""
        try:
            self._state.reset()
        except _native.Failure as failure:
            raise self._model._explain(failure) from None

    def truncate(self, length: int) -> None:
        """Keep only the first `length` positions of the caches. State that each run replaces cannot go back."""
        if not isinstance(length, numbers.Integral) or abs(int(length)) > _MAX_LENGTH:
            raise InputError(f"a length must be an integer from 0 to the stream's own, not {length!r}")
        try:
            self._state.truncate(int(length))
        except _native.Failure as failure:
            raise self._model._explain(failure) from None

    def copy(self) -> Stream:
        """A stream that goes on from here by itself."""
        try:
            return Stream(self._model, self._state.copy())
        except _native.Failure as failure:
            raise self._model._explain(failure) from None

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Stream:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise Error("a stream cannot be pickled; pickle its model, and make a stream where it arrives")

    def __repr__(self) -> str:
        return f"<tensorkiln.Stream of length {self.length}>"
