"""Per-row feature attribution, in closed form or by sampled Shapley values."""

from collections.abc import Callable, Collection, Hashable, Mapping, Set
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Key

from jaxnb.backend.arrays import Matrix
from jaxnb.backend.progress import show_progress
from jaxnb.core.learner import Linear
from jaxnb.core.settings import check_concrete, make_numpy_generator, read_integer
from jaxnb.evaluate.decomposition import Decomposition
from jaxnb.evaluate.inspection import describe_members
from jaxnb.evaluate.reasons import Explanation
from jaxnb.evaluate.row_values import RowValues
from jaxnb.inspection.additive_attribution import decompose_by_terms
from jaxnb.inspection.model_structure import is_additive, is_one_family
from jaxnb.inspection.naive_bayes_attribution import decompose_by_likelihood
from jaxnb.inspection.shapley import estimate_shapley_values
from jaxnb.model.outputs import complete_logits, needs_logits, read_query_offset
from jaxnb.model.params import Params, ParamsLike, read_params
from jaxnb.tables.conversion import check_finite, read_matrix
from jaxnb.tables.schema import Schema
from jaxnb.tables.sources import open_table
from jaxnb.tables.vectors import check_index_alignment
from jaxnb.training.arguments import check_result_size, read_query


@show_progress
def explain(
    params: ParamsLike,
    X: Any,
    *,
    background: Any = None,
    key: Key[Array, ""] | None = None,
    n_permutations: int = 128,
    names: Any = None,
    offset: Any = None,
) -> Explanation:
    """Decompose each row's posterior into a baseline and one contribution per column.

    With a `background`, the contributions are Shapley values, which work for any model: the change
    in the posterior when the row's value replaces that of a background row. The baseline is the
    mean posterior of the background.

    Without a `background`, two kinds of model have a much faster closed form. `additive()` returns
    the score of each column and interaction, in log odds. For naive Bayes members, the
    contributions derive from the per-column log likelihoods: the baseline is the prior, and a
    missing value contributes 0.

    With a numeric target or an offset, contributions are always on the scale of the link, and
    each row's baseline includes its offset.

    Args:
        params: A fitted model.
        X: The rows to explain.
        background: The reference rows, such as the training rows.
        key: The PRNG key for sampling permutations. By default a fixed key is used.
        n_permutations: The number of sampled permutations. Each starts from one background row, and
            is also evaluated in reverse. Four times as many halve the error.
        names: Column names for a model that has none, such as a vectorizer's vocabulary.
        offset: Each row's offset, or one scalar for all. Required if and only if `fit` had one.

    Returns:
        An `Explanation`, with `baseline` [rows, classes], `contributions` [rows, columns, classes],
        and the names of the `columns` and `classes`. Print it, or call its `reasons`.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0, 7], [1, 7], [4, 7], [5, 7]], ["no", "no", "yes", "yes"]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> jaxnb.explain(params, [[2.4, 7]], background=X, names=["calls", "plan"])
        Explanation of 1 row, in probability
        row 0: P(yes) from 0.500 to 0.168
           -0.332  calls = 2.4
    """
    params = read_params(params)
    schema, table = params.schema, open_table(X)
    names = get_column_names(schema, names)
    n_permutations = read_integer("n_permutations", n_permutations, minimum=1)
    matrix = read_matrix(table, schema)
    check_index_alignment(X, offset=offset)
    offset = read_query_offset(schema, offset, matrix.shape[0])
    check_result_size("explain", (*matrix.shape, schema.n_outputs), "Pass fewer rows at a time.")
    if background is None:
        decomposition = select_closed_form(params)(params, matrix)
    else:
        check_concrete("explain with a background", key, params, X, background)
        generator = make_numpy_generator(jax.random.key(0) if key is None else key)
        background_matrix = read_background(params, background)
        decomposition = estimate_shapley_values(
            generator, params, matrix, background_matrix, n_permutations
        )
    if needs_logits(schema):
        baseline = complete_logits(schema, decomposition.baseline, offset)
        decomposition = decomposition._replace(baseline=baseline, scale=schema.logit_scale)
    terms = decomposition.terms or tuple((column,) for column in range(schema.n_columns))
    columns = tuple(
        names[term[0]] if len(term) == 1 else tuple(names[j] for j in term) for term in terms
    )
    values = RowValues.from_table(table, matrix, schema)
    arrays: tuple[np.ndarray, np.ndarray] = decomposition[:2]  # type: ignore[assignment]
    return Explanation(*arrays, columns, schema.output_names, decomposition.scale, terms, values)


def select_closed_form(params: Params) -> Callable[[Params, Matrix], Decomposition]:
    if is_additive(params.model):
        return decompose_by_terms
    if is_one_family(params.model, Linear):
        return decompose_by_likelihood
    raise ValueError(
        f"explain requires background, as there is no closed form for {describe_members(params)}. "
        "Pass background=X_train, or other representative rows."
    )


def read_background(params: Params, background: Any) -> Matrix:
    try:
        rows = read_query(params, background)
        check_finite(rows, params.schema)
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"background must have the same format as X: {error}") from None
    if rows.shape[0] == 0:
        raise ValueError(
            "background has no rows. Pass at least one row, such as the training rows."
        )
    return rows


def get_column_names(schema: Schema, names: Any = None) -> tuple[Hashable, ...]:
    """Validate and return the input columns' `names`, by default those in `schema`.

    The names of the calendar columns follow them.
    """
    if names is None:
        return schema.column_names
    if isinstance(names, str | Mapping | Set) or not isinstance(names, Collection):
        raise TypeError(
            f"names is a {type(names).__name__}. Pass one name per column, in column order, "
            "such as vectorizer.get_feature_names_out()."
        )
    if len(names) != schema.n_input_columns:
        raise ValueError(
            f"names has {len(names):,} entries, but the model has {schema.n_input_columns:,} "
            "columns. Pass one name per column, in column order."
        )
    names = tuple(names.tolist() if hasattr(names, "tolist") else names)
    return replace(schema, names=names).column_names
