"""Compiles MiniLM for the browser, and serves a page that searches sentences by their meaning as you type.

    pip install '.[hub]'
    python examples/web_search/run.py [--port 8000] [--folder site]

The folder is all that a static host needs.
"""

from __future__ import annotations

import argparse
import functools
import shutil
import subprocess
import sys
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PAGE = Path(__file__).parent / "page"


class Isolated(SimpleHTTPRequestHandler):
    """With the headers that allow a page threads."""

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


def build(folder: Path) -> None:
    shutil.copytree(PAGE, folder, dirs_exist_ok=True)
    shutil.copyfile(hf_hub_download(REPOSITORY, "vocab.txt"), folder / "vocab.txt")
    model = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
    options = ["--target", "wasm32", "--dim", "batch_size=1", "-o", folder / "model.mjs"]
    subprocess.run([sys.executable, "-m", "tensorkiln", "compile", model, *options], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument("--folder", type=Path, default=Path("site"))
    args = parser.parse_args()
    build(args.folder)
    with ThreadingHTTPServer(("127.0.0.1", args.port), functools.partial(Isolated, directory=args.folder)) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
