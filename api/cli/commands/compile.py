from __future__ import annotations

import os
from pathlib import Path

import click

from ....runtime.errors import Error
from ....runtime.files import replacing
from ...compiling import Compilation, find_targets
from .. import options


@click.command("compile")
@click.argument("path", metavar="MODEL.onnx")
@click.option("-o", "--output", metavar="FILE", help="By default MODEL.kiln in this folder; for a listing, stdout.")
@click.option("--target", "names", multiple=True, metavar="T", help="See `tensorkiln targets`. Repeat it for several.")
@options.dims
@click.option("--favor", type=click.Choice(["speed", "size"]), default="speed", help="Size keeps the weights small.")
@click.option("--emit", type=click.Choice(["graph", "kernels", "llvm", "asm"]), help="List a stage as text instead.")
def command(
    path: str, output: str | None, names: tuple[str, ...], dims: dict[str, int], favor: str, emit: str | None
) -> None:
    """Compile a model to a .kiln, which runs without the compiler."""
    first, *others = targets = find_targets(names or "host", favor)
    if emit is not None and others:
        raise Error(f"--emit {emit} takes one target; only a .kiln holds several")
    if emit is None and output is None:
        output = f"{Path(path).stem}.kiln"
    if output is not None and os.path.exists(output) and os.path.exists(path) and os.path.samefile(output, path):
        raise Error(f"{output!r} is the model itself; choose another file with -o")
    compilation = Compilation(path, first, dims)
    if output is None:
        click.echo(compilation.listing(str(emit)), nl=False)
    elif emit is None:
        compilation.model(others=others).save(output)
        click.echo(f"Wrote {output!r} for {', '.join(target.machine.name for target in targets)}.", err=True)
    else:
        with replacing(output) as file:
            file.write(compilation.listing(emit).encode())
