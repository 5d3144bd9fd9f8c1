"""The layers of the source, and what gets installed."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ("api", "targets", "compiler", "runtime")
HOMES = {"onnx": ("api", "compiler.frontend"), "llvmlite": ("targets",), "numba": ("targets.cuda",)}


def imports():
    """Each module of the source with each name that it imports."""
    for file in (file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")):
        package = ".".join(("tensorkiln", *file.relative_to(ROOT).parent.parts))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((package, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((package, f"{source}.{alias.name}") for alias in node.names)


def test_imports_only_run_down_the_layers():
    inner = [(user.split(".")[1], name.split(".")[1]) for user, name in imports() if name.startswith("tensorkiln.")]
    assert ("api", "runtime") in inner
    assert not [(user, used) for user, used in inner if LAYERS.index(used) < LAYERS.index(user)]


@pytest.mark.parametrize("library", HOMES)
def test_a_heavy_library_is_imported_only_where_it_belongs(library):
    users = {user.removeprefix("tensorkiln.") for user, name in imports() if name.split(".")[0] == library}
    assert users and all(user.startswith(HOMES[library]) for user in users), users


def test_a_wheel_made_from_the_sdist_holds_the_whole_source_and_runs(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    expected = {
        f"tensorkiln/{file.relative_to(source)}" for x in LAYERS for file in (source / x).rglob("*") if file.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*abi3*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith(".so")}
    assert packed == expected | {f"tensorkiln/{name}" for name in ("__init__.py", "__main__.py", "py.typed")}
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-m", "tensorkiln", "demo"], cwd=tmp_path, env=environment, check=True)
