"""The JavaScript of a module and its TypeScript declarations. A model's own text enters them only as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib.resources import files
from urllib.parse import quote

from ...runtime.signature import DTYPE_NAMES, Port, Signature

# What follows the module's name.
FILES = {"simd": ".wasm", "relaxed": ".relaxed.wasm", "weights": ".weights"}


def loader(name: str, signature: Signature, layout: Mapping[str, object]) -> str:
    # Bundlers find a module's assets by just this spelling.
    urls = [f"  {key}: new URL({_literal('./' + quote(name + end))}, import.meta.url),\n" for key, end in FILES.items()]
    return f"""\
// A model that Tensorkiln compiled.
const FILES = {{
{"".join(urls)}}};
const INPUTS = {_literal([_describe(port) for port in signature.inputs])};
const OUTPUTS = {_literal([_describe(port) for port in signature.outputs])};
const LAYOUT = {_literal(layout)};

{_template("loader.mjs")}"""


def declarations(signature: Signature) -> str:
    def member(port: Port, type: str) -> str:
        dims = ", ".join("number" if isinstance(extent, str) else str(extent) for extent in port.dims or ())
        return f"  {_literal(port.name)}: {type}<{_array_class(port)}{f', [{dims}]' if type == 'Output' else ''}>;\n"

    return f"""\
// A model that Tensorkiln compiled.
export interface Inputs {{
{"".join(member(port, "Input") for port in signature.inputs)}}}

export interface Outputs {{
{"".join(member(port, "Output") for port in dict.fromkeys(signature.outputs))}}}

{_template("loader.d.mts")}"""


def _template(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _literal(value: object) -> str:
    """In ASCII, and safe inside a page's script element."""
    return json.dumps(value).replace("<", "\\u003c")


def _describe(port: Port) -> dict[str, object]:
    type = DTYPE_NAMES[port.dtype_code]
    return {"name": port.name, "type": type, "dims": port.dims, "code": port.dtype_code, "array": _array_class(port)}


def _array_class(port: Port) -> str:
    """What JavaScript has no type for goes as its bits."""
    name = DTYPE_NAMES[port.dtype_code]
    bits = 8 * port.dtype.itemsize
    if name in ("float32", "float64"):
        return f"Float{bits}Array"
    return f"{'Big' if bits == 64 else ''}{'Int' if port.dtype.kind == 'i' else 'Uint'}{bits}Array"
