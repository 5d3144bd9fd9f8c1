"""Models as their own libraries export them, against ONNX Runtime and the library's own predictions."""

import numpy as np
import pytest
from support import assert_agrees, assert_close, normal, oracle, run

pytestmark = pytest.mark.long


def table(classes, missing=False):
    """The last two columns are categories."""
    rng, x = np.random.default_rng(classes), normal(1500, 8)
    x[:, -2:] = rng.integers(0, 25, (len(x), 2))
    score = x[:, 0] * x[:, 1] + np.sin(x[:, -1] * 7) + np.cos(x[:, -2] * 3) + x[:, 2]
    if missing:
        x[rng.random(x.shape) < 0.1] = np.nan
    return x, np.digitize(score, np.quantile(score, np.arange(1, classes) / classes)) if classes else score


def estimators():
    from sklearn import ensemble, linear_model, pipeline, preprocessing, svm

    def scaled(estimator):
        return pipeline.make_pipeline(preprocessing.StandardScaler(), estimator)

    return {
        "forest": ensemble.RandomForestClassifier(20, random_state=0),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=15, random_state=0),
        "logistic": scaled(linear_model.LogisticRegression()),
        "svc": scaled(svm.SVC(probability=True, random_state=0)),
        "extra trees": ensemble.ExtraTreesRegressor(10, random_state=0),
        "ridge": pipeline.make_pipeline(preprocessing.Normalizer(), linear_model.Ridge()),
        "svr": scaled(svm.SVR()),
    }


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "classes"),
    [(name, classes) for name in ("forest", "boosting", "logistic", "svc") for classes in (2, 4)]
    + [(name, 0) for name in ("extra trees", "ridge", "svr")],
)
def test_scikit_learn(name, classes):
    skl2onnx = pytest.importorskip("skl2onnx")
    x, y = table(classes)
    estimator = estimators()[name].fit(x[:1000], np.array(list("wxyz"))[y[:1000]] if classes else y[:1000])
    model = skl2onnx.to_onnx(estimator, x[:1], options={"zipmap": False} if classes else None)
    actual, expected = run(model, {"X": x}), oracle(model, {"X": x})
    assert_close(actual[-1], expected[-1], 1e-4)
    if classes:
        assert actual[0].tolist() == expected[0].tolist()


@pytest.mark.parametrize("classes", [0, 2, 5])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosting_with_missing_values(library, classes):
    module, tools = pytest.importorskip(library), pytest.importorskip("onnxmltools")
    x, y = table(classes, missing=True)
    types = [("X", tools.convert.common.data_types.FloatTensorType([None, x.shape[1]]))]
    kind = "Classifier" if classes else "Regressor"
    if library == "xgboost":
        estimator = getattr(module, f"XGB{kind}")(n_estimators=30, n_jobs=1).fit(x, y)
        model = tools.convert_xgboost(estimator, initial_types=types)
    else:
        estimator = getattr(module, f"LGBM{kind}")(
            n_estimators=12, num_leaves=12, n_jobs=1, verbose=-1, min_data_per_group=5
        )
        model = tools.convert_lightgbm(
            estimator.fit(x, y, categorical_feature=[6, 7]), initial_types=types, zipmap=False
        )
    assert_agrees(model, {"X": x}, {"X": x[:1]})
    own = estimator.predict_proba(x) if classes else estimator.predict(x)[:, None]
    assert_close(run(model, {"X": x})[-1], own.astype(np.float32), 1e-4)


def downloaded(name):
    return pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def sentences():
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 17))
    mask = (np.arange(17) < np.array([[17], [9]])).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize(("is_half", "tolerance"), [(False, 1e-5), (True, 5e-3)])
def test_optimised_minilm(is_half, tolerance):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    optimised = optimizer.optimize_model(downloaded("model"), "bert", 12, 384, opt_level=0)
    if is_half:
        optimised.convert_float_to_float16(keep_io_types=True)
    fused = {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}
    assert fused <= {node.op_type for node in optimised.model.graph.node}
    assert_agrees(optimised.model, sentences(), tolerance=tolerance)


def test_four_bit_minilm():
    quantizer = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    conversion = quantizer.MatMulNBitsQuantizer(downloaded("model"), block_size=32)
    conversion.process()
    assert "MatMulNBits" in {node.op_type for node in conversion.model.model.graph.node}
    assert_agrees(conversion.model.model, sentences(), tolerance=1e-4)
