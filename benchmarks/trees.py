"""Time a boosted forest on 1,000 rows and on one, beside XGBoost's own predictor and the tree compiler tl2cgen.

    pip install '.[bench,zoo]' tl2cgen && python benchmarks/trees.py

The model is the zoo's `xgboost`. Engines take turns on 2 threads, and a figure is the median time of one call.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import race
import tl2cgen
import treelite
import zoo

THREADS = 2
Predictor = Callable[[np.ndarray], np.ndarray]


def predictors(folder: Path) -> tuple[dict[str, Predictor], np.ndarray]:
    """Each gives the probability of the second class. With them, rows to score."""
    booster, rows = zoo.boosted(folder / "model.onnx")
    booster.set_param({"nthread": THREADS})
    tl2cgen.export_lib(treelite.frontend.from_xgboost(booster), "gcc", folder / "trees.so")
    compiled = tl2cgen.Predictor(folder / "trees.so", nthread=THREADS)

    def through_onnx(engine: str) -> Predictor:
        call = race.ENGINES[engine](str(folder / "model.onnx"), THREADS)
        return lambda x: call({"X": x})[1][:, 1]

    own = {"xgboost": booster.inplace_predict, "tl2cgen": lambda x: compiled.predict(tl2cgen.DMatrix(x)).ravel()}
    return {engine: through_onnx(engine) for engine in ("tensorkiln", "onnxruntime")} | own, rows


def turn(predict: Predictor, x: np.ndarray) -> float:
    time.sleep(race.PAUSE_S)  # The pool of the engine before may still spin.
    times, end = [], time.perf_counter() + race.TURN_S
    while (start := time.perf_counter()) < end:
        predict(x)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        engines, rows = predictors(Path(folder))
        for predict in engines.values():
            np.testing.assert_allclose(predict(rows), engines["xgboost"](rows), atol=1e-5)
        for x in rows, rows[:1]:
            rounds = [[turn(predict, x) for predict in engines.values()] for _ in range(race.ROUNDS)]
            cells = (f"{name} {t * 1e6:.4g} us" for name, t in zip(engines, np.median(rounds, 0), strict=True))
            print(f"{len(x):5} rows", *cells, sep=" | ")


if __name__ == "__main__":
    main()
