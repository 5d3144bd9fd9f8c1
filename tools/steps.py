"""Runs a model the same way again and again, whether or not it keeps state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..runtime.model import Model


def first_step(model: Model) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Its `run`; or if it has state, the first run of a stream."""
    if not model.state:
        return model.run
    stream = model.stream()

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        stream.reset()
        return stream.run(feeds)

    return run
