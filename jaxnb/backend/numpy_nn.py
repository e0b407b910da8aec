"""NumPy implementations of the `jax.nn` functions that jaxnb uses, with the same names.

SciPy's versions take 0.1 s to import, and have a higher overhead per call.
"""

from typing import Any

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    result = np.asarray(-x)  # The operations are in place, to stay in the CPU cache.
    np.exp(result, out=result)
    result += 1
    return np.divide(1, result, out=result)


def log_sigmoid(x: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, -x)


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    result = x - x.max(axis, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(axis, keepdims=True)
    return result


def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def logsumexp(x: np.ndarray, axis: int, keepdims: bool = False) -> np.ndarray:
    maximum = x.max(axis, keepdims=True)
    maximum = np.where(np.isfinite(maximum), maximum, 0)
    result = np.log(np.exp(x - maximum).sum(axis, keepdims=True)) + maximum
    return result if keepdims else result.squeeze(axis)


def one_hot(indices: np.ndarray, n_classes: int, *, dtype: Any, axis: int = -1) -> np.ndarray:
    return np.moveaxis(indices[..., None] == np.arange(n_classes), -1, axis).astype(dtype, "C")
