"""The examples of the manual, run in order as a reader would. `print(x)  # text` must print that text."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def section(page, title=None):
    text = (DOCS / page).read_text("utf-8")
    return text if title is None else text.split(f"\n## {title}\n")[1].split("\n## ")[0]


def follow(text, folder):
    """In one Python, which hands the commands to a shell. Those that install are left out."""
    steps = []
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            steps.append(code)
        elif not code.startswith("pip install"):
            steps.append(f"import subprocess; subprocess.run(['sh', '-ec', {code!r}], check=True, stdout=2)")
    assert steps
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output([sys.executable, "-c", "\n".join(steps)], cwd=folder, env=environment, text=True)
    if expected := re.findall(r"^print\(.*\)  # (.*)$", text, re.MULTILINE):
        assert printed.splitlines() == expected


@pytest.mark.posix
def test_getting_started(tmp_path):
    follow(section("getting-started.md"), tmp_path)


@pytest.mark.posix
@pytest.mark.parametrize("page", ["onnxruntime.md", "clusters.md"])
def test_a_page_that_uses_its_model(page, tmp_path):
    follow(section("getting-started.md", "Get a model") + section(page), tmp_path)


@pytest.mark.posix
@pytest.mark.long
@pytest.mark.parametrize(
    ("title", "exporter"), [("PyTorch", "onnxscript"), ("scikit-learn", "skl2onnx"), ("Keras", "tf2onnx")]
)
def test_exporting(title, exporter, tmp_path):
    pytest.importorskip(exporter, reason=f"needs {exporter}")
    follow(section("exporting.md", title), tmp_path)


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (path, anchor)
