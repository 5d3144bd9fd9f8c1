from __future__ import annotations

import shutil
import textwrap
from collections import defaultdict

import click
import onnx

from ....compiler.frontend.importer import check_operators
from ....compiler.frontend.reading import read_model
from ....compiler.frontend.registry import registered
from ....compiler.frontend.schemas import NEWEST_OPSETS
from ....compiler.frontend.scope import is_supported


@click.command("ops")
@click.argument("path", metavar="[MODEL.onnx]", required=False)
def command(path: str | None) -> None:
    """List the supported operators, or those that a model lacks."""
    if path is not None:
        check_operators(read_model(path)[0])
        click.echo(f"Every operator of {path!r} is supported.")
        return
    groups = defaultdict(list)
    for domain, name in sorted(
        {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()} | {*registered()}
    ):
        newest = NEWEST_OPSETS.get(domain)
        if not is_supported(domain, name, newest or 1):
            groups["Not supported"].append(f"{domain}.{name}".lstrip("."))
        else:
            groups[(domain or "ai.onnx") + f", up to opset {newest}" * bool(newest)].append(name)
    width = shutil.get_terminal_size().columns
    for title in sorted(groups, key=str.lower):
        names = textwrap.fill(" ".join(groups[title]), width, initial_indent="  ", subsequent_indent="  ")
        click.echo(f"{title} ({len(groups[title])}):\n{names}")
