from __future__ import annotations

from pathlib import Path

import click

from ...runtime.errors import FileError
from .. import options
from ..terminal import remark


@click.command(
    "runtime",
    short_help="Write out the C runtime and the program kiln-run.",
    epilog=options.examples("runtime -o kiln"),
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    required=True,
    callback=options.named_file,
    help="The folder to write to; it is made if need be.",
)
def command(output: str) -> None:
    """Write out the C runtime, a CMakeLists.txt and the program kiln-run."""
    from ...runtime.files import replacing
    from ...runtime.sources import runtime_sources

    folder, sources = Path(output), runtime_sources()
    project = folder / "CMakeLists.txt"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_taken = project.exists() and b"project(kiln C)" not in project.read_bytes()
    except OSError as error:
        raise FileError(f"cannot write to the folder {output!r}: {error.strerror}") from None
    if is_taken:
        raise FileError(f"{output!r} has another project's CMakeLists.txt; give the runtime a folder of its own")
    for name, text in sources.items():
        with replacing(folder / name) as file:
            file.write(text.encode())
    remark(f"Wrote {', '.join(sources)} to {output!r}.")
