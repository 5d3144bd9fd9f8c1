"""Files as people save them give the clean file's arrays, or a message that names the cause."""

import csv
import gzip
import io
import json
import re

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import numpy_helper
from tensorkiln import Error
from tensorkiln.cli.files.hints import Hints
from tensorkiln.cli.files.reading import read_values
from tensorkiln.cli.files.writing import write_values
from tensorkiln.runtime.abi import Kind
from tensorkiln.runtime.signature import Port

FLOAT, INT, TEXT, BOOL = 1, 7, 8, 9


def port(name, code, *dims):
    return Port(name, Kind.TENSOR, code, dims)


# As skl2onnx makes them: an input for each column of a dataframe, or one for a matrix.
NAMED = [port("Income__k_", FLOAT, "n", 1), port("age", INT, "n", 1), port("city", TEXT, "n", 1)]
PEOPLE = pd.DataFrame({"Income (k)": [1234.5, -0.25, 7], "age": [41, 7, 1200], "city": ["Zürich", "Rome, GA", "a;b"]})
MATRIX = [port("X", FLOAT, "n", 3)]
NUMBERS = pd.DataFrame([[1234.5, -0.25, 7], [2, 0.125, 1e-7]], columns=["w", "b", "h"])
COLUMN, LINES = [port("x", FLOAT, "n", 1)], [port("text", TEXT, "n")]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, ports, name="data", **hints):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_values([name], ports, Hints(note=read.notes.append, is_known="Zürich".__eq__, **hints))

    read.notes = []
    return read


def assert_holds(feeds, ports, *values):
    assert [*feeds] == [x.name for x in ports]
    for x, value in zip(ports, values, strict=True):
        np.testing.assert_array_equal(feeds[x.name], np.array(value, x.dtype), strict=True)


def assert_frame(feeds, frame):
    if frame is NUMBERS:
        assert_holds(feeds, MATRIX, frame)
    else:
        assert_holds(feeds, NAMED, *(frame[[name]] for name in frame))


FRAMES = pytest.mark.parametrize(("frame", "ports"), [(PEOPLE, NAMED), (NUMBERS, MATRIX)], ids=["named", "matrix"])


@FRAMES
@pytest.mark.parametrize("separator", ",;\t|")
def test_every_dialect_of_csv_gives_the_same_arrays(read, frame, ports, separator):
    rng = np.random.default_rng(ord(separator))
    choices = {
        "decimal": ".,",
        "index": [False, True],
        "lineterminator": ["\n", "\r\n", "\r"],
        "quoting": [csv.QUOTE_MINIMAL, csv.QUOTE_ALL],
        "encoding": ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mac_roman"],
        "above": ["", "sep=;\n", "Report on age\n\n", "Exported;2024-01-31;\n;;\n", "\n\n"],
        "below": ["", "\n\n", ";;\n;;\n", "\x1a"],
        "case": [str, str.upper, str.lower],
    }
    for _ in range(40):
        chosen = {key: values[rng.integers(len(values))] for key, values in choices.items()}
        encoding, above, below, case = (chosen.pop(key) for key in ("encoding", "above", "below", "case"))
        above, below = (text.replace(";", separator).replace("\n", chosen["lineterminator"]) for text in (above, below))
        text = above + frame.rename(columns=case).to_csv(sep=separator, **chosen) + below
        try:
            assert_frame(read(text.encode(encoding), ports), frame)
        except (Error, AssertionError) as failure:
            pytest.fail(f"{text!r} in {encoding}: {failure}")


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Größe"), ("cp1251", "года"), ("cp1253", "Πάτρα"), ("cp932", "東京"), ("koi8_r", "Щипцы")],
)
def test_the_code_page_of_a_short_file_is_the_one_that_spells_the_inputs_name(read, encoding, word):
    ports = [port(word, INT, "n")]
    assert_holds(read(f"{word};n\n5;6\n".encode(encoding), ports), ports, [5])


@FRAMES
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "lines", "list", "twice"])
def test_every_orient_of_pandas_gives_the_same_arrays(read, frame, ports, orient):
    shuffled = frame.set_axis([10, 2, 7][: len(frame)])
    special = {
        "lines": shuffled.to_json(orient="records", lines=True),
        "list": json.dumps(frame.to_dict("list")),
        "twice": json.dumps(frame.to_json()),
    }
    assert_frame(read(special.get(orient) or shuffled.to_json(orient=orient), ports, "data.json"), frame)


@pytest.mark.parametrize(
    "text",
    [
        "1234.5,-0.25,7\n2,0.125,1e-7",
        "1234,5;-0,25;7\n2;0,125;1E-07\n",
        'w,b,h\n"1,234.50",-.25,+7.\n2,0.125,1.00E-07\n',
        "w;b;h\n1.234,50;-0,25;7\n2;0,125;1,00E-07\n",
        "w;b;h\n1\u202f234,5;\u22120,25;7\n2;0,125;1e-7\n",
        "w;b;h\n1\xa0234,5;-0,25;7\n2;0,125;1e-7\n".encode("cp1252"),
        "w;b;h\n1'234.5;-0.25;7\n2;0.125;1e-7\n",
        "Größe,Breite,Höhe\n1234.5,-0.25,7\n2,0.125,1e-7\n".encode("cp850"),
        "w, b, h\n1234.5, -0.25, 7\n\n2, 0.125, 1e-7\n",
        "# w b h\n1234.5 -0.25 7\n   2  0.125 1e-7 \n",
        "Measurements\n1234.5,-0.25,7\n2,0.125,1e-7",
        ",,,,\n,w,b,h,\n,1234.5,-0.25,7,\n,2,0.125,1e-7,\n",
        "w,b,h\n1234.5,-0.25,7,\n2,0.125,1e-7,\n",
        ",Unnamed: 0,w,b,h\n0,0,1234.5,-0.25,7\n1,1,2,0.125,1e-7\n",
        "ID,w,b,h\nA1,1234.5,-0.25,7\nA2,2,0.125,1e-7\n",
        "note,x_2,X.0,x[1]\nfirst,7,1234.5,-0.25\n,1e-7,2,0.125\n",
        "x,y,z\n1234.5,-0.25,7\n2,0.125,1e-7",
        pd.DataFrame(NUMBERS.values).to_csv(),
        pd.DataFrame(NUMBERS.values).to_csv(index=False),
        pd.DataFrame(NUMBERS.values).to_json(),
        gzip.compress(NUMBERS.to_csv().encode()),
        "[[1234.5, -0.25, 7], [2, 0.125, 1e-7]]",
        "[1234.5, -0.25, 7]\n[2, 0.125, 1e-7]\n",
        '{"x": [["1234,5", "-0,25", "7"], [2, 0.125, 1e-7]]}'.encode("utf-16"),
        '{"x": [1234.5, 2], "y": [-0.25, 0.125], "z": [7, 1e-7]}',
        '[{"w": 1234.5, "b": -0.25, "h": 7}, {"h": 1e-7, "w": 2, "b": 0.125}]',
        '{"instances": [{"X": [1234.5, -0.25, 7]}, {"X": [2, 0.125, 1e-7]}]}',
        '{"inputs": [{"name": "X", "shape": [2, 3], "datatype": "FP32", "data": [1234.5, -0.25, 7, 2, 0.125, 1e-7]}]}',
    ],
    ids=lambda text: ascii(text)[:40],
)
def test_other_ways_to_save_a_matrix(read, text):
    assert_frame(read(text, MATRIX), NUMBERS)


@pytest.mark.parametrize(
    ("text", "ports", "hints", "values"),
    [
        ("x\n1,5\n2\n", COLUMN, {}, [[[1.5], [2]]]),
        ('x\n1.5\n""\n2\n', COLUMN, {}, [[[1.5], [np.nan], [2]]]),
        ("1,5\n2,5\n", COLUMN, {"decimal": ","}, [[[1.5], [2.5]]]),
        ("x;y\n1.234;5\n", COLUMN, {"decimal": ","}, [[[1234]]]),
        ("x;y\n1.234;5\n", COLUMN, {"decimal": "."}, [[[1.234]]]),
        ('x\n"12,34,567.5"\n', COLUMN, {}, [[[1234567.5]]]),
        ("NA\n2\n", COLUMN, {}, [[[np.nan], [2]]]),
        ("[1, 2, 3]", MATRIX, {}, [[[1, 2, 3]]]),
        ("[1, 2, 3]", COLUMN, {}, [[[1], [2], [3]]]),
        ("2019,2020,2021\n1,2,3\n", MATRIX, {"columns": ("2019..2021",)}, [[[1, 2, 3]]]),
        ("1999,2020,2021\n1980,1985,2001\n", MATRIX, {}, [[[1999, 2020, 2021], [1980, 1985, 2001]]]),
        ("1,2,3", [port("v", FLOAT, 3)], {}, [[1, 2, 3]]),
        ("1,2,3,4\n5,6,7,8", [port("image", FLOAT, "n", 1, 2, 2)], {}, [np.arange(1, 9).reshape(2, 1, 2, 2)]),
        ("a,b,c,d,label\n1,2,3,4,5\n", MATRIX, {"columns": ("D", "a..b")}, [[[4, 1, 2]]]),
        ('Text\nhello, world\n"two\nlines"\n NA\n="007"\n', LINES, {}, [["hello, world", "two\nlines", " NA", "007"]]),
        ("text\nЩипцы\n".encode("cp1251"), LINES, {"encoding": "cp1251"}, [["Щипцы"]]),
        ("года;n\n5;6\n".encode("cp1251"), [port("Года", INT, "n")], {}, [[5]]),
        ("a,A\n1,2\n", [port("A", INT, "n"), port("a", INT, "n")], {}, [[2], [1]]),
        ("id\n9007199254740993\n3.0\n", [port("id", INT, "n")], {}, [[2**53 + 1, 3]]),
        ("ok\nWAHR\nfalse\n1\n", [port("ok", BOOL, "n")], {}, [[True, False, True]]),
        ('{"AGE": 41, "city": "Bern", "income_k": "1.5"}', NAMED, {}, [[[1.5]], [[41]], [["Bern"]]]),
        ('[{"text": "a"}, {"text": "b", "note": 1}, {"text": null}]', LINES, {}, [["a", "b", ""]]),
        ('{"a": 1}\n{"a": 2, "b": "late"}', COLUMN, {"columns": ("a",)}, [[[1], [2]]]),
        ('{"x": [NaN, null, "-Infinity"]}', COLUMN, {}, [[[np.nan], [np.nan], [-np.inf]]]),
    ],
)
def test_other_shapes_types_and_hints(read, text, ports, hints, values):
    assert_holds(read(text, ports, **hints), ports, *values)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("w,b,h\n1,,3\nNA,2,3\n", "read 2 missing values as NaN, the first at row 3, column 'w'"),
        (",w,b,h\n0,1,2,3\n", "takes 'w', 'b', 'h', in the file's order, without the index ''"),
        ("Title\n\nw,b,h\n1,2,3\n", "skipped 1 row above the table, which starts in row 3"),
        ("w,b,h\n1,2,3\n,,\n4,5,6\n", "the first being row 3"),
        ("w;b;h\n1.234;2,5;3\n", "'1.234', which was read as thousands, since row 2, column 'b' holds '2,5'"),
        ("10,25,50\n1,2,3\n", "found no header, so row 1 is data"),
        ("x0,x1,x2,price\n1,2,3,4\n", "no use for 1 column: 'price'"),
        ("0,1,2\n1.0,2.0,3.0\n", "took row 1, which counts the columns from 0, for the header"),
    ],
)
def test_what_is_likely_but_not_certain_is_said(read, text, note):
    read(text, MATRIX)
    assert note in "\n".join(read.notes)


def test_spaces_around_a_text_are_kept_and_pointed_out(read):
    assert read("income_k,age,city\n1, 2, Bern\n", NAMED)["city"] == " Bern"
    assert "row 2, column 'city' holds ' Bern', and its spaces were kept" in read.notes[0]


@pytest.mark.parametrize(
    ("text", "ports", "cause"),
    [
        ("w;b;h\n1.234;2;3\n", MATRIX, "row 2, column 'w' holds '1.234', whose mark may set off decimals or thousands"),
        ('w,b,h\n1,"2,500",3\n', MATRIX, "row 2, column 'b' holds '2,500', whose mark"),
        (
            "w;b;h\n1,5;2;3\n4;5.5;6\n",
            MATRIX,
            "row 3, column 'b' holds '5.5', which does not have the decimal mark ','",
        ),
        ("w,b,h\n1,2,3\n1,234.5,2,3\n", MATRIX, "row 3 has 4 cells, but the header has 3"),
        ("w,b,h\n1,5,2,5,3,5\n", MATRIX, "row 2 has 6 cells, but the header has 3"),
        ("w,b,h\n1,234,5,\n1,2,3\n", MATRIX, "has 4"),
        ("x,y,\n1,2,\n1,234,5\n", COLUMN, "row 3 has a value in column 3, beyond the header"),
        ("w,b,h\n1,2,3\n4,5", MATRIX, "row 3 has 2 cells"),
        ("1,2x,3\n4,5,6\n", MATRIX, "row 1, column 2 holds '2x', which is not a number"),
        ("one,2,3\n4,5,6\n", MATRIX, "row 1, column 1 holds 'one'"),
        ("one,2,\n4,5,6\n4,5,6\n", MATRIX, "row 1, column 1 holds 'one'"),
        ("w,b,h\nmm,mm,kg\n1,2,3\n", MATRIX, "row 2, column 'w' holds 'mm'"),
        ("w,b,h\n1,12%,3\n", MATRIX, "'12%', which is not a number; save it as a plain one"),
        ("w,b,h\n1,#DIV/0!,3\n", MATRIX, "row 2, column 'b' holds '#DIV/0!'"),
        ("w;b;h\n1;01.02.2024;3\n", MATRIX, "'01.02.2024', which is not a number"),
        ("w,b,h\n1,1_0,3\n", MATRIX, "'1_0', which is not a number"),
        ("w,b,h\n1,1e39,3\n", MATRIX, "does not fit the model's float32"),
        ("w,b,h\n1,2,3\nTotal,2,3\n", MATRIX, "row 3 looks like the totals"),
        ("w,b,h\n1,2,3\nw,b,h\n4,5,6\n", MATRIX, "row 3 repeats the header"),
        ("1,2,3\nx0,x1,x2\n4,5,6\n", MATRIX, "row 1 looks like data, but stands above the header in row 2"),
        ("0,1,2\n3,4,5\n", MATRIX, "may be data or the header that pandas writes"),
        ("2019,2020\n3,4\n", [port("X", FLOAT, "n", 2)], "if it is a header, give --columns 2019..2020"),
        ("400;450;500\n0,3;0,4;0,1\n", MATRIX, "row 1 is 400, 450, 500, which may be data or a header"),
        ('{"f1": 1, "f10": 2, "f2": 3}', MATRIX, "are numbered in another order than they stand"),
        (",w,b\n0,1,2\n", MATRIX, "has 2 columns besides the index"),
        ("w,b,h,y\n1,2,3,4\n", MATRIX, "has 4 columns: 'w', 'b', 'h', 'y'; choose them with --columns"),
        ("w,b,Label\n1,2,3\n", MATRIX, "'Label' looks like an answer"),
        ("w,b,b\n1,2,3\n", MATRIX, "several columns named 'b'"),
        ("w,b,h\n", MATRIX, "no rows of data"),
        ("\n,,\n", MATRIX, "it is empty"),
        ("1,5\n2,5\n", COLUMN, "give --decimal , if it has decimal commas"),
        ("income_k,age,AGE,city\n1,2,3,x\n", NAMED, "columns 2 ('age') and 3 ('AGE') could each be 'age'"),
        ("income_k,aeg,city\n1,2,x\n", NAMED, "no column 'age' for the input int64[n, 1]; the nearest is 'aeg'"),
        ("1,2,x\n", NAMED, "it has no header"),
        ("income_k,age,city\n1,,x\n", NAMED, "row 2, column 'age' holds '', but an integer cannot be missing"),
        ("income_k,age,city\n1,2.5,x\n", NAMED, "'2.5', which is not an integer"),
        ("income_k,age,city\n1,1.23457E+15,x\n", NAMED, "may have lost its last digits"),
        ("income_k,age,city\n1,99999999999999999999,x\n", NAMED, "does not fit the model's int64"),
        ('income_k,age,city\n1,2,"x\n3,4,y\n', NAMED, "row 2 has a quotation mark that does not pair up"),
        ("income_k,age,city\n1,2,Łódź\n".encode("cp1250"), NAMED, "which is not UTF-8; save the file as CSV UTF-8"),
        ("review\ngood\n", LINES, "row 1 may be a header or the first text"),
        ("1,2\n", [port("x", FLOAT, 1, "frames", 2)], "a table cannot give 'x' its form"),
        (b"\xff\xfew\0,", MATRIX, "it is not text"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", MATRIX, "an Excel workbook"),
        ("[[1, 2, 3], [4, 5]]", MATRIX, "'X'[1] is [4, 5], but 'X'[0] is a list of 3"),
        ("[[1, 2, 3], [4, [5], 6]]", MATRIX, "'X'[1][1] holds [5], where one number is expected"),
        ("[[1, 2, 3],\n [4, 5, 6],]", MATRIX, "line 2, column"),
        ("{'X': [1, 2, 3]}", MATRIX, "line 1, column 2 is not JSON"),
        ("[[1, 2, 1e999]]", MATRIX, "too large"),
        ('{"X": [[1, 2, 3]], "X": [[4, 5, 6]]}', MATRIX, "the key 'X' twice"),
        ('{"Y": [[1, 2, 3]]}', MATRIX, "it has 'Y', but the model's inputs are 'X'"),
        ('[{"w": 1, "b": 2, "h": 3}, {"w": 1, "h": 3}]', MATRIX, "row 2, column 'b' is absent, though other"),
        ('[{"text": "a"}, {"other": "b"}]', LINES, "'text'[1] is absent, though other rows have it; write null"),
        ('[{"income_k": 1, "age": 2, "city": "a"}, {"income_k": 1, "city": "a"}]', NAMED, "have it; fill it in"),
        ('{"w": [1, 2], "b": [1], "h": [1, 2]}', MATRIX, "'b' has 1 value, but 'w' has 2"),
        (pd.DataFrame(np.eye(3)).to_json(), MATRIX, "its outer keys may be rows or columns"),
        ('{"income_k": 1, "age": 2, "city": 8001}', NAMED, "holds 8001, where the model takes text"),
        ('{"income_k": 1, "age": 2.5, "city": "x"}', NAMED, "2.5, which is not an integer"),
        ('{"income_k": 1, "city": "x"}', NAMED, "no column 'age'"),
        ("[[1, 2, 3]]", NAMED, "it names no inputs"),
        ("[" * 1_000_000, MATRIX, "nested too deeply"),  # From Python 3.14, only the stack's size limits the depth.
        ("[" * 5000 + "]" * 5000, MATRIX, "nested too deeply"),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, str | bytes) else "",
)
def test_a_doubtful_file_is_refused_with_the_cause(read, text, ports, cause):
    with pytest.raises(Error, match=f"^cannot read 'data': .*{re.escape(cause)}"):
        read(text, ports)


def test_a_damaged_file_is_read_or_refused_and_never_raises_anything_else(read):
    rng, archive = np.random.default_rng(0), io.BytesIO()
    np.savez_compressed(archive, X=NUMBERS.values)
    np.save(array := io.BytesIO(), NUMBERS.values)
    texts = PEOPLE.to_csv(), NUMBERS.to_csv(header=False), PEOPLE.to_json(), NUMBERS.to_json(orient="split")
    for whole in (*map(str.encode, texts), archive.getvalue(), array.getvalue()):
        for _ in range(80):
            data = bytearray(whole[: rng.integers(len(whole) * 3)])
            for position in rng.integers(len(data), size=2) if data else ():
                data[position] = rng.choice([*b',;"\n[]{} .-e0', rng.integers(256)])
            for ports in (NAMED, MATRIX):
                try:
                    assert isinstance(read(bytes(data), ports), dict)
                except Error as refusal:
                    assert str(refusal).startswith("cannot read 'data': ")


def test_array_files_go_by_name_or_by_position(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ports = [port(f"in{number}", FLOAT, 1) for number in range(11)] + [Port("items", Kind.SEQUENCE, FLOAT, None)]
    values = [np.float32([number]) for number in range(11)] + [[np.float32([1, 2])]]
    (tmp_path / "set").mkdir()
    for number, value in enumerate(values):
        message = numpy_helper.from_list(value) if number == 11 else numpy_helper.from_array(value)
        (tmp_path / f"set/input_{number}.pb").write_bytes(message.SerializeToString())
    np.testing.assert_equal(
        read_values(["set"], ports, Hints()), {x.name: y for x, y in zip(ports, values, strict=True)}
    )

    np.savez("both.npz", *values[:2])
    np.save("in1.npy", values[1])
    onnx.save_tensor(numpy_helper.from_array(values[0], "in0"), "named.pb")
    (tmp_path / "one.csv").write_text("1\n")
    for sources in (["both.npz"], ["named.pb", "in1.npy"], ["in0=set/input_0.pb", "one.csv"]):
        assert_holds(read_values(sources, ports[:2], Hints()), ports[:2], [0], [1])
    for sources, cause in (
        (["both.npz", "in1.npy"], "input 'in1' is given twice"),
        (["set/input_0.pb"], "it has no name; give it as NAME=FILE"),
        (["in7=in1.npy"], "not a file, nor NAME=FILE with one of the inputs 'in0', 'in1'"),
    ):
        with pytest.raises(Error, match=cause):
            read_values(sources, ports[:2], Hints())


@pytest.mark.parametrize("suffix", ["npz", "json", "csv", "tsv"])
def test_outputs_read_back_exactly(tmp_path, suffix):
    ports = [port("label", TEXT, "n"), port("scores", FLOAT, "n", 2), port("id", INT, "n")]
    values = ["Zürich", 'a,"b"\n'], [[0.1, np.nan], [1e-30, -np.inf]], [2**60 + 1, -3]
    outputs = {x.name: np.array(value, x.dtype) for x, value in zip(ports, values, strict=True)}
    write_values(path := str(tmp_path / f"out.{suffix}"), outputs)
    found = read_values([path], ports, Hints())
    assert_holds(found | {"label": found["label"].astype(object)}, ports, *values)


def test_json_output_is_strict_and_short(tmp_path):
    outputs = {"x": np.float32([0.1, np.inf]), "maps": [{3: 0.5}], "none": None, "one": np.array(2, np.float32)}
    write_values(str(tmp_path / "out.json"), outputs)
    assert (
        tmp_path / "out.json"
    ).read_text() == '{"x": [0.1, "Infinity"], "maps": [{"3": 0.5}], "none": null, "one": 2.0}\n'


def test_text_in_a_csv_stays_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "007", "1e5", "1/2", "12:30 PM", "$5", "SEPT2", "true"]
    plain = ["cat", "[CLS]", "3 stars", "LABEL_0", "market", ""]
    outputs = {"=name": np.array(risky + plain, object), "score": np.full(len(risky + plain), -1.5, np.float32)}
    write_values(str(tmp_path / "out.csv"), outputs)
    header, *rows = csv.reader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert header == ["'=name", "score"]
    assert rows == [[text, "-1.5"] for text in [f"'{text}" for text in risky] + plain]


def test_outputs_that_are_not_one_table_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(Error, match="'b' has 3 rows, but 'a' has 2"):
        write_values(str(tmp_path / "out.csv"), {"a": np.zeros(2), "b": np.zeros(3)})
    assert not [*tmp_path.iterdir()]
