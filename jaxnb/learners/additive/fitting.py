"""Fit one additive member by empirical Bayes. `learner` has an overview of the algorithm.

Each round takes conjugate gradient steps on the coefficients, and then updates their prior
variances. Some rounds first search for interactions or project the monotone terms.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, segment_sum
from jaxnb.backend.indexing import at, gather_rows
from jaxnb.backend.namespace import lax, xp
from jaxnb.backend.one_hot import OneHotMatrix
from jaxnb.learners.additive.bases import N_CONTRASTS, Bases
from jaxnb.learners.additive.bayes_factors import (
    compute_main_effect_bayes_factor,
    compute_signal_probability,
)
from jaxnb.learners.additive.dispersion import (
    Clusters,
    Dispersion,
    build_clusters,
    compute_design_effects,
    estimate_dispersion,
)
from jaxnb.learners.additive.grid import Grid
from jaxnb.learners.additive.interactions import add_interactions
from jaxnb.learners.additive.losses import Loss
from jaxnb.learners.additive.monotone import project_monotone_terms
from jaxnb.learners.additive.priors import (
    PriorGroups,
    Variances,
    compute_degrees_of_freedom,
    make_default_variances,
    update_variances,
)
from jaxnb.learners.additive.solver import (
    Iterate,
    LaplaceApproximation,
    build_laplace_approximation,
    run_conjugate_gradients,
)
from jaxnb.learners.additive.tabulation import (
    AdditiveMember,
    Estimate,
    PosteriorVariance,
    tabulate_terms,
)
from jaxnb.learners.additive.terms import Coefficients, Design

# The number of rounds before the first interaction search, and after each search.
FIRST_ROUNDS, ROUNDS_PER_SEARCH = 3, 2
# A monotone term is projected before the last round if the sum of squares of the change is at least
# this fraction of the term's sum of squares.
MAX_MONOTONE_VIOLATION = 0.25
MIN_NOISE_FRACTION = 1e-3  # Keeps the Bayes factor of a noise-free target finite.


class Problem(NamedTuple):
    """The inputs of a fit, which no round changes."""

    grid: Grid
    design: Design  # The initial design, with all interaction slots unused.
    loss: Loss
    clusters: Clusters | None
    columns: Bool[Array, " columns"]  # A mask of the columns that the member may use.
    signs: np.ndarray  # +1 or -1 for a monotone column, and otherwise 0.
    n_searches: int
    listed_pairs: tuple[tuple[int, int], ...]  # If not empty, the only interaction candidates.
    row_count: Float[Array, "bins 1"]  # The number of in-bag rows in each bin.

    @property
    def n_rounds(self) -> int:
        return FIRST_ROUNDS + ROUNDS_PER_SEARCH * max(self.n_searches, 1)

    def get_loss(self, state: "State") -> Loss:
        """The loss with the noise precision that was estimated at the logits of `state`."""
        return replace(self.loss, precision=state.residuals.precision)

    def sum_by_bin(self, *per_row: Array) -> list[Array]:
        """The histograms of several [rows, logits] arrays, in one pass."""
        sums = self.design.columns.sum_by_bin(xp.concatenate(per_row, 1))
        return xp.split(sums, len(per_row), axis=1)


class Residuals(NamedTuple):
    residual: Float[Array, "rows logits"]
    hessian: Float[Array, "rows logits"]
    bin_hessian: Float[Array, "bins logits"]
    dispersion: Dispersion
    precision: Float[Array, "rows 1"] | None  # The `Loss.precision` that the other fields include.


class BinStatistics(NamedTuple):
    """Sums by bin for the degrees of freedom, corrected by each bin's design effect."""

    squared_residuals: Float[Array, "bins logits"]  # Σ residual², times the design effect.
    effective_row_count: Float[Array, "bins #logits"]  # The row count over the design effect.


class State(NamedTuple):
    point: Iterate
    residuals: Residuals
    pairs: Int[Array, "pairs 2"]
    n_pairs: Int[Array, ""]
    variances: Variances  # The prior variances.
    # The log Bayes factor for any effect, against the intercept-only model.
    log_bayes_factor: Float[Array, ""]
    is_free: Bool[Array, " columns"]  # False for an unused column or a frozen monotone term.
    posterior_variance: PosteriorVariance


class Fit(NamedTuple):
    """The state of the training rows after the last round, which determines each term's gain."""

    loss: Loss
    logits: Float[Array, "rows logits"]
    hessian: Float[Array, "rows logits"]
    bin_hessian: Float[Array, "bins logits"]
    column_dispersion: Float[AnyArray, " columns"]


def fit_additive_member(
    grid: Grid,
    bins: Int[Array, "columns rows"],
    loss: Loss,
    group: Int[AnyArray, " rows"] | None,
    class_fractions: Float[Array, " classes"],
    columns: Bool[Array, " columns"],
    signs: np.ndarray,
    capacity: int,
    n_searches: int,
    listed_pairs: tuple[tuple[int, int], ...],
) -> tuple[AdditiveMember, Fit]:
    """Run all rounds, and tabulate the result.

    `signs` is +1 or -1 for a monotone column and otherwise 0. `capacity` is the maximum number of
    interactions, and `group` is None if the rows are independent.
    """
    interaction_bins = gather_rows(grid.interaction_bins.astype(xp.uint8), bins)
    no_pairs = xp.zeros((capacity, 2), xp.int32), xp.int32(0)
    design = Design(
        cast(Bases, grid.bases), OneHotMatrix(bins, grid.bin_count), interaction_bins, *no_pairs
    )
    is_in_bag = (loss.weight > 0).astype(loss.weight.dtype)
    clusters = None if group is None else build_clusters(group, interaction_bins, is_in_bag)
    row_count = at(design.columns.sum_by_bin(is_in_bag))[-1].set(0)
    problem = Problem(
        grid, design, loss, clusters, columns, signs, n_searches, listed_pairs, row_count
    )
    initial = initialize_state(problem, loss.fit_null_bias(class_fractions))
    final = lax.fori_loop(0, problem.n_rounds, partial(run_round, problem), initial)

    # Even estimated priors overfit a small dataset, so the fit is averaged with the intercept-only
    # model by their posterior probabilities.
    shrinkage = compute_signal_probability(final.log_bayes_factor)
    terms = jax.tree.map(lambda coefficients: shrinkage * coefficients, final.point.terms)
    bias = initial.point.bias + shrinkage * (final.point.bias - initial.point.bias)
    estimate = Estimate(terms, bias, scale_variance(problem, final))
    design = replace(design, pairs=final.pairs, n_pairs=final.n_pairs)
    member = tabulate_terms(
        grid, design, estimate, row_count, is_in_bag, class_fractions, columns, signs
    )
    logits = initial.point.logits + shrinkage * (final.point.logits - initial.point.logits)
    _, hessian, bin_hessian, dispersion, _ = final.residuals
    return member, Fit(problem.get_loss(final), logits, hessian, bin_hessian, dispersion.per_column)


def initialize_state(problem: Problem, bias: Float[Array, " logits"]) -> State:
    """The state of the intercept-only model."""
    design, n_columns, dtype = problem.design, len(problem.columns), bias.dtype
    logits = xp.broadcast_to(bias, problem.loss.target.shape)
    zeros = Coefficients(
        xp.zeros((len(problem.row_count), len(bias)), dtype),
        xp.zeros((*design.bases.smooth.shape[::2], len(bias)), dtype),
        xp.zeros((len(design.pairs), N_CONTRASTS, N_CONTRASTS, len(bias)), dtype),
    )
    loss = problem.loss.fit_precision(logits)
    residual, hessian = loss.compute_derivatives(logits)
    dispersion = estimate_dispersion(problem.clusters, residual, hessian, n_columns)
    return State(
        Iterate(zeros, bias, logits),
        Residuals(residual, hessian, problem.sum_by_bin(hessian)[0], dispersion, loss.precision),
        design.pairs,
        design.n_pairs,
        make_default_variances(n_columns, len(design.pairs), dtype),
        compute_main_effect_evidence(problem),
        problem.columns,
        PosteriorVariance(zeros.bin, zeros.interaction),
    )


def compute_main_effect_evidence(
    problem: Problem, main_effects: tuple[Array, Array] | None = None
) -> Float[Array, ""]:
    """The log Bayes factor that any column has an effect.

    The intercept-only model's noise variance includes the effects, which hides even exact ones in
    a small table. With the logits and leverages of fitted `main_effects`, their estimated
    held-out error replaces it, if that is smaller.
    """
    (loss, bias), n_columns = problem.loss.make_null_test(), len(problem.columns)
    residual, hessian = loss.compute_derivatives(xp.broadcast_to(bias, loss.target.shape))
    dispersion = estimate_dispersion(problem.clusters, residual, hessian, n_columns)
    if main_effects is not None:
        logits, row_leverage = main_effects
        # Generalized cross-validation: the training error over (1 - mean leverage)².
        design_effect = dispersion.per_column.max() / dispersion.independent
        leverage = design_effect * (hessian * row_leverage).sum() / hessian.sum()
        error = (loss.compute_derivatives(logits)[0] ** 2).sum()
        null_error = (residual**2).sum() * xp.maximum(1 - leverage, 0) ** 2
        noise_fraction = xp.clip(divide_safely(error, null_error, 1), MIN_NOISE_FRACTION, 1)
        residual, hessian = residual / noise_fraction, hessian / noise_fraction
    bin_residual, bin_hessian = problem.sum_by_bin(residual, hessian)
    bin_residual /= xp.sqrt(dispersion.per_column)[problem.grid.bin_columns][:, None]
    return compute_main_effect_bayes_factor(
        problem.design,
        at(xp.concatenate([bin_residual, bin_hessian], 1))[-1].set(0),
        loss.identifiable_fraction,
        problem.grid.bin_columns,
        problem.grid.bins.numeric,
        problem.columns,
    )


def compute_leverage(
    design: Design, state: State, hessian: Array, is_free_bin: Bool[Array, " bins"]
) -> Float[Array, "rows logits"]:
    """Approximate each row's leverage in the main effects by 1 - exp(-Σ_j leverage in term j).

    The terms overlap, so the sum can exceed 1. `hessian` is that of the posterior in `state`.
    """
    variance = xp.where(is_free_bin[:, None], state.posterior_variance.bin_score, 0)
    zeros = jax.tree.map(xp.zeros_like, state.point.terms)
    row_variance = design.compute_logits(zeros._replace(bin=variance))
    return 1 - xp.exp(-hessian * row_variance)


def run_round(problem: Problem, iteration: Array, state: State) -> State:
    """Run round `iteration` (from 0) of `problem.n_rounds`.

    Every round takes conjugate gradient steps, and then updates the prior variances. Some rounds
    first search for interactions or project monotone terms. With the default of two searches:

        iteration             0   1   2   3       4       5       6
        interaction search    -   -   -   yes     -       yes     -
        monotone projection   -   -   -   large   large   large   all

    If the noise variance is unknown, iteration 2 also repeats the test for any effect.

    "large" projects the terms whose violation is at least MAX_MONOTONE_VIOLATION. Without searches,
    there are five rounds.
    """
    if len(state.pairs):
        is_due = (iteration >= FIRST_ROUNDS) & ((iteration - FIRST_ROUNDS) % ROUNDS_PER_SEARCH == 0)
        state = lax.cond(is_due, partial(search_interactions, problem), lambda state: state, state)
    design = replace(problem.design, pairs=state.pairs, n_pairs=state.n_pairs)
    point, is_free, (_, hessian, bin_hessian, *_) = state.point, state.is_free, state.residuals
    if problem.signs.any():
        point, is_free = apply_monotone_constraints(problem, design, iteration, state)

    groups = PriorGroups.from_grid(problem.grid, design.bases.smooth.shape[2])
    interaction_hessian = design.sum_by_interaction(hessian, power=2)
    posterior = build_laplace_approximation(
        design, groups.compute_precision(state.variances), bin_hessian, interaction_hessian
    )
    is_free_bin = at(is_free[problem.grid.bin_columns])[-1].set(False)
    point = run_conjugate_gradients(problem.get_loss(state), design, posterior, is_free_bin, point)

    residuals, bin_statistics = compute_residual_statistics(problem, point.logits)
    degrees_of_freedom = compute_identifiable_degrees_of_freedom(
        problem, design, posterior, residuals, bin_statistics, is_free_bin
    )
    total_hessian = residuals.hessian.sum(0, keepdims=True)
    state = state._replace(
        point=point,
        residuals=residuals,
        variances=update_variances(state.variances, groups, point.terms, degrees_of_freedom),
        is_free=is_free,
        posterior_variance=compute_posterior_variance(design, posterior, total_hessian),
    )
    if residuals.precision is None:  # The noise variance is known.
        return state
    log_bayes_factor = lax.cond(
        iteration == FIRST_ROUNDS - 1,
        lambda: compute_main_effect_evidence(
            problem, (point.logits, compute_leverage(design, state, hessian, is_free_bin))
        ),
        lambda: state.log_bayes_factor,
    )
    return state._replace(log_bayes_factor=log_bayes_factor)


def apply_monotone_constraints(
    problem: Problem, design: Design, iteration: Array, state: State
) -> tuple[Iterate, Bool[Array, " columns"]]:
    """Project and freeze the monotone terms whose violation reaches this round's tolerance.

    The tolerance is infinite in the first rounds, so no term is projected, and 0 in the last round,
    so every monotone term is projected.
    """
    phases = [iteration < FIRST_ROUNDS, iteration < problem.n_rounds - 1]
    tolerance = xp.select(phases, [xp.inf, MAX_MONOTONE_VIOLATION], default=0)
    bin_hessian = state.residuals.bin_hessian
    return project_monotone_terms(
        problem.grid, design, state.point, state.is_free, bin_hessian, problem.signs, tolerance
    )


def search_interactions(problem: Problem, state: State) -> State:
    design = replace(problem.design, pairs=state.pairs, n_pairs=state.n_pairs)
    residual, hessian, bin_hessian, dispersion, _ = state.residuals
    bin_importance = (bin_hessian * design.compute_bin_scores(state.point.terms) ** 2).sum(1)
    importance = segment_sum(bin_importance, problem.grid.bin_columns, len(problem.columns))
    variance = problem.loss.estimate_residual_variance(residual, hessian, dispersion.independent)
    # An importance of -1 excludes the unused and the monotone columns from all interactions.
    design, variances, log_bayes_factor = add_interactions(
        design,
        state.variances,
        xp.concatenate([residual, variance], 1),
        dispersion,
        problem.loss.identifiable_fraction,
        importance=xp.where(problem.columns & (problem.signs == 0), importance, -1),
        max_new=-(-len(design.pairs) // problem.n_searches),  # ceil(capacity / n_searches)
        listed_pairs=problem.listed_pairs,
    )
    return state._replace(
        pairs=design.pairs,
        n_pairs=design.n_pairs,
        variances=variances,
        log_bayes_factor=xp.logaddexp(state.log_bayes_factor, log_bayes_factor),
    )


def compute_residual_statistics(
    problem: Problem, logits: Float[Array, "rows logits"]
) -> tuple[Residuals, BinStatistics]:
    """The residuals at `logits`, and their sums by bin, from a single histogram pass."""
    loss = problem.loss.fit_precision(logits)
    clusters, row_count = problem.clusters, problem.row_count
    residual, hessian = loss.compute_derivatives(logits)
    dispersion = estimate_dispersion(clusters, residual, hessian, len(problem.columns))
    if clusters is None:
        bin_hessian, squares = problem.sum_by_bin(hessian, residual**2)
    else:
        bin_hessian, squares, sibling_squares = problem.sum_by_bin(
            hessian, residual**2, clusters.sibling_count * residual**2
        )
        effects = compute_design_effects(
            dispersion, squares, sibling_squares, problem.grid.bin_columns
        )
        squares, row_count = squares * effects, row_count / effects
    residuals = Residuals(residual, hessian, bin_hessian, dispersion, loss.precision)
    return residuals, BinStatistics(squares, row_count)


def compute_identifiable_degrees_of_freedom(
    problem: Problem,
    design: Design,
    posterior: LaplaceApproximation,
    residuals: Residuals,
    bin_statistics: BinStatistics,
    is_free_bin: Bool[Array, " bins"],
) -> Coefficients:
    """`compute_degrees_of_freedom` times `Loss.identifiable_fraction`; 0 outside `is_free_bin`."""
    unscaled = compute_degrees_of_freedom(
        design,
        posterior,
        bin_statistics.squared_residuals,
        residuals.bin_hessian,
        bin_statistics.effective_row_count,
        expand_dispersion(problem, residuals.dispersion, design.pairs),
    )
    fraction = problem.loss.identifiable_fraction
    bin_fraction = xp.where(is_free_bin, fraction, 0).astype(unscaled.bin.dtype)[:, None]
    return Coefficients(
        bin_fraction * unscaled.bin,
        design.slice_numeric_bins(bin_fraction)[:, :1] * unscaled.basis,
        fraction * unscaled.interaction,
    )


def expand_dispersion(problem: Problem, dispersion: Dispersion, pairs: Array) -> Coefficients:
    """Each term's dispersion, in shapes that broadcast against its coefficients."""
    per_column = xp.asarray(dispersion.per_column)
    return Coefficients(
        per_column[problem.grid.bin_columns][:, None],
        per_column[problem.grid.bins.numeric][:, None, None],
        xp.asarray(dispersion.compute_interaction_dispersion(pairs))[:, None, None, None],
    )


def scale_variance(problem: Problem, state: State) -> PosteriorVariance:
    """Apply the sandwich correction for unequal weights and groups to the posterior variance.

    The correction uses the expected squared residual, weight · Hessian. The observed squared
    residual is biased low by the fit, especially in rows of large weight.
    """
    hessian, observed = state.residuals.hessian, state.residuals.dispersion
    squares = problem.loss.weight * hessian / hessian.sum()
    sibling_count = 0.0 if problem.clusters is None else problem.clusters.sibling_count
    expected = observed._replace(
        independent=squares.sum(),
        clustered=observed.residual_correlation * (sibling_count * squares).sum(),
    )
    factors = expand_dispersion(problem, expected, state.pairs)
    bin_score, interaction = state.posterior_variance
    return PosteriorVariance(factors.bin * bin_score, factors.interaction * interaction)


def compute_posterior_variance(
    design: Design, posterior: LaplaceApproximation, total_hessian: Array
) -> PosteriorVariance:
    """The variance of each centered bin score and of each interaction coefficient.

    With the Hessian h, the prior precision λ and H = `total_hessian`:

        bin score:    max(1 - h / H, 0) / (h + λ) + (λ / (h + λ))² · max(φᵀ Σ φ, 0)
        interaction:  1 / (h + λ)

    The factor 1 - h / H accounts for centering. φᵀ Σ φ is the posterior variance of the basis
    functions' sum in the bin, which is 0 for a nominal column.
    """
    hessian, precision = posterior.hessian, posterior.prior_precision
    bin_variance = xp.maximum(1 - divide_safely(hessian, total_hessian), 0) / (
        hessian + precision.bin
    )
    basis_variance = (
        design.slice_numeric_bins(posterior.shrinkage) ** 2 * posterior.compute_basis_variance()
    )
    return PosteriorVariance(
        design.add_to_numeric_bins(bin_variance, xp.maximum(basis_variance, 0)),
        1 / (posterior.interaction_hessian + precision.interaction),
    )
