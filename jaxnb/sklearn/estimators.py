"""scikit-learn estimators, each of which wraps one preset."""

from functools import cached_property
from typing import Any, Self

from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

import jaxnb
from jaxnb import stream
from jaxnb.backend.progress import show_progress
from jaxnb.core.pooling import Pooling
from jaxnb.presets import Prior
from jaxnb.runtime import limit_threads
from jaxnb.sklearn.base import PresetClassifier
from jaxnb.sklearn.weights import apply_class_weight, broadcast_weight, encode_all_labels
from jaxnb.stream.merging import expand_classes
from jaxnb.stream.reading import join_labels


class BaggedNBClassifier(PresetClassifier):
    """`jaxnb.pav_gnb` as an estimator. `random_state=s` is `jax.random.key(s)`.

    Args:
        n_members: The number of ensemble members.
        feature_fraction: The fraction of columns that each member uses, in (0, 1], or "sqrt".
        screen: The number of top-ranked columns in its bag from which each member samples.
        bootstrap: "stratified", "plain", "balanced", "poisson" or "none".
        pooling: "mean", "vote", "log", or a function of the members' posteriors.
        likelihood: One likelihood for all numeric columns, or a dict by column name or index.
        alpha: The additive smoothing of the discrete likelihoods.
        prior: The classes' priors, by label or in the order of the sorted labels.
        variance_prior: The pseudo-count per class of rows with the pooled variance.
        calibration: "oob" calibrates the posterior on out-of-bag rows.
        class_weight: "balanced", or a dict by label. It multiplies the sample weights.
        n_jobs: The thread limit, as in `jaxnb.runtime.limit_threads`. None uses all cores.
        random_state: A seed, a NumPy `RandomState`, or None for NumPy's global generator.

    Returns:
        An unfitted estimator. After `fit`, its model is `params_`.

    Examples:
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
        >>> print(BaggedNBClassifier(random_state=0).fit(X, y).predict([[0.3], [4.2]]))
        ['low' 'high']
    """

    def __init__(
        self,
        n_members: int = 100,
        *,
        feature_fraction: float | str = 0.5,
        screen: int | None = None,
        bootstrap: str = "stratified",
        pooling: Pooling = "mean",
        likelihood: Any = None,
        alpha: float = 1.0,
        prior: Prior = None,
        variance_prior: float = 0.0,
        calibration: str | None = None,
        class_weight: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.feature_fraction = feature_fraction
        self.screen = screen
        self.bootstrap = bootstrap
        self.pooling = pooling
        self.likelihood = likelihood
        self.alpha = alpha
        self.prior = prior
        self.variance_prior = variance_prior
        self.calibration = calibration
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state

    def build_preset(self, **options: Any) -> jaxnb.Config:
        return jaxnb.pav_gnb(**options)

    def check_streaming_support(self) -> bool:
        if "params_" in vars(self) and "stream_" not in vars(self):
            raise AttributeError(
                "partial_fit cannot update a model from fit, which stores no sufficient "
                "statistics. Call partial_fit on a new estimator, including the earlier rows."
            )
        return True

    @available_if(check_streaming_support)
    @show_progress
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch, as `jaxnb.fit_stream` does. The state is `stream_`.

        Args:
            X: The batch, in any format that `jaxnb.fit` accepts.
            y: One label per row.
            classes: All labels, to fix `classes_` from the first batch. Others are rejected.
            sample_weight: Relative weights of the rows, over all batches. A scalar applies to
                every row of this batch.

        Returns:
            This estimator.
        """
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight is {self.class_weight!r}, but partial_fit receives one batch per "
                "call. Pass a dict by label or, for equal priors, bootstrap='balanced'."
            )
        initial_state = stream.start(*self.build_key_and_config())
        state, is_resumed = getattr(self, "stream_", initial_state), hasattr(self, "stream_")
        self.check_unchanged_parameters(state.cfg == initial_state.cfg)
        classes = self.listed_classes_ if classes is None and is_resumed else classes
        sample_weight = broadcast_weight(sample_weight, y)
        if getattr(X, "shape", (0,))[0] and len(X.shape) == 2:
            y = self.validate_labels(X, y, sample_weight)
            if state.schema is not None:
                validate_data(self, X, reset=False, skip_check_array=True)
        # Without `classes`, any label may occur in a later batch.
        expected_classes = self.class_weight if classes is None else classes
        sample_weight = apply_class_weight(self.class_weight, y, sample_weight, expected_classes)
        with limit_threads(self.n_jobs):
            updated = stream.update(state, X, y, sample_weight)
        # The labels of earlier batches, if all of their rows had weight 0.
        labels = self.__dict__.pop("_labels", None)
        if encoded := encode_all_labels(y, sample_weight):
            labels = join_labels(labels or encoded[0], encoded[0], merge_variants=False)
        if updated.schema is None:
            self._labels = labels
            return self
        if classes is not None:
            updated = expand_classes(updated, classes)
        elif labels:
            labels = join_labels(
                labels, updated.get_schema_and_statistics()[0].labels, merge_variants=False
            )
            updated = expand_classes(updated, labels.to_array())
        self.stream_ = updated
        self.listed_classes_: Any = classes
        self.__dict__.pop("params_", None)
        if updated.n_rows == state.n_rows:
            self.classes_ = self.stream_.get_schema_and_statistics()[0].labels.to_array()
            return self
        return self.set_fitted_attributes(X, self.stream_.get_schema_and_statistics()[0])

    def check_unchanged_parameters(self, matches_stream: bool) -> None:
        """Record the preset's parameters if they match `stream_.cfg`; else name the changes."""
        # Text is unaffected by later mutation of a dict parameter.
        current = {name: repr(value) for name, value in self.get_preset_options().items()}
        if matches_stream:
            self._stream_options = current
            return
        previous = getattr(self, "_stream_options", {})  # Absent in pickles of earlier releases.
        changes = "".join(
            f" {name} was {value}, and is {current[name]}."
            for name, value in previous.items()
            if value != current[name]
        )
        raise ValueError(
            "The estimator's parameters changed after the first partial_fit call, and no longer "
            f"match stream_.cfg.{changes} Restore them, or clone the estimator to restart."
        )

    @cached_property
    def params_(self) -> jaxnb.Params:  # type: ignore[override]
        """The fitted model. After `partial_fit`, it is estimated lazily on first access."""
        return stream.finish(self.stream_)


class BNBDTClassifier(PresetClassifier):
    """`jaxnb.bnbdt` as an estimator. `random_state=s` is `jax.random.key(s)`.

    Args:
        n_members: The number of ensemble members.
        likelihood: The filter's likelihood for all numeric columns, or a dict by column.
        alpha: The additive smoothing of the filter's discrete likelihoods.
        criterion: "gini" or "entropy".
        max_depth: The maximum number of splits between the root and a leaf.
        min_leaf_weight: The minimum weight of a leaf, in units of the mean sample weight.
        feature_fraction: The fraction of columns that each member uses, in (0, 1], or "sqrt".
        bootstrap: "stratified", "plain", "balanced", "poisson" or "none".
        pooling: "mean", "vote", "log", or a function of the members' posteriors.
        calibration: "oob" calibrates the posterior on out-of-bag rows.
        class_weight: "balanced", or a dict by label. It multiplies the sample weights.
        n_jobs: The thread limit, as in `jaxnb.runtime.limit_threads`. None uses all cores.
        random_state: A seed, a NumPy `RandomState`, or None for NumPy's global generator.

    Returns:
        An unfitted estimator. After `fit`, its model is `params_`.

    Examples:
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
        >>> print(BNBDTClassifier(random_state=0).fit(X, y).predict([[0.3], [4.2]]))
        ['low' 'high']
    """

    def __init__(
        self,
        n_members: int = 100,
        *,
        likelihood: Any = None,
        alpha: float = 1.0,
        criterion: str = "entropy",
        max_depth: int | None = None,
        min_leaf_weight: float = 0.0,
        feature_fraction: float | str = 1.0,
        bootstrap: str = "plain",
        pooling: Pooling = "vote",
        calibration: str | None = None,
        class_weight: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.likelihood = likelihood
        self.alpha = alpha
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_leaf_weight = min_leaf_weight
        self.feature_fraction = feature_fraction
        self.bootstrap = bootstrap
        self.pooling = pooling
        self.calibration = calibration
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state

    def build_preset(self, **options: Any) -> jaxnb.Config:
        return jaxnb.bnbdt(**options)


class AdditiveClassifier(PresetClassifier):
    """`jaxnb.additive` as an estimator. `random_state=s` is `jax.random.key(s)`.

    Args:
        pairs: Whether to add pairwise interaction terms, or their maximum count, or a list of
            column pairs. By default True, unless `max_total_bins` is set.
        monotone: For two classes, +1 or -1 by column name or index.
        max_total_bins: The maximum number of scorecard records beside the bias.
        max_bins: The maximum number of bins per column, beside missing and special values.
        bin_edges: Increasing edges by column.
        special_values: By column, the values that each have a separate bin.
        likelihood: Used only to declare which columns are nominal.
        prior: The classes' priors, by label or in the order of the sorted labels.
        calendar: Whether a timestamp also gives its hour, weekday and month.
        class_weight: "balanced", or a dict by label. It multiplies the sample weights.
        n_jobs: The thread limit, as in `jaxnb.runtime.limit_threads`. None uses all cores.
        random_state: A seed, a NumPy `RandomState`, or None for NumPy's global generator.

    Returns:
        An unfitted estimator. After `fit`, its model is `params_`.

    Examples:
        >>> AdditiveClassifier().set_params(monotone={"debt": +1})
        AdditiveClassifier(monotone={'debt': 1})
    """

    # The values in pickles of earlier releases.
    calendar = False
    max_total_bins: int | None = None
    max_bins: int | None = None
    bin_edges: Any = None
    special_values: Any = None

    def __init__(
        self,
        pairs: Any = None,
        monotone: Any = None,
        *,
        max_total_bins: int | None = None,
        max_bins: int | None = None,
        bin_edges: Any = None,
        special_values: Any = None,
        likelihood: Any = None,
        prior: Prior = None,
        calendar: bool = True,
        class_weight: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.pairs = pairs
        self.monotone = monotone
        self.max_total_bins = max_total_bins
        self.max_bins = max_bins
        self.bin_edges = bin_edges
        self.special_values = special_values
        self.likelihood = likelihood
        self.prior = prior
        self.calendar = calendar
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state

    def build_preset(self, **options: Any) -> jaxnb.Config:
        return jaxnb.additive(**options)


class BlendClassifier(PresetClassifier):
    """`jaxnb.blend` as an estimator. `random_state=s` is `jax.random.key(s)`.

    Args:
        trees: Whether to add a random forest.
        likelihood: Used only to declare which columns are nominal.
        calendar: Whether a timestamp also gives its hour, weekday and month.
        class_weight: "balanced", or a dict by label. It multiplies the sample weights.
        n_jobs: The thread limit, as in `jaxnb.runtime.limit_threads`. None uses all cores.
        random_state: A seed, a NumPy `RandomState`, or None for NumPy's global generator.

    Returns:
        An unfitted estimator. After `fit`, its model is `params_`.

    Examples:
        >>> BlendClassifier(random_state=0).set_params(trees=True)
        BlendClassifier(random_state=0, trees=True)
    """

    calendar = False  # The value in pickles of earlier releases.

    def __init__(
        self,
        trees: bool = False,
        *,
        likelihood: Any = None,
        calendar: bool = True,
        class_weight: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.trees = trees
        self.likelihood = likelihood
        self.calendar = calendar
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state

    def build_preset(self, **options: Any) -> jaxnb.Config:
        return jaxnb.blend(**options)


# Pickles record this public path, so that they do not depend on the layout of the package.
for estimator_class in (BaggedNBClassifier, BNBDTClassifier, AdditiveClassifier, BlendClassifier):
    estimator_class.__module__ = "jaxnb.sklearn"
