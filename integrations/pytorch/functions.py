"""One of AOTAutograd's graphs, as a module that PyTorch's exporter takes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim


class Function(torch.nn.Module):  # type: ignore[misc]
    """The graph with its weights bound. `inputs` are the places of the arguments that it still takes."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._graph = graph
        for place, tensor in weights.items():
            self.register_buffer(f"weight{place}", tensor.detach())
        # A function, since the exporter would take tensors among a module's attributes for its constants.
        self._symbolic = functools.partial(_symbolic_arguments, graph)
        self._size_sources = _size_sources(self._symbolic(), weights)
        self.inputs = [n for n in range(len(self._symbolic())) if n not in weights and n not in self._size_sources]
        self.results = [Result(output) for output in graph.graph.output_node().args[0]]

    def forward(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        values = dict(zip(self.inputs, inputs, strict=True))
        values |= {place: values[source].shape[axis] for place, (source, axis) in self._size_sources.items()}
        arguments = [values[n] if n in values else getattr(self, f"weight{n}") for n in range(len(self._symbolic()))]
        outputs = zip(self.results, self._graph(*arguments), strict=True)
        return tuple(result.packed(output) for result, output in outputs if not result.is_constant)

    def open_sizes(self) -> Any:
        """Those that are open for Dynamo, as `dynamic_shapes`."""
        symbolic = self._symbolic()
        return (tuple(_openness(symbolic[place]) for place in self.inputs),) if self.inputs else None


def _symbolic_arguments(graph: torch.fx.GraphModule) -> list[Any]:
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def _openness(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return [_openness(size) or Dim.STATIC for size in value.shape]
    return Dim.AUTO if isinstance(value, torch.SymInt) else None


def _size_sources(symbolic: Sequence[Any], weights: Collection[int]) -> dict[int, tuple[int, int]]:
    """For each argument that is the size of a tensor among the others, that tensor's place and the axis."""
    sizes = {
        size.node.expr: (place, axis)
        for place, value in enumerate(symbolic)
        if isinstance(value, torch.Tensor) and place not in weights
        for axis, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt)
    }
    integers = {place: value.node.expr for place, value in enumerate(symbolic) if isinstance(value, torch.SymInt)}
    return {place: sizes[expression] for place, expression in integers.items() if expression in sizes}


def replace_views(graph: torch.fx.GraphModule) -> None:
    """By reshapes, which in a pure function are the same. Exporting may change the strides that a view relies on."""
    for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        for node in graph.graph.find_nodes(op="call_function", target=view):
            node.target = torch.ops.aten.reshape.default
    graph.recompile()


def as_real(value: Any) -> Any:
    """The exporter takes a complex number as a pair."""
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


class Result:
    """A tensor crosses with its axes in the order of their strides, so that it has the layout that PyTorch expects."""

    def __init__(self, output: Any) -> None:
        self.is_constant = not isinstance(output, torch.fx.Node)
        self._value = output if self.is_constant else output.meta["val"]
        strides = self._value.stride() if isinstance(self._value, torch.Tensor) else ()
        usual = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in strides]
        self._order = sorted(range(len(usual)), key=usual.__getitem__, reverse=True)
        self._inverse = np.argsort(self._order).tolist()
        self._is_permuted = self._order != sorted(self._order)

    def packed(self, output: Any) -> torch.Tensor:
        if isinstance(output, torch.Tensor):
            return output.permute(self._order) if self._is_permuted else output
        is_real = isinstance(output, float | torch.SymFloat)
        return torch.scalar_tensor(output, dtype=torch.float64 if is_real else torch.int64)

    def unpacked(self, arrays: Iterator[np.ndarray]) -> Any:
        if self.is_constant:
            return self._value
        array = next(arrays)
        if not isinstance(self._value, torch.Tensor):
            return array.item()
        if array.dtype.isbuiltin == 1:
            tensor = torch.from_dlpack(array)
        else:  # NumPy lends no bfloat16 or float8.
            tensor = torch.from_dlpack(array.view(f"u{array.itemsize}")).view(self._value.dtype)
        if self._value.is_complex():
            tensor = torch.view_as_complex(tensor)
        return tensor.permute(self._inverse) if self._is_permuted else tensor
