"""The layers of the source, and what gets installed."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from sessions import TWO_OUTPUTS
from support import require_tool

ROOT = Path(__file__).parents[2]
LAYERS = ("cli", "integrations", "tools", "api", "targets", "compiler", "runtime")
# Each folder may import only those after it.
ORDER = (
    *("cli", "integrations", "tools", "api"),
    *("targets.registry", "targets.wasm", "targets.bare", "targets.cortex_m", "targets.cuda"),
    *("targets.cpu", "targets.llvm"),
    *("compiler.frontend", "compiler.passes", "compiler.lowering", "compiler.routines", "compiler.kernel"),
    *("compiler.ir", "runtime"),
)
HOMES = {
    "onnx": ("cli", "integrations", "tools", "api", "compiler.frontend"),
    "llvmlite": ("targets.llvm", "targets.cuda"),
    "numba": ("targets.cuda",),
}


def imports():
    """Each module of the source with each name that it imports."""
    for file in (file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")):
        package = ".".join(("tensorkiln", *file.relative_to(ROOT).parent.parts))
        module = f"{package}.{file.stem}"
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def place_of(name):
    return next(number for number, folder in enumerate(ORDER) if f"{name}.".startswith(f"tensorkiln.{folder}."))


def test_imports_only_run_down_the_layers():
    inner = [(user, name) for user, name in imports() if name.startswith("tensorkiln.")]
    assert {place_of(user) for user, _ in inner} >= {ORDER.index("cli"), ORDER.index("compiler.ir")}
    assert not [(user, name) for user, name in inner if place_of(name) < place_of(user)]


@pytest.mark.parametrize("library", HOMES)
def test_a_heavy_library_is_imported_only_where_it_belongs(library):
    users = {user.removeprefix("tensorkiln.") for user, name in imports() if name.split(".")[0] == library}
    assert users and all(user.startswith(HOMES[library]) for user in users), users


@pytest.fixture
def source(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)


def assert_works_in_a_fresh_venv(requirement, folder, is_offline=False):
    """Offline, the venv sees the dependencies of this one, but not the hook that finds the checkout."""
    venv.create(home := folder / "venv")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(*command):
        return subprocess.check_output(command, cwd=home, env=environment, text=True)

    options = ["--no-deps", "--no-index"] if is_offline else []
    call(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "-q", *options, requirement)
    (site,) = home.glob("lib/*/site-packages")
    if is_offline:
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (home / "model.onnx").write_bytes(TWO_OUTPUTS)
    call(home / "bin/tensorkiln", "compile", "model.onnx", "-o", "model.kiln")
    program = "print(ort.__file__, *ort.InferenceSession('model.kiln').run(['z'], {'x': [[1, 2]]}))"
    printed = call(home / "bin/python", "-c", f"import tensorkiln.onnxruntime as ort; {program}")
    assert printed == f"{site}/tensorkiln/onnxruntime.py [[-1. -2.]]\n"


@pytest.mark.posix
def test_a_wheel_made_from_the_sdist_holds_the_whole_source_and_runs(source, tmp_path):
    files = (file for layer in LAYERS for file in (source / layer).rglob("*") if file.is_file())
    expected = {str(file.relative_to(source)).removeprefix("integrations/public/") for file in files}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(path := next(tmp_path.glob("*abi3*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith(".so")}
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in wheel.namelist())
    assert packed == {f"tensorkiln/{name}" for name in (*expected, "__init__.py", "__main__.py", "py.typed")}
    assert_works_in_a_fresh_venv(path, tmp_path, is_offline=True)


@pytest.mark.posix
@pytest.mark.long
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_installs_with_its_own_dependencies(form, source, tmp_path):
    if form == "git":
        git = [require_tool("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            subprocess.run([*git, *step], check=True)
        requirement = f"git+{source.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "build", f"--{form}", "-o", tmp_path / "dist", source], check=True)
        (requirement,) = (tmp_path / "dist").iterdir()
    assert_works_in_a_fresh_venv(requirement, tmp_path)


def test_no_module_in_the_checkout_hides_a_package_from_a_python_started_there():
    assert {file.stem for file in ROOT.glob("*.py")} == {"__init__", "__main__", "setup"}
