"""The .kiln file: what docs/format.md promises, and what becomes of one that is damaged."""

import contextlib
import itertools
import os
import struct
import sys

import numpy as np
import pytest
import tensorkiln
from devices import HERE, SOURCES, call, file_of, tool
from support import Graph, assert_close, normal, oracle
from tensorkiln.runtime import format
from tensorkiln.targets.llvm.linker import link


def classifier():
    g = Graph()
    return g.model(g.Softmax(g.MatMul(g.Relu(g.Add(g.input("x", ["n", 24]), normal(24))), normal(24, 10))))


@pytest.fixture(scope="module")
def file():
    return file_of(tensorkiln.compile(classifier()))


def load(folder, data):
    (folder / "model.kiln").write_bytes(data)
    return tensorkiln.load(folder / "model.kiln")


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def version_1(sections, table_version=9):
    """Written from docs/format.md, and sharing nothing with the package. Never change it."""
    start, table, body = 4096, b"", b""
    for tag, cpu, data, entry in sections:
        table += struct.pack("<4sIQQQ", tag, cpu, start + len(body), len(data), entry)
        body += data + bytes(-len(data) % 64)
    size = start + len(body)
    rest = (words(size, len(sections)) + table).ljust(start - 24, b"\0") + body

    def mix(state, word):
        product = (state ^ word) * 0x9E3779B97F4A7C15 % 2**64
        return (product << 29 | product >> 35) % 2**64

    lanes, whole, checksum = [1, table_version, 2, 3], len(rest) // 32 * 32, size
    for number, (word,) in enumerate(struct.iter_unpack("<Q", rest[:whole])):
        lanes[number % 4] = mix(lanes[number % 4], word)
    for part in [*lanes, *rest[whole:]]:
        checksum = mix(checksum, part)
    return struct.pack("<8sIIQ", b"\x89KILN\r\n\x1a", 1, table_version, checksum) + rest


def test_a_file_of_version_1_still_runs(tmp_path):
    flags = ["-O1", "-fPIC", "-fno-stack-protector", "-fno-asynchronous-unwind-tables", "-fno-builtin"]
    call(tool("gcc"), *flags, "-c", SOURCES / "version_1.c", "-o", tmp_path / "image.o")
    code, entry = link((tmp_path / "image.o").read_bytes(), "entry")
    ports = words(1, 2, 1, 6, 1, 208, 272, 280, 0, 0, 1, 6, 1, 224, 272, 280, 0, 0, 2, 6, -1, 240, 272, 280, 0, 0)
    texts = b"".join(words(1, ord(letter)) for letter in "xysn")
    sections = [
        (b"SIGN", 0, ports + texts + words(-1, 256), 0),
        (b"META", 0, b'{"properties": {"author": "someone"}, "target": "some CPU"}', 0),
        (b"NEW?", 0, b"a section that a reader does not know", 0),
        (b"CODE", 999, b"\xcc", 0),
        (b"CODE", {"x86_64": 2, "aarch64": 16}[HERE], code, entry),
        (b"WGHT", 0, struct.pack("<i", 7), 0),
    ]
    model, x = load(tmp_path, version_1(sections)), np.arange(50, dtype=np.int32)
    outputs = model.run({"x": x})
    assert list(outputs) == ["y", "s"]
    assert_close(list(outputs.values()), [2 * x + 7, [2 * x]], 0)
    assert model.metadata == {"author": "someone"}
    with pytest.raises(tensorkiln.Error, match=r"^1 -2 3 4$"):
        model.run({"x": x[:1]})
    with pytest.raises(tensorkiln.Error, match=r"int32\[n\]"):
        model.run({})
    with pytest.raises(tensorkiln.Error, match="newer"):
        load(tmp_path, version_1(sections, table_version=1000))


def test_a_saved_model_runs_without_the_compiler(tmp_path, file):
    (tmp_path / "model.kiln").write_bytes(file)
    np.save(tmp_path / "x.npy", x := normal(3, 24))
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "llvmlite", "numba", "ml_dtypes", "click", "google"]))
        import numpy, tensorkiln
        folder = sys.argv[1]
        (y,) = tensorkiln.load(folder + "/model.kiln").run({"x": numpy.load(folder + "/x.npy")}).values()
        numpy.save(folder + "/y.npy", y)
        assert not any(name.startswith(("tensorkiln.compiler", "tensorkiln.targets")) for name in sys.modules)
    """
    call(sys.executable, "-c", script, tmp_path)
    assert_close([np.load(tmp_path / "y.npy")], oracle(classifier(), {"x": x}))


def test_the_same_input_gives_the_same_bytes(tmp_path):
    (tmp_path / "model.onnx").write_bytes(classifier().SerializeToString())
    for seed, targets in enumerate([("aarch64", "x86-64-v3"), ("x86-64-v3", "aarch64", "aarch64")]):
        options = [f"--target={target}" for target in targets] + ["-o", tmp_path / f"{seed}.kiln"]
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        call(sys.executable, "-m", "tensorkiln", "compile", tmp_path / "model.onnx", *options, env=environment)
    assert (tmp_path / "0.kiln").read_bytes() == (tmp_path / "1.kiln").read_bytes()


def test_every_change_of_a_bit_is_noticed(tmp_path, file):
    for position in [*range(200), *range(200, len(file), 97), len(file) - 1]:
        changed = bytearray(file)
        changed[position] ^= 1 << position % 8
        with pytest.raises(tensorkiln.Error, match=r"damaged|truncated|newer|not a \.kiln"):
            load(tmp_path, changed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: b"", r"not a \.kiln"),
        (lambda file: classifier().SerializeToString(), r"not a \.kiln"),
        (lambda file: file[:20], "truncated"),
        (lambda file: file[:-1], "truncated"),
        (lambda file: file + b"\0", "damaged"),
        (lambda file: file[:8] + b"\2" + file[9:], "newer Tensorkiln; upgrade"),
    ],
)
def test_a_bad_file_is_named_with_what_is_wrong(tmp_path, file, change, message):
    with pytest.raises(tensorkiln.Error, match=rf"model\.kiln.*{message}"):
        load(tmp_path, change(file))


def one_port(kind=1, dtype=1, rank=1, key=0, is_optional=0, extent=3, label=0, name=b"x"):
    return (
        words(1, 0, kind, dtype, rank, 80, 96, 104, key, is_optional, 1) + name.ljust(8, b"\0") + words(extent, label)
    )


def with_sections(**changed):
    """With a right checksum. Its image is for no CPU, since the rest must be checked all the same."""
    sections = {"SIGN": one_port(), "META": b"{}", "CODE": b"\xcc", "WGHT": b""} | changed
    return version_1([(tag.encode(), 0, data, 0) for tag, data in sections.items() if data is not None])


MALFORMED = [
    *({tag: None} for tag in ("SIGN", "META", "CODE", "WGHT")),
    *({"SIGN": data} for data in (b"", words(-1, 2), words(2**62, 2**62), one_port()[:-8])),
    *({"SIGN": one_port(kind=kind)} for kind in (0, 3, 4, 2**32 + 1)),
    *({"SIGN": one_port(dtype=dtype)} for dtype in (0, -1, 14, 99, 2**32 + 1)),
    *({"SIGN": one_port(rank=rank)} for rank in (-2, 3, 2**61)),
    *({"SIGN": one_port(**x)} for x in ({"key": 7}, {"kind": 3, "key": 99}, {"is_optional": 2}, {"name": b"\xff"})),
    *({"SIGN": one_port(**x)} for x in ({"extent": -1}, {"label": 80}, {"extent": -1, "label": 81}, {"name": b"xy"})),
    *({"META": text} for text in (b"", b"\xff", b"[]", b"[" * 10_000, b"9" * 5000, b'{"target": 1}')),
    *({"META": text} for text in (b'{"properties": []}', b'{"properties": {"a": 1}}', b'{"constants": [[]]}')),
]


def test_a_malformed_section_is_refused_though_the_checksum_is_right(tmp_path):
    assert "['x'] -> []" in repr(load(tmp_path, with_sections()))
    for changed in MALFORMED:
        with pytest.raises(tensorkiln.Error, match=r"model\.kiln.*damaged"):
            load(tmp_path, with_sections(**changed))


def test_any_change_to_the_description_loads_or_is_refused(tmp_path, file):
    description = file.index(b'"target"') + 32
    for position, flip in itertools.product(range(24, description), (1, 0x88)):
        changed = np.frombuffer(bytearray(file), np.uint8)
        changed[position] ^= flip
        with contextlib.suppress(tensorkiln.Error):
            model = load(tmp_path, b"".join(format.sealed(changed)))
            assert repr(model) and model.metadata == {} and all(port.describe() for port in model._signature.outputs)


def test_what_is_no_file_is_refused(tmp_path):
    mistakes = {tmp_path: "not a .kiln", tmp_path / "absent": "No such file"}
    if os.name == "posix":
        os.mkfifo(tmp_path / "pipe")
        mistakes[tmp_path / "pipe"] = "not a .kiln"
    for path, message in (mistakes | {"a\0b": "zero byte", 0: "expected the path"}).items():
        with pytest.raises(tensorkiln.Error, match=message):
            tensorkiln.load(path)


def test_saving_leaves_a_mapped_file_as_it_was(tmp_path, file):
    old, g = load(tmp_path, file), Graph()
    tensorkiln.compile(g.model(g.Neg(g.input("x", [2])))).save(tmp_path / "model.kiln")
    feeds = {"x": normal(2, 24)}
    assert_close(list(old.run(feeds).values()), oracle(classifier(), feeds))
    assert os.listdir(tmp_path) == ["model.kiln"]


def test_a_save_that_fails_leaves_the_old_file(tmp_path, file, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    model = load(tmp_path, file)
    (tmp_path / "other.kiln").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(tensorkiln.Error, match="No space left"):
        model.save(tmp_path / "other.kiln")
    assert (tmp_path / "other.kiln").read_bytes() == b"old"
    assert sorted(os.listdir(tmp_path)) == ["model.kiln", "other.kiln"]
