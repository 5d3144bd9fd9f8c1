"""Reports on standard output, and remarks and progress on standard error. Only a terminal gets colour or motion."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

# A text, or a text with its colour.
Cell = str | tuple[str, str]


def printable(text: str) -> str:
    """The runtime's, which would cost `--help` the import of NumPy."""
    from ..runtime import signature

    return signature.printable(text)


def remark(text: str) -> None:
    # Not click's own stream, which would write over a spinner.
    print(printable(text), file=sys.stderr)


def show_json(report: Any) -> None:
    from .files.writing import to_json

    click.echo(to_json(report, indent=2))


def show_heading(text: str) -> None:
    click.echo(f"\n{click.style(printable(text), bold=True)}")


def show_table(rows: Iterable[Sequence[Cell]], aligns: str, has_header: bool = False, indent: int = 0) -> None:
    """`aligns` has < or > for each column. A row is never wrapped, so that it can be found with grep."""
    table = [[(printable(x), None) if isinstance(x, str) else (printable(x[0]), x[1]) for x in row] for row in rows]
    widths = [max(len(text) for text, _ in column) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        texts = [f"{text:{align}{width}}" for (text, _), align, width in zip(row, aligns, widths, strict=True)]
        while not texts[-1].strip() and len(texts) > 1:
            texts.pop()
        texts[-1] = texts[-1].rstrip()
        is_header = has_header and number == 0
        styled = (click.style(text, fg=colour, dim=is_header) for text, (_, colour) in zip(texts, row, strict=False))
        click.echo(" " * indent + "  ".join(styled))


@contextmanager
def progress(text: str, is_animated: bool = True) -> Iterator[Callable[[str], None]]:
    """Says what is being done, until it is. Animation takes a thread, which would disturb a timing."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "auto_refresh": is_animated}
    with Progress(*columns, console=Console(stderr=True), **options) as display:
        task = display.add_task(text)
        yield lambda text: display.update(task, description=text, refresh=True)
