"""Center and scale columns before they are downcast to float32.

Otherwise a timestamp would lose its seconds, and the square of 1e20 would overflow.
"""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxnb.backend.arrays import (
    MEDIAN_SAMPLE_SIZE,
    AnyArray,
    allocate_aligned,
    approximate_median,
    get_float_dtype,
    get_namespace,
    is_traced,
    jit_if_traced,
    round_down_to_power_of_two,
    select_evenly_spaced,
)
from jaxnb.backend.compilation import jit
from jaxnb.backend.double_float import DoubleFloat, to_double_float
from jaxnb.backend.execution import is_on_accelerator
from jaxnb.backend.threads import run_jobs
from jaxnb.backend.xla import prevent_fusion
from jaxnb.tables.conversion import check_finite
from jaxnb.tables.schema import SCALED_LIKELIHOODS, Schema
from jaxnb.tables.vectors import find_retained_rows

MAX_SCALED_VALUE = 1e15  # The square of this limit is finite in float32.
# A column whose deviation is within 2^±8 is not scaled, to save a multiplication.
MAX_UNSCALED_EXPONENT = 8
MAX_SAFE_EXPONENT = 100
# The minimum resolvable spacing of values, as a fraction of their distance from the origin.
MIN_RELATIVE_SPACING = 1e-4
VALUES_PER_BLOCK = 2**17
VALUES_PER_LOOP = 2**14
PARALLEL_MIN_VALUES = 2**20


class Scaler(NamedTuple):
    """Encodes a value x as x / 2^exponent - origin.

    The fields are leaves of the params, which `jit` downcasts to float32. So the scale is stored as
    an exponent, and the origin as a double-float: the sum of two float32 values.
    """

    exponent: Float[AnyArray, " columns"]
    origin: Float[AnyArray, "2 columns"]

    def to_affine(self) -> tuple[AnyArray, AnyArray]:
        """Return (scale, offset) such that x = scale * encoded + offset; float64 if concrete."""
        xp = get_namespace(self)
        scale = self.unscale_values(xp.ones(self.exponent.shape), power=1)
        return scale, scale * xp.asarray(self.origin, dtype=float).sum(0)

    def decode_mean(self, mean: AnyArray) -> AnyArray:
        xp = get_namespace(self, mean)
        mean, origin = (xp.asarray(a, dtype=float) for a in (mean, self.origin))
        return self.unscale_values(mean + xp.broadcast_to(origin.sum(0), mean.shape), power=1)

    def unscale_values(self, values: AnyArray, power: int) -> AnyArray:
        xp = get_namespace(self, values)
        exponent = xp.broadcast_to(power * xp.asarray(self.exponent).astype(np.int32), values.shape)
        return xp.ldexp(xp.asarray(values, dtype=float), exponent)


def make_identity_scaler(schema: Schema) -> Scaler:
    zeros = np.zeros((2, schema.n_columns), get_float_dtype())
    return Scaler(zeros[0], zeros)


def fit_scaler(matrix: AnyArray, schema: Schema, y: AnyArray, weight: AnyArray | None) -> Scaler:
    """Estimate each column's median and deviation from a sample of the positive-weight rows."""
    is_scaled = schema.mask_likelihoods(SCALED_LIKELIHOODS)
    if not is_scaled.any():
        return make_identity_scaler(schema)
    if weight is not None and is_traced(weight):
        rank = jnp.cumsum(weight != 0, dtype=np.int32)
        sample_rows = jnp.searchsorted(rank, select_evenly_spaced(rank[-1]), side="right")
        return fit_traced_scaler(matrix, sample_rows, is_scaled)
    retained_rows = None if weight is None else find_retained_rows(weight)
    rows = (
        select_evenly_spaced(len(matrix))
        if retained_rows is None
        else retained_rows[select_evenly_spaced(len(retained_rows))]
    )
    if is_traced(matrix):
        return fit_traced_scaler(matrix, rows, is_scaled)

    sample = np.array(matrix[rows], np.float64)
    # Infinite values are rejected during encoding, where the row index is known.
    sample[np.isinf(sample)] = np.nan
    with np.errstate(over="ignore"):
        median, deviation = estimate_median_and_deviation(sample)
    mostly_missing = np.isnan(sample).sum(0) > MEDIAN_SAMPLE_SIZE // 2
    # Use all rows for a column whose sample is constant or mostly missing.
    for column in np.flatnonzero(is_scaled & (np.isnan(deviation) | mostly_missing)):
        values = np.array(
            matrix[:, column] if retained_rows is None else matrix[retained_rows, column],
            np.float64,
        )
        values = values[np.isfinite(values)]
        if mostly_missing[column]:
            median[column] = compute_lower_median(values)
        deviation[column] = compute_lower_median(
            np.abs(values[values != median[column]] - median[column])
        )
    median = np.asarray(round_origin(median, deviation))
    if not is_traced(y):
        median = move_origin_to_narrow_class(
            sample[np.argsort(y[rows], stable=True)], median, deviation
        )
    return make_scaler(median, deviation, is_scaled)


def move_origin_to_narrow_class(
    sorted_by_class: np.ndarray, median: AnyArray, deviation: AnyArray
) -> AnyArray:
    """Move the origin to a class whose values float32 could not resolve relative to `median`."""
    with np.errstate(over="ignore", invalid="ignore"):
        step = np.abs(np.diff(sorted_by_class, axis=0))
        resolution = MIN_RELATIVE_SPACING * np.abs(sorted_by_class[1:] - median)
    is_unresolved = (step > 0) & (step < resolution) & (deviation > 100 * resolution)
    # Up to 2 pairs of values per column may be closer than `resolution` by chance.
    for column in np.flatnonzero(is_unresolved.sum(0) > 2):
        values, steps = (
            array[is_unresolved[:, column], column] for array in (sorted_by_class[1:], step)
        )
        center, class_deviation = (
            np.array(compute_lower_median(values)),
            np.array(compute_lower_median(steps)),
        )
        median[column] = round_origin(center, class_deviation)
    return median


def fit_traced_scaler(matrix: AnyArray, rows: AnyArray, is_scaled: np.ndarray) -> Scaler:
    """Fit the scaler in float32. An origin within rounding error of the median is sufficient."""
    power: np.ndarray | int = 0
    if isinstance(matrix, np.ndarray):
        matrix, power = scale_to_float32_range(matrix, is_scaled)
    sample = lax.stop_gradient(jnp.asarray(matrix)[rows])
    median, deviation = estimate_median_and_deviation(sample)
    scaler = make_scaler(round_origin(median, deviation), deviation, is_scaled)
    return scaler._replace(exponent=scaler.exponent + power)


def scale_to_float32_range(
    matrix: np.ndarray, scalable: np.ndarray | bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix` / 2^power in float64, and power, which is 0 except in extreme columns."""
    matrix = np.asarray(matrix, np.float64)
    _, power = np.frexp(np.abs(matrix).max(0, initial=0, where=np.isfinite(matrix)))
    power = np.where(scalable & (np.abs(power) > MAX_SAFE_EXPONENT), power - MAX_SAFE_EXPONENT, 0)
    scaled = np.ldexp(matrix, -power[None]) if power.any() else matrix
    return scaled, power.astype(get_float_dtype())


@jit_if_traced()
def estimate_median_and_deviation(sample: AnyArray) -> tuple[AnyArray, AnyArray]:
    xp = get_namespace(sample)
    median = approximate_median(sample)
    distance = xp.abs(sample - median[None])
    return median, approximate_median(xp.where(distance > 0, distance, np.nan))


@jit_if_traced()
def round_origin(median: AnyArray, deviation: AnyArray) -> AnyArray:
    """Round `median` to about `deviation` / 4, so that the origin reveals no training value."""
    xp = get_namespace(median, deviation)
    exponent = xp.frexp(deviation)[1] - 2
    with np.errstate(over="ignore"):
        rounded = xp.ldexp(xp.round(xp.ldexp(median, -exponent)), exponent)
    return xp.where(xp.isfinite(deviation) & xp.isfinite(rounded), rounded, median)


def compute_lower_median(values: np.ndarray) -> float:
    middle = (len(values) - 1) // 2
    return np.partition(values, middle)[middle] if len(values) else np.nan


@jit_if_traced()
def make_scaler(median: AnyArray, deviation: AnyArray, is_scaled: AnyArray) -> Scaler:
    xp = get_namespace(median, deviation)
    median = xp.where(xp.isnan(median) | ~is_scaled, 0, median)
    _, exponent = xp.frexp(xp.where(xp.isfinite(deviation) & is_scaled, deviation, median))
    exponent = xp.where(xp.abs(exponent) <= MAX_UNSCALED_EXPONENT, 0, exponent.clip(-1000, 1000))
    origin = xp.array(split_for_float32(xp.ldexp(median, -exponent)), get_float_dtype())
    return Scaler(exponent.astype(origin.dtype), origin)


def split_for_float32(values: AnyArray) -> tuple[AnyArray, AnyArray]:
    high = values.astype(np.float32)
    return high, (values - high.astype(values.dtype)).astype(np.float32)


def encode_on_device(matrix: AnyArray, scaler: Scaler) -> Float[Array, "rows columns"]:
    """Encode a `matrix` that is on an accelerator, or when it or `scaler` is traced."""
    if isinstance(matrix, np.ndarray) and get_float_dtype() == np.float32:
        matrix, power = scale_to_float32_range(matrix)
        scaler = scaler._replace(exponent=scaler.exponent - power)
        return shift_and_scale(*split_for_float32(matrix), scaler)
    return shift_and_scale(matrix, 0.0, scaler)


# With fusion, XLA would recompute the scaler for each value, and the encoding for each consumer.
@jit()
@prevent_fusion
def shift_and_scale(high: AnyArray, low: AnyArray | float, scaler: Scaler) -> Array:
    exponent, origin = lax.stop_gradient(scaler)
    scale = jnp.ldexp(jnp.ones_like(exponent), -exponent.astype(jnp.int32))[None]
    high, low = (jnp.asarray(part, scale.dtype) * scale for part in (high, low))
    return jnp.clip((high - origin[:1]) + (low - origin[1:]), -MAX_SCALED_VALUE, MAX_SCALED_VALUE)


def encode_rows(
    matrix: AnyArray, rows: AnyArray | range, scaler: Scaler, size: int, schema: Schema
) -> tuple[AnyArray, bool]:
    """Encode `rows`, and pad them to `size` by repeating the last one.

    The second result is True if no value is missing.
    """
    if not is_on_accelerator(matrix):
        return encode_on_host(matrix, rows, scaler, size, schema)
    values = take_rows(matrix, rows)
    is_complete = bool(jnp.isfinite(values).all())
    if not is_complete:
        check_finite(matrix, schema)
    padding, mode = [(0, size - len(rows)), (0, 0)], "edge" if len(rows) else "constant"
    return jnp.pad(encode_on_device(values, scaler), padding, mode), is_complete


def encode_double_float_rows(matrix: AnyArray, rows: AnyArray) -> DoubleFloat:
    """Encode `rows` as unscaled double-floats, for learners that compare values to thresholds."""
    if not isinstance(matrix, np.ndarray) or is_traced(rows):
        return jnp.asarray(to_double_float(matrix))[rows]
    encoded = allocate_aligned((len(rows), matrix.shape[1], 2), np.dtype(np.float32))
    step = max(VALUES_PER_BLOCK // matrix.shape[1], 1)

    def encode_block(start: int) -> None:
        encoded[start : start + step] = to_double_float(
            take_rows(matrix, rows[start : start + step])
        )

    run_jobs(encode_block, range(0, len(rows), step), parallel=encoded.size >= PARALLEL_MIN_VALUES)
    return encoded


def take_rows(matrix: AnyArray, rows: AnyArray | range) -> AnyArray:
    if isinstance(rows, range):
        return matrix[rows.start : rows.stop]
    # `take` is faster, but first copies a matrix that is not C-contiguous.
    is_row_major = isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous
    return matrix.take(rows, axis=0) if is_row_major else matrix[rows]


def subtract_from_rows(values: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    vector_width = math.gcd(
        len(values), round_down_to_power_of_two(VALUES_PER_LOOP // len(shift)), 64
    )
    if values.flags.c_contiguous and vector_width > 1 and values.size > VALUES_PER_LOOP:
        # Batch short rows to amortize NumPy's per-row loop overhead.
        shift = shift[None].repeat(vector_width, axis=0).ravel()
        values, out = values.reshape(-1, len(shift)), out.reshape(-1, len(shift))
    np.subtract(values, shift, out=out, casting="same_kind")


def encode_on_host(
    matrix: AnyArray, rows: AnyArray | range, scaler: Scaler, size: int, schema: Schema
) -> tuple[AnyArray, bool]:
    exponent, origin = np.asarray(scaler.exponent), np.asarray(scaler.origin)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(origin.dtype))
    scale = np.ldexp(1.0, -exponent.astype(np.int32)) if exponent.any() else None
    shift = origin.sum(0, dtype=np.float64)
    if matrix.dtype == dtype == np.float32 and scale is None and not origin[1].any():
        # A float32 `shift` is exact in this case, and avoids converting `matrix` to float64.
        shift = shift.astype(np.float32)
    encoded = allocate_aligned((size, matrix.shape[1]), dtype)
    step = max(round_down_to_power_of_two(VALUES_PER_BLOCK // matrix.shape[1]), 16)

    def encode_block(start: int) -> bool:
        values = cast(np.ndarray, take_rows(matrix, rows[start : start + step]))
        block = encoded[start : start + len(values)]
        with np.errstate(over="ignore"):
            scaled = values if scale is None else values * scale
            subtract_from_rows(scaled, shift, out=block)
        # Both comparisons are False if the block contains NaN.
        if block.min() >= -MAX_SCALED_VALUE and block.max() <= MAX_SCALED_VALUE:
            return True
        if np.isinf(values).any():
            check_finite(matrix, schema)
        np.clip(block, -MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=block)
        return not np.isnan(block).any()

    # Rows are gathered only in fitting. In scoring, the caller's batches run in parallel already.
    is_parallel = not isinstance(rows, range) and encoded.size >= PARALLEL_MIN_VALUES
    is_complete = all(run_jobs(encode_block, range(0, len(rows), step), parallel=is_parallel))
    encoded[len(rows) :] = encoded[len(rows) - 1] if len(rows) else 0
    return encoded, is_complete
