"""The scikit-learn estimator for numeric targets."""

from typing import Any

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

import jaxnb
from jaxnb.learners.additive.numeric_losses import NUMERIC_LOSSES
from jaxnb.sklearn.base import PresetEstimator
from jaxnb.sklearn.weights import broadcast_weight
from jaxnb.tables.vectors import check_index_alignment


class AdditiveRegressor(RegressorMixin, PresetEstimator):
    """`jaxnb.additive` for a numeric target, as an estimator.

    Args:
        pairs: Whether to add pairwise interaction terms, or their maximum count, or a list of
            column pairs. By default True, unless `max_total_bins` is set.
        monotone: +1 or -1 by column name or index.
        max_total_bins: The maximum number of scorecard records beside the bias.
        max_bins: The maximum number of bins per column, beside missing and special values.
        bin_edges: Increasing edges by column.
        special_values: By column, the values that each have a separate bin.
        loss: "squared_error", "poisson" for counts, or "gamma" for positive amounts.
        likelihood: Used only to declare which columns are nominal.
        calendar: Whether a timestamp also gives its hour, weekday and month.
        n_jobs: The thread limit, as in `jaxnb.runtime.limit_threads`. None uses all cores.
        random_state: A seed, a NumPy `RandomState`, or None for NumPy's global generator.

    Returns:
        An unfitted estimator. After `fit`, its model is `params_`.

    Examples:
        >>> X, y = [[0], [1]] * 20, [2, 6] * 20
        >>> print(AdditiveRegressor(loss="poisson").fit(X, y).predict([[0], [1]]).round(1))
        [2. 6.]
    """

    def __init__(
        self,
        pairs: Any = None,
        monotone: Any = None,
        *,
        max_total_bins: int | None = None,
        max_bins: int | None = None,
        bin_edges: Any = None,
        special_values: Any = None,
        loss: str = "squared_error",
        likelihood: Any = None,
        calendar: bool = True,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.pairs = pairs
        self.monotone = monotone
        self.max_total_bins = max_total_bins
        self.max_bins = max_bins
        self.bin_edges = bin_edges
        self.special_values = special_values
        self.loss = loss
        self.likelihood = likelihood
        self.calendar = calendar
        self.n_jobs = n_jobs
        self.random_state = random_state

    def build_preset(self, **options: Any) -> jaxnb.Config:
        if not isinstance(self.loss, str) or self.loss not in NUMERIC_LOSSES:
            raise ValueError(
                f"loss is {self.loss!r}. Pass one of {tuple(NUMERIC_LOSSES)}, or use "
                "AdditiveClassifier for classes."
            )
        return jaxnb.additive(**options)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Compute the coefficient of determination, R², of `predict`.

        Args:
            X: The rows to score, with the training columns in their order.
            y: The true target of each row.
            sample_weight: Relative weights of the rows, or one scalar for all.
            offset: Each row's offset, if `fit` had one.

        Returns:
            1 for exact predictions, and 0 for those that are as accurate as the mean of `y`.
        """
        check_index_alignment(X, y=y, sample_weight=sample_weight)
        weight = broadcast_weight(sample_weight, y)
        return r2_score(y, self.predict(X, offset), sample_weight=weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss != "squared_error"
        return tags


# Pickles record this public path, so that they do not depend on the layout of the package.
AdditiveRegressor.__module__ = "jaxnb.sklearn"
