"""Encode training examples as the scaled, class-sorted arrays that learners are fitted on."""

from typing import cast

import jax
import numpy as np

from jaxnb.backend.arrays import AnyArray, get_namespace, is_sparse, is_traced
from jaxnb.backend.namespace import xp
from jaxnb.core.bags import Bags
from jaxnb.core.data import Data, Rows
from jaxnb.runtime.fitting import tile_rows
from jaxnb.runtime.sparse import check_untraced_inputs, partition_columns
from jaxnb.tables.conversion import check_finite
from jaxnb.tables.scaling import (
    Scaler,
    encode_double_float_rows,
    encode_on_device,
    encode_rows,
    fit_scaler,
    make_identity_scaler,
)
from jaxnb.training.arguments import Examples
from jaxnb.training.targets import attach_target


def build_row_layout(examples: Examples, max_rows: int | None = None) -> Rows:
    """Sort the rows by class, in the tiles that the active backend needs."""
    _, y, weight, groups, schema = examples[:5]
    shape = max_rows or len(y), schema.n_columns, schema.n_outputs
    return tile_rows(y, weight, groups, shape, examples.is_masked)


def encode_examples(
    examples: Examples, max_rows: int | None = None, exact: bool = False
) -> tuple[list[Data], Scaler]:
    """Fit a scaler and encode the rows as one table, or as one per column partition if sparse.

    With `exact`, a dense table also stores its unscaled values as double-floats, for learners that
    compare values.
    """
    rows = attach_target(build_row_layout(examples, max_rows), examples)
    if is_sparse(examples.matrix):
        return encode_sparse_matrix(examples, rows)
    data, scaler = encode_dense_matrix(examples, rows, exact)
    return [data], scaler


def encode_sparse_matrix(examples: Examples, rows: Rows) -> tuple[list[Data], Scaler]:
    """Encode each column partition. Token counts stay sparse and unscaled."""
    check_untraced_inputs(rows)
    exponent, origin = jax.tree.map(np.array, make_identity_scaler(examples.schema))
    tables = []
    for partition in partition_columns(examples.schema):
        matrix = partition.extract_values(examples.matrix)
        if partition.is_sparse:
            is_complete = not np.isnan(matrix.data).any()
            data = Data(matrix[rows.source], partition.schema.blocks, is_complete, rows)
        else:
            dense_examples = examples._replace(matrix=matrix, schema=partition.schema)
            data, scaler = encode_dense_matrix(dense_examples, rows)
            exponent[partition.columns], origin[:, partition.columns] = scaler
        tables.append(data)
    return tables, Scaler(exponent, origin)


def encode_dense_matrix(examples: Examples, rows: Rows, exact: bool = False) -> tuple[Data, Scaler]:
    """Scale and reorder a dense matrix, in NumPy unless an input is traced."""
    matrix, schema, weight = cast(AnyArray, examples.matrix), examples.schema, examples.weight
    can_have_zero_weights = examples.is_masked or not is_traced(weight)
    scaler = fit_scaler(matrix, schema, examples.y, weight if can_have_zero_weights else None)
    values: AnyArray
    if is_traced(matrix):
        values, is_complete = encode_on_device(matrix[rows.source], scaler), False
    elif is_traced(scaler, rows):
        check_finite(matrix, schema)
        values = encode_on_device(matrix, scaler)[rows.source]
        is_complete = not np.isnan(matrix).any()
    else:
        used_rows = rows.source[: rows.n_used_rows]
        values, is_complete = encode_rows(matrix, used_rows, scaler, len(rows.source), schema)
    exact_values = encode_double_float_rows(matrix, rows.source) if exact else None
    return Data(values, schema.blocks, is_complete, rows, exact_values), scaler


def replace_zero_weight_rows(data: Data) -> Data:
    """Overwrite rows of weight 0 with a weighted row, so that they cannot affect `prepare`."""
    has_weight = data.rows.rank >= 0
    indices = xp.arange(len(has_weight), dtype=xp.int32)
    source = xp.where(has_weight, indices, has_weight.argmax().astype(xp.int32))
    return data.map_values(lambda values: xp.asarray(values)[source])


def expand_bags(bags: Bags, examples: Examples) -> Bags:
    """Repeat the entries of `bags.rows` for rows that were expanded by their frequency weights."""
    if bags.rows is None or len(examples.y) == examples.input_row_count:
        return bags
    return bags._replace(rows=get_namespace(bags).take(bags.rows, examples.source, axis=1))


def reorder_bags(bags: Bags, rows: Rows) -> Bags:
    """Reorder `bags.rows` from the input row order to the layout `rows`."""
    if bags.rows is None:
        return bags
    return bags._replace(rows=get_namespace(bags, rows).take(bags.rows, rows.source, axis=1))
