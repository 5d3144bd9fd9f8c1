"""Cuts a large module into units that LLVM can compile apart. The cuts depend on the text alone."""

from __future__ import annotations

import re

# In characters. A unit takes about half a second, and a process that helps needs a few to be worth starting.
_UNIT_SIZE, _FEWEST_UNITS = 200_000, 4
# In lines. Instruction selection and register allocation take time for the square of a function's length.
_MAX_OPTIMISED_ENTRY = 10_000
_GLOBAL = re.compile(r"@[\w.]+")
_HEAD = re.compile(r"define \w+ (\w+ (@[\w.]+)\(.*\)) #0 \{")


def split_module(source: str, entry: str) -> list[str]:
    """`source` is a `text.Module`: declarations and strings, then functions, then their attributes."""
    preamble, *functions, attributes = re.split(r"^(?=define |attributes )", source, flags=re.MULTILINE)
    if len(source) < _FEWEST_UNITS * _UNIT_SIZE:
        return [preamble + "".join(_hastened(function, entry) for function in functions) + attributes]

    # What a unit has to say of each name that it uses and does not define.
    outside = {_GLOBAL.findall(line)[0]: line for line in preamble.splitlines(keepends=True) if "@" in line}
    groups, size = [dict[str, str]()], 0
    for function in functions:
        head = _HEAD.match(function)
        assert head, function[:200]
        signature, name = head.groups()
        outside[name] = f"declare hidden {signature} #0\n"
        if groups[-1] and size + len(function) > _UNIT_SIZE:
            groups, size = [*groups, {}], 0
        groups[-1][name] = _hastened(f"define hidden {signature} #0 {{{function[head.end() :]}", entry)
        size += len(function)

    def unit(group: dict[str, str]) -> str:
        text = "".join(group.values())
        used = (name for name in dict.fromkeys(_GLOBAL.findall(text)) if name not in group)
        return "".join(outside[name] for name in used) + text + attributes

    return [unit(group) for group in groups]


def _hastened(function: str, entry: str) -> str:
    """The entry only sizes buffers and calls kernels, so it loses little if LLVM leaves it as it is."""
    head, _, body = function.partition("\n")
    if f"@{entry}(" in head and body.count("\n") > _MAX_OPTIMISED_ENTRY:
        return f"{head.replace(' #0 {', ' optnone #0 {')}\n{body}"
    return function
