"""Models as their makers ship or export them, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import tensorkiln
from support import assert_agrees, assert_close, normal, oracle

pytestmark = pytest.mark.long


def speech_like(batch, length, step):
    time = np.arange(step * length, (step + 1) * length) / 16000
    voice = sum(np.sin(2 * np.pi * 140 * n * time) / n for n in range(1, 12))
    return (0.2 * voice + 0.01 * normal(batch, length, seed=step)).astype(np.float32)


@pytest.mark.parametrize(("name", "rates"), [("silero_vad", [16000, 8000]), ("silero_vad_16k_op15", [16000])])
def test_silero_vad_streams_with_its_state(shipped, name, rates):
    model = shipped("silero-vad==6.3", f"silero_vad/data/{name}.onnx")
    compiled = tensorkiln.compile(model)
    for rate, batch in ((rate, batch) for rate in rates for batch in (1, 3)):
        state = np.zeros((2, batch, 128), np.float32)
        for step in range(4):
            feeds = {"input": speech_like(batch, 576 * rate // 16000, step), "state": state, "sr": np.array(rate)}
            _, state = outputs = list(compiled.run(feeds).values())
            assert_close(outputs, oracle(model, feeds), 1e-4)


def test_silero_vad_over_a_whole_sequence(shipped):
    model, state = shipped("silero-vad==6.3", "silero_vad/data/silero_vad_16k_sequence.onnx"), normal(1, 1, 128) / 9
    assert_agrees(model, *({"input": speech_like(n, 576, 0), "h": state, "c": state} for n in (1, 20)), tolerance=1e-4)


def test_magika(shipped):
    model = shipped("magika==1.0.3", "magika/models/standard_v3_3/model.onnx")
    files = [__file__, np.__file__, sys.executable]
    heads = np.int32([np.resize(np.fromfile(path, np.uint8, 2048), 2048) for path in files])
    assert_agrees(model, {"bytes": heads}, {"bytes": heads[:1]}, tolerance=1e-4)


def test_the_hebrew_diacritizer_of_piper(shipped):
    model = shipped("piper-tts==1.8.0", "piper/hebrew/nakdimon.onnx")
    letters = np.random.default_rng(0).integers(1, 40, (2, 30)).astype(np.float32)
    letters[1, 20:] = 0
    assert_agrees(model, {"input_1": letters}, {"input_1": letters[:1, :7]}, tolerance=1e-4)


def test_the_arabic_diacritizer_of_piper(shipped):
    model, rng = shipped("piper-tts==1.8.0", "piper/tashkeel/model.onnx"), np.random.default_rng(0)
    feeds = [
        {"char_inputs": rng.integers(1, 40, shape), "diac_inputs": rng.integers(0, 8, shape), "input_lengths": lengths}
        for shape, lengths in (((1, 33), np.array([33])), ((2, 12), np.array([12, 9])))
    ]
    assert_agrees(model, *feeds, tolerance=1e-4)


def assert_classifies_alike(model, feeds):
    """The labels, and the ZipMap of the probabilities. Returns the labels."""
    (labels, maps), (expected_labels, expected_maps) = (
        tensorkiln.compile(model).run(feeds).values(),
        oracle(model, feeds),
    )
    assert_close(labels, expected_labels)
    assert maps == [pytest.approx(row, abs=1e-5) for row in expected_maps]
    return labels.tolist()


@pytest.mark.parametrize("classifier", ["linear_model.LogisticRegression", "ensemble.RandomForestClassifier"])
def test_a_scikit_learn_pipeline_over_a_table(classifier):
    skl2onnx = pytest.importorskip("skl2onnx", reason="needs skl2onnx")
    import pandas
    import sklearn
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

    rng, count = np.random.default_rng(0), 300
    table = pandas.DataFrame(
        {
            "age": np.where(rng.random(count) < 0.2, np.nan, rng.uniform(1, 80, count)).astype(np.float32),
            "rooms": rng.integers(1, 6, count),
            "town": pandas.Series(rng.choice(["Köln", "Oslo", "Lima", ""], count), dtype=object),
            "size": pandas.Series(rng.choice(["S", "M", "L"], count), dtype=object),
        }
    )
    labels = np.where(table.town == "Köln", "stays", np.where(table.age > 40, "leaves", "hesitates"))
    fill_in = SimpleImputer(missing_values="", strategy="constant", fill_value="unknown")
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ["age"]),
        (make_pipeline(fill_in, OneHotEncoder(handle_unknown="ignore")), ["town"]),
        (OneHotEncoder(), ["rooms"]),
        (OrdinalEncoder(), ["size"]),
    )
    family, name = classifier.split(".")
    pipeline = make_pipeline(columns, getattr(getattr(sklearn, family), name)(random_state=0)).fit(table, labels)
    table.loc[0, "town"] = "Atlantis"
    feeds = {name: table[[name]].to_numpy() for name in table}
    assert assert_classifies_alike(skl2onnx.to_onnx(pipeline, table[:1]), feeds) == pipeline.predict(table).tolist()


@pytest.mark.parametrize("options", [{}, {"ngram_range": (1, 3), "stop_words": ["the", "of"], "sublinear_tf": True}])
def test_a_scikit_learn_pipeline_over_text(options):
    skl2onnx = pytest.importorskip("skl2onnx", reason="needs skl2onnx")
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    sources = {
        "arrays": np.ndarray.__doc__ + np.einsum.__doc__,
        "processes": subprocess.__doc__ + subprocess.run.__doc__,
    }
    lines = [(line, topic) for topic, text in sources.items() for line in text.splitlines()]
    texts, topics = (np.array(column, object) for column in zip(*lines, strict=True))
    pipeline = make_pipeline(TfidfVectorizer(**options), MultinomialNB()).fit(texts, topics)
    locale = {TfidfVectorizer: {"locale": "C.UTF-8"}}
    model = skl2onnx.to_onnx(pipeline, texts[:1, None].astype(str), options=locale)
    assert {*assert_classifies_alike(model, {"X": texts[:, None]})} == {*sources}


def test_a_scikit_learn_pipeline_over_dicts():
    skl2onnx = pytest.importorskip("skl2onnx", reason="needs skl2onnx")
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    rows = [{"a": 1.0, "b": 2.0}, {"b": -1.0, "c": 4.0}, {"a": 3.0}]
    pipeline = make_pipeline(DictVectorizer(sparse=False), Ridge()).fit(rows, [1, 2, 4])
    model = skl2onnx.convert_sklearn(
        pipeline, initial_types=[("x", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    )
    assert_agrees(model, *({"x": row} for row in rows))


def keras_models(layers):
    return {
        "cnn": [
            layers.Input((None, None, 3)),
            layers.Conv2D(8, 3, strides=2, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.SeparableConv2D(8, 3, activation="swish"),
            layers.MaxPooling2D(),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(5, activation="softmax"),
        ],
        "recurrent": [
            layers.Input((None,), dtype="int32"),
            layers.Embedding(50, 8, mask_zero=True),
            layers.Bidirectional(layers.LSTM(16, return_sequences=True)),
            layers.GRU(8),
            layers.LayerNormalization(),
            layers.Dense(3),
        ],
    }


@pytest.mark.parametrize("name", ["cnn", "recurrent"])
def test_what_keras_exports(name, tmp_path):
    pytest.importorskip("tf2onnx", reason="needs tensorflow and tf2onnx")
    import keras

    keras.utils.set_random_seed(0)
    network = keras.Sequential(keras_models(keras.layers)[name])
    tokens = np.int32([[3, 9, 41, 7, 0, 0], [5, 5, 1, 2, 8, 30]])
    batches = [normal(2, 24, 31, 3), normal(1, 16, 16, 3)] if name == "cnn" else [tokens, tokens[:1, :2]]
    expected = [np.asarray(network(x)) for x in batches]
    network.export(tmp_path / "m.onnx", format="onnx", verbose=False)
    model = tensorkiln.compile(tmp_path / "m.onnx")
    (declared,) = onnx.load(tmp_path / "m.onnx").graph.input
    assert_close([y for x in batches for y in model.run({declared.name: x}).values()], expected, 1e-4)
