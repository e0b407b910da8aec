"""Monotonicity constraints, by projecting terms with isotonic regression."""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.indexing import at
from jaxnb.backend.namespace import lax, xp
from jaxnb.learners.additive.grid import Grid
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN
from jaxnb.learners.additive.solver import Iterate
from jaxnb.learners.additive.terms import Design


def fit_isotonic_regression(
    scores: Float[Array, " bins"], weight: Float[Array, " bins"]
) -> Float[Array, " bins"]:
    """Weighted isotonic regression, by the max-min formula.

    result[i] = max over a ≤ i of min over b ≥ i of the weighted mean of scores[a : b + 1]
    """
    index = xp.arange(len(scores))
    is_upper_triangle = index[None] >= index[:, None]
    weights = xp.where(is_upper_triangle, weight[None], 0)
    mean = (weights * scores[None]).cumsum(1) / xp.where(is_upper_triangle, weights.cumsum(1), 1)
    min_mean = lax.cummin(mean, axis=1, reverse=True)
    return xp.where(is_upper_triangle, min_mean, -xp.inf).max(0)


def get_monotone_bins(
    grid: Grid, signs: np.ndarray
) -> tuple[Int[Array, "monotone bins"], Bool[Array, "monotone bins"]]:
    """The constrained bin indices of each monotone column, and a mask that excludes padding.

    The indices are padded at the end with the sentinel bin, whose score is always 0.
    """
    first = xp.asarray(grid.bins.first)[np.flatnonzero(signs)][:, None]
    index = xp.arange(BINS_PER_COLUMN - 1, dtype=xp.int32)[None]
    # A boolean column is nominal, with the bins False, True and missing.
    is_boolean = grid.is_nominal[np.flatnonzero(signs)][:, None]
    is_value_bin = at(grid.get_numeric_bin_mask())[first + index].get(mode="clip")
    is_used = xp.where(is_boolean, index < 2, is_value_bin)
    return xp.where(is_used, first + index, grid.bin_count - 1), is_used


def project_monotone_terms(
    grid: Grid,
    design: Design,
    point: Iterate,
    is_free: Bool[Array, " columns"],
    hessian: Float[Array, "bins 1"],
    signs: np.ndarray,
    tolerance: Array,
) -> tuple[Iterate, Bool[Array, " columns"]]:
    """Project the terms that violate their constraint, and freeze them.

    A term is projected if Σ weight · change² ≥ `tolerance` · Σ weight · score² over its bins. In
    later rounds, the free terms fit the residual that the projection leaves.
    """
    (bins, is_used), monotone = get_monotone_bins(grid, signs), np.flatnonzero(signs)
    sign = signs[monotone].astype(hessian.dtype)[:, None]
    scores = sign * design.compute_bin_scores(point.terms)[bins, 0]
    weight = xp.where(is_used, hessian[bins, 0] + 1e-2, 1e-9)
    change = lax.map(lambda column: fit_isotonic_regression(*column), (scores, weight)) - scores
    is_frozen = (weight * change**2).sum(1) >= tolerance * (weight * scores**2).sum(1)
    zeros = jax.tree.map(xp.zeros_like, point.terms)
    change = xp.where(is_frozen[:, None] & is_used, sign * change, 0)
    update = zeros._replace(bin=at(zeros.bin)[bins, 0].set(change))
    terms = jax.tree.map(xp.add, point.terms, update)
    point = Iterate(terms, point.bias, point.logits + design.compute_logits(update))
    return point, at(is_free)[monotone].set(is_free[monotone] & ~is_frozen)
