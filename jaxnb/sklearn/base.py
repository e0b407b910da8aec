"""The estimators' base classes, which validate arguments and delegate to jaxnb's functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

import jaxnb
from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.progress import show_progress
from jaxnb.evaluate.metrics import compute_log_odds
from jaxnb.runtime import limit_threads
from jaxnb.sklearn.importances import ImportanceSample, is_cheap_to_compute
from jaxnb.sklearn.weights import (
    apply_class_weight,
    broadcast_weight,
    encode_all_labels,
    match_to_classes,
)
from jaxnb.tables.columns import is_categorical
from jaxnb.tables.labels import check_class_sizes, unwrap_single_column
from jaxnb.tables.schema import Schema
from jaxnb.tables.vectors import check_index_alignment
from jaxnb.training.arguments import check_classes

NON_PRESET_PARAMETERS = ("class_weight", "n_jobs", "random_state")
# Infinite log odds are replaced by this limit, because meta-estimators reject infinite values.
MAX_LOG_ODDS = np.log(1e30)


class PresetEstimator(BaseEstimator, ABC):
    """The base class of the classifiers and the regressor."""

    n_jobs: int | None = None
    random_state: Any
    # `groups` is requested by default, as in a group splitter, because metadata routing rejects
    # metadata whose request is unset.
    __metadata_request__fit: ClassVar = {"groups": True}

    @abstractmethod
    def build_preset(self, **options: Any) -> jaxnb.Config: ...

    @show_progress
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, offset: Any = None
    ) -> Self:
        """Fit the preset, as `jaxnb.fit` does.

        Args:
            X: The table, in any format that `jaxnb.fit` accepts.
            y: One label or number per row.
            sample_weight: Relative weights of the rows, or one scalar for all.
            groups: Each row's group, such as its subject. A group's rows are sampled together.
            offset: For an additive model, a known term in each row's logit, such as log exposure.

        Returns:
            This estimator.
        """
        key, cfg = self.build_key_and_config()
        sample_weight = broadcast_weight(sample_weight, y)
        check_index_alignment(X, y=y, offset=offset)
        y = self.validate_labels(X, y, sample_weight, groups)
        with limit_threads(self.n_jobs):
            self.params_, weight = self.fit_params(
                key, X, y, cfg, sample_weight=sample_weight, groups=groups, offset=offset
            )
        self._sample = ImportanceSample.from_training_rows(key, self.params_, X, y, weight, offset)
        for stale_attribute in ("stream_", "feature_importances_"):
            self.__dict__.pop(stale_attribute, None)
        return self.set_fitted_attributes(X, self.params_.schema)

    def fit_params(
        self, key: jax.Array, X: Any, y: Any, cfg: jaxnb.Config, **per_row: Any
    ) -> tuple[jaxnb.Params, Any]:
        """Return the fitted model, and the sample weights that it was fitted with."""
        return jaxnb.fit(key, X, y, cfg, **per_row), per_row["sample_weight"]

    def get_preset_options(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False).items()
        return {name: value for name, value in parameters if name not in NON_PRESET_PARAMETERS}

    def build_key_and_config(self) -> tuple[jax.Array, jaxnb.Config]:
        return make_prng_key(self.random_state), self.build_preset(**self.get_preset_options())

    def validate_labels(self, X: Any, y: Any, sample_weight: Any, groups: Any = None) -> Any:
        """Run the checks for which scikit-learn expects its own error messages, and return `y`."""
        # Check the index alignment first, because y may be replaced by codes without an index.
        check_index_alignment(X, y=y, sample_weight=sample_weight, groups=groups)
        if isinstance(X, np.ndarray) and not X.size:
            check_array(X)
        if y is None or len(getattr(y, "shape", ())) == 2:
            flat_labels = None if y is None else column_or_1d(y, warn=True)
            validate_data(self, y=flat_labels, reset=False, skip_check_array=True)
        # `iloc` preserves the index and dtype of a single-column frame.
        return y.iloc[:, 0] if hasattr(y, "iloc") and y.ndim == 2 else y

    def set_fitted_attributes(self, X: Any, schema: Schema) -> Self:
        # `skip_check_array` preserves the column names and dtypes of X.
        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = schema.n_input_columns
        return self

    def predict(self, X: Any, offset: Any = None) -> AnyArray:
        """Predict each row's most probable label, or the mean of a numeric target.

        Args:
            X: The rows to score, with the training columns in their order.
            offset: Each row's offset, if `fit` had one.

        Returns:
            [rows], with the dtype of the training labels, or float64 for a numeric target.
        """
        return self.call_with_params(jaxnb.predict, X, offset)

    @cached_property
    @show_progress
    def feature_importances_(self) -> np.ndarray:
        """`jaxnb.importance` on a sample of the training rows, normalized to sum to 1.

        It is computed on first access. The sample is then discarded, and is never pickled.
        """
        check_is_fitted(self)
        if (sample := vars(self).get("_sample")) is None:
            raise AttributeError(
                "feature_importances_ requires training rows, which neither partial_fit nor a "
                "pickle stores. Access it after fit and before pickling, or call jaxnb.importance."
            )
        with limit_threads(self.n_jobs):
            importances = sample.compute_importances(self.params_)
        self.__dict__.pop("_sample", None)
        return importances

    def __getstate__(self) -> dict[str, Any]:
        if "_sample" in vars(self) and is_cheap_to_compute(self.params_):
            # Cache the importances, because the pickle excludes `_sample`.
            _ = self.feature_importances_
        return {name: value for name, value in super().__getstate__().items() if name != "_sample"}

    def __dir__(self) -> list[str]:
        """Hide `feature_importances_` until it is computed.

        scikit-learn's `__dir__` reads each attribute, so a notebook display would compute it.
        """
        names = set(object.__dir__(self)) - ({"feature_importances_"} - vars(self).keys())
        return [name for name in names if hasattr(self, name)]

    def call_with_params(self, function: Callable[..., AnyArray], X: Any, offset: Any) -> AnyArray:
        check_is_fitted(self)
        if len(getattr(X, "shape", ())) == 2:
            validate_data(self, X, reset=False, skip_check_array=True)
        with limit_threads(self.n_jobs):
            return function(self.params_, X, offset=offset)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class PresetClassifier(ClassifierMixin, PresetEstimator):
    """The base class of the classifiers. It passes their parameters to a preset.

    Attributes:
        params_: The fitted model, which jaxnb's functions accept.
        classes_: The sorted labels, in the order of the probabilities' columns.
        n_features_in_: The number of columns in the training table.
    """

    class_weight: Any = None

    def fit_params(
        self, key: jax.Array, X: Any, y: Any, cfg: jaxnb.Config, **per_row: Any
    ) -> tuple[jaxnb.Params, Any]:
        per_row["sample_weight"] = apply_class_weight(
            self.class_weight, y, per_row["sample_weight"]
        )
        return fit_with_all_classes(key, X, y, cfg, **per_row), per_row["sample_weight"]

    def set_fitted_attributes(self, X: Any, schema: Schema) -> Self:
        self.classes_ = schema.labels.to_array()
        return super().set_fitted_attributes(X, schema)

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Predict each row's class probabilities, in the order of `classes_`.

        Args:
            X: The rows to score, with the training columns in their order.
            offset: Each row's offset, if `fit` had one.

        Returns:
            [rows, classes], in float64.
        """
        posterior = np.asarray(self.call_with_params(jaxnb.posterior, X, offset), np.float64)
        # Renormalize, because scikit-learn checks the row sums in float64.
        return posterior / posterior.sum(1, keepdims=True)

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Compute the logarithm of `predict_proba`, which stays finite where that underflows.

        Args:
            X: The rows to score, with the training columns in their order.
            offset: Each row's offset, if `fit` had one.

        Returns:
            [rows, classes], in float64. Under vote pooling, a class without votes gets -inf.
        """
        if getattr(self, "pooling", None) != "vote":
            return np.asarray(self.call_with_params(jaxnb.log_posterior, X, offset), np.float64)
        with np.errstate(divide="ignore"):  # scikit-learn expects -inf for a class without votes.
            return np.log(self.predict_proba(X, offset))

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """Compute log odds, which distinguish rows whose probabilities round to 0 or 1.

        They are always finite: a unanimous vote of T members gives ±log(2T + 1), and a class of
        weight 0 gives -69.

        Args:
            X: The rows to score, with the training columns in their order.
            offset: Each row's offset, if `fit` had one.

        Returns:
            [rows] for the second of two classes; otherwise [rows, classes], one-vs-rest.
        """
        log_odds = compute_log_odds(self.call_with_params(jaxnb.log_posterior, X, offset))
        model = self.params_.model
        if model.is_single_pool and model.families[0].pooling == "vote":
            # `limit` is equivalent to a pseudo-count of 0.5 votes for and against each class.
            limit = np.log(2 * model.n_members + 1)
            log_odds = log_odds.clip(-limit, limit)
        log_odds = np.nan_to_num(log_odds, nan=np.nan, posinf=MAX_LOG_ODDS, neginf=-MAX_LOG_ODDS)
        return log_odds[:, 1] if log_odds.shape[1] == 2 else log_odds

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Compute the accuracy of `predict`.

        Args:
            X: The rows to score, with the training columns in their order.
            y: The true label of each row.
            sample_weight: Relative weights of the rows, or one scalar for all.
            offset: Each row's offset, if `fit` had one.

        Returns:
            The weighted fraction of correct predictions, from 0 to 1.
        """
        check_index_alignment(X, y=y, sample_weight=sample_weight)
        check_is_fitted(self)
        sample_weight = broadcast_weight(sample_weight, y)
        expected, predicted = match_to_classes(y, self.classes_), self.predict(X, offset)
        return accuracy_score(expected, predicted, sample_weight=sample_weight)


def fit_with_all_classes(
    key: jax.Array, X: Any, y: Any, cfg: jaxnb.Config, sample_weight: Any, **per_row: Any
) -> jaxnb.Params:
    """Call `jaxnb.fit`, but retain the classes of weight 0.

    Meta-estimators match probability columns by position, so no class may be dropped.
    """
    if (encoded := encode_all_labels(y, sample_weight)) is None:
        return jaxnb.fit(key, X, y, cfg, sample_weight=sample_weight, **per_row)
    labels, codes = encoded
    check_classes(cfg, labels)
    if not is_categorical(unwrap_single_column(y)):
        check_class_sizes(labels, np.bincount(codes))
    cfg = replace(cfg, n_classes=len(labels), labels=None)
    params = jaxnb.fit(key, X, codes, cfg, sample_weight=sample_weight, **per_row)
    return replace(params, schema=replace(params.schema, target=labels))


def make_prng_key(random_state: Any) -> jax.Array:
    if not isinstance(random_state, int | np.integer):
        random_state = check_random_state(random_state).randint(2**31 - 1)
    return jax.random.key(int(random_state))
