"""Binned kernel density estimation, whose scoring cost is independent of the training size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import (
    AnyArray,
    approximate_median,
    compute_clipped_log,
    divide_safely,
    matmul,
)
from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import xp
from jaxnb.learners.naive_bayes.gaussian import find_block_extremes
from jaxnb.learners.naive_bayes.likelihood import BlockValues, Density, Likelihood, Sums

N_KNOTS = 64
MARGIN = 4  # The number of knots beyond the data at each end, for the kernels' tails.
LINEAR_DEVIATIONS = 6  # The grid is nearly uniform within this many median absolute deviations.
MIN_BANDWIDTH = 0.5  # The lower bound on the bandwidth, measured in knots.
# This constant is added to every class's density, so that a value far from all training data gives
# no evidence.
DENSITY_FLOOR = 1e-4 / N_KNOTS

KNOTS = np.arange(N_KNOTS)
FREQUENCIES = np.pi * KNOTS / N_KNOTS
# The orthonormal discrete cosine transform (DCT-II), which turns smoothing into a multiplication.
COSINES = (
    np.cos(np.outer(FREQUENCIES, KNOTS + 0.5)) * np.sqrt((2 - (KNOTS == 0)) / N_KNOTS)[:, None]
)


class Grid(NamedTuple):
    """Knots evenly spaced in asinh((x - center) / scale), so that a long tail needs few knots."""

    center: Float[Array, " columns"]
    scale: Float[Array, " columns"]
    start: Float[Array, " columns"]
    # The number of knots per unit of the transformed value; 0 for a constant column.
    knots_per_unit: Float[AnyArray, " columns"]

    def transform_values(self, x: Float[AnyArray, "rows columns"]) -> Float[Array, "rows columns"]:
        return xp.arcsinh((x - self.center[None]) / self.scale[None])

    def compute_positions(self, x: Float[AnyArray, "rows columns"]) -> Float[Array, "rows columns"]:
        """The fractional knot index of each value."""
        knots = (self.transform_values(x) - self.start[None]) * self.knots_per_unit[None]
        return xp.clip(MARGIN + knots, 0, N_KNOTS - 1)


@dataclass(frozen=True)
class KernelDensity(Likelihood):
    """Linear binning of each value onto its two nearest knots, followed by Gaussian smoothing.

    Each member computes each class's bandwidth by Silverman's rule, 0.9 · sd · n^(-1/5). The
    standard deviation is measured in knots, where the asinh transform has compressed the tails.
    """

    @jit("self")
    def prepare(self, inputs: BlockValues) -> Grid:
        sample = inputs.sample_each_class()
        center = compute_median_over_classes(approximate_median(sample), inputs)
        deviation = xp.abs(sample - center[None, None])
        class_scale = approximate_median(xp.where(deviation > 0, deviation, xp.nan))
        scale = compute_median_over_classes(class_scale, inputs)
        # Winsorized means replace the medians, which are training values and must not be stored.
        is_observed = ~xp.isnan(sample) & (inputs.rows.class_size > 0)[None, :, None]
        center = compute_winsorized_mean(sample, is_observed, center, scale)
        scale = compute_winsorized_mean(deviation, is_observed & (deviation > 0), scale, scale / 2)

        extremes = find_block_extremes(inputs)
        extremes = xp.where(xp.isfinite(extremes), extremes, center[None])
        highest, second_highest, second_lowest, lowest = extremes
        varies = highest > lowest
        scale = xp.where(scale > 0, LINEAR_DEVIATIONS * scale, highest - lowest)
        grid = Grid(center, xp.where(varies, scale, 1), center, center)
        low, inner_low, inner_high, high = grid.transform_values(
            xp.stack([lowest, second_lowest, second_highest, highest])
        )
        # One outlier at each end may extend the grid by at most half the range of the other values.
        max_extension = 0.5 * (inner_high - inner_low)
        low = xp.where(max_extension > 0, xp.maximum(low, inner_low - max_extension), low)
        high = xp.where(max_extension > 0, xp.minimum(high, inner_high + max_extension), high)
        knots_per_unit = divide_safely(N_KNOTS - 1.0 - 2 * MARGIN, xp.where(varies, high - low, 0))
        return grid._replace(start=xp.where(varies, low, 0), knots_per_unit=knots_per_unit)

    def features(
        self, shared: Grid, x: Float[AnyArray, "rows columns"], label: Int[AnyArray, ""]
    ) -> Float[Array, "rows knots columns"]:
        distance = shared.compute_positions(x)[:, None] - KNOTS.astype(x.dtype)[None, :, None]
        return xp.maximum(1 - xp.abs(distance), 0)

    def smooth(self, shared: Grid, sums: Sums, columns: Bool[Array, " columns"]) -> Density:
        fractions = sums.features * divide_safely(1.0, sums.weight)[..., None, :]
        cosines, frequencies = COSINES.astype(fractions.dtype), FREQUENCIES.astype(fractions.dtype)
        # The discrete heat kernel approximates a Gaussian, and is positive at any bandwidth.
        variance = compute_bandwidth(fractions, sums.draws)[..., None, :] ** 2
        damping = xp.exp(-variance * (1 - np.cos(frequencies))[None, :, None])
        spectrum = matmul(cosines[None], fractions) * damping
        density = xp.maximum(matmul(cosines.T[None], spectrum), 0) + DENSITY_FLOOR
        return Density(xp.where(shared.knots_per_unit[None, None] > 0, xp.log(density), 0))

    def log_base(self, shared: Grid, parameters: Density, x: AnyArray, log_unit: Array) -> Array:
        """The log Jacobian that converts a density per knot to a density per original unit."""
        spacing = xp.hypot(x - shared.center[None], shared.scale[None])
        per_unit = compute_clipped_log(shared.knots_per_unit[None] / spacing) - log_unit[None]
        return xp.where(shared.knots_per_unit[None] > 0, per_unit, 0)


def compute_median_over_classes(
    values: Float[AnyArray, "classes columns"], inputs: BlockValues
) -> Float[Array, " columns"]:
    """The median over the classes that have rows, or 0."""
    values = xp.where(inputs.rows.class_size[:, None] > 0, values, xp.nan)
    return xp.nanmedian(xp.where(xp.isnan(values).all(0, keepdims=True), 0, values), axis=0)


def compute_winsorized_mean(
    sample: Float[AnyArray, "sample classes columns"],
    mask: Bool[AnyArray, "sample classes columns"],
    median: Float[Array, " columns"],
    radius: Float[Array, " columns"],
) -> Float[Array, " columns"]:
    """The mean of the values in `mask`, after clipping them to `median` ± `radius`."""
    limit = radius[None, None]
    offsets = xp.where(mask, sample - median[None, None], 0).clip(-limit, limit)
    return median + divide_safely(offsets.sum((0, 1)), mask.sum((0, 1), dtype=offsets.dtype))


def compute_bandwidth(
    fractions: Float[AnyArray, "classes knots columns"], n_rows: Float[AnyArray, "classes columns"]
) -> Float[Array, "classes columns"]:
    """Silverman's bandwidth in knots, from the `fractions` of a class's weight at each knot."""
    knots = KNOTS.astype(fractions.dtype)[None, :, None]
    mean = (fractions * knots).sum(-2, keepdims=True)
    deviation = xp.sqrt((fractions * (knots - mean) ** 2).sum(-2) + 1e-6)
    return xp.maximum(0.9 * deviation * xp.maximum(n_rows, 1) ** -0.2, MIN_BANDWIDTH)
