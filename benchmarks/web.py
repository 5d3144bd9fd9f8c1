"""Times a JavaScript module beside onnxruntime-web, in Node or in headless Chromium.

    npm install --prefix WORK onnxruntime-web
    python benchmarks/web.py ZOO WORK mobilenetv2 minilm [--threads 1 2] [--browser] [--node PATH]

ZOO is as zoo.py writes it. Modules are compiled into WORK, and kept there until --again. Each engine has a new process
or a new browser. "First" runs from the import to the first result, with the files on this machine; "run" is the median
of later runs. A ratio above 1 means that Tensorkiln is ahead, and an error is relative to ONNX Runtime's own outputs.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

TURN = Path(__file__).with_suffix(".mjs")
PEER = "node_modules/onnxruntime-web/dist/"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Isolated(SimpleHTTPRequestHandler):
    """With the headers that allow a page threads."""

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def prepare(source: Path, folder: Path) -> None:
    """Writes the model as one file, the inputs and the expected outputs."""
    import onnx
    import onnxruntime

    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.load(source / "model.onnx"), folder / "model.onnx")
    feeds = dict(np.load(source / "inputs.npz"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    outputs = dict(zip((port.name for port in session.get_outputs()), session.run(None, feeds), strict=True))
    listed: dict[str, list[object]] = {"inputs": [], "outputs": []}
    for side, arrays in {"inputs": feeds, "outputs": outputs}.items():
        for number, (name, array) in enumerate(arrays.items()):
            array.tofile(folder / f"{side}{number}")
            listed[side].append(
                {"name": name, "file": f"{side}{number}", "type": array.dtype.name, "dims": array.shape}
            )
    (folder / "tensors.json").write_text(json.dumps(listed))


def in_node(node: str, work: Path, name: str, job: dict[str, object]) -> dict[str, float]:
    job |= {"folder": f"{(work / name).as_uri()}/", "peer": (work / PEER / "ort.node.min.mjs").as_uri()}
    return json.loads(subprocess.check_output([node, TURN, json.dumps(job)]))


def in_browser(work: Path, name: str, job: dict[str, object]) -> dict[str, float]:
    from selenium import webdriver

    shutil.copy(TURN, work)
    (work / "index.html").write_text("<!doctype html><title>Race</title>")
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Isolated, directory=work))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    root = f"http://127.0.0.1:{server.server_port}/"
    job |= {"folder": f"{root}{name}/", "peer": f"{root}{PEER}ort.wasm.min.mjs"}
    options = webdriver.ChromeOptions()
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with server, webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.set_script_timeout(600)
        browser.get(root)
        result = browser.execute_script(f"return import('/{TURN.name}').then(x => x.turn(arguments[0]))", job)
        server.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("work", type=lambda text: Path(text).resolve())
    parser.add_argument("names", nargs="+")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--engines", nargs="+", default=["tensorkiln", "onnxruntime"])
    parser.add_argument("--seconds", type=float, default=3, help="how long each engine runs")
    parser.add_argument("--browser", action="store_true")
    parser.add_argument("--node", default="node", help="one of version 21 or later has relaxed SIMD")
    parser.add_argument("--again", action="store_true", help="compile anew")
    args = parser.parse_args()
    turn = in_browser if args.browser else functools.partial(in_node, args.node)

    for name in args.names:
        folder = args.work / name
        if not (folder / "tensors.json").exists():
            prepare(args.zoo / name, folder)
        if args.again or not (folder / "model.mjs").exists():
            compiling = ["compile", folder / "model.onnx", "--target", "wasm32", "-o", folder / "model.mjs"]
            subprocess.run([sys.executable, "-m", "tensorkiln", *compiling], check=True)
        for threads in args.threads:
            job = json.loads((folder / "tensors.json").read_text()) | {"threads": threads, "seconds": args.seconds}
            results = {engine: turn(args.work, name, job | {"engine": engine}) for engine in args.engines}
            cells = [
                f"{engine} run {x['median']:.4g} ms, first {x['first']:.0f} ms (error {x['error']:.0e})"
                for engine, x in results.items()
            ]
            if len(results) == 2:
                ours, theirs = results["tensorkiln"], results["onnxruntime"]
                cells.insert(
                    0, f"run {theirs['median'] / ours['median']:.2f}x, first {theirs['first'] / ours['first']:.1f}x"
                )
            print(f"{name:14} threads {threads}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
