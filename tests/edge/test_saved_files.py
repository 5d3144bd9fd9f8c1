"""Files that earlier compilers saved still give the same answers. Never replace one.

When the format or the runtime's table gets a new version, add its file: python tests/edge/test_saved_files.py
"""

import pickle
import struct
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import tensorkiln
from tensorkiln.api import recompiling
from tensorkiln.runtime import format
from tensorkiln.runtime.abi import Service

FOLDER = Path(__file__).with_name("saved")
NEWEST = FOLDER / f"format_{format.VERSION}_table_{len(Service)}.kiln"
SOURCE = """
<ir_version: 10, opset_import: ["" : 21], metadata_props: ["author" : "someone"]>
saved (int32[n] x, int64 trips, string[1] word) => (int32[n] y, seq(int32[n]) items, string[1] text)
<int32[3] table = {10, 20, 30}> {
    picked = Gather(table, x)
    y = Loop(trips, "", picked) <body = step (int64 trip, bool going, int32[n] old) => (bool going, int32[n] new) {
        new = Add(old, old)
    }>
    items = SequenceConstruct(x)
    number = Cast<to = 7>(word)
    text = Cast<to = 8>(number)
}
"""
FEEDS = {"x": np.array([2, 0, -2], np.int32), "trips": np.array(3), "word": np.array(["007"], object)}


def check(run, refusal):
    y, (item,), text = run(FEEDS)
    assert (y.tolist(), item.tolist(), text.tolist()) == ([240, 80, 160], [2, 0, -2], ["7"])
    with pytest.raises(refusal, match="Gather"):
        run(FEEDS | {"x": np.array([3], np.int32)})


@pytest.fixture(params=sorted(FOLDER.glob("*.kiln")), ids=lambda path: path.stem)
def model(request):
    _, *versions = struct.unpack_from("<8sII", request.param.read_bytes())
    assert request.param.stem == "format_{}_table_{}".format(*versions)
    return tensorkiln.load(request.param)


def test_it_runs_from_python(model):
    check(lambda feeds: model.run(feeds).values(), tensorkiln.Error)
    assert model.metadata == {"author": "someone"}


def test_it_runs_from_c_on_arm(model):
    from devices import Device, Refusal

    with Device("aarch64") as device:
        check(lambda feeds: device.run(model, feeds), Refusal)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pickle")), ids=lambda path: path.stem)
@pytest.mark.parametrize("is_at_home", [True, False])
def test_a_pickle_of_a_release_opens(path, is_at_home, monkeypatch):
    """A pickle names internal functions. Away from the CPU that made it, it is compiled again from its source."""
    home = [int(format.Cpu.X86_64_V2), int(format.Cpu.X86_64_V3)]
    monkeypatch.setattr(recompiling, "_instruction_sets", lambda: home if is_at_home else [])
    model = pickle.loads(path.read_bytes())
    if is_at_home and not model._runs_here:
        pytest.skip("no hardware with AVX2")
    check(lambda feeds: model.run(feeds).values(), tensorkiln.Error)
    assert (model.metadata, model.memory_limit) == ({"author": "someone"}, 10**8)
    is_compiled_again = struct.unpack_from("<8sII", model._file)[2] == len(Service)
    assert is_compiled_again == (path.stem.endswith("compiled") and not is_at_home)


def test_the_present_version_has_its_file():
    assert NEWEST.exists(), __doc__


if __name__ == "__main__" and not NEWEST.exists():
    tensorkiln.compile(onnx.parser.parse_model(SOURCE), target=["x86-64-v2", "aarch64"]).save(NEWEST)
