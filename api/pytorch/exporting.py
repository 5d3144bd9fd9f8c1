"""From a module to an ExportedProgram, and from that to ONNX."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from onnx import ModelProto
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from ...runtime.errors import ModelError
from .sizes import Assumptions

_MOST_CAUSE_LINES = 3


def trace(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], sizes: Any) -> ExportedProgram:
    """`sizes` are `dynamic_shapes`."""
    with _exporting("trace the module"):
        return torch.export.export(module, arguments, keywords, dynamic_shapes=sizes)


def trace_example(module: torch.nn.Module, example: object) -> ExportedProgram:
    """Every size stays open, unless the module fixes it."""
    if example is None:
        raise ModelError("a module is compiled by tracing a call of it; give its arguments, as in example=(x,)")
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("PyTorch cannot export a TorchScript module; compile the module that it was made from")
    call = ((), dict(example)) if isinstance(example, Mapping) else (_as_tuple(example), {})
    arguments, keywords = separate(call)
    sizes = ShapesCollection()
    for leaf in pytree.tree_leaves((arguments, keywords)):
        if isinstance(leaf, torch.Tensor):
            sizes[leaf] = [Dim.AUTO] * leaf.ndim
    return trace(module, arguments, keywords, sizes)


def separate(arguments: Any) -> Any:
    """Copies, since a trace takes a tensor that is passed twice for one input."""
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)


def _as_tuple(example: object) -> tuple[Any, ...]:
    return tuple(example) if isinstance(example, tuple | list) else (example,)


def convert(program: ExportedProgram) -> torch.onnx.ONNXProgram:
    with _exporting("export the program to ONNX"):
        return torch.onnx.export(program, output_names=_output_names(program), verbose=False)


def checked_model(converted: torch.onnx.ONNXProgram) -> ModelProto:
    """It refuses the sizes that its trace does not hold for."""
    model: ModelProto = converted.model_proto
    # A size that the trace came to fix, as `len(x)` does, is exported as a name.
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param.isdigit():
            dim.dim_value = int(dim.dim_param)
    if (program := converted.exported_program) is not None:
        signature = program.graph_signature
        if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
            raise ModelError(
                f"a call changes {changed[0]!r} in place, and a compiled model changes nothing; call module.eval() "
                "first, or return the new value, or use torch.compile(module, backend='tensorkiln')"
            )
        Assumptions.of(program).enforce_in(model)
    return model


def _output_names(program: ExportedProgram) -> list[str]:
    """After their keys and places in what `forward` returns."""
    results = program.graph_signature.user_outputs
    paths, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec))
    names = []
    for path, number in paths:
        keys = [str(key).strip(".[]'") for key in path]
        name = "_".join(keys if keys and not keys[0].isdigit() else ["output", *keys])
        if results[number] is not None:
            names.append(f"{name}_output" if name in program.graph_signature.user_inputs else name)
    return names


@contextmanager
def _exporting(action: str) -> Iterator[None]:
    """Quietly: the exporter warns of its own deprecations, and of packages that the model does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    # So that a size which is 1 in the example can stay open.
    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)
    try:
        with warnings.catch_warnings(action="ignore"), oblivious, torch.inference_mode(False), torch.no_grad():
            yield
    except ImportError as error:
        raise ModelError(f"to {action}, PyTorch needs {error.name}; install Tensorkiln's extra `torch`") from error
    except Exception as error:
        raise ModelError(f"PyTorch cannot {action}: {_first_cause(error)}") from error
    finally:
        logger.setLevel(level)


def _first_cause(error: BaseException) -> str:
    if error.__cause__:
        return _first_cause(error.__cause__)
    return " ".join(filter(None, str(error).splitlines()[:_MOST_CAUSE_LINES])) or type(error).__name__
