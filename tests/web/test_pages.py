"""Modules in headless Chromium: in a page, in a worker, through Vite, and in the example."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from devices import call
from javascript import ISOLATED, compile_module, serving
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from support import Graph, require_tool

ROWS = 300
WEIGHTS = (np.arange(64 * 48, dtype=np.float32) % 7).reshape(64, 48)
EXPECTED = float((np.arange(ROWS * 64).reshape(ROWS, 64) % 5 @ WEIGHTS).sum())
FILES = {
    "task.mjs": f"""
        import {{ load }} from "./model.mjs";
        export async function task() {{
          const model = await load({{ threads: 2 }});
          const x = {{ data: Float32Array.from({{ length: {ROWS} * 64 }}, (_, n) => n % 5), dims: [{ROWS}, 64] }};
          const {{ y }} = await model.run({{ x }});
          return {{ threads: model.threads, relaxed: model.relaxed, sum: y.data.reduce((a, b) => a + b) }};
        }}""",
    "worker.mjs": 'import { task } from "./task.mjs"; task().then(postMessage, (error) => postMessage(`${error}`));',
    "main.mjs": """
        import { task } from "./task.mjs";
        const worker = new Worker(new URL("./worker.mjs", import.meta.url), { type: "module" });
        window.done = Promise.all([task(), new Promise((resolve) => (worker.onmessage = (x) => resolve(x.data)))]);""",
    "index.html": '<!doctype html><link rel="icon" href="data:,"><script type="module" src="./main.mjs"></script>',
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    g, folder = Graph(), tmp_path_factory.mktemp("site")
    model = g.model(g.MatMul(g.input("x", ["n", 64]), WEIGHTS))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    compile_module(folder, model)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def assert_page_and_worker_run(browser, url, threads):
    browser.get(url)
    assert browser.execute_script("return window.done") == [{"threads": threads, "relaxed": True, "sum": EXPECTED}] * 2


@pytest.mark.parametrize(("headers", "threads"), [({}, 1), (ISOLATED, 2)], ids=["plain", "isolated"])
def test_a_page_and_a_worker_need_no_bundler(site, browser, headers, threads):
    with serving(site, headers) as url:
        assert_page_and_worker_run(browser, url, threads)


def test_a_policy_that_forbids_the_workers_costs_only_speed(site, browser):
    with serving(site, ISOLATED | {"Content-Security-Policy": "script-src 'self' 'wasm-unsafe-eval'"}) as url:
        browser.get(url)
        assert [result["sum"] for result in browser.execute_script("return window.done")] == [EXPECTED] * 2


def test_workers_have_started_before_a_loop_of_runs_can_hold_them_up(site, browser):
    count_answers = """
        let answers = 0;
        window.Worker = class extends Worker {
          constructor(url) { super(url); this.addEventListener("message", () => answers++); }
        };
        return import("./model.mjs").then(({ load }) => load({ threads: 3 })).then(() => answers);"""
    with serving(site, ISOLATED) as url:
        browser.get(url)
        browser.execute_script("return window.done")
        assert browser.execute_script(count_answers) == 2


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    call(require_tool("npm"), "install", "--prefix", folder, "vite@8", "typescript")
    return folder / "node_modules/.bin"


@pytest.mark.long
def test_vite_bundles_it_with_no_configuration(site, browser, tools, tmp_path):
    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    assert "warn" not in call(tools / "vite", "build", cwd=tmp_path).lower()
    with serving(tmp_path / "dist", ISOLATED) as url:
        assert_page_and_worker_run(browser, url, 2)


@pytest.mark.long
def test_typescript_knows_the_names_and_the_types(site, tools):
    (site / "typed.mts").write_text("""
        import { load } from "./model.mjs";
        const model = await load({ threads: 1 });
        const { y } = await model.run({ x: { data: new Float32Array(64), dims: [1, 64] } });
        const typed: [Float32Array, 48] = [y.data, y.dims[1]];
        // @ts-expect-error
        await model.run({ z: { data: new Float32Array(64) } });
        // @ts-expect-error
        await model.run({ x: { data: new Int8Array(64) } });
    """)
    options = {"strict": True, "noEmit": True, "module": "nodenext", "target": "es2022"}
    (site / "tsconfig.json").write_text(json.dumps({"compilerOptions": options, "files": ["typed.mts"]}))
    call(tools / "tsc", cwd=site)


@pytest.mark.long
def test_the_example_finds_sentences_by_their_meaning(browser, tmp_path):
    def best(_):
        return browser.execute_script("return document.querySelector('#results li')?.textContent")

    command = [sys.executable, Path(__file__).parents[2] / "examples/web_search/run.py", "--port=0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            browser.get(server.stdout.readline().split()[-1])
            assert WebDriverWait(browser, 120).until(best).startswith("Refunds")
            browser.find_element(By.ID, "query").send_keys("Can I take it swimming?")
            assert "under water" in best(browser)
            browser.save_screenshot(tmp_path / "page.png")
        finally:
            server.terminate()
