"""Choose the limits and the scale of a numeric axis, so that dense ranges remain visible."""

from typing import Any, NamedTuple

import numpy as np

from jaxnb.plot.axes import format_tick_labels

TAIL_FRACTION = 0.005  # The fraction of rows at each end whose bins may be omitted.
MAX_UNTRIMMED_BINS = 12
# Values are skewed if their interquartile range is a smaller fraction of their range.
MIN_LINEAR_IQR_FRACTION = 0.15
TAIL_START, MAX_UNCOMPRESSED_POSITION, COMPRESSED_TAIL_SLOPE = 3, 8, 1 / 8
N_NONLINEAR_TICKS = 6


class ValueScale(NamedTuple):
    """The map asinh((x - `center`) / `width`), or the identity if `width` is 0.

    Positions beyond ±`TAIL_START` are scaled by `tail_slope`.
    """

    center: float = 0.0
    width: float = 0.0
    tail_slope: float = 1.0

    def transform(self, x: Any) -> Any:
        if not self.width:
            return x
        return scale_tails(np.arcsinh((x - self.center) / self.width), self.tail_slope)

    def invert(self, position: Any) -> Any:
        if not self.width:
            return position
        return self.center + self.width * np.sinh(scale_tails(position, 1 / self.tail_slope))


def scale_tails(position: Any, slope: float) -> Any:
    central = np.clip(position, -TAIL_START, TAIL_START)
    return central + slope * (position - central)


def choose_scale(reference_values: np.ndarray) -> ValueScale:
    """Return a nonlinear scale if the distinct `reference_values`, e.g. quantiles, are skewed."""
    if len(reference_values) < 4:
        return ValueScale()
    low, median, high = np.quantile(reference_values, [0.25, 0.5, 0.75], method="nearest").tolist()
    if high - low >= MIN_LINEAR_IQR_FRACTION * np.ptp(reference_values):
        return ValueScale()
    # Without a left tail, as for amounts, the scale is logarithmic from the minimum on.
    center = reference_values[0] if low - reference_values[0] < high - low else median
    scale = ValueScale(center, abs(low - center) or high - low)
    # A sentinel such as 999,999 would take most of even a logarithmic axis.
    is_extreme = np.abs(scale.transform(reference_values)).max() > MAX_UNCOMPRESSED_POSITION
    return scale._replace(tail_slope=COMPRESSED_TAIL_SLOPE) if is_extreme else scale


def find_displayed_bins(counts: np.ndarray) -> slice:
    """Select the bins that have the central rows, or all bins if they are few."""
    if len(counts) <= MAX_UNTRIMMED_BINS or not counts.any():
        return slice(0, len(counts))
    start, last = np.searchsorted(
        counts.cumsum() / counts.sum(), [TAIL_FRACTION, 1 - TAIL_FRACTION]
    )
    # The result has at least three bins, even if one frequent value has nearly all rows.
    return slice(start, last + 1) if last - start >= 2 else slice(0, len(counts))


def truncate_outer_bins(
    edges: np.ndarray, reference_values: np.ndarray, scale: ValueScale
) -> np.ndarray:
    """Move the outer `edges`, which may be outliers, to within a margin of `reference_values`."""
    if not len(reference_values):
        return edges
    low, high = scale.transform(reference_values[[0, -1]])
    if high > low:
        margin = (high - low) * max(2 / len(reference_values), 0.05)
    else:
        margin = 4 * np.abs(edges[[0, -1]] - low).min()
    return edges.clip(scale.invert(low - margin), scale.invert(high + margin))


def choose_nonlinear_ticks(x: np.ndarray, scale: ValueScale) -> tuple[np.ndarray, list[str]]:
    """Return round numbers within the range of `x` that are about evenly spaced on `scale`."""
    low, high = scale.transform(x[[0, -1]])
    positions, step = np.linspace(low, high, N_NONLINEAR_TICKS, retstep=True)
    lower, upper = (
        scale.invert((positions + sign * 0.3 * step).clip(low, high)) for sign in (-1, 1)
    )
    ticks = np.array(list(map(find_round_number, lower, upper)))
    return ticks, format_tick_labels(ticks)


def find_round_number(low: float, high: float) -> float:
    """Return a number in [`low`, `high`] with the fewest significant digits."""
    unit = 10.0 ** np.ceil(np.log10(max(abs(low), abs(high))) + 1)
    while True:
        for step in (unit, unit / 2):
            if (candidate := np.ceil(low / step) * step) <= high:
                return float(candidate)
        unit /= 10
