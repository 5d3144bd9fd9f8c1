"""The `tensorkiln` command. Each file of `commands` is one subcommand."""

from __future__ import annotations

import io
import pkgutil
import sys
from importlib import import_module
from typing import Any

import click

from ..runtime.errors import Error
from . import commands, options
from .terminal import printable


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f".{cmd_name}", commands.__name__).command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A pipe on Windows has a code page, which lacks most of the characters that a name may hold.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=options.examples(
        "demo -o model.onnx",
        "check model.onnx",
        "run model.onnx --input inputs.npz -o outputs.json",
        "compile model.onnx -o model.kiln",
    ),
)
@click.version_option(package_name="tensorkiln")
def main() -> None:
    """Compile ONNX models to native code, and run them.

    Wherever a command takes an .onnx, it may be hf://OWNER/REPO/FILE.onnx.
    """
