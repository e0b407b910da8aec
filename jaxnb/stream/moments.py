"""Mergeable Gaussian statistics that do not depend on a batch's center and scale.

Each class has three features per column, in the original units: the mean, the standard deviation,
and the root mean square about the batch centers, which bounds the rounding error.
"""

import numpy as np

from jaxnb.backend.arrays import AnyArray, divide_safely, get_namespace
from jaxnb.learners.naive_bayes.gaussian import ROUNDING_NOISE
from jaxnb.learners.naive_bayes.likelihood import Sums
from jaxnb.tables.scaling import MAX_SCALED_VALUE

FEATURE_COUNT = 3


def from_sums(sums: Sums, center: AnyArray, scale: AnyArray) -> Sums:
    """Convert the sums of (x - `center`) / `scale` and of its square to moments."""
    xp, scale = get_namespace(sums), scale[None, None]
    mean, mean_square = (
        divide_safely(sums.features[:, :, power], sums.weight) for power in range(2)
    )
    deviation = xp.sqrt(xp.maximum(mean_square - mean**2, 0))
    mean = xp.where(sums.weight > 0, mean * scale + center[None], 0)
    return sums._replace(
        features=xp.stack([mean, deviation * scale, xp.sqrt(mean_square) * scale], axis=2)
    )


def to_sums(moments: Sums, center: AnyArray, scale: AnyArray) -> Sums:
    xp = get_namespace(moments)
    mean = xp.where(moments.weight > 0, moments.features[:, :, 0] - center[None], 0)
    mean, deviation = (
        xp.clip(a / scale[None, None], -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        for a in (mean, compute_deviation(moments))
    )
    powers = xp.stack([mean, mean**2 + deviation**2], axis=2)
    return moments._replace(features=moments.weight[:, :, None] * powers)


def compute_deviation(moments: Sums) -> AnyArray:
    """Return the standard deviation, or 0 where it is within the rounding error."""
    deviation, root_mean_square = moments.features[:, :, 1], moments.features[:, :, 2]
    return get_namespace(moments).where(
        deviation > ROUNDING_NOISE**0.5 * root_mean_square, deviation, 0
    )


def merge_moments(a: Sums, b: Sums) -> Sums:
    """Apply Chan, Golub and LeVeque's update, using `hypot` so that no square overflows."""
    xp, weight = get_namespace(a, b), a.weight + b.weight
    fraction_a, fraction_b = divide_safely(a.weight, weight), divide_safely(b.weight, weight)
    mean_difference = b.features[:, :, 0] - a.features[:, :, 0]
    pooled = xp.hypot(
        *(
            xp.sqrt(s)[:, :, None] * m.features[:, :, 1:]
            for s, m in ((fraction_a, a), (fraction_b, b))
        )
    )
    deviation = xp.hypot(pooled[:, :, 0], xp.sqrt(fraction_a * fraction_b) * mean_difference)
    merged = xp.stack(
        [a.features[:, :, 0] + fraction_b * mean_difference, deviation, pooled[:, :, 1]], axis=2
    )
    return Sums(weight, a.draws + b.draws, merged)


def estimate_stable_center(moments: Sums) -> tuple[AnyArray, AnyArray]:
    """Return each class's mean and deviation in its bag of least variance; NaN without values.

    The minimum-variance bag is outlier-free if any bag is, and is the most sensitive to the
    rounding error from a distant center.
    """
    xp = get_namespace(moments)
    mean = xp.where(moments.weight > 0, moments.features[:, :, 0], np.nan)
    deviation = compute_deviation(moments)
    bag = find_min_deviation_index(mean, deviation)[None]
    return xp.take_along_axis(mean, bag, 0)[0], xp.take_along_axis(deviation, bag, 0)[0]


def find_min_deviation_index(mean: AnyArray, deviation: AnyArray) -> AnyArray:
    """Return the index on axis 0 of the least positive `deviation`, or else of a valid `mean`."""
    xp = get_namespace(mean)
    fallback = xp.where(xp.isnan(mean), np.inf, xp.finfo(mean.dtype).max)
    return xp.where(deviation > 0, deviation, fallback).argmin(0)
