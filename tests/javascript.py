"""Compiling JavaScript modules, and running them in Node."""

import base64
import functools
import json
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from devices import call
from support import require_tool
from tensorkiln.cli.main import main
from tensorkiln.runtime.signature import dtype_named


def node():
    """TENSORKILN_NODE may name one with relaxed SIMD, which came in version 21."""
    return require_tool(os.environ.get("TENSORKILN_NODE", "node"))


def try_to_compile(folder, model, *options, name="model.mjs"):
    (folder / "source.onnx").write_bytes(model.SerializeToString())
    arguments = ["compile", folder / "source.onnx", "--target", "wasm32", "-o", folder / name, *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def compile_module(folder, model, *options, name="model.mjs"):
    result = try_to_compile(folder, model, *options, name=name)
    assert result.exit_code == 0, result.output
    return folder / name


def run_script(folder, script):
    """It has `assert`, and the `load` of the folder's model.mjs."""
    (folder / "main.mjs").write_text(
        f'import assert from "node:assert";\nimport {{ load }} from "./model.mjs";\n{script}'
    )
    return call(node(), folder / "main.mjs")


class Node:
    """A process of web/serve.mjs."""

    def __enter__(self):
        command = [node(), Path(__file__).parent / "web/serve.mjs"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def run(self, path, *runs, **options):
        """For each of the feeds in turn, the outputs by name."""
        encoded = [{name: _encode(np.asarray(array)) for name, array in feeds.items()} for feeds in runs]
        print(
            json.dumps({"path": str(path), "options": options, "runs": encoded}), file=self._process.stdin, flush=True
        )
        reply = json.loads(self._process.stdout.readline())
        assert "error" not in reply, reply["error"]
        return [{name: _decode(x, reply["types"][name]) for name, x in outputs.items()} for outputs in reply["results"]]


def _encode(array):
    bits = 8 * array.dtype.itemsize
    is_float = array.dtype in (np.float32, np.float64)
    kind = "Float" if is_float else "Big" * (bits == 64) + ("Int" if array.dtype.kind == "i" else "Uint")
    return {"array": f"{kind}{bits}Array", "bytes": base64.b64encode(array.tobytes()).decode(), "dims": array.shape}


def _decode(tensor, type):
    return np.frombuffer(base64.b64decode(tensor["bytes"]), dtype_named(type)).reshape(tensor["dims"])


class _Handler(SimpleHTTPRequestHandler):
    def end_headers(self):
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_):
        pass


ISOLATED = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}


@contextmanager
def serving(folder, headers):
    """Yields the folder's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.headers = headers
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
