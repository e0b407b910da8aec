"""Contractions of two operands, at full float32 precision on either backend."""

import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnb.backend.namespace import is_numpy_backend


class Contraction(NamedTuple):
    """The transpositions that turn an `einsum` into one batched matrix product."""

    left_axes: list[int]  # The batch axes, the axes of the left operand only, the contracted axes.
    right_axes: list[int]  # The batch axes, the contracted axes, the axes of the right one only.
    result_axes: list[int]
    n_batch: int
    n_contracted: int


def einsum(subscripts: str, left: Any, right: Any) -> jax.Array:
    """Contract two operands. Each subscript must occur in at least two of the three terms.

    A leading `...` denotes batch axes that both operands have.
    """
    if not is_numpy_backend():
        # The default precision on a GPU is TF32, which has only 10 mantissa bits.
        return jnp.einsum(subscripts, left, right, precision="highest")
    # `np.einsum` does not call BLAS, or with `optimize` takes longer to plan than to multiply.
    plan = plan_contraction(subscripts, left.ndim)
    left, right = left.transpose(plan.left_axes), right.transpose(plan.right_axes)
    batch, n_leading = left.shape[: plan.n_batch], left.ndim - plan.n_contracted
    rows, columns = (
        left.shape[len(batch) : n_leading],
        right.shape[len(batch) + plan.n_contracted :],
    )
    depth = math.prod(left.shape[n_leading:])
    left = left.reshape(*batch, math.prod(rows), depth)
    right = right.reshape(*batch, depth, math.prod(columns))
    return (left @ right).reshape(batch + rows + columns).transpose(plan.result_axes)


def compute_inner_products(vectors: Any, matrix: Any) -> jax.Array:
    """Return the products [..., rows] of `vectors` [..., n] with the rows of `matrix` [rows, n].

    On NumPy, `matrix` may be a stack that is aligned with the last batch axis of `vectors`.
    """
    if not is_numpy_backend():
        # `einsum` may swap the operands, which would put an axis of `vmap` last.
        return jnp.inner(vectors, matrix, precision="highest")
    stacked = vectors.reshape(-1, *vectors.shape[-2:]).swapaxes(0, 1)
    return (stacked @ matrix.mT).swapaxes(0, 1).reshape(*vectors.shape[:-1], matrix.shape[-2])


@cache
def plan_contraction(subscripts: str, left_ndim: int) -> Contraction:
    n_named = len(subscripts.split(",")[0].removeprefix("..."))
    explicit = subscripts.replace("...", "ABCD"[: left_ndim - n_named])
    left, right, result = explicit.replace("->", ",").split(",")
    batch = [axis for axis in left if axis in right and axis in result]
    contracted = [axis for axis in left if axis not in result]
    left_only = [axis for axis in left if axis not in right]
    right_only = [axis for axis in right if axis not in left]
    return Contraction(
        [left.index(axis) for axis in batch + left_only + contracted],
        [right.index(axis) for axis in batch + contracted + right_only],
        [(batch + left_only + right_only).index(axis) for axis in result],
        len(batch),
        len(contracted),
    )
