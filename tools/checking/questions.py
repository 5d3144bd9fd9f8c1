"""Asks the three questions, each whatever the answer to the one before, as far as that can be done."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from ...api.compiling import compile
from ...runtime.errors import Error, InputError, ModelError
from ...runtime.model import Model, load
from ...runtime.signature import Port
from ..peers import as_taken
from ..steps import first_step
from .agreement import Agreement
from .references import ENGINES, Failure, engines_for
from .validity import flaw_of
from .verdict import Answer, Request, Verdict


def check(request: Request) -> Verdict:
    saved = [source for source in request.references if source not in ENGINES]
    if len({*request.references} - {*saved}) + bool(saved) > 1:
        raise Error("--reference takes one engine, or files of saved outputs")
    if request.onnx is None and not saved:
        raise Error("a .kiln needs something to be compared with: its .onnx, or saved outputs with --reference")
    verdict = Verdict(request.tolerance)
    if request.onnx is not None:
        request.progress("Checking the file")
        flaw = flaw_of(request.onnx)
        verdict.valid = Answer(not flaw, flaw or f"by the checker of onnx {onnx.__version__}")
    try:
        request.progress("Compiling")
        model = _open(request)
    except ModelError as refusal:
        verdict.runs = Answer(False, str(refusal))
        return verdict
    target = model._facts["target"]
    if not model._runs_here:
        verdict.runs = Answer(None, f"it is compiled for {target}, which this CPU cannot run; check it on one that can")
        return verdict
    feeds = as_taken(request.feeds_for(model._signature.inputs), model)
    try:
        request.progress("Running")
        actual = first_step(model)(feeds)
    except Error as refusal:
        verdict.runs = _after_refusal(request, feeds, model, refusal)
        return verdict
    precision = model._facts["precision"]
    verdict.runs = Answer(True, f"on {target}" if precision == "highest" else f"on {target}, at precision {precision}")
    Agreement(request, model, feeds, actual, verdict).answer(saved)
    return verdict


def _open(request: Request) -> Model:
    if request.kiln is not None:
        return load(request.kiln, threads=request.threads)
    return compile(str(request.onnx), threads=request.threads, **request.compile_options)


def _after_refusal(request: Request, feeds: Mapping[str, Any], model: Model, refusal: Error) -> Answer:
    """Only inputs that fit the declared shapes, and that the reference takes, count against the target.

    Neither does what this machine lacks, such as memory or a GPU.
    """

    def fits(port: Port) -> bool:
        if not isinstance(value := feeds.get(port.name), np.ndarray) or port.dims is None:
            return True
        pairs = zip(port.dims, value.shape, strict=False)
        return len(port.dims) == value.ndim and all(isinstance(x, str) or x == extent for x, extent in pairs)

    if request.onnx and isinstance(refusal, InputError) and all(map(fits, model._signature.inputs)):
        for engine in engines_for(request.onnx, request.references):
            with suppress(Failure):
                engine.run([port.name for port in model._signature.outputs], feeds)
                return Answer(False, f"{refusal}; but {engine.name} runs these inputs")
            break
    return Answer(None, f"it compiles, but did not run: {refusal}")
