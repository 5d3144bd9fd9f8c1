"""Runs a case, and decides whether its results are right.

ONNX Runtime is asked first, since it is quick. Where it disagrees or cannot run the graph, `Reference` decides.
"""

import contextlib
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnxruntime
from checked import MODES
from differential.cases import Case, names_used_by
from differential.data import is_float
from differential.meanings import Undefined
from differential.reference import CHOOSING, MOVING, ROUNDING, Reference

_CLOSE_UNITS = {"float64": 64, "float32": 32, "float16": 2, "bfloat16": 2}
_SPREADS, _MAX_TRIALS = 4, 48


class Failure(NamedTuple):
    """Failures of one `kind` are likely to have one cause."""

    kind: str
    detail: str = ""


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def onnx_runtime_results(case):
    """None for each run that it cannot make."""
    results = [None] * len(case.feeds)
    with contextlib.suppress(Exception):
        session = _session(case.model)
        for run, feeds in enumerate(case.feeds):
            with contextlib.suppress(Exception):
                results[run] = session.run(None, feeds)
    return results


def _inexact_names(model):
    names = set()
    for node in model.graph.node:
        if node.op_type not in MOVING | CHOOSING | ROUNDING or names & names_used_by(node):
            names.update(node.output)
    return names


def _distance(a, b):
    """0 between equals, NaNs too, and infinite between what cannot be near."""
    if not is_float(a.dtype):
        return np.where(a == b, 0, np.inf)
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _usual_tolerance(expected, is_inexact):
    """A few units in the last place, of the element or of a typical one."""
    if not (is_inexact and is_float(expected.dtype) and expected.size):
        return 0
    sizes = np.nan_to_num(abs(expected.astype(np.float64)), posinf=0)
    return (sizes + np.median(sizes)) * float(ml_dtypes.finfo(expected.dtype).eps) * _CLOSE_UNITS[expected.dtype.name]


def _is_alike(a, b):
    return isinstance(b, np.ndarray) and (a.dtype, a.shape) == (b.dtype, b.shape)


class _Judge:
    def __init__(self, case, tally):
        self._names, self._tally = [x.name for x in case.model.graph.output], tally
        self._model, self._reference, self._inexact = case.model, None, _inexact_names(case.model)
        self._precision = next((getattr(build, "precision", "highest") for build in case.builds), "highest")

    def _excess(self, name, actual, expected):
        """The distances that are over the usual tolerance, and 0 for the others."""
        distance = _distance(actual, expected)
        return np.where(distance > _usual_tolerance(expected, name in self._inexact), distance, 0)

    def verdict(self, feeds, results, quick):
        doubts = {
            n: name
            for n, name in enumerate(self._names)
            if not (quick and _is_alike(results[n], quick[n]) and not self._excess(name, results[n], quick[n]).any())
        }
        self._tally["runs"] += 1
        self._tally["elements"] += sum(x.size for x in results)
        if not doubts:
            return None
        self._tally["runs left to the reference"] += 1
        try:
            return self._arbitrate(feeds, results, quick, doubts)
        except Undefined:
            self._tally["runs with no defined result"] += 1
            return None

    def _arbitrate(self, feeds, results, quick, doubts):
        self._reference = self._reference or Reference(self._model, self._precision)
        expected = self._reference.outputs(feeds)
        for n, name in doubts.items():
            if not _is_alike(a := results[n], b := expected[n]):
                return Failure("wrong type", f"{name} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}")
        excess = {n: self._excess(name, results[n], expected[n]) for n, name in doubts.items()}
        spreads = {n: np.zeros(x.shape) for n, x in excess.items()}
        for trial in range(_MAX_TRIALS + 1):
            if not (wrong := {n: is_far for n in doubts if (is_far := excess[n] > _SPREADS * spreads[n]).any()}):
                self._tally["elements excused as unstable"] += sum(int(np.isinf(x).sum()) for x in excess.values())
                return None
            noisy = self._reference.outputs(feeds, trial)
            spreads = {n: np.maximum(spreads[n], _distance(noisy[n], expected[n])) for n in doubts}
        n, is_far = next(iter(wrong.items()))
        at = tuple(np.argwhere(is_far)[0].tolist())
        detail = f"{doubts[n]}{list(at)} is {results[n][at]}, not {expected[n][at]} ± {_SPREADS * spreads[n][at]:.2g}"
        detail += f" (ONNX Runtime: {quick[n][at]})" if quick and _is_alike(results[n], quick[n]) else ""
        return Failure("wrong result", f"{detail}; {is_far.sum()} of {is_far.size} are wrong")


def _exception(stage, error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    detail = "".join(traceback.format_exception(error, limit=-6))
    return Failure(f"{type(error).__name__} in {stage}, from {place.name}", detail)


def _features(program):
    """The kinds of its kernels and of its packed weights, which show what the passes and the templates did."""
    packings = (packing for kernel in program.kernels for _, packing in kernel.packed.values())
    return {*(kernel.name for kernel in program.kernels), *(type(packing).__name__.strip("_") for packing in packings)}


def check(case, quick):
    """A `Failure` or None, and counts of what was compared. `quick` has ONNX Runtime's results."""
    tally = Counter()
    judge, stage = _Judge(case, tally), "nothing"
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for build in case.builds:
                stage = "compiling"
                model = build.compile(case.model)
                tally.update(_features(model.program))
                for run, feeds in enumerate(case.feeds):
                    # A lone run, as shrinking leaves, meets every mode.
                    for mode in MODES[run :: len(case.feeds)]:
                        stage = "running"
                        results = list(model.run(feeds, mode).values())
                        stage = "the reference"
                        if failure := judge.verdict(feeds, results, quick[run]):
                            return failure, tally
    except Exception as error:
        return _exception(stage, error), tally
    return None, tally


def assert_right(model, *feeds, builds=Case.builds):
    """Optimised and not, in the checked build."""
    case = Case(model, list(feeds), builds)
    failure, _ = check(case, onnx_runtime_results(case))
    assert failure is None, f"{failure.kind}: {failure.detail}"
