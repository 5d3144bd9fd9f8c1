"""`compile` of PyTorch's modules and programs, and the backend of `torch.compile`."""

import copy
import gc
import pickle

import numpy as np
import pytest
import tensorkiln

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def _import_torch():
    """Not at collection, which the default run does without torch."""
    global torch, nn
    torch = pytest.importorskip("torch", reason="needs torch")
    nn = torch.nn
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def compilations(monkeypatch):
    from tensorkiln.integrations.pytorch import backend

    models = []

    def recording(model, **options):
        models.append(model)
        return tensorkiln.compile(model, **options)

    monkeypatch.setattr(backend, "compile", recording)
    return models


def module_of(forward, **parts):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        module.add_module(name, part)
    return module.eval()


def small_cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers).eval()


def assert_same(ours, theirs):
    torch.testing.assert_close(torch.from_numpy(ours) if isinstance(ours, np.ndarray) else ours, theirs.detach())


def test_a_module_serves_other_sizes_than_its_examples(tmp_path):
    module = small_cnn()
    model = tensorkiln.compile(module, example=(torch.randn(1, 3, 8, 8),))
    model.save(tmp_path / "model.kiln")
    for other in (model, pickle.loads(pickle.dumps(model)), tensorkiln.load(tmp_path / "model.kiln")):
        for x in (torch.randn(1, 3, 8, 8), torch.randn(5, 3, 11, 9)):
            assert_same(other.run({"input": x})["output"], module(x))


def test_names_come_from_forward_and_a_traced_branch_is_checked():
    module = module_of(lambda self, x, y, gain: {"sum": x + y * gain if x.shape[0] % 3 else -x, "x": [x * 2]})
    x = torch.randn(4, 2)
    model = tensorkiln.compile(module, example={"x": x, "y": x, "gain": 3.0})
    x, y = torch.randn(2, 5, 7)
    outputs = model.run({"x": x, "y": y})
    assert list(outputs) == ["sum", "x_0"]
    assert_same(outputs["sum"], x + 3 * y)
    with pytest.raises(tensorkiln.Error, match=r"trace holds only where .*shape\[0\], 3"):
        model.run({"x": torch.randn(6, 2), "y": torch.randn(6, 2)})


def test_a_size_that_python_has_read_is_fixed():
    model = tensorkiln.compile(module_of(lambda self, x: x / len(x)), example=torch.ones(4, 2))
    assert_same(*model.run({"x": torch.ones(4, 3)}).values(), torch.ones(4, 3) / 4)
    with pytest.raises(tensorkiln.Error, match=r"float32\[4, "):
        model.run({"x": torch.ones(5, 2)})


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_backend_takes_the_fused_layers_of_inference(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first, activation="gelu").eval()
    attention = nn.MultiheadAttention(16, 4, batch_first=True).eval()

    def function(x, padding, causal):
        y = layer(layer(x, src_key_padding_mask=padding), causal)
        return attention(y, y, y, key_padding_mask=padding, average_attn_weights=norm_first)

    arguments = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()
    with torch.inference_mode():
        actual, expected = torch.compile(function, backend="tensorkiln")(*arguments), function(*arguments)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_programs_keep_their_open_sizes():
    module, x = nn.Linear(4, 3), torch.randn(7, 4)
    program = torch.export.export(module, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch", max=9)}])
    for source in (program, torch.onnx.export(program, verbose=False)):
        model = tensorkiln.compile(source)
        assert_same(*model.run({"input": x}).values(), module(x))
        with pytest.raises(tensorkiln.Error, match=r"input.shape\[0\] <= 9"):
            model.run({"input": torch.randn(10, 4)})


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "one element through data": lambda layer: layer.weight.data[1, 2].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "a new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_noticed(change):
    module, x = nn.Linear(32, 16), torch.randn(2, 32)
    model, optimised = tensorkiln.compile(module, example=x), torch.compile(module, backend="tensorkiln")
    with torch.no_grad():
        optimised(x)
        CHANGES[change](module)
        assert_same(optimised(x), module(x))
    with pytest.raises(tensorkiln.Error, match="weights have changed"):
        model.run({"input": x})


def test_a_model_outlives_its_module():
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    model = tensorkiln.compile(copy.deepcopy(module), example=x)
    gc.collect()
    assert_same(model.run({"input": x})["output"], module(x))


def test_refusals():
    x = torch.randn(2, 3, 8, 8)
    with pytest.raises(tensorkiln.Error, match=r"as in example=\(x,\)"):
        tensorkiln.compile(small_cnn())
    with pytest.raises(tensorkiln.Error, match=r"changes '1.\w+' in place.*module.eval"):
        tensorkiln.compile(small_cnn().train(), example=x)
    with pytest.raises(tensorkiln.Error, match=r"PyTorch cannot trace the module: .*data-dependent"):
        tensorkiln.compile(module_of(lambda self, x: x if x.sum() > 0 else -x), example=x)
    with pytest.raises(tensorkiln.Error, match=r"needs gradients.*torch.no_grad"):
        torch.compile(small_cnn(), backend="tensorkiln")(x)


def test_the_backend_packs_weights_and_keeps_sizes_open(compilations):
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    optimised = torch.compile(module, backend="tensorkiln", dynamic=True)
    with torch.inference_mode():
        for x in (torch.randn(2, 5, 16), torch.randn(3, 9, 16), torch.randn(7, 4, 16)):
            assert_same(optimised(x), module(x))
    assert [len(model.graph.input) for model in compilations] == [1]


def test_the_backend_follows_graph_breaks_mutations_and_layouts():
    def function(x, total, count):
        total += x.sum(0)
        row = total[1:]
        y = (x.t() * count).to(torch.bfloat16)
        if x.sum() > 0:
            row.mul_(2)
        return y, x.shape[0] + count, None

    optimised = torch.compile(function, backend="tensorkiln", dynamic=True)
    ours, theirs = torch.zeros(2, 3).unbind()
    for count, x in enumerate([torch.ones(4, 3), -torch.ones(5, 3), torch.ones(6, 3)], 2):
        (y, *rest), (expected, *expected_rest) = optimised(x, ours, count), function(x, theirs.clone(), count)
        function(x, theirs, count)
        assert_same(y, expected)
        assert_same(ours, theirs)
        assert (y.stride(), rest) == (expected.stride(), expected_rest)


def test_weights_that_keep_changing_become_inputs(compilations):
    module, x = nn.Linear(8, 4), torch.randn(2, 8)
    optimised = torch.compile(module, backend="tensorkiln")
    with torch.no_grad():
        for _ in range(6):
            module.weight.add_(1)
            assert_same(optimised(x), module(x))
    assert [len(model.graph.input) for model in compilations] == [1, 1, 3]


def test_modules_of_one_class_keep_their_own_weights():
    modules, x = [small_cnn() for _ in range(2)], torch.randn(2, 3, 8, 8)
    optimised = [torch.compile(module, backend="tensorkiln", options={"precision": "highest"}) for module in modules]
    with torch.no_grad():
        for number in (0, 1, 0):
            assert_same(optimised[number](x), modules[number](x))
