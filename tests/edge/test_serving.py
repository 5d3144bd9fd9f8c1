"""A model in a server: pickled, forked, one among many, and with its file replaced."""

import copy
import gc
import mmap
import multiprocessing
import os
import pickle
import shutil
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorkiln
from devices import HERE, call, file_of
from support import Graph, assert_close, normal

FOREIGN = "aarch64" if HERE == "x86_64" else "x86-64-v3"
X = normal(64, 256)


def product(columns, seed=0):
    g = Graph()
    return g.model(g.MatMul(g.input("x", ["n", 256]), normal(256, columns, seed=seed)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`small` is copied as it is opened, and the others are mapped."""
    folder = tmp_path_factory.mktemp("served")
    for name, source in {"small": product(16), "large": product(512), "other": product(512, seed=1)}.items():
        tensorkiln.compile(source).save(folder / name)
    return folder


def answers(model, columns=512):
    assert_close(list(model.run({"x": X}).values()), [X @ normal(256, columns)])
    return True


def holdings():
    """Bytes of memory, mappings, threads and descriptors."""
    gc.collect()
    with open("/proc/self/statm") as sizes, open("/proc/self/maps") as maps:
        memory = int(sizes.read().split()[1]) * mmap.PAGESIZE
        return np.array([memory, len(maps.readlines()), *(len(os.listdir(f"/proc/self/{x}")) for x in ("task", "fd"))])


def test_a_pickle_holds_the_model_and_its_options(files, tmp_path):
    model = tensorkiln.load(shutil.copy(files / "large", tmp_path), threads=1)
    model.memory_limit = 200_000
    data = pickle.dumps(model)
    os.remove(tmp_path / "large")
    for twin in (pickle.loads(data), copy.deepcopy(model)):
        assert answers(twin) and twin._threads == 1 and file_of(twin) == (files / "large").read_bytes()
        with pytest.raises(tensorkiln.Error, match="limit is 200000"):
            twin.run({"x": normal(500, 256)})
    with pytest.raises(tensorkiln.Error, match=r"pickled model.*damaged"):
        pickle.loads(data.replace(b"WGHT", b"WGHS"))


def test_a_pickle_takes_the_image_that_suits_or_refuses_to_run(tmp_path):
    for targets in ([FOREIGN, "host"], [FOREIGN]):
        tensorkiln.compile(product(16), target=targets).save(tmp_path / "model.kiln")
        twin = pickle.loads(pickle.dumps(tensorkiln.load(tmp_path / "model.kiln")))
        assert twin._runs_here == ("host" in targets)
        assert not twin._runs_here or answers(twin, 16)
    with pytest.raises(tensorkiln.Error, match=f"is for {FOREIGN}, which this CPU cannot run"):
        twin.run({"x": X})


@pytest.mark.linux
def test_many_models_share_one_pool_and_hold_no_descriptors(files):
    answers(tensorkiln.load(files / "large", threads=3))
    before = holdings()
    models = [tensorkiln.load(files / "large", threads=3) for _ in range(40)]
    assert all(map(answers, models)) and (holdings() <= before)[2:].all()


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_in_the_middle_of_other_threads_runs(files):
    model, is_over = tensorkiln.load(files / "large", threads=3), threading.Event()
    expected = [y.tobytes() for y in model.run({"x": X}).values()]

    def is_right():
        return [y.tobytes() for y in model.run({"x": X}).values()] == expected

    def serve():
        while not is_over.is_set():
            assert is_right()

    def in_child():
        sys.exit(not is_right() or len(os.listdir("/proc/self/task")) != 3)

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for _ in range(5):
                child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            is_over.set()
    assert not any(server.exception() for server in servers)


def test_a_file_that_is_renamed_over_or_removed_keeps_serving(files, tmp_path):
    model = tensorkiln.load(path := shutil.copy(files / "large", tmp_path))
    tensorkiln.load(files / "other").save(path)
    assert answers(model)
    os.remove(path)
    model.save(path)
    assert answers(tensorkiln.load(path))


@pytest.mark.linux
@pytest.mark.parametrize("successor", ["other", "small"])
def test_a_file_that_is_written_over_is_refused_rather_than_misread(files, tmp_path, successor):
    path = shutil.copy(files / "large", tmp_path)
    used, unused = tensorkiln.load(path), tensorkiln.load(path)
    assert answers(used)
    shutil.copyfile(files / successor, path)
    for model in (used, unused):
        for action in (answers, pickle.dumps, lambda model: model.save(tmp_path / "copy")):
            with pytest.raises(tensorkiln.Error, match="written over while in use"):
                action(model)
    assert os.listdir(tmp_path) == ["large"]


def test_a_small_file_may_even_be_emptied(files, tmp_path):
    model = tensorkiln.load(path := shutil.copy(files / "small", tmp_path))
    os.truncate(path, 0)
    assert answers(model, 16)


@pytest.mark.posix
def test_a_save_that_runs_out_of_room_leaves_the_old_file_whole(files, tmp_path):
    path = shutil.copy(files / "small", tmp_path)
    script = """if True:
        import resource, sys, tensorkiln
        model = tensorkiln.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            model.save(sys.argv[2])
        except tensorkiln.Error as error:
            print(error)
    """
    assert "cannot write" in call(sys.executable, "-B", "-c", script, files / "large", path)
    assert os.listdir(tmp_path) == ["small"] and answers(tensorkiln.load(path), 16)


@pytest.mark.posix
def test_a_save_keeps_the_permissions_of_the_old_file(files, tmp_path):
    os.chmod(path := shutil.copy(files / "small", tmp_path), 0o600)
    tensorkiln.load(files / "large").save(path)
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600


def assert_flat(work, count):
    """After a tenth of the work has warmed everything up, the rest adds nothing to speak of."""
    work(count // 10)
    before = holdings()
    work(count)
    growth = holdings() - before
    print(f"memory, mappings, threads and descriptors grew by {growth} from {before}")
    assert (growth <= [4 << 20, 16, 0, 0]).all()


@pytest.mark.linux
@pytest.mark.long
def test_a_million_calls_at_changing_shapes_from_eight_threads():
    """It has an arena, a sequence, a size that depends on data, and outputs that are copied, lent and offered."""
    g = Graph()
    x, at = g.input("x", ["n", 32]), g.input("at", [], np.int64)
    doubled = g.MatMul(g.MatMul(x, 2 * np.eye(32, dtype=np.float32)), np.eye(32, dtype=np.float32))
    source = g.model(doubled, g.NonZero(x), g.SequenceConstruct(g.Gather(x, at)))
    model, rows = tensorkiln.compile(source, threads=2), normal(300, 32)
    everyone = threading.Barrier(8)

    def serve(seed, calls):
        room = {doubled: np.zeros(rows.size, np.float32)}
        everyone.wait()
        for number in range(calls):
            n = (seed + number * 7) % (300 if number % 50 == 0 else 23)
            feeds = {"x": rows[:n], "at": 0 if number % 20 == 0 else np.array(0)}
            try:
                y, places, (first,) = model.run(feeds, out=room if number % 3 == 0 else None).values()
            except tensorkiln.Error:
                assert n == 0
            else:
                assert y[-1, -1] == 2 * rows[n - 1, -1] and places.shape == (2, 32 * n) and first[0] == rows[0, 0]

    with ThreadPoolExecutor(8) as pool:
        assert_flat(lambda calls: list(pool.map(serve, range(8), [calls // 8] * 8)), 1_000_000)


@pytest.mark.linux
@pytest.mark.long
@pytest.mark.parametrize(("name", "columns"), [("small", 16), ("large", 512)])
def test_a_thousand_cycles_of_load_and_drop(files, name, columns):
    assert_flat(lambda count: all(answers(tensorkiln.load(files / name), columns) for _ in range(count)), 1000)
