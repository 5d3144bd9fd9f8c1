"""String tensors and their operators, against ONNX Runtime."""

import random

import numpy as np
import pytest
import tensorkiln
from onnx import TensorProto, helper
from support import Graph, assert_agrees, oracle, run

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
WORDS = ["", "a", "Köln", "köln", "日本語", "a b", "😀 x", '%s\\00"', "a" * 300]


def strings(*items):
    return np.array(items, object)


def texts(alphabet, count, longest):
    rng = random.Random(0)
    return strings(*("".join(rng.choices(alphabet, k=rng.randrange(longest))) for _ in range(count)))


def unary(op, shape=("n",), dtype=object, outputs=1, **attributes):
    g = Graph()
    results = getattr(g, op)(g.input("x", shape, dtype), outputs=outputs, **attributes)
    return g.model(*([results] if outputs == 1 else results))


def test_operators_that_move_elements_move_strings():
    g = Graph()
    x = g.input("x", ["n"], object)
    both = g.Concat(x, strings("é", "", "z"), axis=0)
    model = g.model(
        g.Gather(both, [[-1, 0], [2, -3]]),
        g.Transpose(g.Reshape(g.Tile(both, [2]), [2, -1])),
        g.Where(g.Equal(x, strings("Köln")), strings("yes"), x),
        g.Slice(both, [-1], [0], [0], [-2]),
        g.Expand(g.Unsqueeze(x, [1]), [1, 3]),
        g.Compress(x, [True, False, True]),
        g.ScatterElements(x, [1], strings("new")),
        g.OneHot([0, 2], 3, strings("off", "on")),
        g.Shape(x),
        g.Identity(strings("constant")),
        x,
    )
    assert_agrees(model, {"x": strings(*WORDS)}, {"x": strings("p", "q", "r")})


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Resize(x, None, None, [1, 4, 3, 5]),
        lambda g, x: g.SpaceToDepth(g.DepthToSpace(x, blocksize=2), blocksize=2),
        lambda g, x: g.CenterCropPad(x, [3, 4], axes=[1, 2]),
        lambda g, x: g.Pad(x, [1, 0, 0, 1], None, [2, 3], mode="reflect"),
        lambda g, x: g.ReverseSequence(x, [3], batch_axis=0, time_axis=1),
        lambda g, x: g.ScatterND(x, [[0, 1]], g.GatherND(x, [[0, 3]])),
        lambda g, x: g.TensorScatter(x, g.Slice(x, [0], [1], [2]), [1]),
        lambda g, x: g.GatherElements(g.Flatten(x), [[5, -1]], axis=1),
        lambda g, x: g.ArrayFeatureExtractor(x, [1, 0, 1], domain=ML),
    ],
)
def test_strings_move_as_numbers_do(build):
    numbers = np.arange(1, 17, dtype=np.float32).reshape(1, 4, 2, 2)
    names, g = strings("", *"abcdefghijklmnop"), Graph()
    model = g.model(build(g, g.input("x", numbers.shape)), build(g, g.input("s", numbers.shape, object)), opset=24)
    moved, text = run(model, {"x": numbers, "s": names[numbers.astype(int)]})
    assert text.tolist() == names[moved.astype(int)].tolist()


def test_what_is_filled_in_is_the_empty_string():
    g = Graph()
    x = g.input("x", [2, 2], object)
    padded, upper, where = run(
        g.model(g.Pad(x, [0, 1, 0, 0]), g.Trilu(x), g.NonZero(x)), {"x": [["a", ""], ["c", "d"]]}
    )
    assert padded.tolist() == [["", "a", ""], ["", "c", "d"]]
    assert upper.tolist() == [["a", ""], ["", "d"]]
    assert where.tolist() == [[0, 1, 1], [0, 0, 1]]


def test_unique_strings():
    feeds = {"x": texts("abé", 200, 4)}, {"x": strings("one")}
    for is_sorted in (0, 1):
        assert_agrees(unary("Unique", outputs=4, sorted=is_sorted), *feeds)


def test_arithmetic_on_strings_is_refused():
    g = Graph()
    x = g.input("x", [2], object)
    with pytest.raises(tensorkiln.Error, match="cannot compute with strings"):
        tensorkiln.compile(g.model(g.ScatterElements(x, [0, 1], x, reduction="add")))
    with pytest.raises(tensorkiln.Error, match="cannot mix strings with numbers"):
        tensorkiln.compile(g.model(g.Equal(x, [1, 2])))


def test_strings_may_be_fed_in_any_form():
    model = tensorkiln.compile(unary("Identity"))
    wanted = ["é", "", "b\0c"]
    forms = wanted, np.array(wanted), np.array(wanted, "T"), [x.encode() for x in wanted], strings(*wanted[::-1])[::-1]
    for form in forms:
        assert [y.tolist() for y in model.run({"x": form}).values()] == [wanted]
    for bad in ([1.5], strings("a", None), ["\ud800"], np.zeros(2)):
        with pytest.raises(tensorkiln.Error, match=r"input 'x' is not all text, but the model expects string\[n\]"):
            model.run({"x": bad})


def test_strings_pass_through_loops_and_sequences(tmp_path):
    g, body = Graph(), Graph()
    body.input("i", [], np.int64)
    going, text = body.input("going", [], bool), body.input("text", [2], object)
    longer = body.StringConcat(text, body.Cast("i", to=TensorProto.STRING))
    final, history = g.Loop(12, True, g.input("x", [2], object), body=body.graph(going, longer, longer), outputs=2)
    tensorkiln.compile(g.model(final, g.SplitToSequence(history, keepdims=0))).save(tmp_path / "m.kiln")
    final, history = tensorkiln.load(tmp_path / "m.kiln").run({"x": ["é", ""]}).values()
    assert final.tolist() == ["é01234567891011", "01234567891011"]
    assert [row.tolist() for row in history[:2]] == [["é0", "0"], ["é01", "01"]]


@pytest.mark.parametrize(
    "x",
    [
        np.float32([0, -0.0, 0.1, 314.15926, 1e-7, 3e38, 16777216, np.inf, -np.inf, np.nan]),
        np.float64([1 / 3, -1e-300]),
        np.int64([0, -(2**63), 2**63 - 1]),
        np.uint64([2**64 - 1]),
        np.int8([-128, 7]),
        np.array([True, False]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_numbers_become_strings_and_come_back(x):
    g = Graph()
    text = g.Cast(g.input("x", ["n"], x.dtype), to=TensorProto.STRING)
    assert_agrees(g.model(text, g.Cast(text, to=helper.np_dtype_to_tensor_dtype(x.dtype))), {"x": x}, tolerance=0)


def test_a_string_that_is_no_number_is_named():
    model = tensorkiln.compile(unary("Cast", to=TensorProto.INT64))
    assert [y.tolist() for y in model.run({"x": ["100.5", "-1e3", " 7 "]}).values()] == [[100, -1000, 7]]
    for bad in ("", "12 monkeys", "NaN", "9" * 30, "1\0"):
        with pytest.raises(tensorkiln.Error, match=r"Cast node .*string 1 of its input is not a number"):
            model.run({"x": ["1", bad]})


@pytest.mark.parametrize(
    "pattern",
    [
        r"",
        r"(a|ab)(c|b+)*\.?",
        r"a{2,3}|(?:b?c){2}|.{4,}?",
        r"(?i)É[^A]|(?-i:B)\w",
        r".*\bab?\b.*|\B.\B",
        r"(?ms)^a.*$\n^b*\z",
        r"[]a-c\-]+[[:^alpha:]\d]\Q.\E?",
        r"\pL\P{Ll}|\x{65e5}\S|[\W\s]\141",
        r"(|a)*(b*)+{?",
    ],
)
def test_regular_expressions_match_as_in_re2(pattern):
    x = texts("aabbcBéÉ日. \n1", 4000, 6)
    model = unary("RegexFullMatch", pattern=pattern)
    assert 0 < oracle(model, {"x": x})[0].sum() < len(x)
    assert_agrees(model, {"x": x})


@pytest.mark.parametrize("pattern", ["(?i)ß|ᾳ", "(?i)ẞ", "(?i)i", r"\P{Any}a|b", r"[\P{Any}b]"])
def test_rare_cases_and_empty_classes(pattern):
    x = np.array([*"ßẞᾳᾼabiIİ", "ss"], object)
    assert_agrees(unary("RegexFullMatch", pattern=pattern), {"x": x})


@pytest.mark.parametrize(
    "pattern", ["(a", "a)", "[a", "a**", "*", r"(a)\1", "(?=a)", "[z-a]", "a{2000}", r"\p{Nope}", "\\", "(" * 500]
)
def test_bad_regular_expressions_are_refused(pattern):
    with pytest.raises(tensorkiln.Error, match=r"RegexFullMatch node .*the regular expression"):
        tensorkiln.compile(unary("RegexFullMatch", pattern=pattern))


def test_a_regular_expression_with_too_many_states_is_refused():
    with pytest.raises(tensorkiln.Error, match="too many states"):
        tensorkiln.compile(unary("RegexFullMatch", pattern="((a{1000}){1000}){1000}"))


def test_bytes_that_are_not_utf8_stay_within_their_string():
    g = Graph()
    x = g.input("x", ["n"], object)
    model = g.model(g.RegexFullMatch(x, pattern=".."), g.StringNormalizer(x, case_change_action="UPPER"))
    matches, upper = run(model, {"x": [b"a\xf0", b"\xff\xff", b"\x80"]})
    assert (matches.tolist(), upper.tolist()) == ([True, True, False], ["A\ufffd", "\ufffd\ufffd", "\ufffd"])


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"delimiter": "é,"}, {"delimiter": ",", "maxsplit": 2}])
def test_splitting(attributes):
    feeds = {"x": texts("aé,,  ", 60, 12).reshape(20, 3)}, {"x": np.full((1, 3), "", object)}
    assert_agrees(unary("StringSplit", ["n", 3], outputs=2, **attributes), *feeds)


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"[a-zA-Z0-9_]+", "mincharnum": 2, "mark": 0},
        {"tokenexp": r"\b\w\w+\b|é+|a|a ", "mincharnum": 1, "mark": 1},
        {"tokenexp": ".", "mincharnum": 1, "mark": 1},
        {"separators": [" ", r"\.+", "^b"], "mincharnum": 1, "mark": 0},
        {"separators": ["é|a "], "mincharnum": 2, "mark": 1},
    ],
)
def test_tokenizing(attributes):
    model = unary("Tokenizer", ["n", 2], domain=MICROSOFT, pad_value="#", **attributes)
    assert_agrees(model, {"x": texts("aabé .", 80, 20).reshape(40, 2)}, {"x": np.full((1, 2), "", object)})


def test_changing_case_and_dropping_stop_words():
    model = unary("StringNormalizer", [1, "n"], case_change_action="UPPER", stopwords=["THE", "über"])
    assert run(model, {"x": [["the", "Über", "straße", "ɐ😀λ", ""]]})[0].tolist() == [["STRAßE", "Ɐ😀Λ", ""]]
    assert run(model, {"x": [["The"]]})[0].tolist() == [[""]]


@pytest.mark.parametrize(("mode", "lengths", "skip"), [("TF", (1, 3), 2), ("IDF", (2, 2), 0), ("TFIDF", (2, 3), 1)])
def test_counting_ngrams(mode, lengths, skip):
    pool = [*"ab", *"ab", *"ba", *"cc", *"abc", *"ccc", *"cab"]
    model = unary(
        "TfIdfVectorizer",
        ["n", "m"],
        mode=mode,
        min_gram_length=lengths[0],
        max_gram_length=lengths[1],
        max_skip_count=skip,
        pool_strings=pool,
        ngram_counts=[0, 2, 8],
        ngram_indexes=[3, 0, 7, 1, 2, 6, 5, 4],
        weights=[0.5 + n for n in range(8)],
    )
    assert_agrees(model, {"x": texts("abcc", 200, 2).reshape(4, 50)}, {"x": strings(["a"], ["d"])})


@pytest.mark.parametrize("count", [1, 2, 5, 1000])
def test_label_encoders_find_every_key_and_no_other(count):
    numbers = np.random.default_rng(0).permutation(4 * count)[:count] - count
    keys = {"int64s": (numbers * 2**40).tolist(), "floats": [*(numbers[1:] / 4).tolist(), np.nan]}
    keys["strings"] = [f"é{n}" for n in numbers]
    g, every = Graph(), np.arange(-count - 1, 3 * count + 1)
    feeds = {"int64s": every * 2**40, "floats": np.float32([*every / 4, np.nan, -0.0, np.inf])}
    feeds["strings"] = strings("", *(f"é{n}" for n in every))
    for name, x in feeds.items():
        g.input(name, ["n" + name], x.dtype)
    pairs = [("int64s", "strings"), ("floats", "int64s"), ("strings", "floats"), ("strings", "strings")]
    values = keys | {"floats": (numbers / 2).tolist()}
    outputs = [g.LabelEncoder(a, domain=ML, **{f"keys_{a}": keys[a], f"values_{b}": values[b]}) for a, b in pairs]
    assert_agrees(g.model(*outputs), feeds)


def test_categories():
    g, names = Graph(), ["x", "é", ""]
    text, numbers = g.input("text", ["n", 1], object), g.input("numbers", ["m"])
    codes = g.CategoryMapper(text, cats_strings=names, cats_int64s=[5, -2, 9], domain=ML)
    model = g.model(
        codes,
        g.CategoryMapper(codes, cats_strings=names, cats_int64s=[9, 5, 0], default_string="?", domain=ML),
        g.OneHotEncoder(text, cats_strings=names, domain=ML),
        g.OneHotEncoder(numbers, cats_int64s=[3, 1], zeros=0, domain=ML),
    )
    feeds = {"text": strings(["é"], ["y"], [""], ["x"]), "numbers": np.float32([1.5, 3])}
    assert_agrees(model, feeds)
    with pytest.raises(tensorkiln.Error, match=r"OneHotEncoder node .*a category that it does not know"):
        run(model, feeds | {"numbers": np.float32([2])})
