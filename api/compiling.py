"""`compile`. It imports the compiler only once the cache has missed, since that takes ten times as long as a hit."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from ..runtime import _native
from ..runtime.errors import Error
from ..runtime.forking import holding_forks
from ..runtime.model import Model, thread_count
from .cache import Cache
from .collection import collecting_rarely
from .origin import Origin
from .recompiling import CompiledModel

if TYPE_CHECKING:
    import torch

    from ..compiler.frontend.interface import Shapes
    from ..compiler.frontend.reading import Source

    TorchSource: TypeAlias = torch.nn.Module | torch.export.ExportedProgram | torch.onnx.ONNXProgram

_QUIET_SECONDS = 5
_EARLY_WORKERS = 3


def compile(
    source: Source | TorchSource,
    *,
    example: object = None,
    target: str | Sequence[str] = "host",
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    favor: str = "speed",
    precision: str = "highest",
    state: str | Mapping[str, str] | None = None,
    last: Mapping[str, int] | None = None,
    cache: bool = True,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`; or PyTorch's `ExportedProgram` or
    `ONNXProgram`; or a `torch.nn.Module`, with the arguments of a call as its `example`.

    `target` is one of those that `tensorkiln targets` lists, or several, of which each CPU takes its best. `dims`
    pins named dims of the inputs to sizes; the others stay open, and one compilation serves all their sizes.
    `shapes` replaces the declared shapes of inputs, by name: each axis is a size, a name, or None to keep it.
    `outputs` names the tensors to compute, intermediate ones too; whatever they do not need is dropped.
    `threads` is how many a run may use, by default one for each core. `favor="size"` gives up the speed that
    larger weights would buy. `precision="high"` or `"medium"` lets products round their operands where that is
    faster. `state` maps inputs to the outputs that feed them, or is "auto" to pair them by name; `Model.stream` then
    keeps those from run to run. `last` maps outputs to an axis, along which only the last position is computed.
    `cache=False` neither reads nor writes the cache on disk.
    """
    thread_count(threads)  # Refuse a bad one before the work.
    given = {
        "target": target,
        "dims": dims,
        "shapes": shapes,
        "outputs": outputs,
        "favor": favor,
        "precision": precision,
        "state": state,
        "last": last,
    }
    if _is_from_torch(source):
        from .pytorch.compiling import compile_torch

        return compile_torch(source, example, lambda exported: _compile_onnx(exported, threads, given, cache))
    if example is not None:
        raise Error("example= is for a torch.nn.Module; to fix the sizes of an ONNX model, give dims= or shapes=")
    return _compile_onnx(source, threads, given, cache)


def _is_from_torch(source: object) -> bool:
    """Without importing torch."""
    kinds = (kind.__name__ for kind in type(source).__mro__ if kind.__module__.startswith("torch."))
    return not {"Module", "ExportedProgram", "ONNXProgram"}.isdisjoint(kinds)


def _compile_onnx(source: Source, threads: int | None, given: dict[str, Any], cache: bool) -> Model:
    options = {name: _plain(option) for name, option in given.items()}
    store = Cache.open() if cache and not has_custom_operators() else None
    origin = Origin.of(source, store)
    if origin is None or store is None:
        model = _build(source, threads, given, origin, store)
    else:
        key = repr((origin.digest, options, _native.this_cpu(), _assembler(given["target"])))
        model = store.load(key, threads) or _build_once(source, threads, given, origin, store, key)
    return model if origin is None else CompiledModel(model, origin, options | {"cache": cache})


def has_custom_operators() -> bool:
    """Nobody can have defined one without importing that module."""
    extending = sys.modules.get(f"{__package__}.extending")
    return bool(getattr(extending, "has_custom_operators", bool)())


def _assembler(target: object) -> object:
    """A ptxas that no wheel installed. The versions of wheels are in the compiler's digest."""
    if "cuda" not in str(target):
        return None
    import shutil

    path = shutil.which("ptxas")
    return path and (os.path.realpath(path), os.path.getsize(path), int(os.path.getmtime(path)))


def _build_once(
    source: Source, threads: int | None, options: dict[str, Any], origin: Origin, cache: Cache, key: str
) -> Model:
    """Of processes that start together, one compiles and the rest read what it saved."""
    with cache.taking_turns(key):
        if model := cache.load(key, threads):
            origin.remember(cache)
            return model
        model = _build(source, threads, options, origin, cache)
        # The file may have been written to meanwhile.
        if origin.is_still(source):
            cache.save(key, model)
            origin.remember(cache)
        return model


def _build(
    source: Source, threads: int | None, options: dict[str, Any], origin: Origin | None, cache: Cache | None
) -> Model:
    with holding_forks():
        from ..targets.llvm.workers import pooling
    with _announced(source), pooling(cache) as pool:
        if origin and origin.is_large:
            pool.hire(_EARLY_WORKERS)  # They get ready while the model is read.
        with holding_forks(), collecting_rarely():
            from .compilation import build
        return build(source, threads, **options)


@contextmanager
def _announced(source: Source) -> Iterator[None]:
    """A long silence looks like a hang."""
    import logging

    name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "a model"
    text = "Tensorkiln is still compiling %s. A saved .kiln, or a model that is in the cache, starts at once."
    timer = threading.Timer(_QUIET_SECONDS, logging.getLogger("tensorkiln").warning, [text, name])
    timer.daemon = True
    with suppress(RuntimeError):  # There may be no more threads to be had.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _plain(option: object) -> object:
    """A copy that the caller cannot change, and that shows its contents whatever the class of a mapping."""
    if isinstance(option, Mapping):
        return {key: _plain(value) for key, value in option.items()}
    return list(option) if isinstance(option, list | tuple) else option
