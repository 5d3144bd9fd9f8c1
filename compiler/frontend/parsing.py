"""From bytes to a ModelProto, or to an error that says what the bytes are instead."""

from __future__ import annotations

import re

import onnx
from google.protobuf.message import DecodeError

from ...runtime.errors import ModelError
from ...runtime.format import MAGIC
from ..ir.limits import MAX_NESTING, LimitError

_AGAIN, _EXPORT = "download or export it again", "export the model to ONNX first"
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
# What a download leaves in place of any file.
_STAND_INS = {
    _TEXT_START + rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"(?i)" + _TEXT_START + rb"<(?:!doctype|html[ >]|head>|\?xml )": "is a web page; download the raw file",
}
_OTHER_FORMATS = {
    _TEXT_START + rb"\Z": f"is empty; {_AGAIN}",
    re.escape(MAGIC): "is already compiled; open it with tensorkiln.load",
    rb"PK\x03\x04": f"is a zip archive; unpack it, or if it is a PyTorch or Keras checkpoint, {_EXPORT}",
    rb"\x1f\x8b": "is compressed with gzip; unpack it",
    rb"\x80[\x02-\x05]": f"is a Python pickle; {_EXPORT}",
    rb"\x89HDF": f"is an HDF5 file; {_EXPORT}",
    rb"GGUF": f"is a GGUF file; {_EXPORT}",
    rb'....\0\0\0\0\{"': f"is a safetensors file, which holds only weights; {_EXPORT}",
    rb"....TFL3": f"is a TensorFlow Lite model; {_EXPORT}",
    rb"....ORTM": "is in ONNX Runtime's own format; use the .onnx that it was made from",
    rb"\0{64}": f"holds zeros, as an unfinished download does; {_AGAIN}",
    _TEXT_START + rb"<": "is a web page; download the raw file",
    _TEXT_START + rb"[\t\n\r -~]+\Z": f"is text, such as an error from a server, and not a model; {_AGAIN}",
}
_VARINT, _LENGTH_DELIMITED = 0, 2


def parse(data: memoryview, name: str) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise LimitError(f"{name} nests subgraphs or types over {MAX_NESTING} deep; flatten them") from None
        model = None
    if model is not None and model.HasField("graph"):
        return model
    flaw = stand_in(data) or _match(data, _OTHER_FORMATS) or _truncation(data, is_whole=model is not None)
    raise ModelError(f"{name} {flaw or f'is not an ONNX model, or is damaged; {_AGAIN}'}")


def stand_in(data: memoryview) -> str | None:
    return _match(data, _STAND_INS)


def _match(data: memoryview, flaws: dict[bytes, str]) -> str | None:
    start = bytes(data[:4096])
    return next((flaw for pattern, flaw in flaws.items() if re.match(pattern, start, re.DOTALL)), None)


def _truncation(data: memoryview, is_whole: bool) -> str | None:
    """Skips from field to field of the model, to see whether the last one ends beyond the data."""
    fields, position = onnx.ModelProto.DESCRIPTOR.fields_by_number, 0
    if data[0] != onnx.ModelProto.IR_VERSION_FIELD_NUMBER << 3:
        return None
    if is_whole:
        return f"is truncated, or was saved without a graph; {_AGAIN}"
    while position < len(data):
        tag, position = _varint(data, position)
        if position <= len(data) and (tag >> 3 not in fields or tag & 7 not in (_VARINT, _LENGTH_DELIMITED)):
            return None
        number, position = _varint(data, position)
        position += number if tag & 7 == _LENGTH_DELIMITED else 0
    if position <= len(data):
        return None
    return f"is truncated: it has {len(data):,} bytes of at least {position:,}; {_AGAIN}"


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends: beyond the data, if it is cut short."""
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    return 0, max(start, min(start + 10, len(data) + 1))
