"""Maximum a posteriori coefficients of all terms, by preconditioned conjugate gradients.

The objective is the loss (`losses`) plus ½ Σ prior precision · coefficient². The preconditioner
is a block-diagonal approximation of its Hessian. It has one block per numeric column and logit, and
is diagonal for the coefficients of nominal columns and of interactions.

`terms` defines the `einsum` subscripts.
"""

from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from jaxnb.backend.arrays import AnyArray, divide_safely
from jaxnb.backend.contraction import einsum
from jaxnb.backend.linalg import solve_positive_definite
from jaxnb.backend.namespace import lax, map_broadcasting, xp
from jaxnb.learners.additive.losses import Loss
from jaxnb.learners.additive.terms import Coefficients, Design

N_STEPS, N_LINE_SEARCH_STEPS = 5, 3
# On a long table, the steps end once one gains less than MIN_GAIN_PER_ROW nats per row.
# A shorter table takes all steps, so that rounding cannot change their number.
MIN_GAIN_PER_ROW, MIN_ROWS_TO_STOP_EARLY = 2e-6, 100_000
MAX_LOGIT_STEP = 10.0  # The largest change in any row's logit in one step.


class Iterate(NamedTuple):
    """The current coefficients and bias, and the training rows' logits under them."""

    terms: Coefficients
    bias: Float[Array, " logits"]
    logits: Float[Array, "rows logits"]


class LaplaceApproximation(NamedTuple):
    """The Laplace approximation of each term's posterior, with the other terms held fixed."""

    prior_precision: Coefficients
    hessian: Float[Array, "bins logits"]
    interaction_hessian: Float[Array, "pairs contrasts contrasts logits"]
    # The basis functions are centered, because the bias absorbs their means.
    centered_basis: Float[AnyArray, "numeric logits column_bins bases"]
    # The posterior covariance Σ of the basis coefficients.
    covariance: Float[Array, "numeric logits bases bases"]

    @property
    def shrinkage(self) -> Float[Array, "bins logits"]:
        """The fraction of a bin's residual that the bin's coefficient does not absorb."""
        return self.prior_precision.bin / (self.hessian + self.prior_precision.bin)

    def compute_basis_variance(self) -> Float[Array, "numeric column_bins logits"]:
        """The posterior variance φᵀ Σ φ of the basis functions' sum in each bin."""
        product = einsum("jkcd,jkde->jkce", self.centered_basis, self.covariance)
        return (product * self.centered_basis).sum(3).swapaxes(1, 2)

    def compute_newton_step(self, design: Design, negative_gradient: Coefficients) -> Coefficients:
        """Solve each term's Newton system for the right-hand side g = `negative_gradient`.

        For one numeric column and logit, let Φ be the basis functions, H the diagonal matrix of the
        bins' Hessians, and Λ_β and Λ_θ the prior precisions of the bin and basis coefficients:

            [H + Λ_β   H Φ         ] [Δβ]   [g_β]
            [Φᵀ H      Φᵀ H Φ + Λ_θ] [Δθ] = [g_θ]

        Eliminating Δβ gives the Schur complement Σ⁻¹, whose inverse is `covariance`:

            Σ⁻¹ = Φᵀ H Λ_β (H + Λ_β)⁻¹ Φ + Λ_θ
            Δθ = Σ (g_θ - Φᵀ H (H + Λ_β)⁻¹ g_β)
            Δβ = (H + Λ_β)⁻¹ (g_β - H Φ Δθ)

        Σ⁻¹ and Δβ use `centered_basis` for Φ. A nominal or interaction coefficient with Hessian h
        and prior precision λ has the step g / (h + λ).
        """
        absorbed = design.slice_numeric_bins((1 - self.shrinkage) * negative_gradient.bin)
        reduced_gradient = negative_gradient.basis - einsum(
            "jcd,jck->jdk", design.bases.smooth, absorbed
        )
        basis_step = einsum("jkde,jek->jdk", self.covariance, reduced_gradient)
        score_step = einsum("jkcd,jdk->jck", self.centered_basis, basis_step)
        explained = design.slice_numeric_bins(self.hessian) * score_step
        remainder = design.add_to_numeric_bins(negative_gradient.bin, -explained)
        return Coefficients(
            remainder / (self.hessian + self.prior_precision.bin),
            basis_step,
            negative_gradient.interaction
            / (self.interaction_hessian + self.prior_precision.interaction),
        )


def build_laplace_approximation(
    design: Design, prior_precision: Coefficients, hessian: Array, interaction_hessian: Array
) -> LaplaceApproximation:
    """Invert each numeric column's Hessian for its basis coefficients.

    Eliminating the coefficient of a bin with Hessian h and prior precision λ leaves that bin with
    the weight h · λ / (h + λ).
    """
    weight = design.slice_numeric_bins(
        hessian * prior_precision.bin / (hessian + prior_precision.bin)
    )
    basis, weight = design.bases.smooth, weight.swapaxes(1, 2)[..., None]
    mean = divide_safely((weight * basis[:, None]).sum(2), weight.sum(2))
    centered = basis[:, None] - mean[:, :, None]
    identity = xp.eye(basis.shape[2], dtype=basis.dtype)
    system = einsum("jkcd,jkce->jkde", weight * centered, centered)
    # The relative jitter keeps `system` positive definite in float32 when basis functions are
    # collinear.
    system += identity[None, None] * (prior_precision.basis[:, None] + 1e-5 * system)
    covariance = system
    if len(basis):
        covariance = map_broadcasting(
            lambda matrix: solve_positive_definite(matrix, identity), lax.collapse(system, 0, 2)
        )
    return LaplaceApproximation(
        prior_precision, hessian, interaction_hessian, centered, covariance.reshape(system.shape)
    )


class SearchState(NamedTuple):
    """The search direction of one step, and the values from which the next one is computed."""

    direction: Coefficients
    preconditioned_gradient: Coefficients
    # The inner product of the negative gradient and `preconditioned_gradient`.
    squared_gradient_norm: Array


class SolverState(NamedTuple):
    point: Iterate
    search: SearchState
    remaining_steps: Array


def compute_inner_product(a: Coefficients, b: Coefficients) -> Array:
    return xp.concatenate([(x * y).ravel() for x, y in zip(a, b, strict=True)]).sum()


def compute_negative_gradient(
    design: Design, row_residual: Float[Array, "rows logits"], prior_gradient: Coefficients
) -> Coefficients:
    """g = Xᵀ · `row_residual` - `prior_gradient`, where X is the design matrix."""
    per_bin = design.columns.sum_by_bin(row_residual)
    per_basis = einsum("jcd,jck->jdk", design.bases.smooth, design.slice_numeric_bins(per_bin))
    sums = Coefficients(per_bin, per_basis, design.sum_by_interaction(row_residual, power=1))
    return Coefficients(*map(xp.subtract, sums, prior_gradient))


def compute_search_direction(
    negative_gradient: Coefficients, preconditioned_gradient: Coefficients, previous: SearchState
) -> SearchState:
    """The Polak-Ribière direction d, for g = `negative_gradient` and z = `preconditioned_gradient`.

    With the subscript 0 for the `previous` step:

        beta = max((g · z - g · z₀) / (g₀ · z₀), 0)
        d = z + beta · d₀
    """
    squared_norm = compute_inner_product(negative_gradient, preconditioned_gradient)
    previous_product = compute_inner_product(negative_gradient, previous.preconditioned_gradient)
    polak_ribiere_beta = xp.maximum(
        divide_safely(squared_norm - previous_product, previous.squared_gradient_norm), 0
    )
    direction = jax.tree.map(
        lambda new, old: new + polak_ribiere_beta * old, preconditioned_gradient, previous.direction
    )
    return SearchState(direction, preconditioned_gradient, squared_norm)


def run_conjugate_gradients(
    loss: Loss,
    design: Design,
    posterior: LaplaceApproximation,
    is_free: Bool[Array, " bins"],
    start: Iterate,
) -> Iterate:
    """Take up to N_STEPS steps of nonlinear conjugate gradients (Polak-Ribière, clipped at 0).

    Only the bins in `is_free`, their basis functions, the interactions and the bias are updated.
    """
    precision, free_bins = posterior.prior_precision, is_free[:, None].astype(start.bias.dtype)
    free_basis = design.slice_numeric_bins(free_bins)[:, :1]
    n_rows = (loss.weight > 0).sum(dtype=free_bins.dtype)

    def take_step(state: SolverState) -> SolverState:
        """Update coefficients += step_size · direction, and bias += step_size · bias_step."""
        point, search, remaining_steps = state
        row_residual, hessian = loss.compute_derivatives(point.logits)
        # The bias gets a separate Newton step. Otherwise every term would fit the mean residual.
        total_hessian = hessian.sum(0, keepdims=True) + 1e-3
        bias_step = row_residual.sum(0, keepdims=True) / total_hessian
        row_residual -= hessian * bias_step

        prior_gradient = jax.tree.map(xp.multiply, precision, point.terms)
        negative_gradient = compute_negative_gradient(design, row_residual, prior_gradient)
        newton_step = posterior.compute_newton_step(design, negative_gradient)
        preconditioned_gradient = newton_step._replace(
            bin=free_bins * newton_step.bin, basis=free_basis * newton_step.basis
        )
        search = compute_search_direction(negative_gradient, preconditioned_gradient, search)
        direction = search.direction

        # The bias step also cancels the Hessian-weighted mean of the terms' change in the logits.
        logit_change = design.compute_logits(direction)
        mean_change = (hessian * logit_change).sum(0, keepdims=True) / total_hessian
        bias_step = bias_step.clip(-1, 1) - mean_change
        logit_change += bias_step
        scaled_direction = jax.tree.map(xp.multiply, precision, direction)
        prior_curvature = compute_inner_product(scaled_direction, direction)
        prior_slope = compute_inner_product(prior_gradient, direction)
        step_size = run_line_search(loss, point.logits, logit_change, prior_slope, prior_curvature)
        update = Iterate(direction, bias_step[0], logit_change)
        point = jax.tree.map(lambda old, new: old + step_size * new, point, update)

        gain = step_size * compute_inner_product(negative_gradient, direction) / 2
        dispersion = (row_residual**2).sum() / total_hessian.sum()
        is_negligible = xp.abs(gain) < MIN_GAIN_PER_ROW * n_rows * dispersion
        has_converged = is_negligible & (n_rows >= MIN_ROWS_TO_STOP_EARLY)
        return SolverState(point, search, xp.where(has_converged, 0, remaining_steps - 1))

    zeros = jax.tree.map(xp.zeros_like, start.terms)
    search = SearchState(zeros, zeros, xp.zeros((), free_bins.dtype))
    initial = SolverState(start, search, xp.int32(N_STEPS))
    return lax.while_loop(lambda state: state.remaining_steps > 0, take_step, initial).point


def run_line_search(
    loss: Loss, logits: Array, logit_change: Array, prior_slope: Array, prior_curvature: Array
) -> Array:
    """The step size along `logit_change`, by Newton's method safeguarded by bisection.

    `prior_slope` and `prior_curvature` are the penalty's derivatives along the same direction.
    """

    def refine_step_size(_: Array, state: Array) -> Array:
        step_size, low, high = state
        trial_logits = logits + step_size * logit_change
        descent, hessian = loss.compute_directional_derivatives(trial_logits, logit_change)
        descent -= prior_slope + step_size * prior_curvature
        low, high = xp.where(descent > 0, step_size, low), xp.where(descent > 0, high, step_size)
        newton = step_size + divide_safely(descent, hessian + prior_curvature)
        is_inside = (newton >= low) & (newton <= high)
        return xp.stack([xp.where(is_inside, newton, (low + high) / 2), low, high])

    max_change = xp.where(loss.weight > 0, xp.abs(logit_change), 0).max()
    max_step_size = MAX_LOGIT_STEP / xp.maximum(max_change, 1)
    initial = xp.stack([0 * max_step_size, 0 * max_step_size, max_step_size])
    return lax.fori_loop(0, N_LINE_SEARCH_STEPS, refine_step_size, initial)[0]
