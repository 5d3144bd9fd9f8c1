from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...runtime.errors import Error
from .. import options
from ..state import State, last_option, remark_on_state, state_option
from ..terminal import progress, remark, show_json
from ..units import amount

if TYPE_CHECKING:
    from ...api.compilation import Compilation
    from ...compiler.lowering.target import Target
    from ...targets.bare.objects import BareModel

_LISTINGS = ("graph", "kernels", "llvm", "asm", "ptx")
_SYSTEMS = ("linux", "android", "windows", "macos", "ios", "ios-simulator")


@click.command(
    "compile",
    short_help="Compile a model to a .kiln, an object file or a JavaScript module.",
    epilog=options.examples(
        "compile model.onnx -o model.kiln",
        "compile model.onnx --target x86-64-v3 --target aarch64",
        "compile model.onnx --dim batch=1..32 --emit object",
        "compile model.onnx --emit object --target aarch64 --system ios",
        "compile model.onnx --target cortex-m4 --ram 64K --flash 512K",
        "compile model.onnx --target wasm32 -o web/model.mjs",
        "compile model.onnx --emit graph",
    ),
)
@options.model("MODEL.onnx")
@click.option("-o", "--output", metavar="FILE", help="By default named after MODEL, here; for a listing, stdout.")
@click.option("--target", "names", multiple=True, metavar="T", help="See `tensorkiln targets`. Repeat it for several.")
@options.dims_or_ranges
@options.shapes
@options.tensors
@click.option(
    "--emit",
    type=click.Choice(["object", *_LISTINGS]),
    help="Instead write an object file and its header, which need no runtime; or list a stage as text.",
)
@click.option(
    "--system",
    "system_name",
    type=click.Choice(_SYSTEMS),
    help="What an object is for; by default this system, or linux with a --target.",
)
@click.option("--float-abi", type=click.Choice(["hard", "soft"]), help="That of a Cortex-M program; by default hard.")
@click.option("--ram", metavar="BYTES", callback=options.byte_count, help="The most for an object's arena and stack.")
@click.option("--flash", metavar="BYTES", callback=options.byte_count, help="The most for its code and weights.")
@click.option("--prefix", metavar="NAME", help="What an object's C names start with; by default its file's name.")
@click.option(
    "--favor",
    type=click.Choice(["speed", "size"]),
    help="Size gives up the speed that more memory would buy. It is the default for an object and a module.",
)
@options.precision
@state_option
@last_option
@options.as_json
def command(
    path: str,
    output: str | None,
    names: tuple[str, ...],
    dims: dict[str, range],
    shapes: options.Shapes,
    tensors: list[str] | None,
    emit: str | None,
    system_name: str | None,
    float_abi: str | None,
    ram: int | None,
    flash: int | None,
    prefix: str | None,
    favor: str | None,
    precision: str | None,
    state: State,
    last: dict[str, int] | None,
    as_json: bool,
) -> None:
    """Compile a model to a .kiln, which runs without the compiler."""
    from ...api.compilation import Compilation
    from ...targets.bare.interface import require_identifier
    from ...targets.registry import find_targets
    from .. import objects
    from ..models import require_other

    def targets_for(favor: str) -> list[Target]:
        return find_targets(names or ("cuda" if emit == "ptx" else "host"), favor, precision or "highest")

    def compilation_for(target: Target) -> Compilation:
        return Compilation(path, target, pins, shapes=shapes, bounds=bounds, outputs=tensors, state=state, last=last)

    is_small = emit == "object" or targets_for("speed")[0].form != "kiln"
    first, *others = targets = targets_for(favor or ("size" if is_small else "speed"))
    if emit is not None and others:
        raise Error(f"--emit {emit} takes one target; only a .kiln holds several")
    form = emit or first.form
    if form == "object" and first.form == "module":
        raise Error(f"{first.name} makes a JavaScript module and no object file; leave out --emit object")
    described = {"--prefix": prefix, "--system": system_name, "--float-abi": float_abi, "--ram": ram, "--flash": flash}
    for flag, value in described.items():
        if value is not None and form != "object":
            raise Error(f"{flag} describes an object file, so it needs --emit object")
    if prefix is not None:
        require_identifier(prefix)
    system = objects.choose_system(first, names, system_name, float_abi)

    output = _output_file(path, output, form, system.object_format.suffix)
    if output == "-" and as_json:
        raise Error(f"--json reports the files that were written, so with --emit {emit} it needs -o FILE")
    require_other(output, [path], "-o")

    pins = {name: span.start for name, span in dims.items() if len(span) == 1}
    bounds = {name: span for name, span in dims.items() if name not in pins}
    report: dict[str, Any] = {"files": [output], "targets": [target.name for target in targets]}
    with progress("Compiling"):
        compilation = compilation_for(first)
        if form == "kiln":
            compilation.model(others=others).save(output)
        elif form == "object":
            prefix = prefix or objects.default_prefix(output)
            smaller = targets_for("size") if favor == "speed" else []
            attempts = itertools.chain([compilation], map(compilation_for, smaller))
            model = objects.compile_within(objects.Budgets(ram, flash), attempts, prefix, system)
            report |= {**_write_object(model, output), "function": f"{prefix}_run", **objects.needs_of(model)}
        elif form == "module":
            report |= _write_module(compilation, output)
        else:
            listing = compilation.listing(form)
    if output == "-":
        click.echo(listing, nl=False)
        return
    if form in _LISTINGS:
        _write({output: listing.encode()})
    report["bytes"] = sum(map(os.path.getsize, report["files"]))
    if compilation.state:
        report["state"] = compilation.state
    if as_json:
        show_json(report)
    else:
        remark_on_state(compilation.state)
        _describe(report)


def _output_file(path: str, output: str | None, form: str, object_suffix: str) -> str:
    """`-` stands for standard output, where a listing goes by default."""
    suffix = {"kiln": ".kiln", "module": ".mjs", "object": object_suffix}.get(form)
    if output is None:
        output = Path(path).stem + suffix if suffix else "-"
    if output == "-" and suffix:
        raise Error(f"-o - prints a listing, but a {suffix} file is not text; name a file")
    if form == "module" and not output.endswith(".mjs"):
        raise Error(f"-o names the module, as in web/model.mjs, and its other files go beside it; not {output!r}")
    if form == "object" and (output.endswith(".h") or os.path.isdir(output)):
        raise Error(f"-o names the object file, as in model.o, and the header goes beside it; not {output!r}")
    return output


def _describe(report: dict[str, Any]) -> None:
    *most, last = map(_with_size, report["files"])
    files = f"{', '.join(most)} and {last}" if most else last
    remark(f"Wrote {files} for {', '.join(report['targets'])}.")
    if "function" in report:
        arena = f"of {report['arena_bytes']} bytes" if report["arena_bytes"] else "whose size has no bound"
        remark(f"{report['function']} needs an arena {arena}, and at most {report['stack_bytes']} bytes of stack.")
        if report["code_bytes"] is not None:
            remark(f"It takes {report['flash_bytes']} bytes of flash, of which {report['code_bytes']} are code.")


def _with_size(path: str) -> str:
    """A pipe or a device has none."""
    return f"{path!r} ({amount(os.path.getsize(path), 'B')})" if os.path.isfile(path) else repr(path)


def _write(files: Mapping[str, bytes | bytearray | memoryview]) -> None:
    """None takes its place until all are whole."""
    from ...runtime.files import replacing

    with ExitStack() as drafts:
        for path, contents in files.items():
            drafts.enter_context(replacing(path)).write(contents)


def _write_object(model: BareModel, output: str) -> dict[str, Any]:
    header = f"{os.path.splitext(output)[0]}.h"
    _write({output: model.object_file, header: model.header.encode()})
    return {"files": [output, header]}


def _write_module(compilation: Compilation, output: str) -> dict[str, Any]:
    from ...api.objects import compile_web_module

    stem = output.removesuffix(".mjs")
    parts = compile_web_module(compilation, os.path.basename(stem))
    with suppress(OSError):  # Writing then says what is wrong.
        Path(output).parent.mkdir(parents=True, exist_ok=True)
    files = {stem + suffix: contents for suffix, contents in parts.items()}
    _write(files)
    return {"files": list(files)}
