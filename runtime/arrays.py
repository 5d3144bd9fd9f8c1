"""From the forms in which users hold a tensor to a dense array of one dtype, with no value changed unasked."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from .dlpack import view_on_host
from .errors import Unfit


def dense(value: object, dtype: np.dtype[Any]) -> np.ndarray:
    """`value` itself where it is ready. What has a dtype is converted by its dtype, and the rest by its values."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise Unfit("an array with masked elements", "give them a value with .filled()")
    if dtype.kind == "O":
        return _strings(value)
    if isinstance(value, list | tuple | range | numbers.Number) and not isinstance(value, np.generic):
        return _by_value(value, dtype)
    array = _as_array(value)
    if not _is_safe(array.dtype, dtype):
        raise _wrong_dtype(value, array, dtype)
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


def _is_safe(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if not np.can_cast(source, target, "safe"):
        return False
    if source == target or source.kind not in "biu" or target.itemsize > 1:
        return True
    # ml_dtypes calls it safe to round a byte to one of its narrow floats.
    ends = np.array([0, 127]).astype(source)
    return np.array_equal(ends.astype(target).astype(np.float32), ends)


def _strings(value: object) -> np.ndarray:
    try:
        array = np.array(value, object, order="C")
        for text in array.flat:
            if not isinstance(text, bytes):
                str.encode(text)
    except (TypeError, ValueError):
        raise Unfit("not all text", "pass str objects, or bytes in UTF-8") from None
    return array


def _is_from_torch(value: object) -> bool:
    return hasattr(value, "resolve_neg")


def _as_array(value: Any) -> np.ndarray:
    if _is_from_torch(value):
        # DLPack can express neither a gradient nor a sign that is still to be applied.
        return view_on_host(value.detach().resolve_neg())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return view_on_host(value)
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Unfit("not an array", str(error)) from None


def _wrong_dtype(value: object, array: np.ndarray, dtype: np.dtype[Any]) -> Unfit:
    if _is_from_torch(value):
        return Unfit(str(array.dtype), f"convert it with .to(torch.{dtype.name})")
    if hasattr(value, "toarray"):
        return Unfit("a sparse matrix", "make it dense with .toarray()")
    if hasattr(value, "astype"):
        return Unfit(str(array.dtype), f"convert it with .astype({dtype.name!r})")
    if array.dtype.kind in "OSU":
        return Unfit(f"a {type(value).__name__}", "pass an array")
    return Unfit(str(array.dtype), f"convert it with numpy.asarray(..., {dtype.name!r})")


def _by_value(value: object, dtype: np.dtype[Any]) -> np.ndarray:
    """A number may be rounded to a float whose range it is in. Any other type must hold it exactly."""
    is_exact = dtype.kind == "b" or "int" in dtype.name
    given = _as_array(value)
    if is_exact and given.dtype.kind == "f":  # Among floats, a large integer has just been rounded.
        given = np.array(value, object)
    refusal = Unfit(f"a {type(value).__name__} with values that are not {dtype}", "pass an array")
    is_real = all(isinstance(x, numbers.Real | np.bool_) for x in given.flat) if given.dtype.kind == "O" else None
    if not (is_real or np.can_cast(given.dtype, np.float64)):
        raise refusal
    try:
        with np.errstate(all="ignore"):
            given = given if is_exact else given.astype(np.float64)
            array = given.astype(dtype, order="C")
    except (OverflowError, TypeError, ValueError):
        raise refusal from None
    if not (array.tolist() == given.tolist() if is_exact else _is_only_rounded(given, array)):
        raise refusal
    return array


def _is_only_rounded(given: np.ndarray, rounded: np.ndarray) -> bool:
    # Beyond its range, a type gives infinity; without that NaN; and without either its largest number.
    beyond = float(np.array(np.inf).astype(rounded.dtype))
    is_alike = np.array_equal(np.isinf(rounded), np.isinf(given)) and np.array_equal(np.isnan(rounded), np.isnan(given))
    return is_alike and not (np.abs(given) > beyond).any()
