"""Compile a model's executables before its first request."""

import sys
from typing import Any

import numpy as np

from jaxnb.backend.arrays import is_sparse
from jaxnb.backend.compilation import use_auto_axes
from jaxnb.backend.executable_cache import pin_executables
from jaxnb.backend.namespace import use_backend
from jaxnb.model.params import ParamsLike, read_params
from jaxnb.runtime.backend_selection import select_scoring_backend
from jaxnb.runtime.scoring import estimate_row_cost, get_batch_sizes, score_outputs
from jaxnb.training.arguments import read_query


@use_auto_axes
def warm_up(params: ParamsLike, X: Any) -> None:
    """Compile the executables that `posterior` and `predict` need, for batches of any size.

    Otherwise the first large batch compiles, and so may the first much larger one. Small batches of
    the built-in models run on NumPy, except those of uncalibrated trees. The posteriors do not
    change.

    Args:
        params: A fitted or loaded model.
        X: One or more rows in the format that will be scored, dense or sparse.

    Returns:
        None. The executables are cached in the current process, for as long as `params` exists.

    Examples:
        >>> import jax, jaxnb
        >>> params = jaxnb.fit(jax.random.key(0), [[0], [1], [4], [5]], list("aabb"))
        >>> jaxnb.warm_up(params, [[2]])
    """
    params = read_params(params)
    matrix: Any = read_query(params, X)
    if not matrix.shape[0]:
        raise ValueError("X has no rows. Pass at least one row in the format to be scored.")
    small, large = get_batch_sizes(params.model, estimate_row_cost(params.model, matrix))
    bounds = sorted({max(min_rows, 1) for min_rows in small | large})
    for n_rows, stop in zip(bounds, [*bounds[1:], sys.maxsize], strict=True):
        if is_sparse(matrix):
            batches: list[Any] = [matrix[np.zeros(n_rows, int)]]
        else:  # Batches with missing values may need a separate executable.
            batches = [np.broadcast_to(x, (n_rows, matrix.shape[1])) for x in (0.0, np.nan)]
        # The longest query that uses this batch size is the most likely to need JAX.
        backend = select_scoring_backend(params, stop - 1, is_sparse(matrix))
        with use_backend(backend), pin_executables(params):
            for batch in batches:
                score_outputs(params, batch)
