from __future__ import annotations

import textwrap
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from .. import options
from ..terminal import Cell, printable, progress, show_heading, show_json, show_table

if TYPE_CHECKING:
    from ...tools.checking.comparison import Difference, Tolerance
    from ...tools.checking.layers import Finding
    from ...tools.checking.verdict import Verdict
    from ..inputs import Inputs

_FAILED, _UNANSWERED, _ONLY_INVALID = 1, 3, 4
_WORDS = {True: ("yes", "green"), False: ("NO", "red"), None: ("unknown", "yellow")}
_CAUSES = {
    "wrong": "They do not account for it, so the two engines compute this layer differently.",
    "amplified": (
        "The layer itself is right: from Tensorkiln's inputs, the reference gets Tensorkiln's result. It magnifies a "
        "tiny difference in them, as rounding, comparing and quantizing do. If that is acceptable, {remedy}."
    ),
    "fusion": (
        "The difference goes away once its inputs are outputs too, which changes what is fused. So it arises in "
        "computing these nodes together, and cannot be laid to this one alone: {kernel}."
    ),
    "random": "It draws random numbers, so nothing after it can be compared. Check an earlier tensor with --tensor.",
}
_LINE_WIDTH = 100


def _number(name: str, help: str, least: float | None = 0) -> options.Decorator:
    kind = click.FLOAT if least is None else click.FloatRange(least)
    return click.option(name, type=kind, callback=options.finite, metavar="X", help=help)


@click.command(
    "check",
    short_help="Check that a model is valid, runs, and gives the right numbers.",
    epilog=options.examples(
        "check model.onnx",
        "check model.onnx --input inputs.npz --reference from_pytorch.npz",
        "check model.onnx --precision high",
        "check model.kiln model.onnx --input inputs.npz --json",
    ),
)
@options.model("MODEL")
@options.model("[ITS.onnx]", "other", required=False)
@options.inputs
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="R",
    help="onnxruntime (the default, if installed), onnx.reference, or saved outputs in any form that --input takes.",
)
@_number("--rtol", "The relative error that passes; by default 5e-4, and more for lower precisions.")
@_number("--atol", "An absolute error that is allowed besides.")
@_number("--threshold", "Count the scores that change sides of this; by default 0.5, if all lie in [0, 1].", None)
@click.option(
    "--max-changes",
    type=click.IntRange(0),
    metavar="N",
    help="Changed decisions allowed in an output; by default 0.",
)
@click.option("--target", metavar="T", help="See `tensorkiln targets`; by default this CPU.")
@options.dims
@options.shapes
@options.tensors
@options.precision
@options.threads
@options.as_json
def command(
    path: str,
    other: str | None,
    inputs: Inputs,
    references: tuple[str, ...],
    rtol: float | None,
    atol: float | None,
    threshold: float | None,
    max_changes: int | None,
    target: str | None,
    dims: dict[str, int],
    shapes: options.Shapes,
    tensors: list[str] | None,
    precision: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Is the file valid ONNX? Can the target run it? Does it give the same numbers as a reference?

    Exits with 0 if all are so; 1 if it does not run, or differs; 3 if that could not be told; and 4 if it runs and
    agrees, but is not valid.
    """
    from ...tools.checking.comparison import Tolerance
    from ...tools.checking.questions import check
    from ...tools.checking.verdict import Request
    from ..files.reading import read_values
    from ..models import refuse_for_kiln, sort_pair

    onnx, kiln = sort_pair(path, other)
    if kiln is not None:
        refuse_for_kiln(kiln, {"--target": target, "--shape": shapes, "--tensor": tensors, "--precision": precision})
    compile_options = {"target": target or "host", "precision": precision or "highest"}
    with progress("Checking") as say:
        request = Request(
            onnx,
            kiln,
            lambda ports: inputs.feeds(kiln or path, ports, dims),
            references,
            {**compile_options, "dims": dims, "shapes": shapes, "outputs": tensors},
            threads,
            rtol,
            Tolerance(atol=atol, threshold=threshold, max_changes=max_changes),
            partial(read_values, hints=replace(inputs.hints(path), role="output", columns=())),
            say,
        )
        verdict = check(request)
    if as_json:
        show_json(_report(verdict))
    else:
        _show(verdict, kiln)
    raise SystemExit(_status(verdict))


def _status(verdict: Verdict) -> int:
    answers = verdict.runs.passed, verdict.agrees.passed
    if False in answers or None in answers:
        return _FAILED if False in answers else _UNANSWERED
    return _ONLY_INVALID if verdict.valid and not verdict.valid.passed else 0


def _report(verdict: Verdict) -> dict[str, Any]:
    report = asdict(verdict)
    for name, difference in verdict.outputs.items():
        report["outputs"][name]["passed"] = difference.passes(verdict.tolerance)
    return {"status": _status(verdict), **report}


def _show(verdict: Verdict, kiln: str | None) -> None:
    answers = {"Valid ONNX": verdict.valid, "Runs": verdict.runs, "Same numbers": verdict.agrees}
    show_table([(question, _WORDS[x.passed], x.detail) for question, x in answers.items() if x], "<<<")
    if verdict.outputs:
        click.echo()
        header = ["output", "", "error", "absolute", "changed decisions", ""]
        rows = (_row(name, difference, verdict.tolerance) for name, difference in verdict.outputs.items())
        show_table([header, *rows], "<<>><<", has_header=True)
        if not all(map(_is_exact, verdict.outputs.values())):
            click.echo(f"An error of up to {verdict.tolerance.rtol:g} passes.")
    if verdict.layer:
        _show_layer(verdict.layer, kiln, _remedy(verdict))
    for note in verdict.notes:
        click.echo(printable(f"Note: {note}."))


def _row(name: str, difference: Difference, tolerance: Tolerance) -> list[Cell]:
    if difference.misfit:
        return [name, ("differs", "red"), "", "", "", f"It {difference.misfit}"]
    decisions = "; ".join(
        f"{x.changed} of {x.total} ({x.kind}{f', first at {x.first}' if x.first else ''})" for x in difference.decisions
    )
    has_passed, worst = difference.passes(tolerance), difference.worst
    example = ""
    if worst and not has_passed:
        ours, theirs = (f"{x:.9g}" if isinstance(x, float) else repr(x) for x in (worst["actual"], worst["expected"]))
        example = f"At {worst['index']} it is {ours}, not {theirs}"
    errors = (f"{error:.1e}" if error else "0" for error in (difference.error, difference.absolute))
    return [name, ("ok", "green") if has_passed else ("differs", "red"), *errors, decisions, example]


def _is_exact(difference: Difference) -> bool:
    """Whether it is of integers, booleans or text, on which --rtol has no effect."""
    from ...tools.checking.decisions import VALUE

    return any(decisions.kind == VALUE for decisions in difference.decisions)


def _remedy(verdict: Verdict) -> str:
    """The flags with which the outputs that failed would pass."""
    failed = [x for x in verdict.outputs.values() if not x.passes(verdict.tolerance)]
    remedies = ["raise --rtol"] if any(x.error > verdict.tolerance.rtol for x in failed) else []
    if changed := max((decisions.changed for x in failed for decisions in x.decisions), default=0):
        steps = max((x.absolute for x in failed if _is_exact(x)), default=0)
        by_steps = f"--atol {steps:g} or " if steps and all(map(_is_exact, failed)) else ""
        remedies.append(f"allow it with {by_steps}--max-changes {changed}")
    return ", and ".join(remedies) or "raise --rtol"


def _show_layer(layer: Finding, kiln: str | None, remedy: str) -> None:
    if layer.node is None:
        show_heading("No layer can be blamed")
        text = f"Compiled afresh with {layer.tensor!r} as its only output, the model agrees. "
        text += f"So {kiln!r} may be from another version of the .onnx; or else " if kiln else "So "
        text += "the difference depends on what is fused, which the choice of outputs changes."
    else:
        show_heading(f"The first tensor that differs is {layer.tensor!r}, from {layer.node}")
        text = f"Its error is {layer.error:.1e}, and that of its inputs {layer.input_error:.1e}. "
        text += _CAUSES[layer.cause].format(kernel=", ".join(layer.kernel) or "those before it", remedy=remedy)
    click.echo(textwrap.fill(printable(text), _LINE_WIDTH, break_long_words=False, break_on_hyphens=False))
