"""Read and validate per-row arguments, such as sample weights and groups, as 1-D arrays."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnb.backend.arrays import AnyArray, get_float_dtype, is_traced
from jaxnb.tables.columns import read_column
from jaxnb.tables.sources import FrameTable, is_frame
from jaxnb.tables.values import factorize_values, is_missing, to_category

# The minimum ratio of a positive weight to the largest weight, which prevents underflow to 0.
MIN_RELATIVE_WEIGHT = 1e-30


def read_vector(values: Any, argument: str, n_rows: int) -> AnyArray:
    """Read an array, list, series or single-column table as a vector of length `n_rows`."""
    if not isinstance(values, jax.core.Tracer):
        values = read_column(unwrap_single_column(values))
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{argument} has shape {values.shape}. Pass one value per row of X.")
    if len(values) != n_rows:
        raise ValueError(
            f"{argument} has {len(values)} values, but X has {n_rows} rows. "
            "Pass one value per row of X."
        )
    return values


def unwrap_single_column(values: Any) -> Any:
    has_one_column = is_frame(values) and values.shape[1] == 1
    return FrameTable.from_frame(values).get_column(0) if has_one_column else values


def read_groups(groups: Any, n_rows: int) -> AnyArray | None:
    """Encode `groups` as one integer per row."""
    if groups is None:
        return None
    groups = read_vector(groups, "groups", n_rows)
    if is_traced(groups):
        return groups.astype(np.int32)
    column = factorize_values(groups)
    if groups.dtype.kind in "biu":
        return column.codes.astype(np.int32)
    code_by_group: dict[Any, int] = {}
    for code, group in enumerate(column.distinct):
        if is_missing(group):
            raise ValueError(
                f"groups has a missing value in row {column.find_first_row(code)}. "
                "Set the row's group, or assign it a unique group identifier."
            )
    # " A7" and "A7" are the same group: separating them would leak data between folds.
    merged = [
        code_by_group.setdefault(to_category(group), len(code_by_group))
        for group in column.distinct
    ]
    return np.array(merged, np.int32)[column.codes]


def read_weights(sample_weight: Any, n_rows: int) -> AnyArray:
    """Validate `sample_weight` and scale it to a maximum of 1, as only the ratios matter."""
    dtype = get_float_dtype()
    if sample_weight is None:
        return np.ones(n_rows, dtype)
    weight = read_vector(sample_weight, "sample_weight", n_rows)
    if is_traced(weight):
        weight = weight.astype(dtype)
        return jnp.where(weight < 0, jnp.nan, weight / weight.max())
    weight = check_weights(weight, n_rows)
    if not weight.any():
        raise ValueError("sample_weight is zero in every row. Pass at least one positive weight.")
    return np.where(weight > 0, np.maximum(weight / weight.max(), MIN_RELATIVE_WEIGHT), 0).astype(
        dtype
    )


def check_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    """Validate `sample_weight`, and return it unscaled in float64."""
    raw_weight = read_vector(sample_weight, "sample_weight", n_rows)
    advice = "Pass finite, non-negative weights; a weight of 0 excludes its row."
    try:
        weight = np.array(raw_weight, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight is not numeric ({error}). {advice}") from None
    if (invalid_rows := np.flatnonzero(~np.isfinite(weight) | (weight < 0))).size:
        row = invalid_rows[0]
        cause = "a negative weight" if weight[row] < 0 else "a weight that is not finite"
        raise ValueError(f"sample_weight has {cause}, {weight[row]}, in row {row}. {advice}")
    return weight


def find_retained_rows(weight: AnyArray) -> np.ndarray | None:
    """Return the rows of positive `weight`, or None if that is all rows or `weight` is traced."""
    return None if is_traced(weight) or weight.all() else np.flatnonzero(weight)


def check_index_alignment(X: Any, **vectors: Any) -> None:
    """Reject pandas objects whose indexes contain the same labels in different orders."""
    # pandas is already imported if any argument is a pandas object.
    pd = sys.modules.get("pandas")
    indexed = [
        (name, argument.index)
        for name, argument in {"X": X, **vectors}.items()
        if pd and isinstance(argument, pd.DataFrame | pd.Series)
    ]
    for name, index in indexed[1:]:
        first_name, expected_index = indexed[0]
        if (
            len(index) != len(expected_index)
            or index.nlevels != expected_index.nlevels
            or index.equals(expected_index)
        ):
            continue
        if index.isin(expected_index).all() and expected_index.isin(index).all():
            raise ValueError(
                f"The indexes of {first_name} and {name} contain the same labels in a different "
                f"order, and rows are paired by position. Pass {name}.loc[{first_name}.index] to "
                f"align by label, or {name}.to_numpy() if the rows are already aligned."
            )
