"""The Gaussian likelihood, with moments about a center per class for accuracy in float32."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import (
    MIN_SIZE_TO_COMPILE,
    AnyArray,
    approximate_median,
    compute_clipped_log,
    divide_safely,
    get_namespace,
    is_traced,
    jit_if_traced,
    run_conditional,
    stack_pair,
    stop_gradient,
)
from jaxnb.backend.namespace import xp
from jaxnb.core.data import Rows
from jaxnb.core.settings import Setting
from jaxnb.learners.naive_bayes.likelihood import (
    BlockValues,
    Density,
    Likelihood,
    Sums,
    sum_features,
)

ROUNDING_NOISE = 1e-5  # A variance below this fraction of the second moment is treated as 0.
MIN_VARIANCE = 1e-30  # This lower bound keeps 1 / variance finite.
# The minimum row count of every class in `is_variance_always_positive`.
MIN_ROWS_TO_SKIP_FLOOR = 40

# The two highest and two lowest distinct values, in descending order; infinite where absent.
Extremes: TypeAlias = Float[AnyArray, "4 columns"]


class Normal(NamedTuple):
    mean: Float[AnyArray, "classes columns"]
    # The variance is 0 for a constant column, which gives no evidence.
    variance: Float[AnyArray, "classes columns"]

    def is_variance_above_rounding_error(self, center: AnyArray) -> AnyArray:
        """Whether every positive variance exceeds the rounding error of squares about `center`."""
        rounding = ROUNDING_NOISE * (self.mean - center) ** 2
        return ((self.variance == 0) | (self.variance > rounding)).all()

    def compute_quadratic(self) -> tuple[Array, Array]:
        """The coefficients (a, b) of the log density a · (x - mean)² + b, up to a constant."""
        varies = (self.variance > 0).all(-2, keepdims=True)
        variance = xp.where(varies, self.variance, 1)
        return xp.where(varies, -0.5 / variance, 0), -0.5 * xp.log(variance)


class Reference(NamedTuple):
    # E[z²] - E[z]² cancels unless z = x - center for a center inside the class. The class mean is
    # unsuitable, because one outlier moves it far from the bags that omit the outlier. The center
    # is a training value during the fit, and a member's mean afterwards.
    center: Float[AnyArray, "classes columns"]
    # The replacement for a variance of 0. It is 0 for a constant column, and None after the fit.
    variance_floor: Float[AnyArray, " columns"] | None = None


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """A normal density per class and column, with the variance divided by n - `ddof`.

    Each class's variance is shrunk toward the pooled variance with the pseudo-count
    `variance_prior`. A positive result is not floored. A zero result becomes min(0.5 v, 0.01 r²),
    where v is the column's smallest positive class variance and r its inner range, both over all
    rows.
    """

    ddof: int = 0
    variance_prior: Setting = 0.0

    def prepare(self, inputs: BlockValues) -> Reference:
        return find_reference(inputs, self.ddof)

    def features(
        self, shared: Reference, x: Float[AnyArray, "rows columns"], label: Int[AnyArray, ""]
    ) -> Float[AnyArray, "rows 2 columns"]:
        xp = get_namespace(shared, x, label)
        z = x - xp.asarray(stop_gradient(shared.center))[label][..., None, :]
        return stack_pair(z, z * z)

    def smooth(self, shared: Reference, sums: Sums, columns: Bool[Array, " columns"]) -> Normal:
        """Estimate each class's mean and its variance, shrunk toward the pooled variance.

        Class k has n_k draws and the sample variance v_k. Its degrees of freedom ν_k are
        max(n_k - `ddof`, 0), or max(n_k - 1, 0) if v_k is 0. With m = `variance_prior`:

            mean_k = center_k + Σ weight · (x - center_k) / Σ weight
            pooled = Σ_k ν_k · v_k / Σ_k ν_k
            variance_k = v_k + (pooled - v_k) · m / (ν_k + m)

        A variance of at most MIN_VARIANCE is replaced by `shared.variance_floor`.
        """
        mean, variance = self.compute_moments(sums)
        degrees_of_freedom = xp.where(
            variance > 0, sums.draws - self.ddof, xp.maximum(sums.draws - 1, 0)
        )
        degrees_of_freedom = xp.maximum(degrees_of_freedom, 0)
        pooled = compute_class_average(variance, degrees_of_freedom)
        shrinkage = divide_safely(self.variance_prior, degrees_of_freedom + self.variance_prior)
        variance += (pooled - variance) * shrinkage
        center, floor = shared
        variance = xp.where(variance > MIN_VARIANCE, variance, cast(AnyArray, floor)[None])
        return Normal(mean + stop_gradient(center), variance)

    def linear(self, shared: Reference, parameters: Normal) -> Density:
        """Expand the log density in the features z and z², where z = x - center.

        With μ = mean - center, a = -1 / (2 · variance) and b = -log(variance) / 2:

            a · (z - μ)² + b = -2aμ · z + a · z² + (aμ² + b)

        The slopes are -2aμ and a, and the offset is aμ² + b. `log_base` has the term -log(2π) / 2.
        """
        a, b = parameters.compute_quadratic()
        mean = parameters.mean - stop_gradient(shared.center)
        return Density(xp.stack([-2 * a * mean, a], axis=-2), a * mean * mean + b)

    def log_base(self, shared: Any, parameters: Normal, x: AnyArray, log_unit: Array) -> Array:
        varies = parameters.variance[..., :1, :] > 0
        return xp.where(varies, -0.5 * math.log(math.tau) - log_unit[None], xp.zeros_like(x))

    def compute_variance_floor(self, sums: Sums, extremes: Extremes) -> Float[AnyArray, " columns"]:
        """The replacement for a variance of 0, from the `sums` and `extremes` of all rows."""
        xp, inner_range = get_namespace(sums, extremes), compute_inner_range(extremes)
        _, variance = self.compute_moments(sums)
        smallest = xp.where(variance > 0, variance, np.inf).min(0)
        floor = xp.maximum(xp.minimum(0.5 * smallest, 0.01 * inner_range**2), MIN_VARIANCE)
        return xp.where(inner_range > 0, floor, 0)

    def merge_classes(self, shared: Reference, sums: Sums) -> Sums:
        def shift_sums(part: Sums, shift: AnyArray) -> Sums:
            first, second = part.features[..., 0, :], part.features[..., 1, :]
            shifted_first = first + part.weight * shift
            shifted_second = second + (first + shifted_first) * shift
            return part._replace(features=xp.stack([shifted_first, shifted_second], -2))

        # Sums can be added only about a common center: the weighted mean of the class centers.
        offset = shared.center - compute_class_average(shared.center, sums.weight)
        return shift_sums(super().merge_classes(shared, shift_sums(sums, offset)), -offset)

    def column_scores(self, shared: Reference, sums: Sums) -> Float[Array, " columns"]:
        """The log likelihood ratio of class means, plus the penalized ratio of class variances."""
        _, variance = Gaussian().compute_moments(sums)
        overall = Gaussian().compute_moments(self.merge_classes(shared, sums))[1][..., :1, :]
        total = sums.weight.sum(-2, keepdims=True)
        within = compute_class_average(variance, sums.weight)
        means = 0.5 * total * (compute_clipped_log(overall) - compute_clipped_log(within))
        log_ratio = compute_clipped_log(within) - compute_clipped_log(variance)
        variances = 0.5 * xp.where(variance > 0, sums.weight * log_ratio, 0).sum(-2)
        # The best of p noise columns gains about log p per parameter, and twice that in a bag.
        null_score = 2 * (variance.shape[-2] - 1) * math.log(variance.shape[-1] + 1)
        return means[..., 0, :] + xp.maximum(variances - null_score, 0)

    def compute_moments(self, sums: Sums) -> tuple[AnyArray, AnyArray]:
        """The mean relative to the center, and the variance."""
        xp, mean = get_namespace(sums), divide_safely(sums.features[..., 0, :], sums.weight)
        second = divide_safely(sums.features[..., 1, :], sums.weight)
        variance = second - mean * mean
        is_positive = variance > xp.maximum(ROUNDING_NOISE * second, MIN_VARIANCE)
        if self.ddof:
            # With fractional draws, n may be too small for the `ddof` correction.
            can_correct = sums.draws > self.ddof + 0.999
            variance *= xp.where(can_correct, divide_safely(sums.draws, sums.draws - self.ddof), 1)
        return mean, xp.where(is_positive, variance, 0)


def compute_class_average(values: AnyArray, weight: AnyArray) -> Float[AnyArray, "1 columns"]:
    """The weighted mean of `values` [classes, columns] over the classes."""
    return divide_safely((weight * values).sum(-2, keepdims=True), weight.sum(-2, keepdims=True))


def replace_centers(
    reference: Reference, members: Normal, prior: Float[AnyArray, "members classes"]
) -> tuple[Reference, Normal]:
    """Replace the centers of the fit, which are training values, by means of the members."""
    xp = get_namespace(reference, members, prior)
    has_class = xp.asarray(prior)[..., None] != 0
    center = select_member_mean(reference.center, members, has_class)
    # The mean of a class that is absent from a bag equals the old center.
    if is_traced(has_class) or not has_class.all():
        mean = xp.asarray(members.mean)
        is_stale = ~has_class & (mean == xp.asarray(reference.center)[None])
        members = members._replace(mean=xp.where(is_stale, xp.asarray(center)[None], mean))
    return Reference(center), members


@jit_if_traced(size_threshold=MIN_SIZE_TO_COMPILE)
def select_member_mean(
    center: Float[AnyArray, "classes columns"],
    members: Normal,
    has_class: Bool[AnyArray, "members classes 1"],
) -> Float[AnyArray, "classes columns"]:
    """The mean of the member of minimum variance, which is the most sensitive to cancellation.

    A `center` that already equals a member's mean, such as a near-constant column's mode, is kept.
    """
    xp = get_namespace(center, members, has_class)
    center, mean, variance = (xp.asarray(stop_gradient(a)) for a in (center, *members))
    is_estimated = has_class & (variance > 0)
    is_candidate = is_estimated & (
        variance == xp.where(is_estimated, variance, np.inf).min(0)[None]
    )
    selected = xp.where(is_candidate, mean, -np.inf).max(0)
    selected = xp.where((has_class & (mean == center[None])).any(0), center, selected)
    return xp.where(xp.isfinite(selected), selected, 0)


@jit_if_traced("ddof")
def find_reference(inputs: BlockValues, ddof: int) -> Reference:
    """Each class's center and each column's variance floor, from a sample where possible."""
    xp, quantile_rows = get_namespace(inputs), inputs.rows.quantile_rows
    if quantile_rows is not None:
        sample = xp.take(stop_gradient(inputs.values), quantile_rows, axis=0, mode="clip")
        return compute_exact_reference(inputs, approximate_median(sample), ddof)
    sample = stop_gradient(inputs.sample_each_class())
    center = approximate_median(sample)
    distance = xp.abs(sample - center[None])
    return run_conditional(
        is_variance_always_positive(inputs.rows, distance),
        # An approximate floor suffices, because no member will use it.
        lambda: Reference(center, 0.01 * xp.nanmax(distance[:, 0], 0) ** 2),
        lambda: compute_exact_reference(inputs, center, ddof),
    )


@jit_if_traced("ddof", size_threshold=MIN_SIZE_TO_COMPILE)
def compute_exact_reference(inputs: BlockValues, sample_median: AnyArray, ddof: int) -> Reference:
    center = compute_class_centers(inputs, sample_median)
    floor = Gaussian(ddof).compute_variance_floor(
        sum_all_rows(inputs, center), find_block_extremes(inputs)
    )
    return Reference(center, floor)


def is_variance_always_positive(
    rows: Rows, distance: Float[AnyArray, "sample classes columns"]
) -> AnyArray:
    """Whether so many rows differ from each class's center that no bag has a variance of 0.

    For continuous data, this saves two passes over all rows.
    """
    return (
        (rows.class_size.min() >= MIN_ROWS_TO_SKIP_FLOOR)
        & ((distance > 1e-6).sum(0, dtype=np.uint8).min() > 3 * len(distance) // 4)
        & (rows.weight.max() == 1)  # A row of large weight could dominate a bag.
        & ((rows.group == rows.rank) | (rows.rank < 0)).all()  # A bag may be a single group.
    )


def compute_class_centers(
    inputs: BlockValues, center: AnyArray
) -> Float[AnyArray, "classes columns"]:
    """Replace NaN in `center`, the median of each class's sample, by the class mean."""
    xp = get_namespace(inputs)
    if inputs.complete:
        return center
    raw = sum_all_rows(inputs, xp.zeros_like(center))  # The sample may contain only missing values.
    mean = stop_gradient(divide_safely(raw.features[:, 0], raw.weight))
    return xp.where(xp.isnan(center), mean, center)


def sum_all_rows(inputs: BlockValues, center: Float[AnyArray, "classes columns"]) -> Sums:
    draws = get_namespace(inputs).ones_like(inputs.rows.weight)
    return sum_features(partial(Gaussian().features, Reference(center)), inputs, draws)


def compute_inner_range(extremes: Extremes) -> Float[AnyArray, " columns"]:
    """The second-highest minus the second-lowest distinct value, which is robust to one outlier.

    With two or three distinct values it is their smallest gap, and with fewer it is 0.
    """
    xp = get_namespace(extremes)
    varies = extremes[:1] > extremes[3:]
    highest, second_highest, second_lowest, lowest = xp.where(varies, extremes, 0)
    smallest_gap = xp.minimum(second_lowest - lowest, highest - second_highest)
    return xp.where(second_highest > second_lowest, second_highest - second_lowest, smallest_gap)


def find_block_extremes(inputs: BlockValues) -> Extremes:
    return find_extremes(inputs.rows.map_chunks(find_extremes, inputs.values))


def find_extremes(x: Float[AnyArray, "rows columns"]) -> Extremes:
    """Each column's `Extremes`. Non-finite values are ignored, so results can be reduced again."""
    n_rows, n_columns = x.shape
    vector_width = math.gcd(n_rows, 32)
    if vector_width == 1 or n_columns >= 64 or n_rows < 16 * vector_width:
        return reduce_extremes(x)
    # Reducing a narrow matrix is slow, so several rows are reshaped into one.
    candidates = reduce_extremes(x.reshape(-1, vector_width * n_columns))
    return reduce_extremes(candidates.reshape(-1, n_columns))


def reduce_extremes(x: Float[AnyArray, "rows columns"]) -> Extremes:
    xp = get_namespace(x)

    def find_max_below(bound: AnyArray | float) -> AnyArray:
        return xp.where(x < bound, x, -np.inf).max(-2, keepdims=True)

    def find_min_above(bound: AnyArray | float) -> AnyArray:
        return xp.where(x > bound, x, np.inf).min(-2, keepdims=True)

    highest, lowest = find_max_below(np.inf), find_min_above(-np.inf)
    return xp.concatenate([highest, find_max_below(highest), find_min_above(lowest), lowest], -2)
