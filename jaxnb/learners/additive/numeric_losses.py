"""The losses for a numeric target: quasi-likelihoods with one logit and an unknown noise variance.

With the mean μ, a row's variance is φ · V(μ), where V is 1, μ or μ² for the squared error, the
Poisson loss and the gamma loss. The dispersion φ is estimated from the residuals after every round,
and divides the loss. The priors and Bayes factors therefore mean the same as for the log loss.
"""

from dataclasses import replace
from typing import Self

from jaxtyping import Array, Float

from jaxnb.backend.arrays import AnyArray, compute_clipped_log, divide_safely
from jaxnb.backend.namespace import lax, xp
from jaxnb.learners.additive.losses import Loss

# The minimum φ for a standardized target. It bounds the condition number of a noise-free fit.
MIN_DISPERSION = 1e-5
# A row's squared residual is capped at MIN_RESIDUAL_CAP times its expectation, plus this fraction
# of the sum over all rows.
MAX_RESIDUAL_FRACTION, MIN_RESIDUAL_CAP = 0.1, 9
N_CAP_STEPS = 4
MAX_RELATIVE_HESSIAN = 2  # In the test for any effect, the limit on a row's Hessian over the mean.
MAX_LOG_MEAN = 30.0  # Prevents overflow in rows that are out-of-bag.


class NumericLoss(Loss):
    """A loss of a standardized target. The unstandardized logit is `origin` + `scale` · logit."""

    @classmethod
    def standardize(
        cls, target: Array, weight: Array, offset: AnyArray | None
    ) -> tuple[Self, Array, Array]:
        """Return the loss, and the `origin` and `scale` of its logits."""
        raise NotImplementedError

    def compute_unweighted_derivatives(self, logits: Array) -> tuple[Array, Array]:
        """The negative gradient and the expected Hessian, for a weight of 1 and φ = 1."""
        raise NotImplementedError

    def fit_bias_change(self, logits: AnyArray) -> Float[Array, " 1"]:
        """The constant that minimizes the loss when added to `logits`, without `precision`."""
        raise NotImplementedError

    @property
    def scaled_weight(self) -> Float[Array, "rows 1"]:
        return self.weight if self.precision is None else self.weight * self.precision

    def compute_derivatives(self, logits: Array) -> tuple[Array, Array]:
        residual, hessian = self.compute_unweighted_derivatives(logits)
        weight = self.scaled_weight
        return weight * residual, weight * hessian

    def compute_directional_derivatives(
        self, logits: Array, direction: Array
    ) -> tuple[Array, Array]:
        residual, hessian = self.compute_derivatives(logits)
        return (residual * direction).sum(), (hessian * direction**2).sum()

    def fit_null_bias(self, class_fractions: Float[AnyArray, " 1"]) -> Float[Array, " 1"]:
        return self.fit_bias_change(xp.zeros_like(self.target))

    def make_null_test(self) -> tuple[Self, Float[Array, " 1"]]:
        """Cap each row's Hessian at a multiple of the mean, and refit the bias.

        A few rows of large exposure or weight would otherwise dominate the test.
        """
        zeros = xp.zeros_like(self.target)
        logits = zeros + self.fit_bias_change(zeros)[None]
        hessian = self.weight * self.compute_unweighted_derivatives(logits)[1]
        cap = MAX_RELATIVE_HESSIAN * hessian.sum() / (self.weight > 0).sum(dtype=hessian.dtype)
        loss = replace(self, weight=self.weight * (cap / xp.maximum(hessian, cap)))
        bias = loss.fit_bias_change(zeros)
        return loss.fit_precision(zeros + bias[None]), bias

    def estimate_residual_variance(
        self, residual: Array, hessian: Array, dispersion: AnyArray
    ) -> Array:
        """Average the Hessian and the squared residual, as a shrunken sandwich estimate.

        The noise of a numeric target is often larger in the tails, where few rows determine an
        interaction. The Hessian alone would then select interactions that fit only noise.
        """
        return (hessian + residual**2 / dispersion) / 2

    def fit_precision(self, logits: Array) -> Self:
        """Estimate φ, and reduce the precision of each row whose residual exceeds the cap.

        This is a Huber loss whose threshold grows with the row count: a few extreme residuals
        cannot dominate φ or a term, and the bias vanishes as the table grows.
        """
        residual, hessian = self.compute_unweighted_derivatives(logits)
        squares = self.weight * residual**2
        n_rows = (self.weight > 0).sum(dtype=squares.dtype)
        total = (self.weight * hessian).sum()
        cap = MIN_RESIDUAL_CAP + MAX_RESIDUAL_FRACTION * n_rows

        def compute_huber_weight(dispersion: Array) -> Array:
            limit = cap * dispersion * xp.maximum(self.weight * hessian, total / n_rows)
            return xp.sqrt(limit / xp.maximum(squares, limit))

        def update_dispersion(_: Array, dispersion: Array) -> Array:
            return xp.maximum(
                (compute_huber_weight(dispersion) ** 2 * squares).sum() / total, MIN_DISPERSION
            )

        initial = xp.maximum(squares.sum() / total, MIN_DISPERSION)
        dispersion = lax.fori_loop(0, N_CAP_STEPS, update_dispersion, initial)
        return replace(self, precision=compute_huber_weight(dispersion) / dispersion)


class SquaredError(NumericLoss):
    """(y - μ)² / 2, with μ = logit + offset."""

    @classmethod
    def standardize(
        cls, target: Array, weight: Array, offset: AnyArray | None
    ) -> tuple[Self, Array, Array]:
        """Scale the target to a mean of 0 and a variance of 1."""
        target = target if offset is None else target - offset
        origin = compute_weighted_mean(target, weight)
        deviation = xp.where(weight > 0, target - origin, 0)
        max_deviation = xp.abs(deviation).max()  # Dividing by it prevents overflow in the squares.
        scale = max_deviation * xp.sqrt(
            compute_weighted_mean(divide_safely(deviation, max_deviation) ** 2, weight)
        )
        return cls(xp.asarray(divide_safely(deviation, scale)), weight), origin, scale

    def compute_unweighted_derivatives(self, logits: Array) -> tuple[Array, Array]:
        return self.target - logits, xp.ones_like(logits)

    def fit_bias_change(self, logits: AnyArray) -> Float[Array, " 1"]:
        return compute_weighted_mean(self.target - logits, self.weight)[None]


class LogLinkLoss(NumericLoss):
    """A loss with μ = exp(logit + offset)."""

    @classmethod
    def standardize(
        cls, target: Array, weight: Array, offset: AnyArray | None
    ) -> tuple[Self, Array, Array]:
        """Scale the target to a mean of 1, and shift the offset to a mean of 0."""
        mean = compute_weighted_mean(target, weight)
        origin = compute_clipped_log(mean)
        if offset is not None:
            mean_offset = compute_weighted_mean(offset, weight)
            offset, origin = offset - mean_offset, origin - mean_offset
        target = xp.where(weight > 0, divide_safely(target, mean), 1)
        return cls(target, weight, offset), origin, xp.ones_like(origin)

    def compute_mean(self, logits: AnyArray) -> Float[Array, "rows 1"]:
        return xp.exp(self.add_offset(logits).clip(-MAX_LOG_MEAN, MAX_LOG_MEAN))


class PoissonLoss(LogLinkLoss):
    """μ - y · log μ."""

    def compute_unweighted_derivatives(self, logits: Array) -> tuple[Array, Array]:
        mean = self.compute_mean(logits)
        return self.target - mean, mean

    def fit_bias_change(self, logits: AnyArray) -> Float[Array, " 1"]:
        observed, expected = (
            (self.weight * values).sum(0) for values in (self.target, self.compute_mean(logits))
        )
        return compute_clipped_log(observed / expected)


class GammaLoss(LogLinkLoss):
    """y / μ + log μ."""

    def compute_unweighted_derivatives(self, logits: Array) -> tuple[Array, Array]:
        return self.target / self.compute_mean(logits) - 1, xp.ones_like(logits)

    def compute_directional_derivatives(
        self, logits: Array, direction: Array
    ) -> tuple[Array, Array]:
        """The line search needs the observed Hessian, y / μ, which is the residual plus 1."""
        residual, hessian = self.compute_derivatives(logits)
        return (residual * direction).sum(), ((residual + hessian) * direction**2).sum()

    def fit_bias_change(self, logits: AnyArray) -> Float[Array, " 1"]:
        ratio = self.target / self.compute_mean(logits)
        return compute_clipped_log(compute_weighted_mean(ratio, self.weight))[None]


NUMERIC_LOSSES: dict[str, type[NumericLoss]] = {
    "squared_error": SquaredError,
    "poisson": PoissonLoss,
    "gamma": GammaLoss,
}


def compute_weighted_mean(values: AnyArray, weight: Array) -> Float[Array, ""]:
    return (weight / weight.sum() * values).sum()
