"""The losses that the additive model minimizes, as functions of its logits.

"Logits" are the bias plus the terms, on the scale of the loss's link. They exclude the offset,
which the loss adds itself, so code that uses a `Loss` is the same for all kinds of target.
"""

from dataclasses import dataclass, replace
from typing import Self

from jaxtyping import Array, Float

from jaxnb.backend.arrays import AnyArray, compute_clipped_log, divide_safely
from jaxnb.backend.namespace import lax, nn, xp

MIN_HESSIAN = 1e-6
N_BIAS_STEPS = 15


@dataclass(frozen=True)
class Loss:
    """A weighted negative log likelihood of the training rows."""

    target: Float[Array, "rows logits"]
    weight: Float[Array, "rows 1"]  # The draw count times the sample weight; 0 if out-of-bag.
    offset: Float[AnyArray, "rows logits"] | None = None
    # The inverse of each row's noise variance, which multiplies its loss; None if it is known.
    precision: Float[Array, "rows 1"] | None = None

    @property
    def identifiable_fraction(self) -> float:
        """The identifiable fraction of the K logits: (K - 1) / K, or 1 for a single logit.

        A softmax is invariant to a common shift of its logits.
        """
        n_logits = self.target.shape[1]
        return 1.0 if n_logits == 1 else 1 - 1 / n_logits

    def add_offset(self, logits: AnyArray) -> Array:
        return xp.asarray(logits if self.offset is None else logits + self.offset)

    def compute_derivatives(self, logits: Array) -> tuple[Array, Array]:
        """The residual, which is the negative gradient, and the Hessian's diagonal."""
        raise NotImplementedError

    def compute_directional_derivatives(
        self, logits: Array, direction: Array
    ) -> tuple[Array, Array]:
        """The negative first derivative and the second derivative along `direction`."""
        raise NotImplementedError

    def fit_null_bias(
        self, class_fractions: Float[AnyArray, " classes"]
    ) -> Float[Array, " logits"]:
        """The bias of the intercept-only model."""
        raise NotImplementedError

    def fit_precision(self, logits: Array) -> Self:
        """A copy whose `precision` is estimated from the residuals at `logits`."""
        return self

    def estimate_residual_variance(
        self, residual: Array, hessian: Array, dispersion: AnyArray
    ) -> Array:
        """Each residual's variance over `dispersion`, for the Bayes factors of interactions."""
        return hessian

    def make_null_test(self) -> tuple[Self, Float[Array, " logits"]]:
        """The loss and the bias whose residuals test whether any column has an effect."""
        raise NotImplementedError


class LogLoss(Loss):
    """The log loss. `target` is one-hot, without the first of two classes."""

    @classmethod
    def from_labels(
        cls, y: Array, n_classes: int, weight: Array, offset: Float[AnyArray, "rows classes"] | None
    ) -> Self:
        one_hot = nn.one_hot(y, n_classes, dtype=weight.dtype)
        if n_classes != 2:
            return cls(one_hot, weight, offset)
        return cls(
            one_hot[:, 1:], weight, None if offset is None else offset[:, 1:] - offset[:, :1]
        )

    def compute_probabilities(self, logits: Array) -> Float[Array, "rows logits"]:
        logits = self.add_offset(logits)
        return nn.sigmoid(logits) if logits.shape[1] == 1 else nn.softmax(logits, axis=1)

    def compute_derivatives(self, logits: Array) -> tuple[Array, Array]:
        p = self.compute_probabilities(logits)
        return self.weight * (self.target - p), self.weight * (p * (1 - p) + MIN_HESSIAN)

    def compute_directional_derivatives(
        self, logits: Array, direction: Array
    ) -> tuple[Array, Array]:
        p = self.compute_probabilities(logits)
        if logits.shape[1] == 1:  # The same values as below, in half as many operations.
            weighted = self.weight * direction
            return (weighted * (self.target - p)).sum(), (weighted * direction * p * (1 - p)).sum()
        mean = (p * direction).sum(1, keepdims=True)
        variance = (p * direction**2).sum(1, keepdims=True) - mean**2
        descent = (self.target * direction).sum(1, keepdims=True) - mean
        return (self.weight * descent).sum(), (self.weight * xp.maximum(variance, 0)).sum()

    def fit_null_bias(
        self, class_fractions: Float[AnyArray, " classes"]
    ) -> Float[Array, " logits"]:
        bias = compute_prior_logits(class_fractions)
        if self.offset is None:
            return bias
        total_weight = self.weight.sum()

        def take_newton_step(_: Array, bias: Array) -> Array:
            logits = xp.broadcast_to(bias, self.target.shape)
            residual, hessian = (d.sum(0) for d in self.compute_derivatives(logits))
            # The fraction damps the steps of a softmax, whose Hessian is not diagonal.
            step = self.identifiable_fraction * residual / (hessian + 1e-3)
            return bias + step.clip(-1, 1)

        mean_offset = (self.weight / total_weight * self.offset).sum(0)
        return lax.fori_loop(0, N_BIAS_STEPS, take_newton_step, bias - mean_offset)

    def make_null_test(self) -> tuple[Self, Float[Array, " logits"]]:
        """Rescale the weights to a mean of 1 in each class.

        Class weights do not change whether a column depends on the label, but would let a few rows
        of a rare class dominate the test.
        """
        is_binary = self.target.shape[1] == 1
        one_hot = xp.concatenate([1 - self.target, self.target], 1) if is_binary else self.target
        class_size = xp.where(self.weight > 0, one_hot, 0).sum(0)
        class_scale = divide_safely(class_size, (self.weight * one_hot).sum(0))
        row_scale = (one_hot * class_scale[None]).sum(1, keepdims=True)
        loss = replace(self, weight=self.weight * row_scale)
        return loss, loss.fit_null_bias(class_size / class_size.sum())


def compute_prior_logits(prior: Float[AnyArray, " classes"]) -> Float[Array, " logits"]:
    """The bias at which the intercept-only model predicts `prior`."""
    logs = compute_clipped_log(prior)
    return logs[1:] - logs[:1] if len(logs) == 2 else logs
