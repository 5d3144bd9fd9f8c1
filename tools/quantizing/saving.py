"""Writes a network as an ONNX file, with a second file for the weights if one cannot hold them."""

from __future__ import annotations

import os

from ...runtime.files import replacing
from ...runtime.pages import release_file_pages
from .network import Network

# A protobuf message holds under 2 GiB.
MOST_INLINE_BYTES = (2 << 30) - (16 << 20)
# At these offsets every system can map a tensor.
_ALIGNMENT, _LEAST_ALIGNED_BYTES = 1 << 16, 1 << 20


def files_of(network: Network, path: str) -> list[str]:
    return [path] if network.size() <= MOST_INLINE_BYTES else [path, f"{path}.data"]


def save(network: Network, path: str) -> None:
    with replacing(path) as file:
        if external := files_of(network, path)[1:]:
            file.write(_with_weights_in(network.copy(), *external))
        else:
            file.writelines(network.encoded())


def _with_weights_in(network: Network, path: str) -> bytes:
    with replacing(path) as file:
        for stub in network.stubs():
            data = network.bytes_of(stub)
            file.write(bytes(-file.tell() % (_ALIGNMENT if data.nbytes >= _LEAST_ALIGNED_BYTES else 64)))
            stub.external_data[0].value = os.path.basename(path)
            stub.external_data.add(key="offset", value=str(file.tell()))
            stub.external_data.add(key="length", value=str(data.nbytes))
            file.write(data.data)
            release_file_pages(data)
    return network.model.SerializeToString()
