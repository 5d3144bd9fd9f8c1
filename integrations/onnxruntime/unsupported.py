"""Names that libraries import or annotate with, and that say why they cannot be used."""

from __future__ import annotations

from typing import Any, NoReturn

from .errors import Unsupported


def _refusing(name: str, remedy: str, *constructors: str) -> type[Any]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise Unsupported(f"Tensorkiln has no {name}; {remedy}")

    return type(name, (), dict.fromkeys(("__init__", *constructors), refuse))


SparseTensor = _refusing("SparseTensor", "feed a dense array", "sparse_coo_from_numpy", "sparse_csr_from_numpy")
LoraAdapter = _refusing("LoraAdapter", "feed the adapter's arrays as inputs")
AdapterFormat = _refusing("AdapterFormat", "feed the adapter's arrays as inputs", "read_adapter")
ModelCompiler = _refusing("ModelCompiler", "save a .kiln with tensorkiln.compile, and open that in a session")


def register_execution_provider_library(name: str, path: str) -> NoReturn:
    raise Unsupported(f"Tensorkiln cannot load the provider {name!r}; it has the CPU and CUDA")
