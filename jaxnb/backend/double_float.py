"""Double-float arithmetic: each value is the unevaluated sum of two float32, (high, low).

Learners that only compare values use this format. One float32 cannot distinguish consecutive Unix
timestamps or, after centering, small values in a column with a large median. A double-float has 14
significant digits. The high and low parts are on the last axis.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced, stop_gradient

DoubleFloat: TypeAlias = Float[AnyArray, "*shape 2"]

# A magnitude m outside these bounds is compressed to bound · (m / bound)^(1 / ROOT_DEGREE), which
# maps the whole float64 range into that of float32.
MIN_MAGNITUDE, MAX_MAGNITUDE, ROOT_DEGREE = 2.0**-100, 2.0**100, 64
MIN_FULL_PRECISION = 2.0**-76  # The low part of a smaller value may be subnormal.
# Fraction of the gap that is added to an inexact midpoint, so that a value equal to the exact
# midpoint never compares greater.
MIDPOINT_BIAS = 2.0**-20
# The code of an unseen level in an ordered column: a NaN whose payload survives conversion between
# float32 and float64. Its double-float is (NaN, 1), and that of any other NaN is (NaN, 0).
UNSEEN_LEVEL = float(np.uint32(0x7FD5_A5A5).view(np.float32))


def to_double_float(x: Float[AnyArray, "*shape"], is_unseen: AnyArray | None = None) -> DoubleFloat:
    """Convert `x` to double-floats, compressing extreme magnitudes.

    `is_unseen` marks the NaNs that encode unseen levels; by default, those equal to `UNSEEN_LEVEL`
    bit for bit.
    """
    xp = get_namespace(x)
    x = xp.asarray(stop_gradient(x), float)
    is_unseen = has_unseen_payload(x) if is_unseen is None else is_unseen
    magnitude = xp.abs(x)
    is_extreme = (magnitude > MAX_MAGNITUDE) | ((magnitude < MIN_MAGNITUDE) & (magnitude > 0))
    if xp is not np or is_extreme.any():
        bound = magnitude.clip(MIN_MAGNITUDE, MAX_MAGNITUDE)
        x = xp.where(is_extreme, xp.sign(x) * bound * (magnitude / bound) ** (1 / ROOT_DEGREE), x)
    high = x.astype(np.float32)
    with np.errstate(invalid="ignore"):
        low = (x - high.astype(x.dtype)).astype(np.float32)
    return xp.stack([high, xp.where(xp.isnan(low), is_unseen.astype(np.float32), low)], -1)


def has_unseen_payload(x: Float[AnyArray, "*shape"]) -> Bool[AnyArray, "*shape"]:
    """Return where `x` has the bit pattern of `UNSEEN_LEVEL`."""
    integer_dtype = np.dtype(f"i{x.dtype.itemsize}")
    return x.view(integer_dtype) == np.array(UNSEEN_LEVEL, x.dtype).view(integer_dtype)


def is_unseen_level(values: DoubleFloat) -> Bool[AnyArray, "*shape"]:
    return get_namespace(values).isnan(values[..., 0]) & (values[..., 1] == 1)


def from_double_float(values: DoubleFloat) -> np.ndarray:
    """Convert to float64, inverting `to_double_float`."""
    x = np.asarray(values).sum(-1, dtype=np.float64)
    bound = np.abs(x).clip(MIN_MAGNITUDE, MAX_MAGNITUDE)
    return np.sign(x) * bound * (np.abs(x) / bound) ** ROOT_DEGREE


def is_greater(a: DoubleFloat, b: DoubleFloat) -> Bool[AnyArray, "*shape"]:
    return is_greater_by_parts((a[..., 0], a[..., 1]), (b[..., 0], b[..., 1]))


def is_greater_by_parts(a: tuple[AnyArray, AnyArray], b: tuple[AnyArray, AnyArray]) -> AnyArray:
    """Return `a > b` for double-floats that are passed as (high, low) tuples."""
    return a[0] - b[0] > b[1] - a[1]


def make_comparator(
    values: DoubleFloat, table: Float[AnyArray, "entries 2"]
) -> Callable[[Int[AnyArray, "*#shape"]], Bool[AnyArray, "*shape"]]:
    """Return the function `indices -> values > table[indices]`.

    The NumPy branch compares in float64, which takes one lookup instead of two.
    """
    if is_traced(values, table):
        xp, parts = get_namespace(values, table), (values[..., 0], values[..., 1])
        high, low = table[:, 0], table[:, 1]
        return lambda indices: is_greater_by_parts(
            parts, (xp.take(high, indices, mode="clip"), xp.take(low, indices, mode="clip"))
        )
    with np.errstate(invalid="ignore"):
        sums, table_sums = (
            np.add(a[..., 0], a[..., 1], dtype=float) for a in map(np.asarray, (values, table))
        )
    return lambda indices: sums > table_sums.take(indices, mode="clip")


def compute_midpoint(lower: DoubleFloat, upper: DoubleFloat) -> DoubleFloat:
    """Return the midpoint of `lower` and `upper`, as a split threshold.

    The result is `lower` if the midpoint rounds up to `upper`, and inf if `upper` is missing.
    """
    xp = get_namespace(lower, upper)
    with np.errstate(invalid="ignore"):
        midpoint = add_double_floats(lower / 2, upper / 2)
    is_extreme = has_extreme_magnitude(lower) | has_extreme_magnitude(upper)
    if xp is not np or is_extreme.any():
        midpoint = xp.where(is_extreme[..., None], compute_extreme_midpoint(lower, upper), midpoint)
    is_between = is_greater(upper, midpoint) & ~is_greater(lower, midpoint)
    return xp.where(
        xp.isnan(upper[..., :1]), np.inf, xp.where(is_between[..., None], midpoint, lower)
    )


def add_double_floats(a: DoubleFloat, b: DoubleFloat) -> DoubleFloat:
    """Add two double-floats, using Knuth's two-sum for the rounding error of the high parts."""
    total = a[..., 0] + b[..., 0]
    b_virtual = total - a[..., 0]
    error = (a[..., 0] - (total - b_virtual)) + (b[..., 0] - b_virtual) + (a[..., 1] + b[..., 1])
    high = total + error
    return get_namespace(a, b).stack([high, error - (high - total)], -1)


def has_extreme_magnitude(x: DoubleFloat) -> Bool[AnyArray, "*shape"]:
    magnitude = get_namespace(x).abs(x[..., 0])
    return (magnitude > MAX_MAGNITUDE) | ((magnitude < MIN_FULL_PRECISION) & (magnitude > 0))


@np.errstate(all="ignore")
def compute_relative_difference(
    x: DoubleFloat, reference: DoubleFloat
) -> Float[AnyArray, "*shape"]:
    """Return `x` / `reference` - 1 for the uncompressed values.

    Requires |x| <= |reference| and reference != 0. The computation uses logarithms, because the
    uncompressed values can overflow float32.
    """
    xp = get_namespace(x, reference)
    (x_high, x_low), (high, low) = (
        (xp.abs(a[..., 0]), xp.sign(a[..., 0]) * a[..., 1]) for a in (x, reference)
    )
    log_ratio = xp.log1p((((x_high - high) + (x_low - low)) / high).clip(-1))
    is_same_range = x_high.clip(MIN_MAGNITUDE, MAX_MAGNITUDE) == high.clip(
        MIN_MAGNITUDE, MAX_MAGNITUDE
    )
    log_excess_ratio = xp.where(
        is_same_range & ((high > MAX_MAGNITUDE) | (high < MIN_MAGNITUDE)),
        log_ratio,
        compute_log_excess(x) - compute_log_excess(reference),
    )
    difference = xp.expm1(log_ratio + (ROOT_DEGREE - 1) * log_excess_ratio)
    return xp.where((x[..., 0] < 0) == (reference[..., 0] < 0), difference, -2 - difference)


def compute_log_excess(x: DoubleFloat) -> Float[AnyArray, "*shape"]:
    """Return log(|x| / bound), where bound is |x| clipped to [`MIN_MAGNITUDE`, `MAX_MAGNITUDE`]."""
    xp = get_namespace(x)
    magnitude = xp.abs(x[..., 0])
    bound = magnitude.clip(MIN_MAGNITUDE, MAX_MAGNITUDE)
    excess = ((magnitude - bound) + xp.sign(x[..., 0]) * x[..., 1]) / bound
    return xp.where(magnitude == bound, 0, xp.log1p(excess))


@np.errstate(all="ignore")
def compute_extreme_midpoint(lower: DoubleFloat, upper: DoubleFloat) -> DoubleFloat:
    """Return the compressed midpoint of the uncompressed values, to about 1e-6 of their gap."""
    xp = get_namespace(lower, upper)
    is_upper_larger = ~is_greater(-lower, upper)
    larger = xp.where(is_upper_larger[..., None], upper, lower)
    smaller = xp.where(is_upper_larger[..., None], lower, upper)
    weight = xp.where(is_upper_larger, -MIDPOINT_BIAS, MIDPOINT_BIAS).astype(np.float32) + 0.5
    # log(larger / midpoint), of which the part outside the bounds is divided by ROOT_DEGREE.
    distance = -xp.log1p((weight * compute_relative_difference(smaller, larger)).clip(-1))
    magnitude = xp.abs(larger[..., 0]).clip(MIN_MAGNITUDE, 1)
    max_inside = xp.log1p((magnitude - MIN_MAGNITUDE) / MIN_MAGNITUDE)
    inside = (distance - ROOT_DEGREE * compute_log_excess(larger).clip(0)).clip(0, max_inside)
    return add_double_floats(
        larger, larger * xp.expm1(-inside - (distance - inside) / ROOT_DEGREE)[..., None]
    )


def sort_double_floats(
    values: Float[AnyArray, "batch n 2"],
) -> tuple[Int[AnyArray, "batch n"], DoubleFloat]:
    """Return the stable argsort along axis 1, with missing values last, and the sorted values."""
    xp, high, low = get_namespace(values), values[..., 0], values[..., 1]
    if xp is np and not low.any():
        order = argsort_stable(high)
    else:
        order = argsort_stable(low)
        order = xp.take_along_axis(order, argsort_stable(xp.take_along_axis(high, order, 1)), 1)
    return order, xp.stack([xp.take_along_axis(part, order, 1) for part in (high, low)], -1)


def sort_values(values: Float[AnyArray, "batch n 2"]) -> Float[AnyArray, "batch n 2"]:
    """Return `sort_double_floats(values)[1]`. On NumPy, it is several times faster."""
    if is_traced(values):
        return sort_double_floats(values)[1]
    with np.errstate(invalid="ignore"):
        ordered = np.sort(np.add(values[..., 0], values[..., 1], dtype=float, order="C"), axis=1)
        high = ordered.astype(np.float32)
        return np.stack([high, (ordered - high).astype(np.float32)], -1)


def argsort_stable(values: Float[AnyArray, "batch n"]) -> Int[AnyArray, "batch n"]:
    """Return the stable argsort of float32 `values` along axis 1.

    The NumPy branch packs each value and its index into an int64. Sorting those is ten times faster
    than a stable `argsort`.
    """
    if is_traced(values):
        return values.argsort(axis=1, stable=True).astype(np.int32)
    # Canonicalize NaN and signed zero, so that equal values have equal bits.
    bits = np.where(np.isnan(values), np.nan, values + 0).view(np.int32)
    sort_keys = np.where(bits < 0, bits ^ (2**31 - 1), bits).astype(np.int64, order="C")
    return np.sort(sort_keys << 32 | np.arange(values.shape[1]), axis=1).astype(np.int32)
