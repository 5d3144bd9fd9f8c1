from __future__ import annotations

import os
from pathlib import Path

import click

from ....runtime.errors import Error
from ....runtime.files import replacing
from ....targets.cpu.machines import MACHINES, find_machine
from ....targets.cpu.target import CpuTarget
from ...compiling import Compilation
from .. import options


@click.command("compile")
@click.argument("path", metavar="MODEL.onnx")
@click.option("-o", "--output", metavar="FILE", help="By default MODEL.kiln in this folder; for a listing, stdout.")
@click.option("--target", default="host", metavar="T", help=f"One of host (the default), {', '.join(MACHINES)}.")
@options.dims
@click.option("--emit", type=click.Choice(["graph", "kernels", "llvm", "asm"]), help="List a stage as text instead.")
def command(path: str, output: str | None, target: str, dims: dict[str, int], emit: str | None) -> None:
    """Compile a model to a .kiln, which runs without the compiler."""
    if emit is None and output is None:
        output = f"{Path(path).stem}.kiln"
    if output is not None and os.path.exists(output) and os.path.exists(path) and os.path.samefile(output, path):
        raise Error(f"{output!r} is the model itself; choose another file with -o")
    compilation = Compilation(path, CpuTarget(find_machine(target)), dims)
    if output is None:
        click.echo(compilation.listing(str(emit)), nl=False)
    elif emit is None:
        compilation.model().save(output)
        click.echo(f"Wrote {output!r} for {compilation.target.machine.name}.", err=True)
    else:
        with replacing(output) as file:
            file.write(compilation.listing(emit).encode())
