"""NumPy implementations of the `jax.lax` functions that jaxnb uses, with the same names."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxnb.backend.interrupts import check_interrupt
from jaxnb.backend.loop_invariants import open_loop_scope

T = TypeVar("T")


def fori_loop(start: Any, stop: Any, step: Callable[[Any, T], T], state: T) -> T:
    with open_loop_scope():
        for index in np.arange(start, stop, dtype=np.int32):
            check_interrupt()
            state = step(index, state)
    return state


def while_loop(condition: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    while condition(state):
        check_interrupt()
        state = step(state)
    return state


def cond(
    condition: Any, true_branch: Callable[..., T], false_branch: Callable[..., T], *operands: Any
) -> T:
    return (true_branch if condition else false_branch)(*operands)


def scan(
    step: Callable[[T, Any], tuple[T, Any]], state: T, inputs: Any = None, length: int = 0
) -> tuple[T, Any]:
    outputs = []
    for element in unstack_tree(inputs) or [None] * length:
        state, output = step(state, element)
        outputs.append(output)
    return state, stack_trees(outputs)


def map(function: Callable[[Any], Any], inputs: Any) -> Any:
    with open_loop_scope():
        return stack_trees([function(element) for element in unstack_tree(inputs)])


def vmap(function: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
    def map_arguments(*arguments: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(arguments)
        mapped = {index: arguments[index] for index, axis in enumerate(axes) if axis is not None}
        return map(
            lambda element: function(*(element.get(*item) for item in enumerate(arguments))), mapped
        )

    return map_arguments


def vmap_broadcasting(function: Callable[..., Any], in_axes: Any, out_axes: Any) -> Any:
    def move_to_front(axis: int | None, tree: Any) -> Any:
        if axis is None:
            return jax.tree.map(lambda a: a[None], tree)
        return jax.tree.map(lambda a: np.moveaxis(a, axis, 0), tree) if axis else tree

    def move_from_front(axis: int, tree: Any) -> Any:
        return jax.tree.map(lambda a: np.moveaxis(a, 0, axis), tree) if axis else tree

    def call_with_leading_axis(*arguments: Any) -> Any:
        arguments = jax.tree.map(move_to_front, in_axes, arguments, is_leaf=lambda a: a is None)
        size = max(len(leaf) for leaf in jax.tree.leaves(arguments))
        results = jax.tree.map(
            lambda a: a if len(a) == size else a.repeat(size, 0), function(*arguments)
        )
        return jax.tree.map(move_from_front, out_axes, results)

    return function if in_axes == out_axes == 0 else call_with_leading_axis


def unstack_tree(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, element) for element in zip(*leaves, strict=True)]


def stack_trees(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def top_k(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` largest floats of a vector, and their indices. Ties prefer the lower index."""
    indices = np.argsort(-values, stable=True)[:k].astype(np.int32)
    return values[indices], indices


def collapse(array: np.ndarray, start: int, stop: int | None = None) -> np.ndarray:
    shape, stop = array.shape, array.ndim if stop is None else stop
    return array.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def cummax(array: np.ndarray, axis: int) -> np.ndarray:
    return np.maximum.accumulate(array, axis)


def cummin(array: np.ndarray, axis: int, reverse: bool = False) -> np.ndarray:
    flipped_axes = (axis,) if reverse else ()
    return np.flip(np.minimum.accumulate(np.flip(array, flipped_axes), axis), flipped_axes)


def dynamic_slice_in_dim(array: np.ndarray, start: Any, size: int) -> np.ndarray:
    return array[start : start + size]


def convert_element_type(array: Any, dtype: Any) -> np.ndarray:
    return np.asarray(array, dtype)


def bitcast_convert_type(array: np.ndarray, dtype: Any) -> np.ndarray:
    return array.view(dtype)


def lgamma(x: np.ndarray) -> np.ndarray:
    from scipy.special import gammaln  # The import takes 0.1 s.

    return gammaln(x)


def erfc(x: np.ndarray) -> np.ndarray:
    from scipy import special

    return special.erfc(x)


def optimization_barrier(value: T) -> T:
    return value
