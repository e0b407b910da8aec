"""Convert fitted coefficients to the lookup tables that an additive member stores."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, get_namespace, segment_sum
from jaxnb.backend.indexing import at
from jaxnb.backend.namespace import lax, map_broadcasting, xp
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.monotone import get_monotone_bins
from jaxnb.learners.additive.terms import Coefficients, Design


class TermTable(NamedTuple):
    """The lookup tables of several terms."""

    scores: Float[AnyArray, "*bins logits"]
    error: Float[AnyArray, "*bins logits"]  # Standard errors, with the other terms fixed.
    rows: Float[AnyArray, "*bins"]  # Training row counts; see `purification`.


class AdditiveMember(NamedTuple):
    """A fitted additive model. Two classes have one logit, which is that of the second class."""

    prior: Float[AnyArray, " classes"]
    bias: Float[AnyArray, " logits"]
    # The main effects, indexed by the grid's bins.
    columns: TermTable
    pairs: Int[AnyArray, "pairs 2"]  # Each interaction's columns; (0, 0) for padding.
    # The interaction tables, indexed by [pair, interaction bin, interaction bin].
    interactions: TermTable


class PosteriorVariance(NamedTuple):
    """The posterior variances from which the standard errors are computed."""

    # The variance of a bin's whole centered score: its coefficient plus the basis functions.
    bin_score: Float[Array, "bins logits"]
    # The variance of each interaction coefficient.
    interaction: Float[Array, "pairs contrasts contrasts logits"]


class Estimate(NamedTuple):
    """The fitted coefficients and their posterior variances."""

    terms: Coefficients
    bias: Float[Array, " logits"]
    variance: PosteriorVariance


def tabulate_terms(
    grid: Grid,
    design: Design,
    estimate: Estimate,
    row_count: Float[Array, "bins 1"],
    is_in_bag: Float[Array, "rows 1"],
    class_fractions: Float[Array, " classes"],
    columns: Bool[Array, " columns"],
    signs: np.ndarray,
) -> AdditiveMember:
    """Evaluate each term's scores and standard errors in all of its bins.

    Each column's scores are centered by `row_count`, the number of in-bag rows in each bin.
    `purify_member` later centers them again by the sample weights of all training rows, and sets
    the stored row counts.
    """
    terms, bias, variance = estimate
    n_logits, dtype, capacity = len(bias), bias.dtype, len(design.pairs)
    column = grid.bin_columns
    scores = design.compute_bin_scores(terms)
    is_valid_bin = grid.get_numeric_bin_mask()
    if signs.any():  # Restore monotonicity, which rounding errors may have violated.
        monotone_bins, is_used = get_monotone_bins(grid, signs)
        is_valid_bin = at(is_valid_bin)[monotone_bins].set(is_used)
        sign = signs[signs != 0].astype(dtype)[:, None]
        scores = at(scores)[monotone_bins, 0].set(
            sign * lax.cummax(sign * scores[monotone_bins, 0], axis=1)
        )
    # Each term is centered, so that the score 0 of an unseen value equals the mean score.
    mean = divide_safely(segment_sum(row_count * scores, column, len(columns)), is_in_bag.sum())
    is_known = ((row_count[:, 0] > 0) | is_valid_bin) & columns[column]
    scores, error = (
        xp.where(is_known[:, None], values, 0)
        for values in (scores - mean[column], xp.sqrt(variance.bin_score))
    )
    column_table = TermTable(scores, error, row_count[:, 0])

    def tabulate_interaction(pair: Array, coefficients: Array, pair_variance: Array) -> TermTable:
        bin_variance = design.compute_interaction_scores(pair, pair_variance, power=2)
        # The variances get a rank-one approximation, because the exact table would reveal the joint
        # row counts.
        outer = bin_variance.sum(-2, keepdims=True) * bin_variance.sum(-3, keepdims=True)
        error = xp.sqrt(divide_safely(outer, bin_variance.sum((-3, -2), keepdims=True)))
        return TermTable(
            design.compute_interaction_scores(pair, coefficients),
            error,
            xp.zeros_like(error[..., 0]),
        )

    empty = xp.zeros((0, N_INTERACTION_BINS, N_INTERACTION_BINS, n_logits), dtype)
    operands = design.pairs, terms.interaction, variance.interaction
    interactions = (
        map_broadcasting(tabulate_interaction, *operands)
        if capacity
        else TermTable(empty, empty, empty[..., 0])
    )
    return AdditiveMember(
        class_fractions, bias + mean.sum(0), column_table, design.pairs, interactions
    )


def rescale_member(member: AdditiveMember, intercept: Array, slope: Array) -> AdditiveMember:
    """Return the member whose logit is `intercept` + `slope` · the logit of `member`."""
    columns, interactions = (
        table._replace(scores=slope * table.scores, error=slope * table.error)
        for table in (member.columns, member.interactions)
    )
    bias = intercept + slope * member.bias
    return member._replace(bias=bias, columns=columns, interactions=interactions)


def expand_logits(
    logits: Float[AnyArray, "*shape logits"], n_outputs: int
) -> Float[AnyArray, "*shape outputs"]:
    """Prepend a logit of 0 for the first of two classes."""
    if logits.shape[-1] == n_outputs:
        return logits
    xp = get_namespace(logits)
    return xp.concatenate([xp.zeros_like(logits), logits], -1)
