"""`IOBinding`: the inputs and outputs of a session's runs, named once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ...runtime.errors import Error
from .description import NodeArg
from .devices import names_the_gpu
from .errors import BadValue, Misuse
from .gpu import GpuTensor
from .memory import host_array
from .options import RunOptions
from .values import OrtValue, dtype_of, shape_of

if TYPE_CHECKING:
    from .inference import InferenceSession


class IOBinding:
    """Bound memory is read and written at each run, so it must live as long as it is bound."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        # Of the outputs that each run allocates, whether each is wanted on the GPU.
        self._allocated: dict[str, bool] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        _check_name(name, self._session.get_inputs() + self._session.get_overridable_initializers(), "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, _at(buffer_ptr, names_the_gpu(device_type, device_id), element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output, whatever its shape."""
        on_gpu = names_the_gpu(device_type, device_id)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None))
            self._allocated[name] = on_gpu
        else:
            self.bind_ortvalue_output(name, _at(buffer_ptr, on_gpu, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, self._session.get_outputs(), "output")
        if not isinstance(ortvalue, OrtValue):
            raise Misuse(f"output {name!r} is bound to a {type(ortvalue).__name__}; wrap it in an OrtValue")
        self._outputs[name] = ortvalue
        self._allocated.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x) if x.is_tensor() else x._content for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._allocated.clear()

    def synchronize_inputs(self) -> None:
        """A run waits for the work that makes its inputs."""

    def synchronize_outputs(self) -> None:
        """A run has finished when it returns."""

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise Misuse("no output is bound; call bind_output")
        given = {name: x for name, x in self._outputs.items() if name not in self._allocated}
        in_place = {name: x._content for name, x in given.items() if isinstance(x._content, np.ndarray)}
        try:
            results = self._session._execute(self._inputs, run_options, in_place or None)
        except Error as error:
            raise Misuse(*error.args) from None
        for name, bound in given.items():
            result = self._session._value(name, results[name])
            if result.shape() != bound.shape():
                raise Misuse(f"output {name!r} has the shape {result.shape()}, but is bound as {bound.shape()}")
            if name not in in_place:
                bound.update_inplace(result)
        for name, on_gpu in self._allocated.items():
            self._outputs[name] = self._session._value(name, results[name])._on(on_gpu)


def _check_name(name: str, known: list[NodeArg], what: str) -> None:
    if not any(arg.name == name for arg in known):
        raise Misuse(f"the model has no {what} {name!r}; it has {[arg.name for arg in known]}")


def _at(address: int, on_gpu: bool, element_type: Any, shape: Any) -> OrtValue:
    if element_type is None or shape is None:
        raise BadValue("memory that is bound by its address needs an element_type and a shape")
    extents = shape_of(shape)
    if not isinstance(address, int) or (address <= 0 and 0 not in extents):
        raise Misuse(f"buffer_ptr must be the address of the memory, not {address!r}")
    return OrtValue((GpuTensor if on_gpu else host_array)(address, extents, dtype_of(element_type)))
