"""The settings of the whole process."""

from __future__ import annotations

import os

from ...runtime.errors import Error
from ...runtime.model import Model
from ...runtime.precision import Precision
from .errors import InvalidArgument
from .options import SessionOptions

# The release of ONNX Runtime whose interface this follows, which is what libraries want to know.
VERSION = "1.32.0"
_PRECISION_ENTRY = "tensorkiln.precision"
_PRECISION_VARIABLE = "TENSORKILN_PRECISION"
_seed: int | None = None
_shared_threads = 0


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tensorkiln, with the interface of ONNX Runtime {VERSION}"


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made from now on."""
    global _seed
    _seed = seed


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """For the sessions whose `use_per_session_threads` is off."""
    global _shared_threads
    _shared_threads = intra_op_num_threads


def nothing_to_set(*arguments: object, **keywords: object) -> None:
    """Tensorkiln has no log, no telemetry, no allocator to choose and no libraries to preload."""


def threads_for(options: SessionOptions) -> int | None:
    count = options.intra_op_num_threads if options.use_per_session_threads else _shared_threads
    return count if count > 0 else None


def precision_for(options: SessionOptions) -> Precision:
    """The application's own word comes before that of whoever starts it."""
    source = _PRECISION_ENTRY
    name = options._entries.get(_PRECISION_ENTRY)
    if name is None:
        source = _PRECISION_VARIABLE
        name = os.environ.get(_PRECISION_VARIABLE) or Precision.HIGHEST
    try:
        return Precision.named(name)
    except Error as error:
        raise InvalidArgument(f"{source}: {error}") from None


def start(model: Model) -> None:
    """Seeding loads the code, so a model that this machine cannot run is refused now and not at its first run."""
    model.seed(int.from_bytes(os.urandom(8)) if _seed is None else _seed)
