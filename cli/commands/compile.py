from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...runtime.errors import Error
from .. import options
from ..terminal import progress, remark, show_json
from ..units import amount

if TYPE_CHECKING:
    from ...api.compiling import Compilation

_SUFFIXES = {None: ".kiln", "object": ".o"}


@click.command(
    "compile",
    short_help="Compile a model to a .kiln, or to an object file.",
    epilog=options.examples(
        "compile model.onnx -o model.kiln",
        "compile model.onnx --target x86-64-v3 --target aarch64",
        "compile model.onnx --dim batch=1..32 --emit object",
        "compile model.onnx --emit graph",
    ),
)
@options.model("MODEL.onnx")
@click.option("-o", "--output", metavar="FILE", help="By default MODEL.kiln or MODEL.o here; for a listing, stdout.")
@click.option("--target", "names", multiple=True, metavar="T", help="See `tensorkiln targets`. Repeat it for several.")
@options.dims_or_ranges
@options.shapes
@options.tensors
@click.option(
    "--emit",
    type=click.Choice(["object", "graph", "kernels", "llvm", "asm", "ptx"]),
    help="Instead write an object file and its header, which need no runtime; or list a stage as text.",
)
@click.option("--prefix", metavar="NAME", help="What an object's C names start with; by default its file's name.")
@click.option(
    "--favor",
    type=click.Choice(["speed", "size"]),
    help="Size gives up the speed that larger weights would buy. It is the default for an object only.",
)
@options.precision
@options.as_json
def command(
    path: str,
    output: str | None,
    names: tuple[str, ...],
    dims: dict[str, range],
    shapes: options.Shapes,
    tensors: list[str] | None,
    emit: str | None,
    prefix: str | None,
    favor: str | None,
    precision: str | None,
    as_json: bool,
) -> None:
    """Compile a model to a .kiln, which runs without the compiler."""
    from ...api.compiling import Compilation
    from ...runtime.files import replacing
    from ...targets.bare.interface import require_identifier
    from ...targets.registry import find_targets
    from ..models import require_other

    default = "cuda" if emit == "ptx" else "host"
    favor = favor or ("size" if emit == "object" else "speed")
    first, *others = targets = find_targets(names or default, favor, precision or "highest")
    if emit is not None and others:
        raise Error(f"--emit {emit} takes one target; only a .kiln holds several")
    if prefix is not None and emit != "object":
        raise Error("--prefix names the function of an object file, so it needs --emit object")
    if output == "-":
        if emit in _SUFFIXES:
            raise Error(f"-o - prints a listing, but a {_SUFFIXES[emit]} file is not text; name a file")
        output = None
    if output is None and emit in _SUFFIXES:
        output = Path(path).stem + _SUFFIXES[emit]
    if output is None and as_json:
        raise Error(f"--json reports the files that were written, so with --emit {emit} it needs -o FILE")
    require_other(output, [path], "-o")
    if prefix is not None:
        require_identifier(prefix)

    pins = {name: span.start for name, span in dims.items() if len(span) == 1}
    bounds = {name: span for name, span in dims.items() if name not in pins}
    report: dict[str, Any] = {"files": [output], "targets": [target.name for target in targets]}
    with progress("Compiling"):
        compilation = Compilation(path, first, pins, shapes=shapes, bounds=bounds, outputs=tensors)
        if emit is None:
            compilation.model(others=others).save(str(output))
        elif emit == "object":
            report |= _write_object(compilation, str(output), prefix)
        else:
            listing = compilation.listing(emit)
    if output is None:
        click.echo(listing, nl=False)
        return
    if emit not in _SUFFIXES:
        with replacing(output) as file:
            file.write(listing.encode())
    report["bytes"] = os.path.getsize(output)
    if as_json:
        show_json(report)
        return
    files = " and ".join(map(_with_size, report["files"]))
    remark(f"Wrote {files} for {', '.join(report['targets'])}.")
    if emit == "object":
        size = report["arena_bytes"]
        remark(f"{report['function']} needs an arena {f'of {size} bytes' if size else 'whose size has no bound'}.")


def _with_size(path: str) -> str:
    """A pipe or a device has none."""
    return f"{path!r} ({amount(os.path.getsize(path), 'B')})" if os.path.isfile(path) else repr(path)


def _write_object(compilation: Compilation, output: str, prefix: str | None) -> dict[str, Any]:
    from ...api.objects import compile_object
    from ...runtime.files import replacing

    stem, suffix = os.path.splitext(output)
    if suffix == ".h" or os.path.isdir(output):
        raise Error(f"-o names the object file, as in model.o, and the header goes beside it; not {output!r}")
    if prefix is None:
        prefix = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9_]", "_", os.path.basename(stem)))
    model, header = compile_object(compilation, prefix), f"{stem}.h"
    with replacing(header) as header_file, replacing(output) as object_file:
        header_file.write(model.header.encode())
        object_file.write(model.object_file)
    return {"files": [output, header], "function": f"{prefix}_run", "arena_bytes": model.arena_bytes}
