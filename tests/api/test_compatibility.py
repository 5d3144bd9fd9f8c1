"""What is public stays so: the Python names and signatures, the commands and their flags, and the C API.

public.txt has a line for each name, with its details. `python tests/api/test_compatibility.py` adds what is new to it,
and never takes anything out.
"""

import enum
import inspect
import pkgutil
import re
from pathlib import Path

import click
from tensorkiln.cli.main import main
from tensorkiln.runtime.sources import runtime_sources
from tensorkiln.targets.cpu.machines import MACHINES

PROMISES = Path(__file__).with_name("public.txt")
MODULES = "tensorkiln", "tensorkiln.backend", "tensorkiln.onnxruntime", "tensorkiln.dask"
# The constructors of the other classes take nothing, or are internal.
MADE_FROM_ARGUMENTS = "InferenceSession", "IOBinding", "OrtMemoryInfo"
SEPARATOR = " | "


def parameters(function):
    named = (x for x in inspect.signature(function).parameters.values() if x.name != "self")
    for position, parameter in enumerate(named):
        text = str(parameter.replace(annotation=parameter.empty))
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield text if parameter.kind is parameter.KEYWORD_ONLY else f"{position}:{text}"


def python_names(name, value):
    if inspect.isroutine(value):
        yield name, list(parameters(value))
    elif isinstance(value, enum.EnumType):
        yield name, [f"{key}={member.value}" for key, member in value.__members__.items()]
    elif inspect.isclass(value):
        yield name, list(parameters(value)) if value.__name__ in MADE_FROM_ARGUMENTS else []
        ours = [base for base in value.__mro__ if base.__module__.startswith("tensorkiln")]
        for member in {key for base in ours for key in [*vars(base), *inspect.get_annotations(base)] if key[0] != "_"}:
            yield from python_names(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name, []


def python_interface():
    classes = set()
    for module_name in MODULES:
        module = pkgutil.resolve_name(module_name)
        for name in module.__all__:
            value = getattr(module, name)
            is_alias = inspect.isclass(value) and value in classes
            yield from python_names(f"{module_name}.{name}", None if is_alias else value)
            if inspect.isclass(value):
                classes.add(value)


def flags(command):
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    yield from (f"{position}:{'required' if x.required else 'optional'}" for position, x in enumerate(arguments))
    for option in (parameter for parameter in command.params if parameter not in arguments):
        for spelling in (*option.opts, *option.secondary_opts):
            yield spelling
            yield from (f"{spelling}={choice}" for choice in getattr(option.type, "choices", ()))


def command_line():
    context = click.Context(main)
    yield "$ tensorkiln", list(flags(main))
    for name in main.list_commands(context):
        yield f"$ tensorkiln {name}", list(flags(main.get_command(context, name)))
    yield "$ tensorkiln compile --target", list(MACHINES)
    yield "$ kiln-run", re.findall(r'strcmp\(\*word, "(-[\w-]+)"\)', runtime_sources()["kiln-run.c"])


def c_interface():
    """An enum may gain members. Anything else, a struct included, must stay as it is."""
    text = re.sub(r'/\*.*?\*/|^#.*?$|^extern "C" \{$|^\}$', "", runtime_sources()["kiln.h"], flags=re.S | re.M)
    for found in re.findall(r"(?:[^;{}]|\{(?:[^{}]|\{[^{}]*\})*\})+;", text):
        declaration = " ".join(found.split())
        if listed := re.search(r"(enum .*?)\{(.*)\}", declaration):
            yield f"kiln.h: {listed[1].strip()}", re.findall(r"\w+ = \d+", listed[2])
        else:
            yield f"kiln.h: {declaration}", []


def present():
    return dict([*python_interface(), *command_line(), *c_interface()])


def promised():
    return {name: details for name, *details in (line.split(SEPARATOR) for line in PROMISES.read_text().splitlines())}


def lacking(whole, part):
    lines = [name for name in whole if name not in part]
    lines += [f"{name}: {x}" for name in whole if name in part for x in whole[name] if x not in part[name]]
    return "\n".join(lines)


def test_nothing_public_is_gone_or_changed():
    gone = lacking(promised(), present())
    assert not gone, f"users rely on these, so put them back:\n{gone}"


def test_nothing_is_public_by_accident():
    new = lacking(present(), promised())
    assert not new, f"if these are to be supported for ever, run `python {__file__}`; else make them private:\n{new}"


if __name__ == "__main__":
    old, new = promised(), present()
    lines = (dict.fromkeys([name, *old.get(name, []), *new.get(name, [])]) for name in sorted(old | new))
    PROMISES.write_text("".join(SEPARATOR.join(line) + "\n" for line in lines))
