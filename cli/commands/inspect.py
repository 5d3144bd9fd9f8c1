from __future__ import annotations

import os
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from ...runtime.errors import Error
from ...tools.wording import counted
from .. import options
from ..terminal import printable, progress, remark, show_heading, show_json, show_table
from ..units import amount

if TYPE_CHECKING:
    from ..inputs import Inputs

_LINE_WIDTH, _LONGEST_TEXT, _MOST_SHAPES = 100, 200, 4


@click.command(
    "inspect",
    short_help="Show what a model is made of, and what it compiles to.",
    epilog=options.examples(
        "inspect model.onnx",
        "inspect model.kiln --json",
        "inspect model.onnx --input inputs.npz --html model.html",
    ),
)
@options.model("MODEL")
@click.option(
    "--html",
    metavar="FILE",
    callback=options.named_file,
    help="Also write a page with the kernels, the memory plan and a profile.",
)
@options.inputs
@options.dims
@options.shapes
@options.tensors
@options.precision
@options.threads
@options.as_json
def command(
    path: str,
    html: str | None,
    inputs: Inputs,
    dims: dict[str, int],
    shapes: options.Shapes,
    tensors: list[str] | None,
    precision: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Show the inputs, outputs, operators and weights of a .onnx or a .kiln, and its kernels, FLOPs and arena."""
    from ...runtime.files import replacing
    from ...runtime.format import is_compiled
    from ...runtime.model import load, thread_count
    from ...tools.inspecting.facts import kiln_facts
    from ...tools.inspecting.page import page_of
    from ..models import refuse_for_kiln, require_other

    thread_count(threads)
    require_other(html, [path, *inputs.files], "--html")
    if is_compiled(path):
        refuse_for_kiln(path, {"--shape": shapes, "--tensor": tensors, "--precision": precision})
        if dims or inputs.files:
            raise Error(f"{path!r} records its sizes for one shape of its inputs; for others, inspect its .onnx")
        facts = kiln_facts(load(path))
    else:
        from ...api.compilation import Compilation
        from ...targets.registry import host_target
        from ...tools.inspecting.onnx_facts import onnx_facts

        with progress("Compiling and timing" if html else "Reading", is_animated=not html):
            facts = onnx_facts(
                path,
                lambda: Compilation(path, host_target(precision or "highest"), dims, shapes=shapes, outputs=tensors),
                (lambda ports: inputs.feeds(path, ports, dims)) if html or inputs.files else None,
                html is not None,
                threads,
            )
    if html is not None:
        with replacing(html) as file:
            file.write(page_of(os.path.basename(path), facts).encode())
    if as_json:
        show_json(facts)
    else:
        _show(path, facts)
    if html is not None:
        untimed = facts.get("plan", {}).get("untimed")
        remark(f"Wrote {html!r}" + (f", without times: {untimed}" if untimed else "."))


def _show(path: str, facts: Mapping[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    about = {"File": f"{path}, {amount(facts['bytes'], 'B')}", "Producer": facts["producer"], "Opsets": opsets}
    about["Description"] = _shortened(facts["description"])
    show_table([row for row in about.items() if row[1]], "<<")
    for title in ("inputs", "outputs"):
        _show_section(title.title(), [(port["name"], port["type"]) for port in facts[title]])
    _show_section("State", [(past, f"from {present}") for past, present in facts.get("state", {}).items()])
    _show_section("Metadata", [(key, _shortened(value)) for key, value in facts["metadata"].items()])
    if operators := facts["operators"]:
        show_heading(f"Operators ({counted(sum(operators.values()), 'node')})")
        # The no-break space keeps each name with its count.
        text = ", ".join(f"{printable(name)}\xa0{count}" for name, count in _by_count(operators))
        click.echo(textwrap.indent(textwrap.fill(text, _LINE_WIDTH), "  ").replace("\xa0", " "))
    weights = facts["weights"].items()
    _show_section("Weights", [(name, f"{x['elements']:,} in {amount(x['bytes'], 'B')}") for name, x in weights])
    if compiled := facts["compiled"]:
        _show_section(f"Compiled for {', '.join(compiled['targets'])}", _compiled_rows(compiled))
    else:
        _show_section("It does not compile", [("Cause", facts["refusal"])])


def _compiled_rows(compiled: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("Precision", compiled["precision"]), ("Packed weights", amount(compiled["weight_bytes"], "B"))]
    if "code_bytes" in compiled:
        rows += [
            ("Code", amount(compiled["code_bytes"], "B")),
            ("Runs on this CPU", "yes" if compiled["runs_here"] else "no"),
        ]
    if "kernels" not in compiled:
        return rows
    kinds = ", ".join(f"{count} {kind}" for kind, count in _by_count(compiled["kernels"]))
    rows.append(("Kernels", f"{sum(compiled['kernels'].values())}: {kinds}" if kinds else "0"))
    if shapes := [f"{name} {shape}" for name, shape in compiled["shapes"].items()]:
        rows.append(("At the shapes", ", ".join(shapes[:_MOST_SHAPES]) + ", ..." * (len(shapes) > _MOST_SHAPES)))
    if compiled["operations"] is None:
        return [*rows, ("Arithmetic, arena", "not known, since the model refuses these shapes; give others with --dim")]
    rest = " in products and reductions"
    rest += "" if compiled["operations_are_all"] else ", and more that depends on the inputs' values"
    arena = "not known" if compiled["arena_bytes"] is None else f"{amount(compiled['arena_bytes'], 'B')} on one thread"
    return [*rows, ("Arithmetic", amount(compiled["operations"], "FLOP") + rest), ("Arena", arena)]


def _by_count(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... (--json has it all)"


def _show_section(title: str, rows: list[tuple[str, str]]) -> None:
    if rows:
        show_heading(title)
        show_table(rows, "<<", indent=2)
