"""One HTML file with its style, its script and its facts inside it."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def page_of(name: str, facts: Mapping[str, Any]) -> str:
    """The model's texts are only ever data: the script makes text nodes of them, and no other script may run."""
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    policy = f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    data = json.dumps({"name": name, **facts}, separators=(",", ":")).replace("<", "\\u003c")
    title = html.escape(name.encode(errors="replace").decode())
    return Template(template).substitute(title=title, policy=policy, style=style, script=script, facts=data)


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
