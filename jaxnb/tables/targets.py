"""Validate numeric targets and offsets."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray, get_float_dtype, get_namespace, is_traced
from jaxnb.tables.values import is_missing
from jaxnb.tables.vectors import read_vector

# A target whose median exceeds this multiple of its median deviation is centered in float64.
MAX_RELATIVE_MEDIAN = 64
MAX_RELATIVE_OFFSET = 25  # With a log link, the limit on an offset minus the mean offset.
MAX_MAGNITUDE = 1e30  # Larger values, and nonzero values below its inverse, do not fit in float32.


@dataclass(frozen=True)
class NumericTarget:
    """A numeric target, whose mean is the inverse link of `origin` + logit + offset."""

    loss: str  # "squared_error", "poisson" or "gamma".
    # The part of the bias that is stored in float64. It is 0 unless the target is far from 0.
    origin: float = 0.0

    @property
    def link(self) -> Literal["identity", "log"]:
        return "identity" if self.loss == "squared_error" else "log"

    def apply_inverse_link(self, logits: AnyArray) -> AnyArray:
        return logits if self.link == "identity" else get_namespace(logits).exp(logits)


def read_numeric_target(
    y: Any, loss: str, n_rows: int, retained_rows: np.ndarray | None
) -> Float[AnyArray, " rows"]:
    """Validate `y` in `retained_rows` (None for all rows). It is float64 unless it is traced."""
    advice = (
        f"loss={loss!r} needs a numeric target. Convert y to numbers, such as days for a duration, "
        "or pass loss='log_loss' for class labels."
    )
    values = convert_to_float(read_vector(y, "y", n_rows), "y", advice)
    if is_traced(values):  # A traced target cannot be validated, so NaN exposes an invalid value.
        return jnp.where(mask_out_of_domain(values, loss), jnp.nan, values)
    values = fill_excluded_rows(values, retained_rows, 1.0)
    check_rows_finite(values, "y", "Drop the row, or give it a sample_weight of 0.")
    if (rows := np.flatnonzero(mask_out_of_domain(values, loss))).size:
        requirement = "non-negative" if loss == "poisson" else "positive"
        alternative = "squared_error" if values.min() < 0 else "poisson"
        raise ValueError(
            f"y is {values[rows[0]]:g} in row {rows[0]}, but loss={loss!r} needs a {requirement} "
            f"target. Correct or drop such rows, or pass loss={alternative!r}."
        )
    return values


def mask_out_of_domain(y: AnyArray, loss: str) -> AnyArray:
    return y <= 0 if loss == "gamma" else (y < 0) & (loss == "poisson")


def infer_numeric_target(
    y: AnyArray, offset: AnyArray | None, loss: str, retained_rows: np.ndarray | None
) -> NumericTarget:
    """Check the magnitude of the training target `y`, and choose its origin."""
    target = NumericTarget(loss)
    if is_traced(y, offset):
        return target
    if target.link == "log":
        check_offset_range(offset, retained_rows)
    values = y - offset[:, 0] if offset is not None and target.link == "identity" else y
    values = values if retained_rows is None else values[retained_rows]
    if not values.any():
        if loss == "poisson":
            raise ValueError("y is 0 in every row. loss='poisson' needs a positive count.")
        return target
    magnitude = np.median(np.abs(values[values != 0]))
    if not 1 / MAX_MAGNITUDE < magnitude < MAX_MAGNITUDE:
        raise ValueError(
            f"y has a median magnitude of {magnitude:g}, but the supported range is "
            f"{1 / MAX_MAGNITUDE:g} to {MAX_MAGNITUDE:g}. Convert y to another unit."
        )
    if target.link == "log":
        return target
    median = float(np.median(values))
    deviations = np.abs(values[values != median] - median)
    if not deviations.size:
        return NumericTarget(loss, median)
    if abs(median) <= MAX_RELATIVE_MEDIAN * (median_deviation := np.median(deviations)):
        return target
    # Rounding hides the median, which is a row's value.
    step = 2.0 ** math.ceil(math.log2(median_deviation))
    return NumericTarget(loss, step * round(median / step))


def check_offset_range(offset: AnyArray | None, retained_rows: np.ndarray | None) -> None:
    """Reject a training `offset` for a log link that is too wide to be a logarithm."""
    if offset is None:
        return
    values = offset if retained_rows is None else offset[retained_rows]
    if values.max() - values.mean() > MAX_RELATIVE_OFFSET:
        raise ValueError(
            f"offset ranges from {values.min():g} to {values.max():g}, but it is added to the "
            f"logarithm of the mean, and may exceed its own mean by at most {MAX_RELATIVE_OFFSET}. "
            "For an exposure, pass offset=np.log(exposure)."
        )


def read_offset(
    offset: Any, n_rows: int, n_outputs: int, retained_rows: np.ndarray | None = None
) -> Float[AnyArray, "rows outputs"] | None:
    """Validate `offset`, and return one column per class, or one for a numeric target.

    For two classes, a vector is the log odds of the second class. A scalar applies to every row.
    """
    if offset is None:
        return None
    advice = "Pass numbers on the scale of the link, such as log exposure or log odds."
    is_matrix = n_outputs > 2 or (n_outputs == 2 and np.shape(offset)[1:] == (2,))
    if np.ndim(offset) and not is_matrix:
        offset = read_vector(offset, "offset", n_rows)
    values = convert_to_float(offset if is_traced(offset) else np.asarray(offset), "offset", advice)
    xp = get_namespace(values)
    if is_matrix and values.ndim and values.shape != (n_rows, n_outputs):
        raise ValueError(
            f"offset has the shape {values.shape}, but X has {n_rows} rows and y has {n_outputs} "
            f"classes. Pass logits of shape {(n_rows, n_outputs)}, ordered by the sorted labels."
        )
    if is_matrix:
        values = xp.broadcast_to(values, (n_rows, n_outputs))
    else:
        values = xp.pad(xp.broadcast_to(values, (n_rows,))[:, None], [(0, 0), (n_outputs - 1, 0)])
    if is_traced(values):
        return values
    values = fill_excluded_rows(values, retained_rows, 0.0)
    check_rows_finite(values, "offset", "Pass finite offsets; an exposure of 0 has no logarithm.")
    return values


def convert_to_float(values: AnyArray, argument: str, advice: str) -> AnyArray:
    """Convert numbers, booleans and numeric strings to float64, or traced ones to JAX's float."""
    if is_traced(values):
        return jnp.asarray(values, get_float_dtype())
    if values.dtype.kind in "biufV":  # bfloat16 has kind "V".
        return np.asarray(values).astype(np.float64)
    converted = np.full(values.shape, np.nan)
    for index, value in np.ndenumerate(values):
        if is_missing(value):
            continue
        try:
            converted[index] = float(value if values.dtype.kind == "O" else str(value))
        except (TypeError, ValueError):
            row = f" in row {index[0]}" if index else ""
            raise ValueError(
                f"{argument} is {str(value)!r}{row}, which is not a number. {advice}"
            ) from None
    return converted


def fill_excluded_rows(values: AnyArray, retained_rows: np.ndarray | None, fill: float) -> AnyArray:
    if retained_rows is None:
        return values
    filled = np.full_like(values, fill)
    filled[retained_rows] = values[retained_rows]
    return filled


def check_rows_finite(values: AnyArray, argument: str, advice: str) -> None:
    if (indices := np.argwhere(~np.isfinite(values))).size:
        value = values[tuple(indices[0])]
        description = "a missing value (NaN)" if np.isnan(value) else f"an infinite value ({value})"
        raise ValueError(f"{argument} has {description} in row {indices[0, 0]}. {advice}")
