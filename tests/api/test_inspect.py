"""`tensorkiln inspect`, and its page in a real browser."""

import itertools
import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from support import Graph, normal
from tensorkiln.cli.main import main

MARKUP = "</script><img src=x onerror=document.title=1><!--$style\x1b[2J"


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def facts(*arguments):
    return json.loads(command("inspect", *arguments, "--json"))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    first = g.Relu(g.MatMul(g.input("x", ["batch", 16]), normal(16, 32), name=MARKUP))
    second = g.Tanh(g.MatMul(first, normal(32, 32)))
    model = g.model(g.MatMul(g.Add(g.MatMul(second, normal(32, 32, seed=1)), first), normal(32, 4)))
    onnx.helper.set_model_props(model, {"author": MARKUP})
    onnx.save(model, "model.onnx")
    return model


def test_an_onnx_and_its_kiln_have_the_same_facts(model):
    command("compile", "model.onnx", "--dim", "batch=1..8", "--target", "aarch64", "--target", "x86-64-v3")
    source, kiln = facts("model.onnx", "--dim", "batch=8"), facts("model.kiln")
    weights = 16 * 32 + 2 * 32 * 32 + 32 * 4
    for found in (source, kiln):
        assert found["operators"] == {"MatMul": 4, "Relu": 1, "Tanh": 1, "Add": 1}
        assert found["weights"] == {"float32": {"elements": weights, "bytes": 4 * weights}}
        assert (found["metadata"], found["opsets"]["ai.onnx"]) == ({"author": MARKUP}, 21)
        assert (found["compiled"]["kernels"], found["compiled"]["operations"]) == ({"matmul": 4}, 2 * 8 * weights)
        assert found["compiled"]["arena_bytes"] >= 2 * 8 * 32 * 4
    assert kiln["inputs"] == [{"name": "x", "type": "float32[batch, 16]"}]
    assert kiln["compiled"]["targets"] == ["x86-64-v3", "aarch64"]
    text = command("inspect", "model.kiln")
    assert "MatMul 4, Add 1" in text and "43 kFLOP" in text and "\x1b" not in text


def test_a_part_of_a_model_is_timed_on_the_inputs_of_the_whole(model):
    g = Graph()
    onnx.save(g.model(g.Add(part := g.Relu(g.input("a", [2])), g.input("b", [2]))), "two.onnx")
    np.savez("inputs.npz", a=normal(2), b=normal(2))
    (kernel,) = facts("two.onnx", "--tensor", part, "--input", "inputs.npz", "--html", "page.html")["plan"]["kernels"]
    assert kernel["launches"] == 1


def test_a_model_that_does_not_compile_is_still_shown(model):
    model.graph.node[1].op_type = "Mystery"
    onnx.save(model, "model.onnx")
    text = command("inspect", "model.onnx", "--html", "page.html")
    assert "x  float32[batch, 16]" in text and "unsupported operators: Mystery" in text


def test_arithmetic_counts_a_loops_trips_and_admits_what_it_cannot_know(model):
    for trips, is_known in ((np.int64(50), True), ("trips", False)):
        g, body = Graph(), Graph()
        body.input("i", [], np.int64)
        step = body.graph(body.input("going", [], bool), body.MatMul(body.input("h", [1, 4]), normal(4, 4)))
        g.input("trips", [], np.int64)
        onnx.save(g.model(g.Loop(trips, None, g.input("x", [1, 4]), body=step)), "loop.onnx")
        compiled = facts("loop.onnx")["compiled"]
        assert (compiled["operations"], compiled["operations_are_all"]) == (50 * 32 * is_known, is_known)


def test_the_memory_plan_fills_the_arena_and_never_overlaps(model):
    found = facts("model.onnx", "--dim", "batch=8", "--html", "page.html")
    kernels, tensors = found["plan"]["kernels"], found["plan"]["tensors"]
    assert [kernel["reads"] for kernel in kernels] == [[], [0], [0, 1], [2]]
    # The sum takes the place of its residual.
    assert [(x["first"], x["last"]) for x in tensors if not x["scratch"]] == [(0, 3), (1, 2)]
    assert max(x["offset"] + x["bytes"] for x in tensors) == found["compiled"]["arena_bytes"]
    for low, high in itertools.combinations(sorted(tensors, key=lambda x: x["offset"]), 2):
        assert (
            low["last"] < high["first"] or high["last"] < low["first"] or low["offset"] + low["bytes"] <= high["offset"]
        )


def test_the_page_works_in_a_browser_and_a_models_text_stays_text(model, tmp_path, browser):
    def find(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    command("inspect", "model.onnx", "--html", "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert [chip.text for chip in find("#kernel-0 .chip")] == ["x →", "MatMul", "Relu"]
    assert len(find("#rows path")) == len(find("#timeline > div")) == 4

    find("#arena rect[x='0']:not(.scratch)")[0].click()
    assert "Kernel 0" in find("#detail")[0].text and "<img src=x" in find("#detail")[0].text
    find("#search")[0].send_keys("tanh", Keys.ENTER)
    assert "1 of 4 kernels" in find("#matches")[0].text and len(find("#rows .faded")) == 3
    find("#rows")[0].send_keys(Keys.ARROW_DOWN)
    assert find("#rows .row.chosen") == find("#kernel-2")
    assert "</script><img" in find("#contents")[0].text and not find("img")
    assert browser.title == "model.onnx · Tensorkiln"
    assert not browser.execute_script("return performance.getEntriesByType('resource')")

    command("compile", "model.onnx")
    command("inspect", "model.kiln", "--html", "kiln.html")
    browser.get((tmp_path / "kiln.html").as_uri())
    assert "from 7 ONNX nodes" in find("#figures")[0].text and not find("#graph")[0].is_displayed()
    assert not browser.get_log("browser")
