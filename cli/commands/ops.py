from __future__ import annotations

import shutil
import textwrap
from collections import defaultdict

import click

from ...runtime.errors import ModelError
from .. import options
from ..terminal import show_json


@click.command("ops", epilog=options.examples("ops", "ops model.onnx"))
@options.model("[MODEL.onnx]", required=False)
@options.as_json
def command(path: str | None, as_json: bool) -> None:
    """List the supported operators, or those that a model lacks."""
    if path is None:
        _list_operators(as_json)
        return
    from ...compiler.frontend.importer import check_operators
    from ...compiler.frontend.reading import read_model

    model, _ = read_model(path)
    try:
        check_operators(model)
    except ModelError as refusal:
        if as_json:
            show_json({"supported": False, "refusal": str(refusal)})
        raise
    if as_json:
        show_json({"supported": True, "refusal": None})
    else:
        click.echo(f"Every operator of {path!r} is supported.")


def _list_operators(as_json: bool) -> None:
    import onnx

    from ...compiler.frontend.opsets import is_supported
    from ...compiler.frontend.registry import registered
    from ...compiler.frontend.schemas import NEWEST_OPSETS

    supported, lacking = defaultdict(list), []
    for domain, name in sorted({(x.domain, x.name) for x in onnx.defs.get_all_schemas()} | {*registered()}):
        if is_supported(domain, name, NEWEST_OPSETS.get(domain) or 1):
            supported[domain or "ai.onnx"].append(name)
        else:
            lacking.append(f"{domain}.{name}".lstrip("."))
    opsets = {domain or "ai.onnx": newest for domain, newest in NEWEST_OPSETS.items()}
    if as_json:
        show_json({"opsets": opsets, "supported": supported, "not_supported": lacking})
        return
    groups = {x + (f", up to opset {opsets[x]}" if x in opsets else ""): names for x, names in supported.items()}
    width = shutil.get_terminal_size().columns
    for title, names in (groups | {"Not supported": lacking}).items():
        text = textwrap.fill(" ".join(names), width, initial_indent="  ", subsequent_indent="  ")
        click.echo(f"{title} ({len(names)}):\n{text}")
