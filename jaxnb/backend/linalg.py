"""Gauss-Jordan elimination for small systems, and an active-set bound-constrained Newton step."""

from functools import partial
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from jaxnb.backend.contraction import einsum
from jaxnb.backend.namespace import is_numpy_backend, lax, xp
from jaxnb.backend.xla import Index, compile_as_kernel, prevent_fusion, read_at, run_loop

MAX_ACTIVE_SET_ITERATIONS = 8


class ActiveSetState(NamedTuple):
    step: Float[Array, " n"]
    is_active: Bool[Array, " n"]  # The variables that are fixed at their lower bound.
    remaining_iterations: Index  # Set to 0 when the active set stops changing.


def solve_positive_definite(
    matrix: Float[Array, "n n"], right_hand_side: Float[Array, "n m"]
) -> Float[Array, "n m"]:
    if is_numpy_backend():
        return xp.linalg.solve(matrix.astype(float), right_hand_side).astype(matrix.dtype)
    return solve_by_elimination(matrix, right_hand_side)


@jax.custom_jvp
def solve_by_elimination(
    matrix: Float[Array, "n n"], right_hand_side: Float[Array, "n m"]
) -> Float[Array, "n m"]:
    """Solve a positive definite system by Gauss-Jordan elimination, which then needs no pivoting.

    `jnp.linalg.solve` is slow to load and to compile, and leaves LAPACK's threads busy-waiting.
    """

    @prevent_fusion  # Both vectors must be read before `system` is overwritten.
    def read_pivot_vectors(system: Array, i: Index) -> tuple[Array, Array]:
        return read_at(system, i)[None] / read_at(system, i, i), read_at(system, None, i)[:, None]

    def eliminate_column(i: Index, system: Array) -> Array:
        row, column = read_pivot_vectors(system, i)
        rows = xp.arange(len(system), dtype=xp.int32)[:, None]
        return xp.where(rows == i, row, system - column * row)

    eliminate_columns = compile_as_kernel(partial(run_loop, 0, len(matrix), eliminate_column))
    return eliminate_columns(xp.concatenate([matrix, right_hand_side], axis=1))[:, len(matrix) :]


@solve_by_elimination.defjvp
def compute_solution_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    solution = solve_by_elimination(*primals)
    return solution, xp.linalg.solve(
        primals[0], tangents[1] - einsum("ij,jm->im", tangents[0], solution)
    )


def solve_bounded_newton_step(
    hessian: Float[Array, "n n"], gradient: Float[Array, " n"], min_step: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Return the step s ≥ `min_step` that minimizes gradient·s + s·hessian·s / 2.

    Clipping the unconstrained step can give an ascent direction if the variables are nearly
    collinear, so this uses an active-set method. Each iteration fixes the variables that violate
    their bound, and releases those whose Lagrange multiplier is not positive.
    """
    identity = xp.eye(len(gradient), dtype=gradient.dtype)

    def update_active_set(state: ActiveSetState) -> ActiveSetState:
        system = xp.where(state.is_active[:, None], identity, hessian)
        right_hand_side = xp.where(state.is_active, min_step, -gradient)[:, None]
        step = solve_positive_definite(system, right_hand_side)[:, 0]
        has_positive_multiplier = gradient + (hessian * step[None]).sum(1) > 0
        is_active = xp.where(state.is_active, has_positive_multiplier, step < min_step)
        has_converged = (is_active == state.is_active).all()
        remaining_iterations = xp.where(has_converged, 0, state.remaining_iterations - 1)
        return ActiveSetState(step, is_active, remaining_iterations)

    is_active = (min_step == 0) & (gradient > 0)
    initial = ActiveSetState(min_step, is_active, xp.int32(MAX_ACTIVE_SET_ITERATIONS))
    final = lax.while_loop(lambda state: state.remaining_iterations > 0, update_active_set, initial)
    return xp.maximum(final.step, min_step)
