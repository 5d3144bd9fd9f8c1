"""The options that make a model a stream, and the report of what they paired."""

from __future__ import annotations

import re
from collections.abc import Mapping

import click

from ..runtime.errors import Error
from .terminal import remark

State = str | dict[str, str] | None
_SHOWN_PAIRS = 4


def _parse_state(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> State:
    if texts == ("auto",):
        return "auto"
    pairs = {}
    for text in texts:
        past, _, present = text.partition("=")
        if not past or not present:
            raise Error(f"--state takes auto by itself, or INPUT=OUTPUT as in past=present, not {text!r}")
        if past in pairs:
            raise Error(f"--state gives {past!r} twice")
        pairs[past] = present
    return pairs or None


def _parse_last(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, int] | None:
    axes = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=(-?[0-9]{1,9})", text, re.DOTALL)):
            raise Error(f"--last takes OUTPUT=AXIS, as in logits=1, not {text!r}")
        axes[match[1]] = int(match[2])
    return axes or None


state_option = click.option(
    "--state",
    multiple=True,
    metavar="auto|IN=OUT",
    callback=_parse_state,
    help="Keep inputs in a stream, each fed by an output. Repeat it for several, or let auto pair them by name.",
)
last_option = click.option(
    "--last",
    multiple=True,
    metavar="OUTPUT=AXIS",
    callback=_parse_last,
    help="Compute only an output's last position along an axis.",
)


def remark_on_state(pairs: Mapping[str, str]) -> None:
    shown = [f"{past} from {present}" for past, present in pairs.items()][:_SHOWN_PAIRS]
    if len(pairs) > len(shown):
        shown.append(f"and {len(pairs) - len(shown)} more, which `inspect` lists for a .kiln")
    if shown:
        remark(f"A stream keeps {', '.join(shown)}.")
