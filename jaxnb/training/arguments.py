"""Read and validate the arguments of a fit, and reject fits that would exceed memory limits."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    divide_safely,
    fill_missing,
    get_float_dtype,
    get_namespace,
    is_sparse,
    is_traced,
    segment_sum,
)
from jaxnb.core.bags import Bags
from jaxnb.core.config import Config, Family, needs_host
from jaxnb.core.settings import MAX_MODEL_BYTES
from jaxnb.model.outputs import read_query_offset
from jaxnb.model.params import Params
from jaxnb.runtime.sparse import is_sparse_block, supports_sparse
from jaxnb.tables.conversion import append_calendar_columns, check_finite, read_matrix
from jaxnb.tables.inference import MIN_LEVEL_ROWS, infer_schema, prepare_evidence_levels
from jaxnb.tables.labels import REGRESSION_ADVICE, Labels, encode_known_labels, encode_labels
from jaxnb.tables.schema import Schema
from jaxnb.tables.sources import open_table
from jaxnb.tables.targets import (
    NumericTarget,
    infer_numeric_target,
    read_numeric_target,
    read_offset,
)
from jaxnb.tables.values import format_values
from jaxnb.tables.vectors import (
    check_index_alignment,
    check_weights,
    find_retained_rows,
    read_groups,
    read_weights,
)
from jaxnb.training.calendar import add_calendar_columns

MAX_CLASSES = 10_000
MAX_LEVELS = 1_000_000
# Limit on densifying a sparse table. A tree fit uses 4 GB of memory at this size.
MAX_DENSE_VALUES = 100_000_000


class Examples(NamedTuple):
    """Labeled rows, encoded numerically, in input order."""

    matrix: Matrix
    y: AnyArray
    weight: AnyArray
    groups: AnyArray | None
    schema: Schema
    # The weight of one observation, if the sample weights are integers.
    unit: float | None = None
    # The input row index of each row, set by `resolve_observations`.
    source: np.ndarray | None = None
    # Whether `sample_weight` is traced, so that any weight may be 0.
    is_masked: bool = False
    target: AnyArray | None = None  # A numeric target. `y` is then 0 in every row.
    offset: AnyArray | None = None  # [rows, outputs].

    def select_rows(self, rows: np.ndarray) -> "Examples":
        """Index every per-row array by `rows`."""
        names = "matrix", "y", "weight", "groups", "source", "target", "offset"
        arrays = {name: getattr(self, name) for name in names}
        return self._replace(**{n: a[rows] for n, a in arrays.items() if a is not None})

    @property
    def input_row_count(self) -> int:
        """The number of input rows, before frequency weights were expanded."""
        return len(self.y) if self.source is None else int(self.source[-1]) + 1

    def average_by_source(self, results: AnyArray) -> AnyArray:
        """Average the finite `results` of the rows that were expanded from each input row."""
        if self.source is None or len(self.source) == self.input_row_count:
            return results
        sum_by_source = partial(segment_sum, segment=self.source, n_segments=self.input_row_count)
        is_finite = get_namespace(results).isfinite(results).astype(results.dtype)
        return divide_safely(
            sum_by_source(fill_missing(results)), sum_by_source(is_finite), fill_value=np.nan
        )


def read_examples(
    X: Any,
    y: Any,
    cfg: Config,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    offset: Any = None,
    keep_on_device: bool = False,
) -> Examples:
    """Read and validate the training rows, and infer their schema."""
    check_index_alignment(X, y=y, sample_weight=sample_weight, groups=groups, offset=offset)
    table = open_table(X, keep_on_device=keep_on_device)
    n_rows, n_columns = table.shape
    if n_rows == 0:
        required = "one row" if cfg.numeric_loss else "one row of each of two classes"
        raise ValueError(f"X has no rows. Pass at least {required}.")
    if n_columns == 0:
        raise ValueError("X has no columns. Pass at least one column.")
    weight = read_weights(sample_weight, n_rows)
    retained_rows = find_retained_rows(weight)
    target, codes, target_values, offset = read_target(y, offset, cfg, n_rows, retained_rows)
    has_concrete_weights = sample_weight is not None and not is_traced(weight)
    unit = compute_observation_weight(sample_weight, n_rows) if has_concrete_weights else None
    schema, coded = infer_schema(table, target, cfg.likelihood, retained_rows, cfg.n_levels)
    schema = replace(schema, has_offset=offset is not None)
    if any(family.learner.uses_missing for family in cfg.families):
        counts = count_observations(codes, weight, unit)
        row_indices = retained_rows if counts is None else np.repeat(np.arange(n_rows), counts)
        schema = prepare_evidence_levels(schema, coded, row_indices)
    matrix = read_matrix(table, schema, coded)
    schema = add_calendar_columns(schema, cfg, table, coded, matrix, retained_rows)
    check_limits(schema, resolve_learners(cfg, schema, weight))
    matrix = densify_if_needed(append_calendar_columns(matrix, schema), schema, cfg)
    if retained_rows is not None:
        check_finite(matrix, schema)  # Encoding checks only the retained rows.
    if is_traced(codes):
        # A traced label cannot be validated, and JAX would wrap or clip it. NaN exposes the error.
        weight = jnp.where(
            (codes >= 0) & (codes < schema.n_outputs) | (weight == 0), weight, jnp.nan
        )
    is_masked = is_traced(sample_weight) if not isinstance(sample_weight, list) else False
    groups = read_groups(groups, n_rows)
    return Examples(
        matrix, codes, weight, groups, schema, unit, None, is_masked, target_values, offset
    )


def read_target(
    y: Any, offset: Any, cfg: Config, n_rows: int, retained_rows: np.ndarray | None
) -> tuple[Labels | NumericTarget, AnyArray, AnyArray | None, AnyArray | None]:
    """Return the target's description, the class codes, any numeric values, and any offset."""
    if offset is not None and not (cfg.averages_logits and cfg.families[0].learner.accepts_offset):
        raise ValueError(
            "offset is set, but only additive() without calibration accepts an offset. Pass that "
            "as cfg, or make the offset a column of X."
        )
    if loss := cfg.numeric_loss:
        values = read_numeric_target(y, loss, n_rows, retained_rows)
        offset = read_offset(offset, n_rows, 1, retained_rows)
        target = infer_numeric_target(values, offset, loss, retained_rows)
        return target, np.zeros(n_rows, np.int32), values, offset
    labels, codes = encode_labels(y, n_rows, retained_rows, cfg.n_classes)
    check_classes(
        cfg, labels, "" if retained_rows is None else " in its rows of positive sample_weight"
    )
    return labels, codes, None, read_offset(offset, n_rows, len(labels), retained_rows)


def count_observations(y: AnyArray, weight: AnyArray, unit: float | None) -> np.ndarray | None:
    """Return frequency weights capped at `MIN_LEVEL_ROWS`, or None for other kinds of weights."""
    if unit is None or is_traced(y):
        return None
    labels, positive = y[weight > 0], weight[weight > 0]
    # Weights that are constant within each class are class weights, not frequency weights.
    if len(np.unique(labels + 1j * positive)) == len(np.unique(labels)):
        return None
    return np.minimum(np.round(np.asarray(weight) / unit), MIN_LEVEL_ROWS).astype(int)


def resolve_learners(cfg: Config, schema: Schema, weight: AnyArray) -> Config:
    """Replace each learner of `cfg` by the one that its `for_table` selects."""
    n_rows = len(weight) if is_traced(weight) else int(np.count_nonzero(weight))
    families = (replace(f, learner=f.learner.for_table(schema, n_rows)) for f in cfg.families)
    return replace(cfg, families=tuple(families))


def compute_observation_weight(sample_weight: Any, n_rows: int) -> float | None:
    """Return the normalized weight of one observation, or None unless all weights are integers."""
    weights = check_weights(sample_weight, n_rows)
    return 1 / weights.max() if (weights == np.round(weights)).all() else None


def read_query(params: Params, X: Any, keep_on_device: bool = False) -> Matrix:
    keep_on_device = keep_on_device and not needs_host(params.model.families)
    return read_matrix(open_table(X, keep_on_device=keep_on_device), params.schema)


def read_bags(bags: object, cfg: Config, shape: tuple[int, int]) -> tuple[Bags, ...]:
    """Validate `bags` against the `shape` of X, and return one `Bags` per family."""
    n_families = len(cfg.families)
    if bags is None:
        bags = (Bags(),) * n_families
    elif isinstance(bags, Bags):
        bags = (bags,)
    if not isinstance(bags, tuple | list) or list(map(type, bags)) != [Bags] * n_families:
        length = f" of length {len(bags)}" if isinstance(bags, tuple | list) else ""
        raise TypeError(
            f"bags must be a jaxnb.Bags for each of {n_families} families, "
            f"as returned by jaxnb.draw, but is {type(bags).__name__}{length}."
        )
    return tuple(read_family_bags(*pair, shape) for pair in zip(bags, cfg.families, strict=True))


def read_family_bags(bags: Bags, family: Family, shape: tuple[int, int]) -> Bags:
    rows, columns = (None if a is None else get_namespace(a).asarray(a) for a in bags)
    n_members = next((len(a) for a in (rows, columns) if a is not None and a.ndim), 0)
    for name, array, size in zip(Bags._fields, (rows, columns), shape, strict=True):
        if array is not None and (array.shape != (n_members, size) or not n_members):
            raise ValueError(
                f"bags.{name} has the shape {array.shape}. Pass [members, {name}], "
                f"with X's {size:,} {name} and the same members in rows and columns."
            )
    if rows is not None:
        rows = rows.astype(get_float_dtype())
        if is_traced(rows):
            # Traced weights cannot be validated, so NaN exposes negative ones.
            rows = jnp.where(rows < 0, jnp.nan, rows)
        else:
            check_bag_weights("rows", rows)
    return Bags(rows, None if columns is None else read_bag_columns(columns, family))


def read_bag_columns(columns: AnyArray, family: Family) -> AnyArray:
    """Return a boolean mask, or float weights if `columns` is traced or not binary."""
    if columns.dtype == bool:
        return columns
    weights = columns.astype(get_float_dtype())
    if is_traced(weights):
        return weights
    is_binary = (weights == 0) | (weights == 1)
    if is_binary.all():
        return weights != 0
    if not family.learner.accepts_column_weights:
        member, column = np.argwhere(~is_binary)[0]
        raise ValueError(
            f"bags.columns[{member}, {column}] is {weights[member, column]:g}, but only NaiveBayes "
            f"accepts column weights. Pass a mask of 0 and 1 for {type(family.learner).__name__}."
        )
    check_bag_weights("columns", weights)
    return weights


def check_bag_weights(field_name: str, weights: AnyArray) -> None:
    if (is_invalid := ~np.isfinite(weights) | (weights < 0)).any():
        member, index = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"bags.{field_name}[{member}, {index}] is {weights[member, index]}. "
            "Pass finite, non-negative weights."
        )


def check_calibration_bags(family: Family, bags: Bags) -> None:
    """Raise unless `bags` has out-of-bag rows or, without a bootstrap, allows cross-fitting."""
    if family.rows == "none":
        can_calibrate = not is_traced(bags) and all(
            array is None or (array == 1).all() for array in bags
        )
    else:
        can_calibrate = bags.rows is None or is_traced(bags.rows) or not bags.rows.all()
    if not can_calibrate:
        raise ValueError(
            "To calibrate with the bags argument, cfg must use a bootstrap and bags.rows must "
            "have out-of-bag rows (entries of 0). Otherwise fit without calibration, and call "
            "jaxnb.calibrate on held-out rows."
        )


def check_not_expanded(examples: Examples) -> None:
    if len(examples.y) > examples.input_row_count:
        raise ValueError(
            "X is a table of counts, whose observations are sampled individually, so bags.rows "
            "cannot specify them by row. Repeat each row by its count, or pass "
            "groups=range(len(y))."
        )


def read_held_out_examples(
    X: Any, y: Any, schema: Schema, sample_weight: Any = None, offset: Any = None
) -> Examples:
    """Read and validate rows on which a fitted model is evaluated or calibrated."""
    check_index_alignment(X, y=y, sample_weight=sample_weight, offset=offset)
    matrix = read_matrix(open_table(X), schema)
    n_rows = matrix.shape[0]
    if n_rows == 0:
        raise ValueError("X has no rows. Pass labeled rows that the model was not fitted on.")
    check_finite(matrix, schema)
    weight = read_weights(sample_weight, n_rows)
    retained_rows = find_retained_rows(weight)
    offset = read_query_offset(schema, offset, n_rows, retained_rows)
    if isinstance(schema.target, NumericTarget):
        values = read_numeric_target(y, schema.target.loss, n_rows, retained_rows)
        codes = np.zeros(n_rows, np.int32)
        return Examples(matrix, codes, weight, None, schema, target=values, offset=offset)
    codes = encode_known_labels(y, n_rows, schema.target, retained_rows)
    return Examples(matrix, codes, weight, None, schema, offset=offset)


def densify_if_needed(matrix: Matrix, schema: Schema, cfg: Config) -> Matrix:
    """Convert a sparse `matrix` to a dense one, unless `cfg` supports sparse token counts."""
    if not is_sparse(matrix):
        return matrix
    keeps_counts_sparse = supports_sparse(cfg.families, schema.blocks)
    dense = (
        len(b.columns) for b in schema.blocks if not (keeps_counts_sparse and is_sparse_block(b))
    )
    check_dense_size(matrix.shape[0], sum(dense), keeps_counts_sparse)
    return matrix if keeps_counts_sparse else matrix.toarray()


def check_classes(cfg: Config, labels: Labels, qualifier: str = "") -> None:
    if len(labels) < 2:
        raise ValueError(
            f"y has only one class, {format_values(labels.values)}{qualifier}. "
            "Pass rows of at least two classes."
        )
    fix = f"Pass one prior for each of {format_values(labels.values)}."
    if cfg.labels is not None and cfg.labels != tuple(labels.to_array()):
        raise ValueError(
            f"prior has the labels {format_values(cfg.labels)}, which differ from those of y. {fix}"
        )
    for family in cfg.families:
        if (prior := family.learner.given_prior) is not None and len(prior) != len(labels):
            raise ValueError(f"prior has {len(prior)} values for {len(labels)} classes. {fix}")


def check_limits(schema: Schema, cfg: Config) -> None:
    """Raise if the number of classes, a column's levels or the model size exceeds its limit."""
    n_classes = schema.n_outputs
    per_class = sum(
        family.learner.estimate_size(schema.blocks, family.n_members) for family in cfg.families
    )
    masks = sum(family.n_members for family in cfg.families) * schema.n_columns
    size = (n_classes * per_class + masks) * get_float_dtype().itemsize
    size_message = f"The model would take {size / 1e9:,.2f} GB"
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"y has {n_classes:,} classes, and the limit is {MAX_CLASSES:,}. {size_message}. "
            f"Check that y is not an identifier, or merge rare classes. {REGRESSION_ADVICE}"
        )
    for categories in schema.categories:
        if len(categories.values) > MAX_LEVELS:
            name = schema.get_name(categories.column)
            raise ValueError(
                f"Column {name!r} has {len(categories.values):,} levels, "
                f"and the limit is {MAX_LEVELS:,}. {size_message}. "
                "Drop the column, or merge rare levels."
            )
    if size > MAX_MODEL_BYTES:
        fix = "Use naive_bayes()" if len(cfg.families) > 1 else "Reduce n_members"
        raise ValueError(
            f"{size_message}, and the limit is {MAX_MODEL_BYTES / 1e9:g} GB: {per_class:,} "
            f"parameters for each of {n_classes:,} classes. {fix}, drop columns, or merge rare "
            "classes or levels."
        )


def check_dense_size(n_rows: int, n_columns: int, keeps_counts_sparse: bool) -> None:
    if n_rows * n_columns > MAX_DENSE_VALUES:
        fix = "Declare counts in likelihood" if keeps_counts_sparse else "Use pav_gnb() for counts"
        raise ValueError(
            f"X is sparse, but this model needs {n_rows:,} × {n_columns:,} dense values, and "
            f"the limit is {MAX_DENSE_VALUES:,}. {fix}, or pass fewer rows or columns."
        )


def check_result_size(function: str, shape: tuple[int, ...], fix: str) -> None:
    if (size := math.prod(shape) * get_float_dtype().itemsize) > MAX_MODEL_BYTES:
        raise ValueError(
            f"{function} would need {size / 1e9:,.2f} GB for an array of shape {shape}, and the "
            f"limit is {MAX_MODEL_BYTES / 1e9:g} GB. {fix}"
        )
