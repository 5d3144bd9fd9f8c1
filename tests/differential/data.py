"""Arrays that a short call can make again, so that a printed test need not spell them out."""

import ml_dtypes
import numpy as np

HALVES = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
# The call that made each recent array, by its bytes.
_RECIPES = {}


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def sample(kind, dtype, shape, scale=1, seed=0):
    """`kind` is "plain", "positive", "whole" (with many ties) or "wild" (with the extremes of the type)."""
    rng, type = np.random.default_rng(seed), np.dtype(dtype)
    if type == np.bool_:
        array = rng.random(shape) < 0.6
    elif is_float(type):
        array = _floats(rng, kind, type, shape) * scale
    else:
        array = _integers(rng, kind, type, shape)
    array = np.asarray(array).astype(type)
    if len(_RECIPES) > 1000:
        _RECIPES.clear()
    _RECIPES[_key(array)] = kind, type.name, tuple(shape), scale, seed
    return array


def recipe_of(array):
    return _RECIPES.get(_key(array))


def _key(array):
    return array.dtype, array.shape, hash(array.tobytes())


def _floats(rng, kind, dtype, shape):
    values = rng.standard_normal(shape)
    if kind == "wild":
        tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        extremes = [np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, 0.5, -2.5, 100, -100, 30000]
        return _sprinkled(rng, values, np.array(extremes))
    return abs(values) + 0.25 if kind == "positive" else np.round(values * 2) if kind == "whole" else values


def _integers(rng, kind, dtype, shape):
    info = ml_dtypes.iinfo(dtype)
    low, high = (1, 7) if kind == "positive" else (-4, 4) if kind == "whole" else (-128, 255)
    values = rng.integers(max(low, info.min), min(high, info.max), shape, endpoint=True).astype(dtype)
    extremes = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 0, max(info.min, -1)]
    return _sprinkled(rng, values, np.array(extremes, dtype)) if kind == "wild" else values


def _sprinkled(rng, values, extremes):
    """A few only, or sums would leave nothing but NaN to compare."""
    flat = np.array(values).reshape(-1)
    count = min(flat.size, rng.choice([1, 2, 4, 12]))
    flat[rng.integers(0, max(flat.size, 1), count)] = rng.choice(extremes, count)
    return flat.reshape(np.shape(values))
