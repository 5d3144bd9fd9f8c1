"""`--target wasm32`, in Node."""

import json

import numpy as np
import pytest
import tensorkiln
from decoders import decoder
from devices import call
from javascript import Node, compile_module, node, run_script, try_to_compile
from support import Graph, assert_close, normal, oracle


def test_any_threads_give_the_same_bits(tmp_path):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["n", 3, "height", 21]), normal(22, 3, 3, 3), pads=[1] * 4))
    model = g.model(g.Softmax(g.MatMul(x, normal(21, 37) / 30)))
    path = compile_module(tmp_path, model)
    runs = [{"x": normal(n, 3, height, 21)} for n, height in [(1, 1), (0, 4), *[(4, 53)] * 20]]
    with Node() as process:
        alone = process.run(path, *runs[:3], threads=1, relaxed=False)
        shared = process.run(path, *runs, threads=3, relaxed=False)
        relaxed = process.run(path, *runs[:3])
    for feeds, first, second in zip(runs, alone, relaxed, strict=False):
        assert_close([*first.values(), *second.values()], 2 * oracle(model, feeds))
    assert_close([list(x.values()) for x in shared[2:]], [list(alone[2].values())] * 20, 0)


def test_a_loop_gathers_its_scan_outputs_and_a_sequence_keeps_its_order(tmp_path):
    g, body = Graph(), Graph()
    _, going, total = body.input("trip", [], np.int64), body.input("going", [], bool), body.input("total", ["n"])
    step = body.graph(body.Identity(going), body.Add(total, 1.0), body.Neg(total))
    x = g.input("x", ["n"])
    last, history = g.Loop(g.input("trips", [], np.int64), None, x, body=step, outputs=2)
    position = g.input("position", [], np.int64)
    items = g.SequenceInsert(g.SequenceConstruct(x, last, g.Abs(x)), g.Exp(x), position)
    joined = [
        g.ConcatFromSequence(sequence, axis=0) for sequence in (g.SequenceErase(items, g.Sub(position, 1)), items)
    ]
    model = g.model(history, *joined)
    runs = [
        {"x": normal(n), "trips": np.array(trips), "position": np.array(n % 3 + 1)} for n, trips in [(3, 1), (70, 300)]
    ]
    with Node() as process:
        for feeds, outputs in zip(runs, process.run(compile_module(tmp_path, model), *runs), strict=True):
            assert_close(list(outputs.values()), oracle(model, feeds))


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    g, folder = Graph(), tmp_path_factory.mktemp("lookup")
    rows = g.Gather(np.arange(40, dtype=np.float32).reshape(10, 4), g.input("ids", ["batch"], np.int64))
    ones = g.Expand(1.0, g.input("shape", [2], np.int64))
    model = g.model(g.Add(g.Mul(rows, g.input("scale", [4])), g.ReduceMax(g.CumSum(ones, 0), keepdims=0)))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    compile_module(folder, model, "--dim=batch=1..8")
    return folder


def test_a_wrong_input_is_named_and_the_model_goes_on(lookup):
    script = r"""
    const model = await load();
    const scale = { data: new Float32Array([1, 1, 1, 2]) };
    const good = { ids: { data: [9], dims: [1] }, shape: { data: [1, 1] }, scale };
    const refusals = [
      [{ ids: undefined }, /input 'ids' \(int64\[batch\]\) must be \{ data, dims \}/],
      [{ idz: good.ids }, /no input 'idz'; the model takes 'ids'/],
      [{ ids: { data: new Int32Array(1), dims: [1] } }, /'ids'.* a BigInt64Array for its data, not a Int32Array/],
      [{ ids: { data: [1] } }, /'ids'.* needs dims/],
      [{ ids: { data: [1], dims: [-1, -1] } }, /'ids'.* needs dims/],
      [{ ids: { data: [1, 2], dims: [3] } }, /'ids'.* has 2 elements, but dims of \[3\]/],
      [{ ids: { data: [1.5], dims: [1] } }, /'ids'.* cannot hold its element 0, 1.5/],
      [{ ids: { data: [2n ** 63n], dims: [1] } }, /'ids'.* cannot hold its element 0/],
      [{ scale: { data: [1, 2, 3, "4"] } }, /'scale'.* element 3, which is of type string/],
      [{ ids: { data: [1], dims: [1, 1] } }, /'ids' has a rank of 2/],
      [{ scale: { data: [1], dims: [1] } }, /'scale' has an extent of 1 on axis 0/],
      [{ ids: { data: Array(9).fill(0), dims: [9] } }, /'ids' has an extent of 9.*1\.\.8/],
      [{ ids: { data: [10], dims: [1] } }, /Gather.*10/],
      [{ shape: { data: [2 ** 20, 2 ** 20] } }, /needs at least \d{13} bytes of memory/],
    ];
    for (const [change, message] of refusals) {
      await assert.rejects(model.run({ ...good, ...change }), message);
      assert.deepStrictEqual(await model.run(good), { y: { data: new Float32Array([37, 38, 39, 79]), dims: [1, 4] } });
    }
    await assert.rejects(model.run({}), /input 'ids' \(int64\[batch\]\) is missing/);
    await assert.rejects(model.run(), /run takes an object with 'ids'/);
    assert.equal((await model.run({ ...good, shape: { data: [3000, 1000] } })).y.data[0], 3036);
    model.dispose();
    await assert.rejects(model.run(good), /disposed/);
    await assert.rejects(load({ threads: 0 }), /threads must be/);
    await load({ threads: 2 });  // Its worker must not keep the process alive.
    """
    run_script(lookup, script)


def test_files_that_do_not_belong_together_are_refused(lookup):
    script = """
    const weights = (await import("node:fs")).readFileSync(new URL("model.weights", import.meta.url));
    await load({ weights: new Response(weights) });
    await assert.rejects(load({ weights: new Response(weights.subarray(1)) }), /has \\d+ bytes, but this model's/);
    await assert.rejects(load({ weights: new Response("", { status: 404 }) }), /answered 404/);
    weights[0] ^= 1;
    await assert.rejects(load({ weights: new Response(weights) }), /from another compilation/);
    """
    run_script(lookup, script)


def test_a_models_names_stay_text(tmp_path):
    g, names = Graph(), ["__proto__", "</script>${process.exit(3)}`", '*/"\\\n\u2028é']
    compile_module(tmp_path, g.model(g.Sum(*(g.input(name, ["*/'`"]) for name in names))), name="new/a #1.mjs")
    script = f"""
    const model = await (await import({json.dumps((tmp_path / "new/a #1.mjs").as_uri())})).load();
    const outputs = await model.run(Object.fromEntries(model.inputs.map((x) => [x.name, {{ data: [2], dims: [1] }}])));
    console.log(JSON.stringify([...model.inputs.map((x) => x.name), Object.values(outputs)[0].data[0]]));
    """
    assert json.loads(call(node(), "--input-type=module", "-e", script)) == [*names, 6]
    assert "</script" not in (tmp_path / "new/a #1.mjs").read_text()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.mjs", ["--dim=n=40000"], "WebAssembly has 4 GiB"),
        ("model.wasm", [], "-o names the module"),
        ("model.mjs", ["--target=aarch64"], "compile for it alone"),
        ("model.o", ["--emit=object"], "leave out --emit object"),
        ("model.mjs", ["--system=ios"], "needs --emit object"),
    ],
)
def test_what_cannot_be_a_module_is_refused(tmp_path, name, options, message):
    g = Graph()
    model = g.model(g.Neg(g.input("x", ["n", "n"])))
    result = try_to_compile(tmp_path, model, *options, name=name)
    assert result.exit_code == 1 and message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["source.onnx"]


def test_python_says_how_to_get_a_module():
    g = Graph()
    with pytest.raises(tensorkiln.Error, match="tensorkiln compile MODEL --target wasm32"):
        tensorkiln.compile(g.model(g.Neg(g.input("x", [1]))), target="wasm32")


def test_streams_grow_and_go_their_own_ways(tmp_path):
    compile_module(tmp_path, decoder(), "--state", "auto")
    script = """
const model = await load({ relaxed: false });
const step = async (stream, ids, probe = 0) => {
  const feeds = { input_ids: { data: ids, dims: [1, ids.length] }, probe: { data: [probe] } };
  console.log(JSON.stringify([...(await stream.run(feeds)).logits.data]));
};
await assert.rejects(model.run({}), /runs only as a stream/);
const first = model.stream();
await step(first, [1, 2, 3]);
await assert.rejects(step(first, Array(40).fill(4), 99), /out of range/);
await step(first, Array(20).fill(5));
const second = first.copy();
first.truncate(2);
await step(first, [6]);
first.dispose();
await step(model.stream(), Array(90).fill(7));
await step(second, [8]);
assert.equal(second.length, 24);
assert.throws(() => second.truncate(25), /it has 24/);
await assert.rejects(step(first, [1]), /disposed of/);
second.reset();
await step(second, [9]);
"""
    model, first = tensorkiln.compile(decoder(), state="auto"), [1, 2, 3]
    histories = [([], first), (first, [5] * 20), ([1, 2], [6]), ([], [7] * 90), (first + [5] * 20, [8]), ([], [9])]
    for line, (past, ids) in zip(run_script(tmp_path, script).splitlines(), histories, strict=True):
        logits = model.stream().run({"input_ids": np.array([past + ids]), "probe": np.array(0)})["logits"]
        assert_close(np.float32(json.loads(line)), logits[0, len(past) :].ravel(), 1e-4)
