"""Calibration and stacking: multinomial logistic regression on the families' log posteriors.

With P_f the pooled posterior of family f, the calibrated posterior is the softmax of

    logit[k] = bias[k] + Σ_f Σ_b weight[f, b] · φ_b(log P_f(k)) + Σ_j confusion[k, j] · m[j]

The basis functions φ_b (`compute_basis`) are increasing and the weights are non-negative, so the
second term is monotone in each P_f(k). The last term, in which m is the result of
`compute_consensus`, corrects systematic confusion between classes. It is fitted only for 3 to
`MAX_CONFUSION_CLASSES` classes.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import compute_clipped_log, divide_safely
from jaxnb.backend.contraction import einsum
from jaxnb.backend.indexing import at
from jaxnb.backend.linalg import solve_bounded_newton_step, solve_positive_definite
from jaxnb.backend.namespace import is_numpy_backend, lax, nn, vmap, xp

# The overconfidence of naive Bayes grows with its confidence, which a single temperature cannot
# correct. Each basis function is about linear in log P down to minus its knee, and logarithmic
# below that.
KNEES = (1000.0, 10.0, 0.1)
MIN_LOG_PROBABILITY = -1e6
# Lower bound on the weights of the first basis function, summed over the families. It preserves the
# ranking of the rows even if no family is informative.
MIN_WEIGHT = 1e-4
# Standard deviations of the Gaussian priors, which matter when there are few rows.
WEIGHT_PRIOR_SD, BIAS_PRIOR_SD = 3.0, 1.0
CONFUSION_PRIOR_SD = 1.0
CONFUSION_ITERATIONS = 5
MAX_CONFUSION_CLASSES = 32
RARE_CLASS_FRACTION = 0.02  # A class with at most this fraction of the training rows is rare.
# With more classes, biases are fixed at 0: there are too few rows per class, and the solve is slow.
MAX_BIAS_CLASSES = 256
MAX_NEWTON_ITERATIONS = 40
TOLERANCE = 1e-3  # Convergence threshold on the predicted decrease of the loss.


class Calibrator(NamedTuple):
    """The coefficients of the model in the module docstring."""

    weight: Float[Array, "families basis"]
    bias: Float[Array, " classes"]
    confusion: Float[Array, "classes classes"] | None = None
    # For a class that was excluded from the fit, the fraction of its uncalibrated probability that
    # it retains; 0 for the other classes.
    raw_fraction: Float[Array, " classes"] | None = None


def compute_basis(
    log_posteriors: Float[Array, "families classes rows"],
) -> Float[Array, "families basis classes rows"]:
    """Evaluate one basis function per knee κ in `KNEES`, scaled to be -1 at P = 1/e.

    φ(log P) = -log(1 - log P / κ) / log(1 + 1 / κ)
    """
    surprisal = -xp.maximum(log_posteriors, MIN_LOG_PROBABILITY)[:, None]
    knees = np.array(KNEES, log_posteriors.dtype)[None, :, None, None]
    return -xp.log1p(surprisal / knees) / np.log1p(1 / knees)


def compute_consensus(
    calibrator: Calibrator, basis: Float[Array, "families basis classes rows"]
) -> Float[Array, "classes rows"]:
    """Average the last, most compressive basis function over the families.

    m[k] = Σ_f a_f · φ_last(log P_f(k)),  where a_f = Σ_b weight[f, b] / Σ weight
    """
    family_fraction = calibrator.weight.sum(1) / calibrator.weight.sum()
    return (family_fraction[:, None, None] * basis[:, -1]).sum(0)


def apply_calibrator(
    calibrator: Calibrator | None, log_posteriors: Float[Array, "families classes rows"]
) -> Float[Array, "classes rows"]:
    """Return the calibrated log posterior, or log R if `calibrator` is None.

    R is the uncalibrated posterior, the normalized geometric mean of the families' posteriors. With
    r = `calibrator.raw_fraction`, and the softmax taken over the classes with r[k] = 0:

        P(k) = r[k] · R(k)                                    if r[k] > 0
        P(k) = softmax(logit)[k] · Σ_j (1 - r[j]) · R(j)      otherwise
    """
    raw = nn.log_softmax(log_posteriors.mean(0), axis=0)
    if calibrator is None:
        return raw
    basis = compute_basis(log_posteriors)
    logits = (calibrator.weight[..., None, None] * basis).sum((0, 1))
    if calibrator.confusion is not None:
        logits += einsum("kc,cr->kr", calibrator.confusion, compute_consensus(calibrator, basis))
    is_impossible = (log_posteriors == -xp.inf).all(0)
    logits = xp.where(is_impossible, -xp.inf, logits + calibrator.bias[:, None])
    if calibrator.raw_fraction is None:
        return nn.log_softmax(logits, axis=0)
    raw_fraction = calibrator.raw_fraction[:, None]
    masked_logits = xp.where(raw_fraction > 0, 100 * MIN_LOG_PROBABILITY, logits)
    calibrated = nn.log_softmax(masked_logits, axis=0)
    remaining_mass = (xp.exp(raw) * (1 - raw_fraction)).sum(0, keepdims=True)
    log_remaining_mass = compute_clipped_log(remaining_mass)
    return xp.where(
        raw_fraction > 0, raw + compute_clipped_log(raw_fraction), calibrated + log_remaining_mass
    )


class Objective(NamedTuple):
    """The L2-penalized negative log likelihood of out-of-bag or held-out rows.

        loss = -Σ_r weight[r] · log P(y_r | row r) + (‖w - w₀‖² / σ_w² + ‖bias‖² / σ_b²) / 2

    w is `Calibrator.weight`, w₀ is its prior mean (see `compute_weight_deviation`), σ_w is
    `WEIGHT_PRIOR_SD` and σ_b is `BIAS_PRIOR_SD`.
    """

    # Basis values minus those of the row's true class, whose logit therefore equals its bias.
    features: Float[Array, "weights classes rows"]
    label: Float[Array, "classes rows"]  # One-hot.
    weight: Float[Array, " rows"]
    is_excluded: Bool[Array, " classes"]  # The classes that are masked out of the softmax.

    def compute_loss(self, calibrator: Calibrator) -> tuple[Array, Float[Array, "classes rows"]]:
        """Return the loss and the posterior under `calibrator`."""
        coefficients = calibrator.weight.reshape(-1, 1, 1)
        logits = (coefficients * self.features).sum(0) + calibrator.bias[:, None]
        logits = xp.where(self.is_excluded[:, None], MIN_LOG_PROBABILITY, logits)
        log_p = nn.log_softmax(logits, axis=0)
        weight_norm = (compute_weight_deviation(calibrator) ** 2).sum()
        bias_norm = (calibrator.bias**2).sum()
        penalty = weight_norm / WEIGHT_PRIOR_SD**2 + bias_norm / BIAS_PRIOR_SD**2
        return penalty / 2 - (self.weight[None] * self.label * log_p).sum(), xp.exp(log_p)

    def compute_newton_step(self, calibrator: Calibrator, p: Array) -> tuple[Calibrator, Array]:
        """Return the bounded Newton step at posterior `p`, and the predicted decrease of the loss.

        With gradients g (weights) and h (biases), and Hessian [[A, C], [Cᵀ, B]], the unconstrained
        biases are eliminated by the Schur complement:

            weight step s minimizes (g - C B⁻¹ h)·s + s·(A - C B⁻¹ Cᵀ)·s / 2, within the bounds
            bias step t = -B⁻¹ (h + Cᵀ s)
            predicted decrease = -(g·s + h·t) / 2
        """
        mean_features, weighted_p = (self.features * p[None]).sum(1), self.weight[None] * p
        gradient = (
            einsum("fr,r->f", mean_features, self.weight)
            + compute_weight_deviation(calibrator) / WEIGHT_PRIOR_SD**2
        )
        bias_gradient = (
            einsum("kr,r->k", p - self.label, self.weight) + calibrator.bias / BIAS_PRIOR_SD**2
        )
        centered = self.features - mean_features[:, None]
        scaled = centered * weighted_p[None]
        hessian, cross_hessian = einsum("fkr,gkr->fg", scaled, centered), scaled.sum(2)
        # The basis functions are nearly collinear. Relative damping of the diagonal keeps the
        # Hessian positive definite in float32.
        hessian += xp.diag(WEIGHT_PRIOR_SD**-2 + 1e-5 * xp.diag(hessian))

        # Solve for B⁻¹ [Cᵀ, h].
        bias_solution = xp.concatenate([cross_hessian.T, bias_gradient[:, None]], 1)
        if len(p) > MAX_BIAS_CLASSES:
            bias_solution = xp.zeros_like(bias_solution)
        else:
            bias_diagonal = xp.diag(weighted_p.sum(1) + BIAS_PRIOR_SD**-2)
            bias_hessian = bias_diagonal - einsum("kr,cr->kc", weighted_p, p)
            bias_solution = solve_positive_definite(bias_hessian, bias_solution)
        schur_correction = einsum("fk,kg->fg", cross_hessian, bias_solution)
        min_weight = MIN_WEIGHT * make_uniform_weights(0, calibrator.weight)
        step = solve_bounded_newton_step(
            hessian - schur_correction[:, :-1],
            gradient - schur_correction[:, -1],
            (min_weight - calibrator.weight).ravel(),
        )
        bias_step = -bias_solution[:, -1] - einsum("kf,f->k", bias_solution[:, :-1], step)
        predicted_decrease = -0.5 * ((step * gradient).sum() + (bias_step * bias_gradient).sum())
        return Calibrator(step.reshape(calibrator.weight.shape), bias_step), predicted_decrease


def make_uniform_weights(basis_index: int, template: Float[Array, "families basis"]) -> Array:
    """Return weights shaped like `template` that average the families in one basis function."""
    return at(xp.zeros_like(template))[:, basis_index].set(1 / len(template))


def compute_weight_deviation(calibrator: Calibrator) -> Float[Array, " weights"]:
    """Return the flattened w - w₀, where w₀ is the prior mean of the weights.

    w₀ averages the families in the first, almost linear basis function, which approximates the
    uncalibrated posterior.
    """
    return (calibrator.weight - make_uniform_weights(0, calibrator.weight)).ravel()


def build_objective(
    log_posteriors: Float[Array, "families classes rows"],
    y: Array,
    weight: Array,
    is_scored: Array,
    class_size: Array,
    is_unstable: Array,
) -> Objective:
    """Build the objective from the valid rows.

    A row is invalid if it is not `is_scored`, if every family gives its class probability 0, or if
    its class `is_unstable`. The valid rows of each class are reweighted to the total weight of that
    class.
    """
    is_label = y[None] == xp.arange(len(class_size), dtype=y.dtype)[:, None]
    is_possible = ((log_posteriors > -xp.inf) & is_label[None]).any((0, 1))
    weight_by_class = xp.where(is_label, weight[None], 0)
    valid_weight = xp.where(
        (is_scored & is_possible)[None] & ~is_unstable[:, None], weight_by_class, 0
    )
    features = lax.collapse(compute_basis(log_posteriors), 0, 2)
    return Objective(
        features - xp.where(is_label[None], features, 0).sum(1, keepdims=True),
        is_label.astype(weight.dtype),
        (valid_weight * divide_safely(weight_by_class.sum(1), valid_weight.sum(1))[:, None]).sum(0),
        # A class without valid rows is excluded unless it is rare in the training data: otherwise
        # its absence here would be fitted as a low prior.
        is_unstable | ~valid_weight.any(1) & (class_size > RARE_CLASS_FRACTION * class_size.sum()),
    )


class NewtonState(NamedTuple):
    calibrator: Calibrator
    loss: Array
    step: Calibrator
    predicted_decrease: Array  # The predicted decrease of `loss` under `step`.


def fit_calibrator(
    log_posteriors: Float[Array, "rows families classes"],
    y: Int[Array, " rows"],
    weight: Float[Array, " rows"],
    is_scored: Bool[Array, " rows"],
    class_size: Float[Array, " classes"],
    is_unstable: Bool[Array, " classes"],
) -> Calibrator:
    """Fit a calibrator by maximum a posteriori estimation.

    Args:
        log_posteriors: The families' log posteriors of out-of-bag or held-out rows.
        y: The class indices of those rows.
        weight: The sample weights of those rows.
        is_scored: Whether every family has a score for the row.
        class_size: The number of training rows in each class.
        is_unstable: The classes with too few rows for reliable out-of-bag estimates.
    """
    log_posteriors = log_posteriors.transpose(1, 2, 0)
    objective = build_objective(log_posteriors, y, weight, is_scored, class_size, is_unstable)
    minimize = minimize_objective if is_numpy_backend() else minimize_differentiably
    calibrator = minimize(objective, len(log_posteriors))
    if 2 < len(class_size) <= MAX_CONFUSION_CLASSES:
        consensus = compute_consensus(calibrator, compute_basis(log_posteriors))
        calibrator = fit_confusion(calibrator, objective, consensus)
    # An excluded class is scaled down until its total predicted weight is at most the weight
    # expected from its training frequency: raw_fraction = min(1, expected / predicted).
    expected_weight = weight.sum() * class_size / class_size.sum()
    raw = xp.nan_to_num(xp.exp(apply_calibrator(None, log_posteriors)))
    predicted_weight = einsum("kr,r->k", raw, objective.weight)
    raw_fraction = divide_safely(expected_weight, xp.maximum(expected_weight, predicted_weight))
    return calibrator._replace(raw_fraction=xp.where(objective.is_excluded, raw_fraction, 0))


def minimize_objective(objective: Objective, n_families: int) -> Calibrator:
    """Run Newton's method with backtracking: divide a step by 4 until it reduces the loss."""
    tolerance = xp.maximum(TOLERANCE, 1e-6 * objective.weight.sum())

    def is_unfinished(carry: tuple[NewtonState, Array]) -> Array:
        state, iteration = carry
        return (state.predicted_decrease > tolerance) & (iteration < MAX_NEWTON_ITERATIONS)

    def run_iteration(carry: tuple[NewtonState, Array]) -> tuple[NewtonState, Array]:
        state, iteration = carry
        trial = jax.tree.map(xp.add, state.calibrator, state.step)
        loss, p = objective.compute_loss(trial)
        accepted = NewtonState(trial, loss, *objective.compute_newton_step(trial, p))
        backtracked = NewtonState(*state[:2], *jax.tree.map(lambda size: size / 4, state[2:]))
        next_state = jax.tree.map(partial(xp.where, loss < state.loss), accepted, backtracked)
        return next_state, iteration + 1

    # Start from the most compressive basis function: with the others, the softmax can saturate, and
    # its Hessian is then almost zero.
    dtype, n_classes = objective.weight.dtype, len(objective.label)
    zeros = Calibrator(xp.zeros((n_families, len(KNEES)), dtype), xp.zeros(n_classes, dtype))
    start = zeros._replace(weight=make_uniform_weights(-1, zeros.weight))
    infinite = xp.asarray(xp.inf, dtype)
    initial_state = NewtonState(start, infinite, zeros, infinite)
    state, _ = lax.while_loop(is_unfinished, run_iteration, (initial_state, xp.int32(0)))
    # After convergence, the final step is applied without evaluating the loss.
    return jax.tree.map(
        lambda value, step: value + xp.where(state.predicted_decrease <= tolerance, step, 0),
        state.calibrator,
        state.step,
    )


minimize_differentiably = jax.custom_jvp(minimize_objective, nondiff_argnums=(1,))


@minimize_differentiably.defjvp
def compute_optimum_jvp(
    n_families: int, primals: Any, tangents: Any
) -> tuple[Calibrator, Calibrator]:
    """Differentiate the optimum θ by the implicit function theorem.

    The gradient g of the loss remains 0 in the free parameters, so dθ = -H⁻¹ dg, where H is the
    Hessian and dg is the change of g at fixed θ. Weights at their bound have dθ = 0.
    """
    (objective,), (objective_tangent,) = primals, tangents
    optimum = minimize_differentiably(objective, n_families)
    parameters, unravel = ravel_pytree(optimum)
    n_classes = len(optimum.bias)
    is_free = xp.append(
        optimum.weight > 2 * MIN_WEIGHT, xp.full(n_classes, n_classes <= MAX_BIAS_CLASSES)
    )

    def compute_gradient(parameters: Array, features: Array, weight: Array) -> Array:
        perturbed = objective._replace(features=features, weight=weight)
        return xp.where(
            is_free, jax.grad(lambda p: perturbed.compute_loss(unravel(p))[0])(parameters), 0
        )

    inputs = objective.features, objective.weight
    hessian = xp.where(
        is_free[None], jax.jacfwd(compute_gradient)(parameters, *inputs), xp.eye(len(parameters))
    )
    _, gradient_tangent = jax.jvp(
        partial(compute_gradient, parameters),
        inputs,
        (objective_tangent.features, objective_tangent.weight),
    )
    return optimum, unravel(-xp.linalg.solve(hessian, gradient_tangent))


def fit_confusion(
    calibrator: Calibrator, objective: Objective, consensus: Float[Array, "classes rows"]
) -> Calibrator:
    """Fit the confusion matrix and a bias correction, with `calibrator.weight` fixed.

    This is ridge-penalized multinomial logistic regression on x = (centered `consensus`, 1), with
    the calibrated log posterior as an offset. The Hessian is approximated by one block per class k:

        H_k = Σ_r weight[r] · p[k, r] · (1 - p[k, r]) · x_r x_rᵀ + I / CONFUSION_PRIOR_SD²

    Each Newton step is damped by a factor of 0.8, and halved if it does not reduce the loss.
    """
    weight, label = objective.weight[None], objective.label
    mean = divide_safely((consensus * weight).sum(1), weight.sum())
    features = xp.concatenate([consensus - mean[:, None], xp.ones_like(weight)])
    base_log_p = compute_clipped_log(objective.compute_loss(calibrator)[1])
    ridge = xp.eye(len(features), dtype=weight.dtype)[None] / CONFUSION_PRIOR_SD**2

    def run_iteration(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, best_loss, trial = state
        log_p = nn.log_softmax(base_log_p + einsum("kc,cr->kr", trial, features), axis=0)
        loss = 0.5 * (trial**2).sum() / CONFUSION_PRIOR_SD**2 - (weight * label * log_p).sum()
        p = xp.exp(log_p)
        gradient = (
            einsum("kr,cr->kc", weight * (p - label), features) + trial / CONFUSION_PRIOR_SD**2
        )
        weighted_features = (weight * p * (1 - p))[:, None] * features[None]
        step = vmap(solve_positive_definite)(
            einsum("kcr,dr->kcd", weighted_features, features) + ridge, gradient[..., None]
        )
        accepted = trial, loss, trial - 0.8 * step[..., 0]
        halved = best, best_loss, (best + trial) / 2
        return jax.tree.map(partial(xp.where, loss < best_loss), accepted, halved)

    zeros = xp.zeros((len(label), len(features)), weight.dtype)
    state = zeros, xp.asarray(xp.inf, weight.dtype), zeros
    fitted, _, _ = lax.fori_loop(0, CONFUSION_ITERATIONS, run_iteration, state)
    confusion = fitted[:, :-1]
    bias = calibrator.bias + fitted[:, -1] - einsum("kc,c->k", confusion, mean)
    return Calibrator(calibrator.weight, bias, confusion)
