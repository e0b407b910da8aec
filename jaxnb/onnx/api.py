"""Export a model as an ONNX file, for inference in any language and without JAX.

The graph is produced by tracing `jaxnb.core.ensemble.compute_posterior` and translating its jaxpr,
so no model has a second implementation.
"""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

try:
    import onnx
except ModuleNotFoundError as error:
    error.add_note('jaxnb.onnx requires this package. Install it with: pip install "jaxnb[onnx]"')
    raise

from jaxnb.backend.arrays import AnyArray, get_float_dtype
from jaxnb.backend.double_float import DoubleFloat, to_double_float
from jaxnb.backend.execution import force
from jaxnb.backend.progress import show_progress
from jaxnb.core.config import needs_exact_values
from jaxnb.core.data import Block, Data
from jaxnb.core.ensemble import Model
from jaxnb.core.settings import check_concrete
from jaxnb.learners.additive.tabulation import expand_logits
from jaxnb.model.outputs import convert_scores, needs_logits, select_scoring_function
from jaxnb.model.params import Params, read_params
from jaxnb.onnx.columns import (
    ML_DOMAIN,
    ORDERED_MISSING_CODE,
    declare_inputs,
    encode_json,
    read_inputs,
)
from jaxnb.onnx.graph import ROWS, Graph, Tensor, declare_tensor
from jaxnb.onnx.translation import translate_function
from jaxnb.runtime.blocks import RowFunction
from jaxnb.storage.atomic_write import write_atomically
from jaxnb.storage.metadata import encode_metadata
from jaxnb.storage.upgrades import may_contain_training_rows
from jaxnb.tables.conversion import COUNT_LIKELIHOODS, append_calendar_columns
from jaxnb.tables.scaling import MAX_SCALED_VALUE
from jaxnb.tables.schema import Schema

# The oldest versions with StringSplit and a float64 LabelEncoder. Newer ones would exclude older
# runtimes.
OPERATOR_SETS, IR_VERSION = {"": 20, ML_DOMAIN: 4}, 9
OFFSET_INPUT = "offset"
ROW_SCOPE = jax.export.SymbolicScope()  # Makes the row counts of all inputs one symbol.
MAX_FILE_BYTES = 2 * 10**9  # The size limit of a Protocol Buffers message.


@show_progress
def export(
    path: str | os.PathLike[str],
    params: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    allow_rows: bool = False,
) -> None:
    """Write a model's `posterior` or predicted mean, with its input encoding, as one ONNX file.

    The file has one input of shape [rows] per column, named after the column. Text categories are
    strings, with "" for a missing value. All other inputs are float64, with NaN for a missing
    value: dates are seconds since 1970, and booleans are 0 and 1. The output is NaN for a row that
    `posterior` would reject because of an infinite value or a negative count. A model fitted with
    an offset has the further float64 input `offset`: [rows], or [rows, classes] beyond two classes.

    Args:
        path: The output path. If writing fails, an existing file is left unchanged.
        params: A fitted model or estimator.
        metadata: User metadata to store in the file, as for `save`.
        allow_rows: Whether to allow exporting a blend fitted by jaxnb 0.1.0, which contains
            training rows.

    Returns:
        Nothing. The file's output is `posterior`, [rows, classes], or for a numeric target
        `prediction`, [rows]. Its metadata has `classes` (empty for a numeric target), `columns` and
        `metadata`, each as JSON.

    Examples:
        >>> import jax, jaxnb, onnxruntime, tempfile
        >>> X, y = [{"dose": dose} for dose in (0.0, 1.0, 4.0, 5.0)], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jaxnb.onnx.export(f"{directory}/model.onnx", params)
        ...     session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
        >>> print(session.run(["posterior"], {"dose": np.array([2.4])})[0].round(3))
        [[0.832 0.168]]
    """
    params = read_params(params)
    check_concrete("export", params)
    user_metadata = encode_metadata({} if metadata is None else metadata)
    if not allow_rows and may_contain_training_rows(params):
        raise ValueError(
            "params may contain training rows, because blends fitted by jaxnb 0.1.0 store them. "
            "Refit the model, or pass allow_rows=True if the recipients of the file may access "
            "those rows."
        )
    schema = params.schema
    output_name = "prediction" if schema.is_numeric_target else "posterior"
    offsets = [declare_offset(schema)] if schema.has_offset else []
    offset_names = [offset.name for offset in offsets]
    inputs = declare_inputs(schema, [output_name, *offset_names])
    graph = Graph([*(column_input.name for column_input in inputs), *offset_names])
    try:
        result = add_scorer(graph, params, read_inputs(graph, inputs))
        if needs_logits(schema):
            with jax.enable_x64(True):
                result = translate_function(
                    graph, partial(convert_logits, schema), result, *offsets
                )
    except NotImplementedError as error:
        raise ValueError(
            f"params cannot be exported: its scorer uses {error}, which jaxnb cannot translate "
            "to ONNX. Rewrite the custom learner, likelihood or pooling without it, or score with "
            "jaxnb."
        ) from None
    graph.nodes.append(onnx.helper.make_node("Identity", [result.name], [output_name]))
    if (size := sum(array.nbytes for array in graph.constants.values())) > MAX_FILE_BYTES:
        raise ValueError(
            f"The arrays of params total {size / 1e9:.2f} GB, but an ONNX file is limited to "
            f"{MAX_FILE_BYTES / 1e9:g} GB. Reduce n_members, or merge rare classes or levels."
        )
    graph_proto = graph.build_proto(
        [column_input.build_value_info() for column_input in inputs]
        + [declare_tensor(offset.name, offset.dtype, offset.shape) for offset in offsets],
        [declare_tensor(output_name, result.dtype, result.shape)],
    )
    classes = () if schema.is_numeric_target else params.classes
    properties = {
        "classes": json.dumps(list(map(encode_json, classes))),
        "columns": json.dumps([column_input.build_metadata() for column_input in inputs]),
        "metadata": user_metadata,
    }
    write_atomically(Path(path), serialize_model(graph_proto, properties))


def declare_offset(schema: Schema) -> Tensor:
    (n_rows,) = jax.export.symbolic_shape(ROWS, scope=ROW_SCOPE)
    shape = (n_rows,) if schema.n_logits == 1 else (n_rows, schema.n_logits)
    return Tensor(OFFSET_INPUT, shape, np.dtype(float))


def convert_logits(schema: Schema, logits: Array, offset: AnyArray | None = None) -> Array:
    """Add the origin and the offset in float64, and apply the inverse link."""
    if offset is not None and offset.ndim == 1:
        offset = expand_logits(offset[:, None], schema.n_outputs)
    outputs: Any = convert_scores(schema, logits.astype(float), offset)
    return outputs[:, 0] if schema.is_numeric_target else outputs.astype(logits.dtype)


def add_scorer(graph: Graph, params: Params, matrix_name: str) -> Tensor:
    """Add the nodes that scale and score the matrix `matrix_name`, and return the scores."""
    (n_rows,), schema = jax.export.symbolic_shape(ROWS, scope=ROW_SCOPE), params.schema
    matrix = Tensor(matrix_name, (n_rows, schema.n_input_columns), np.dtype(float))
    dtype = get_float_dtype()
    ordered_columns = [categories.column for categories in schema.categories if categories.ordered]
    is_ordered = np.isin(range(schema.n_columns), ordered_columns)
    is_ordered[schema.n_input_columns :] = False  # In a calendar column, NaN is a missing value.
    is_count = schema.mask_likelihoods(COUNT_LIKELIHOODS)
    with force("plain"):
        with jax.enable_x64(True):
            matrix = translate_function(
                graph, partial(append_calendar_columns, schema=schema), matrix
            )
            scale_and_origin = params.units.to_affine()
            values, exact = translate_function(
                graph, partial(encode_matrix, dtype), matrix, is_ordered, *scale_and_origin
            )
            is_invalid = translate_function(graph, find_invalid_rows, matrix, is_count)
        exact = exact if needs_exact_values(params.model.families) else None
        return translate_function(
            graph,
            partial(compute_masked_scores, select_scoring_function(schema)),
            params.model,
            schema.blocks,
            values,
            exact,
            is_invalid,
        )


def encode_matrix(
    dtype: np.dtype,
    matrix: Float[Array, "rows columns"],
    is_ordered: Bool[Array, " columns"],
    scale: Array,
    origin: Array,
) -> tuple[Float[Array, "rows columns"], DoubleFloat]:
    """Scale `matrix` in float64 and cast it to `dtype` last, as on the host."""
    is_unseen = is_ordered[None] & jnp.isnan(matrix)
    matrix = jnp.where(is_ordered[None] & (matrix == ORDERED_MISSING_CODE), jnp.nan, matrix)
    shifted = matrix / scale[None] - (origin / scale)[None]
    values = shifted.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE).astype(dtype)
    return values, to_double_float(matrix, is_unseen)


def find_invalid_rows(
    matrix: Float[Array, "rows columns"], is_count: Bool[Array, " columns"]
) -> Bool[Array, " rows"]:
    return (jnp.isinf(matrix) | (is_count[None] & (matrix < 0))).any(1)


def compute_masked_scores(
    function: RowFunction,
    model: Model,
    blocks: tuple[Block, ...],
    values: Array,
    exact: Array | None,
    is_invalid: Array,
) -> Float[Array, "rows classes"]:
    def score_batch(values: Array, exact: Array | None) -> Array:
        return function(model, Data(values, blocks, False, exact=exact))

    try:
        scores = score_batch(values, exact)
    except (TypeError, jax.errors.InconclusiveDimensionOperation):
        # A learner requires a static row count, so map `score_batch` over single rows (slower).
        rows = jax.tree.map(lambda array: array[:, None], (values, exact))
        scores = jax.vmap(score_batch)(*rows)[:, 0]
    # An ONNX graph cannot raise an error, so invalid rows get NaN.
    return jnp.where(is_invalid[:, None], jnp.nan, scores)


def serialize_model(graph: onnx.GraphProto, metadata: dict[str, str]) -> bytes:
    operator_sets = [onnx.helper.make_opsetid(*pair) for pair in OPERATOR_SETS.items()]
    model = onnx.helper.make_model(
        graph, opset_imports=operator_sets, ir_version=IR_VERSION, producer_name="jaxnb"
    )
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()
