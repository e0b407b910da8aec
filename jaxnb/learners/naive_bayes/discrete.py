"""Likelihoods for nominal, binary and count columns, with additive smoothing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import (
    MIN_SIZE_TO_COMPILE,
    AnyArray,
    compute_clipped_log,
    divide_safely,
    fill_missing,
    get_namespace,
    jit_if_traced,
    segment_sum,
    stop_gradient,
)
from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.core.settings import Setting
from jaxnb.learners.naive_bayes.likelihood import (
    MAX_DENSE_LEVELS,
    BlockValues,
    Density,
    Likelihood,
    OneHot,
    Sums,
)

# In these likelihoods, one distribution spans all columns of the block.
TOKEN_LIKELIHOODS = ("multinomial", "complement")
# In these likelihoods, the feature of the value 0 is 0.
SPARSE_LIKELIHOODS = (*TOKEN_LIKELIHOODS, "bernoulli", "poisson")
GOLDEN_RATIO = (1 + 5**0.5) / 2  # Multiples of this ratio are equidistributed modulo 1.


@dataclass(frozen=True)
class Nominal(Likelihood):
    """A categorical distribution: P(level) = (s + α) / (n + Lα).

    s of a class's n rows have the level, and the column has L levels. `shared` is a mask [levels,
    columns] of the levels that occur in training. Any other level gives no evidence.
    """

    alpha: Setting = 1.0

    def prepare(self, inputs: BlockValues) -> Float[AnyArray, "levels columns"]:
        return find_observed_levels(inputs)

    def features(
        self, shared: Array, x: Float[AnyArray, "rows columns"], label: Int[AnyArray, ""]
    ) -> Float[AnyArray, "rows levels columns"] | OneHot:
        depth = len(shared)
        if depth > MAX_DENSE_LEVELS:
            return OneHot(x.astype(xp.int32), depth)
        return (x[:, None] == xp.arange(depth, dtype=x.dtype)[None, :, None]).astype(x.dtype)

    def smooth(self, shared: Array, sums: Sums, columns: Bool[Array, " columns"]) -> Density:
        total = sums.weight + self.alpha * shared.sum(0, keepdims=True)
        fraction = (sums.features + self.alpha) * divide_safely(1.0, total)[..., None, :]
        return Density(shared[None] * compute_clipped_log(fraction))

    def column_scores(self, shared: Array, sums: Sums) -> Float[Array, " columns"]:
        # Under the null hypothesis, a bag's score is about χ² with one degree of freedom per
        # parameter. Subtracting its mean and two standard deviations, for the levels beyond two,
        # removes the bias toward columns with many levels.
        degrees_of_freedom = (sums.weight.shape[-2] - 1) * xp.maximum(shared.sum(0) - 2, 0)
        null_score = degrees_of_freedom + 2 * xp.sqrt(2 * degrees_of_freedom)
        return Likelihood.column_scores(Nominal(alpha=0.0), shared, sums) - null_score


@jit_if_traced(size_threshold=MIN_SIZE_TO_COMPILE)
def find_observed_levels(inputs: BlockValues) -> Float[AnyArray, "levels columns"]:
    xp, x, depth, n_columns = (
        get_namespace(inputs),
        inputs.values,
        inputs.depth,
        inputs.values.shape[1],
    )
    level = fill_missing(x, depth).astype(np.int32)
    index = (level * n_columns + np.arange(n_columns, dtype=np.int32)[None]).ravel()
    counts = segment_sum(xp.ones(x.size, x.dtype), index, (depth + 1) * n_columns)
    return xp.minimum(counts, 1).reshape(-1, n_columns)[:depth]


class LogOdds(NamedTuple):
    log_odds: Float[AnyArray, "classes columns"]


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """P(x > 0) = (s + α) / (n + 2α), where s of a class's n rows are positive."""

    alpha: Setting = 1.0

    def features(self, shared: Any, x: AnyArray, label: AnyArray) -> AnyArray:
        return (x > 0).astype(x.dtype)[:, None]

    def smooth(self, shared: Any, sums: Sums, columns: Bool[Array, " columns"]) -> LogOdds:
        positive, total = sums.features[..., 0, :], sums.weight + 2 * self.alpha
        counts = positive, sums.weight - positive
        p_positive, p_negative = (divide_safely(count + self.alpha, total) for count in counts)
        return LogOdds(compute_clipped_log(p_positive) - compute_clipped_log(p_negative))

    def linear(self, shared: Any, parameters: LogOdds) -> Density:
        return Density(parameters.log_odds[..., None, :], nn.log_sigmoid(-parameters.log_odds))


class Rate(NamedTuple):
    mean: Float[AnyArray, "classes columns"]

    @property
    def variance(self) -> AnyArray:
        return self.mean


@dataclass(frozen=True)
class Poisson(Likelihood):
    """A Poisson distribution of rate (s + α) / (n + α), where a class's n values sum to s."""

    alpha: Setting = 1.0

    def features(self, shared: Any, x: AnyArray, label: AnyArray) -> AnyArray:
        return x[:, None]

    def smooth(self, shared: Any, sums: Sums, columns: Bool[Array, " columns"]) -> Rate:
        return Rate(divide_safely(sums.features[..., 0, :] + self.alpha, sums.weight + self.alpha))

    def linear(self, shared: Any, parameters: Rate) -> Density:
        # The density is relative to that of the mean rate over the classes, which avoids
        # cancellation in x · log(rate) - rate.
        rate, mean_rate = parameters.mean, parameters.mean.mean(-2, keepdims=True)
        return Density(
            compute_clipped_log(divide_safely(rate, mean_rate))[..., None, :], mean_rate - rate
        )

    def log_base(self, shared: Any, parameters: Rate, x: AnyArray, log_unit: Array) -> Array:
        mean_rate = parameters.mean.mean(-2, keepdims=True)
        return x * xp.log(xp.where(mean_rate > 0, mean_rate, 1)) - mean_rate - lax.lgamma(x + 1)


@dataclass(frozen=True)
class Multinomial(Likelihood):
    """Token counts: P(token) = (s + α) / (Σ s + mα).

    s is the token's count in the class, and the sum is over the member's m tokens.
    """

    alpha: Setting = 1.0

    def features(self, shared: Any, x: AnyArray, label: AnyArray) -> AnyArray:
        return x[:, None]

    def smooth(self, shared: Any, sums: Sums, columns: Bool[Array, " columns"]) -> Density:
        counts, is_used = sums.features + self.alpha, columns[..., None, None, :]
        probability = divide_safely(counts, compute_dithered_total(xp.where(is_used, counts, 0)))
        return Density(xp.where(is_used, compute_clipped_log(probability), 0))

    def merge_classes(self, shared: Any, sums: Sums) -> Sums:
        """Rescale the merged counts to each class's weight, as columns share one total."""
        merged = super().merge_classes(shared, sums)
        fraction = divide_safely(sums.weight.max(-1, keepdims=True), merged.weight)
        return merged._replace(features=merged.features * fraction[..., None, :])


def compute_dithered_total(
    counts: Float[AnyArray, "classes 1 columns"],
) -> Float[Array, "classes 1 columns"]:
    """The sum over the columns, rounded up or down per column, so that its mean is exact.

    The rounding error of a single denominator would be repeated by every token of a row.
    """
    total = counts.sum(-1, keepdims=True)
    rounded, counts = stop_gradient(total), stop_gradient(counts)
    ulp = xp.ldexp(xp.full_like(rounded, xp.finfo(total.dtype).epsneg), xp.frexp(rounded)[1])
    # Multiples of 2 · ulp are summed without rounding error.
    quantized = xp.round(counts / (2 * ulp)) * (2 * ulp)
    error = quantized.sum(-1, keepdims=True) - rounded + (counts - quantized).sum(-1, keepdims=True)
    dither = (np.arange(counts.shape[-1]) * GOLDEN_RATIO + 0.5) % 1 - 0.5
    return total + xp.nan_to_num(error + ulp * dither.astype(total.dtype)[None, None])


@dataclass(frozen=True)
class Complement(Multinomial):
    """Complement naive Bayes (Rennie et al., 2003).

    A token's evidence for a class is -log P(token) under the multinomial of all other classes. It
    is not a log density.
    """

    def smooth(self, shared: Any, sums: Sums, columns: Bool[Array, " columns"]) -> Density:
        complement = xp.maximum(sums.features.sum(-3, keepdims=True) - sums.features, 0)
        return Density(-super().smooth(shared, sums._replace(features=complement), columns).slope)

    def column_scores(self, shared: Any, sums: Sums) -> Float[Array, " columns"]:
        return Multinomial(self.alpha).column_scores(shared, sums)
