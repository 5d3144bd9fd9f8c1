from __future__ import annotations

import os
import re
from pathlib import Path

import click

from ....compiler.frontend.interface import Shapes
from ....compiler.ir.dims import MAX_EXTENT
from ....runtime.errors import Error
from ....runtime.files import replacing
from ....targets.bare.interface import require_identifier
from ...compiling import Compilation, find_targets
from .. import options

_SUFFIXES = {None: ".kiln", "object": ".o"}


@click.command("compile")
@click.argument("path", metavar="MODEL.onnx")
@click.option("-o", "--output", metavar="FILE", help="By default MODEL.kiln or MODEL.o here; for a listing, stdout.")
@click.option("--target", "names", multiple=True, metavar="T", help="See `tensorkiln targets`. Repeat it for several.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Pin a named dim, or bound it: batch=1..32.")
@options.shapes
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
def command(
    path: str,
    output: str | None,
    names: tuple[str, ...],
    dims: tuple[str, ...],
    shapes: Shapes,
    emit: str | None,
    prefix: str | None,
    favor: str | None,
) -> None:
    """Compile a model to a .kiln, which runs without the compiler."""
    default = "cuda" if emit == "ptx" else "host"
    first, *others = targets = find_targets(names or default, favor or ("size" if emit == "object" else "speed"))
    if emit is not None and others:
        raise Error(f"--emit {emit} takes one target; only a .kiln holds several")
    if prefix is not None and emit != "object":
        raise Error("--prefix names the function of an object file, so it needs --emit object")
    if output is None and emit in _SUFFIXES:
        output = Path(path).stem + _SUFFIXES[emit]
    if output is not None and os.path.exists(output) and os.path.exists(path) and os.path.samefile(output, path):
        raise Error(f"{output!r} is the model itself; choose another file with -o")
    if prefix is not None:
        require_identifier(prefix)

    pins, bounds = _parse_dims(dims)
    compilation = Compilation(path, first, pins, shapes=shapes, bounds=bounds)
    if output is None:
        click.echo(compilation.listing(str(emit)), nl=False)
    elif emit is None:
        compilation.model(others=others).save(output)
        click.echo(f"Wrote {output!r} for {', '.join(target.machine.name for target in targets)}.", err=True)
    elif emit == "object":
        _write_object(compilation, output, prefix)
    else:
        with replacing(output) as file:
            file.write(compilation.listing(emit).encode())


def _parse_dims(texts: tuple[str, ...]) -> tuple[dict[str, int], dict[str, range]]:
    """The dims that are pinned, and those that are bounded."""
    sizes = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([0-9]{1,18})(?:\.\.([0-9]{1,18}))?", text, re.DOTALL)
        if not match:
            raise Error(f"--dim takes NAME=SIZE or NAME=LOW..HIGH, as in batch=1 or batch=1..32, not {text!r}")
        name, low, high = match[1], int(match[2]), int(match[3] or match[2])
        if not low <= high <= MAX_EXTENT:
            raise Error(f"--dim {text} must go from a low size to a high one of at most {MAX_EXTENT}")
        sizes[name] = range(low, high + 1)
    pins = {name: span.start for name, span in sizes.items() if len(span) == 1}
    return pins, {name: span for name, span in sizes.items() if name not in pins}


def _write_object(compilation: Compilation, output: str, prefix: str | None) -> None:
    stem, suffix = os.path.splitext(output)
    if suffix == ".h" or os.path.isdir(output):
        raise Error(f"-o names the object file, as in model.o, and the header goes beside it; not {output!r}")
    if prefix is None:
        prefix = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9_]", "_", os.path.basename(stem)))
    model, header = compilation.bare(prefix), f"{stem}.h"
    with replacing(header) as header_file, replacing(output) as object_file:
        header_file.write(model.header.encode())
        object_file.write(model.object_file)
    arena = f"an arena of {model.arena_bytes} bytes" if model.arena_bytes else "an arena whose size has no bound"
    click.echo(f"Wrote {output!r} and {header!r} for {compilation.target.machine.name}.", err=True)
    click.echo(f"{prefix}_run needs {arena}.", err=True)
