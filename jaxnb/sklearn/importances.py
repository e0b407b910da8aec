"""Lazily computed permutation importance on a sample of the training rows."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

import jaxnb
from jaxnb.core.settings import make_numpy_generator
from jaxnb.learners.naive_bayes.discrete import SPARSE_LIKELIHOODS
from jaxnb.sklearn.weights import get_length
from jaxnb.tables.sources import take_rows
from jaxnb.tables.vectors import check_weights

MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS = 2000, 100
# Token counts need a larger sample, because each token occurs in few rows.
MAX_SAMPLE_VALUES, MAX_SPARSE_SAMPLE_VALUES = 2**20, 2**24
MAX_SUBSTITUTIONS_PER_ROW = 10
MAX_CHEAP_COLUMNS, MAX_COSTLY_COLUMNS = 200, 20


class ImportanceSample(NamedTuple):
    """A sample of unencoded training rows, and the PRNG key of the fit."""

    key: jax.Array
    X: Any
    # The rows to select from X, or None if X is already sampled.
    pending_rows: np.ndarray | None
    y: Any
    weight: np.ndarray | None
    n_swaps: int
    offset: Any = None

    @classmethod
    def from_training_rows(
        cls, key: jax.Array, params: jaxnb.Params, X: Any, y: Any, sample_weight: Any, offset: Any
    ) -> Self:
        n_rows, schema = get_length(y), params.schema
        weight = None if sample_weight is None else check_weights(sample_weight, n_rows)
        rows = np.arange(n_rows) if weight is None else np.flatnonzero(weight)
        has_token_counts = schema.mask_likelihoods(SPARSE_LIKELIHOODS).sum() > MAX_CHEAP_COLUMNS
        max_rows = (
            MAX_SPARSE_SAMPLE_VALUES if has_token_counts else MAX_SAMPLE_VALUES
        ) // schema.n_columns
        if len(rows) > (sample_size := min(max(max_rows, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)):
            rows = np.sort(make_numpy_generator(key).choice(rows, sample_size, replace=False))
        if has_token_counts and hasattr(X, "iloc"):
            # Defer the row selection, because slicing sparse pandas columns is slower than the fit.
            X, pending_rows = X.copy(deep=False), rows
        else:
            X, pending_rows = take_rows(X, rows), None
        weight = None if weight is None else weight[rows]
        n_swaps = min(sample_size, MAX_SUBSTITUTIONS_PER_ROW * len(rows))
        offset = take_rows(offset, rows) if np.ndim(offset) else offset
        return cls(key, X, pending_rows, take_rows(y, rows), weight, n_swaps, offset)

    def compute_importances(self, params: jaxnb.Params) -> np.ndarray:
        """Return non-negative importances that sum to 1, or all zeros.

        Negative values are clipped, because scikit-learn's selectors rank by absolute value.
        """
        X = self.X if self.pending_rows is None else take_rows(self.X, self.pending_rows)
        loss_increase = jaxnb.importance(
            self.key,
            params,
            X,
            self.y,
            sample_weight=self.weight,
            offset=self.offset,
            n_swaps=self.n_swaps,
        )
        loss_increase = np.asarray(loss_increase, float).clip(0)
        return loss_increase / (loss_increase.sum() or 1)


def is_cheap_to_compute(params: jaxnb.Params) -> bool:
    """Whether scoring the sample once per column takes at most a few seconds."""
    is_costly = any(family.learner.is_costly for family in params.model.families)
    return params.schema.n_columns <= (MAX_COSTLY_COLUMNS if is_costly else MAX_CHEAP_COLUMNS)
