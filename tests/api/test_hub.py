"""hf:// models, through the real huggingface_hub and a stand-in for the Hub on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
import tensorkiln
from click.testing import CliRunner
from huggingface_hub import constants
from language_folders import write_folder
from support import Graph, assert_close, normal
from tensorkiln.cli.main import main

COMMIT = "c0ffee00" * 5


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of owner/repo, by revision and name."""
    files = {}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = files.get(self.path.removeprefix("/owner/repo/resolve/"))
            headers = {"X-Repo-Commit": COMMIT, "Content-Length": len(data or b"")}
            if data is None:
                headers["X-Error-Code"] = "EntryNotFound" if "/repo/" in self.path else "RepoNotFound"
            else:
                headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
            self.send_response(404 if data is None else 200)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return data or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield files
        server.shutdown()


def command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def product():
    g = Graph()
    return g.model(g.MatMul(g.input("x", [1, 32]), normal(32, 16)))


def test_a_model_comes_with_its_external_data_from_the_same_commit(hub, tmp_path, monkeypatch):
    onnx.save(product(), "m.onnx", save_as_external_data=True, location="m.data")
    hub["v2/onnx/m.onnx"], hub[f"{COMMIT}/onnx/m.data"] = (
        (tmp_path / name).read_bytes() for name in ("m.onnx", "m.data")
    )
    np.save("x.npy", normal(1, 32))
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        result = command("run", "hf://owner/repo@v2/onnx/m.onnx", "--input", "x.npy", "--json")
        assert_close(np.float32(*json.loads(result.stdout).values()), normal(1, 32) @ normal(32, 16))


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_the_revision_may_be_a_pull_request(hub, revision):
    hub["refs%2Fpr%2F1/onnx/m.onnx"] = product().SerializeToString()
    assert "float32[1, 16]" in command("run", f"hf://owner/repo@{revision}/onnx/m.onnx").stdout


def test_what_cannot_be_fetched_or_trusted_is_refused(hub, tmp_path, monkeypatch):
    tensorkiln.compile(model := product()).save("m.kiln")
    hub["main/native.onnx"] = (tmp_path / "m.kiln").read_bytes()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../../elsewhere")
    hub["main/outside.onnx"] = model.SerializeToString()
    for address, cause in {
        "owner/repo/absent.onnx": "it has no such file",
        "owner/other/m.onnx": "no such repository",
        "owner/repo": "must be hf://OWNER/REPO/FILE.onnx",
        "owner/repo/../other/m.onnx": "must be hf://OWNER/REPO/FILE.onnx",
        "owner@v1/m.onnx": "must be hf://OWNER/REPO/FILE.onnx",
        "owner/repo/native.onnx": "is native code",
        "owner/repo/outside.onnx": "lies outside its folder",
    }.items():
        refused = command("run", f"hf://{address}")
        assert refused.exit_code == 1 and cause in refused.stderr
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "its extra `hub`" in command("run", "hf://owner/repo/m.onnx").stderr


def test_a_language_model_comes_with_its_tokenizer(hub, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "local")
    hub |= {
        f"{revision}/cpu/{file.name}": file.read_bytes() for file in folder.iterdir() for revision in ("v2", COMMIT)
    }
    expected = list(tensorkiln.generate(folder, "hello"))
    assert "has no tokenizer.json" in command("generate", "hf://owner/repo@v2", "hello").stderr
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert list(tensorkiln.generate("hf://owner/repo@v2/cpu", "hello")) == expected
