"""A model's outputs: class probabilities or the mean of a numeric target, with any offset."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model, compute_posterior
from jaxnb.tables.schema import Schema
from jaxnb.tables.targets import NumericTarget, read_offset


def needs_logits(schema: Schema) -> bool:
    """Whether the model computes only logits, which `convert_scores` turns into its outputs."""
    return schema.is_numeric_target or schema.has_offset


def select_scoring_function(schema: Schema) -> Callable[..., Any]:
    """Return the function that scores rows as [rows, outputs]: logits, or else the posterior."""
    return compute_mean_logits if needs_logits(schema) else compute_posterior


def compute_member_logits(model: Model, data: Data) -> Float[AnyArray, "rows members outputs"]:
    """Return each member's logits, without the offset and the target's origin."""
    (fitted,) = model.ensembles
    return fitted.compute_scores(data).transpose(2, 0, 1)


def compute_mean_logits(model: Model, data: Data) -> Float[AnyArray, "rows outputs"]:
    return compute_member_logits(model, data).mean(1)


def read_query_offset(
    schema: Schema, offset: Any, n_rows: int, retained_rows: np.ndarray | None = None
) -> Float[AnyArray, "rows outputs"] | None:
    """Validate the `offset` of the rows to score, which is required exactly if `fit` had one."""
    if schema.has_offset and offset is None:
        raise ValueError(
            "offset is None, but the model was fitted with an offset. Pass offset with each row's "
            "value, or offset=0 for the model's terms alone."
        )
    if not schema.has_offset and offset is not None:
        raise ValueError(
            "offset is set, but the model was fitted without an offset. Omit offset, or pass it to "
            "fit too."
        )
    return read_offset(offset, n_rows, schema.n_outputs, retained_rows)


def check_no_offset(function: str, schema: Schema, fix: str) -> None:
    if schema.has_offset:
        raise ValueError(
            f"{function} does not support a model that was fitted with an offset. {fix}"
        )


def complete_logits(schema: Schema, logits: AnyArray, offset: AnyArray | None) -> AnyArray:
    """Add the target's origin and `offset` to `logits` [..., rows, outputs].

    The result is float64 unless it is traced.
    """
    if is_traced(logits, offset):
        offset = None if offset is None else offset.astype(logits.dtype)
    else:
        logits = np.asarray(logits, np.float64)
    logits = logits + schema.origin
    return logits if offset is None else logits + offset[(None,) * (logits.ndim - 2)]


def convert_scores(schema: Schema, scores: AnyArray, offset: AnyArray | None) -> AnyArray:
    """Convert `scores` [..., rows, outputs] from `select_scoring_function` to the outputs."""
    if not needs_logits(schema):
        return scores
    if isinstance(schema.target, NumericTarget):
        return schema.target.apply_inverse_link(complete_logits(schema, scores, offset))
    log_posterior = convert_to_log_posterior(schema, scores, offset)
    return get_namespace(log_posterior).exp(log_posterior)


def convert_to_log_posterior(schema: Schema, logits: AnyArray, offset: AnyArray | None) -> AnyArray:
    total = complete_logits(schema, logits, offset)
    xp = get_namespace(total)
    total = total - total.max(-1, keepdims=True)
    return (total - xp.log(xp.exp(total).sum(-1, keepdims=True))).astype(logits.dtype)
