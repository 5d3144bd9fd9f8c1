"""An ONNX model as the files that it came in. The cache finds and hashes them without parsing any."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import ModelError

Encoded = bytes | bytearray | memoryview
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


@dataclass(frozen=True)
class Bundle:
    """An encoded model whose external files are in memory too, by location."""

    model: Encoded
    files: Mapping[str, Encoded]


def find_external(model: Path, location: str) -> Path:
    """The file that a model names for its weights, which must lie in the model's folder."""
    # Protobuf gives bytes for text that is not UTF-8.
    relative = os.fsdecode(location)
    what = f"the model's external data {location!r}"
    if "\0" in relative:
        raise ModelError(f"{what} is no name of a file; export the model again")
    outside = ModelError(f"{what} lies outside its folder; move it there")
    # On Windows it may be another machine's, which even resolving the name would log on to.
    if (model.parent / relative).absolute().drive != model.absolute().drive:
        raise outside
    path = Path(os.path.realpath(model.parent / relative))
    if not any(path.is_relative_to(home) for home in _homes(model)):
        raise outside
    if not os.path.isfile(path):
        raise ModelError(f"{what} is missing; put it beside the model")
    return path


def _homes(model: Path) -> list[Path]:
    """In the Hugging Face cache a model and its data are links into the repository's `blobs`, and from there large
    files link on into `blobs` of the whole cache."""
    homes = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink():
        blobs = (model.parent / model.readlink()).parent.resolve()
        shared = blobs.parent.parent / "blobs"
        if blobs.name == "blobs" and os.path.isfile(shared / _SHARED_BLOBS_MARKER):
            homes += [blobs, shared]
    return homes
