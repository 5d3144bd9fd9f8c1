"""A compilation imports only the operators that its model has."""

import json
import subprocess
import sys

import onnx
from support import Graph
from tensorkiln.compiler.frontend import families

# Each file's operators, by watching which file is being imported as each is registered.
WATCHING = """
import inspect, json
from tensorkiln.compiler.frontend import families, registry

homes, real = {}, registry.Operator

def watched(*parts):
    frame = inspect.currentframe()
    while frame.f_code.co_name != "<module>":
        frame = frame.f_back
    homes[id(operator := real(*parts))] = frame.f_globals["__name__"].rpartition(".")[2]
    return operator

registry.Operator, table = watched, {}
for domain, name in registry.registered():
    for opset in range(1 if domain else families.FIRST_OPSET, 99):
        if operator := registry.find_operator(domain, name, opset):
            table.setdefault(homes[id(operator)], set()).add(name)
print(json.dumps({family: sorted(names) for family, names in sorted(table.items())}))
"""
COMPILING = """
import json, sys, tensorkiln
tensorkiln.compile(sys.argv[1], cache=False)
print(json.dumps([name.rpartition(".")[2] for name in sys.modules if ".frontend.ops." in name]))
"""


def printed_by(program, *arguments):
    return json.loads(
        subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, check=True).stdout
    )


def test_an_operator_that_is_listed_is_listed_under_every_file_that_defines_it():
    listed = {family: set(names.split()) for family, names in families.OPERATORS.items()}
    everything = set().union(*listed.values())
    defined = {family: everything.intersection(names) for family, names in printed_by(WATCHING).items()}
    assert listed == {family: names for family, names in defined.items() if names}


def test_a_small_model_imports_few_families(tmp_path):
    g = Graph()
    onnx.save(g.model(g.Relu(g.Add(g.input("x", [2]), 1.0))), tmp_path / "model.onnx")
    imported = set(printed_by(COMPILING, tmp_path / "model.onnx"))
    assert {"activations", "arithmetic"} <= imported and not {"legacy", "strings", "trees", "resize"} & imported
