"""Presets: functions that build the `Config` of each method.

A preset returns a plain value, and no other code depends on which preset built it.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnb.backend.arrays import is_traced
from jaxnb.core.bags import CROSS_FITTED, N_FOLDS, Subspace, check_bootstrap
from jaxnb.core.config import Config, Family
from jaxnb.core.learner import Learner
from jaxnb.core.pooling import Pooling
from jaxnb.core.settings import Setting, read_fraction
from jaxnb.learners.additive.controls import read_controls
from jaxnb.learners.additive.learner import Additive
from jaxnb.learners.blend.by_length import ByLength
from jaxnb.learners.blend.mixture import Mixture
from jaxnb.learners.blend.rotated import Rotated
from jaxnb.learners.blend.weighted import Weighted
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.naive_bayes.learner import NaiveBayes
from jaxnb.learners.tree.learner import Tree

Prior: TypeAlias = Sequence[Setting] | np.ndarray | Array | Mapping[Any, Setting] | None

SMALL_TABLE_MAX_ROWS = 1024  # Up to this row count, `blend` uses `Weighted` instead of `Additive`.


class EnsembleOptions(TypedDict, total=False):
    """The keywords that the naive Bayes and tree presets share.

    Attributes:
        n_members: The number of members.
        feature_fraction: The fraction of the columns that each member uses, in (0, 1], or "sqrt".
            In a random forest, the fraction that each node samples.
        bootstrap: "stratified", "plain", "balanced", "poisson" or "none".
        pooling: "mean", "vote", "log", or a function from the members' posteriors
            [members, rows, classes] to non-negative weights [rows, classes].
        likelihood: "gaussian", "kde", "nominal", "bernoulli", "poisson", "multinomial",
            "complement" or a custom `Likelihood`: one for all numeric columns, or a dict by column
            name or index. Trees without a filter accept only "nominal", and "gaussian" for a
            numeric column.
        calibration: "oob" calibrates the posterior on out-of-bag rows.
        n_classes: Required only if y is traced. The labels are then 0..K-1.
        n_levels: Required only for nominal columns of a traced X. Their codes are then 0..L-1.
    """

    n_members: int
    feature_fraction: Setting | str
    bootstrap: str
    pooling: Pooling
    likelihood: Any
    calibration: str | None
    n_classes: int | None
    n_levels: int | None


class Options(EnsembleOptions, total=False):
    """The keywords of the naive Bayes presets.

    Attributes:
        screen: The number of top-scoring columns on a member's bag that the member samples from.
        alpha: The additive smoothing of the discrete likelihoods; 1 by default.
        prior: The class priors, by label or in the order of the sorted labels.
        variance_prior: The pseudo-count of rows with the pooled variance that is added to each
            class; 0 by default.
    """

    screen: int | None
    alpha: Setting
    prior: Prior
    variance_prior: Setting


class TreeOptions(EnsembleOptions, total=False):
    """The keywords of the tree presets.

    Attributes:
        criterion: "gini" or "entropy".
        max_depth: The maximum number of splits between the root and a leaf; no limit by default.
        min_leaf_weight: The minimum weight of a leaf, in units of the mean sample weight.
    """

    criterion: str
    max_depth: int | None
    min_leaf_weight: float


class FilterOptions(TreeOptions, total=False):
    """The keywords of `bnbdt`. Its `likelihood` and `alpha` are those of the filter.

    Attributes:
        alpha: The additive smoothing of the filter's discrete likelihoods; 1 by default.
    """

    alpha: Setting


class BlendOptions(TypedDict, total=False):
    """The keywords of `blend`.

    Attributes:
        likelihood: Specifies only which columns are nominal: a dict from column name or index to
            "nominal", or to "gaussian" for a numeric column.
        n_classes: Required only if y is traced. The labels are then 0..K-1.
        n_levels: Required only for nominal columns of a traced X. Their codes are then 0..L-1.
        calendar: Whether a timestamp also gives its hour, weekday and month; True by default.
    """

    likelihood: Any
    n_classes: int | None
    n_levels: int | None
    calendar: bool


class AdditiveOptions(BlendOptions, total=False):
    """The keywords of `additive`. Members' logits are averaged, so an ensemble is additive too.

    Attributes:
        prior: The class priors, by label or in the order of the sorted labels.
        n_members: The number of members; 1 by default. With several members, each holds out one of
            six folds, and the folds are resampled for every six members.
        bootstrap: An alternative row sampling scheme, as in `EnsembleOptions`.
        feature_fraction: The fraction of the columns that each member uses; all by default.
        calibration: "oob" calibrates the posterior, which stays additive only for two classes.
    """

    prior: Prior
    n_members: int
    bootstrap: str
    feature_fraction: Setting | str
    calibration: str | None


def pav_gnb(**options: Unpack[Options]) -> Config:
    """Posterior-averaging Gaussian naive Bayes (Srisuradetchai, 2025).

    100 members, each fitted on a stratified bootstrap sample and half of the columns. Variances use
    the divisor n - 1, and the members' posteriors are averaged.

    Args:
        **options: The keywords that `jaxnb.presets.Options` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> pav_gnb(n_members=50) == pav_gnb(n_members=50, feature_fraction=0.5)
        True
    """
    return build_naive_bayes_config(options, ddof=1, bootstrap="stratified", pooling="mean")


def rf_nb(**options: Unpack[Options]) -> Config:
    """Random-feature naive Bayes (Phatcharathada and Srisuradetchai, 2025).

    A majority vote of 100 members, each fitted on all rows and half of the columns.

    Args:
        **options: The keywords that `jaxnb.presets.Options` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> rf_nb() == rfb_nb(bootstrap="none")
        True
    """
    return build_naive_bayes_config(options, bootstrap="none")


def rfb_nb(**options: Unpack[Options]) -> Config:
    """Random-feature and bootstrap naive Bayes (Phatcharathada and Srisuradetchai, 2025).

    A majority vote of 100 members, each fitted on a plain bootstrap sample and half of the columns.

    Args:
        **options: The keywords that `jaxnb.presets.Options` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> (family,) = rfb_nb(n_members=50).families
        >>> family.n_members, family.rows, family.pooling
        (50, 'plain', 'vote')
    """
    return build_naive_bayes_config(options)


def bagged_nb(**options: Unpack[Options]) -> Config:
    """Bagged naive Bayes.

    A majority vote of 100 members, each fitted on a plain bootstrap sample and all columns.

    Args:
        **options: The keywords that `jaxnb.presets.Options` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> bagged_nb() == rfb_nb(feature_fraction=1.0)
        True
    """
    return build_naive_bayes_config(options, feature_fraction=1.0)


def naive_bayes(**options: Unpack[Options]) -> Config:
    """One naive Bayes model on all rows and columns.

    Args:
        **options: The keywords that `jaxnb.presets.Options` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> naive_bayes() == bagged_nb(n_members=1, bootstrap="none", pooling="mean")
        True
    """
    return build_naive_bayes_config(
        options, n_members=1, feature_fraction=1.0, bootstrap="none", pooling="mean"
    )


def bnbdt(**options: Unpack[FilterOptions]) -> Config:
    """Bagged naive Bayes-decision trees.

    A majority vote of 100 entropy trees. Each tree is grown on the rows of a plain bootstrap sample
    that naive Bayes, fitted on the same sample, classifies correctly. The filter is Gaussian, as in
    the paper's text; the published accuracies are closer to those of `likelihood="kde"`.

    Args:
        **options: The keywords that `jaxnb.presets.FilterOptions` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0], [1], [2], [3], [7], [8], [9], [1.5]], list("aaaabbbb")
        >>> print(jaxnb.predict(jaxnb.fit(jax.random.key(0), X, y, bnbdt()), [[0.5], [8]]))
        ['a' 'b']
    """
    check_keywords(options, FilterOptions)
    learner = Filtered(NaiveBayes(alpha=options.get("alpha", 1.0)), build_tree(options, "entropy"))
    return build_single_family_config(learner, options)


def decision_tree(**options: Unpack[TreeOptions]) -> Config:
    """One Gini tree on all rows and columns.

    Args:
        **options: The keywords that `jaxnb.presets.TreeOptions` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> decision_tree() == bagged_dt(n_members=1, bootstrap="none", pooling="mean")
        True
    """
    return build_tree_config({"n_members": 1, "bootstrap": "none", "pooling": "mean", **options})


def bagged_dt(**options: Unpack[TreeOptions]) -> Config:
    """Bagged decision trees.

    A majority vote of 100 Gini trees, each grown on a plain bootstrap sample and all columns.

    Args:
        **options: The keywords that `jaxnb.presets.TreeOptions` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> bagged_dt(max_depth=4).families[0].learner.max_depth
        4
    """
    return build_tree_config(options)


def random_forest(**options: Unpack[TreeOptions]) -> Config:
    """A random forest: 100 Gini trees on plain bootstrap samples, with averaged leaf frequencies.

    Each node samples `feature_fraction` of the p columns, by default √p.

    Args:
        **options: The keywords that `jaxnb.presets.TreeOptions` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> random_forest(feature_fraction=0.3).families[0].learner.columns_per_node
        0.3
    """
    node_fraction = options.get("feature_fraction", "sqrt")
    if node_fraction is None:
        raise ValueError("feature_fraction is None. Pass 1.0 to search all columns at each node.")
    node_fraction = read_fraction("feature_fraction", node_fraction)
    return build_tree_config({"pooling": "mean", **options, "feature_fraction": 1.0}, node_fraction)


def additive(
    pairs: bool | int | Sequence[tuple[Any, Any]] | None = None,
    monotone: Mapping[Any, int] | None = None,
    *,
    max_total_bins: int | None = None,
    max_bins: int | None = None,
    bin_edges: Mapping[Any, Sequence[Any]] | None = None,
    special_values: Mapping[Any, Sequence[Any]] | None = None,
    loss: str = "log_loss",
    **options: Unpack[AdditiveOptions],
) -> Config:
    """A generalized additive model with one binned term per column, and a few interactions.

    As in naive Bayes, the logits are a sum of terms, but the terms are fitted jointly, so
    correlated evidence is not counted twice. Missing values have their own bin. `scorecard`,
    `explain` and `plot.effect` display the model.

    Args:
        pairs: Whether to add pairwise interaction terms, or their maximum count, or a list of
            column pairs. By default True, unless `max_total_bins` is set.
        monotone: +1 or -1 by column name or index: a numeric target's mean, or the probability of
            the second of two classes, is non-decreasing (+1) or non-increasing (-1) in that column.
        max_total_bins: The maximum number of scorecard records beside the bias. The fit selects
            columns, merges bins and groups levels to meet it.
        max_bins: The maximum number of bins per column, beside missing and special values.
        bin_edges: Increasing edges by column. A bin includes its upper edge.
        special_values: By column, values such as -1 for "not applicable" that each have a separate
            bin, without smoothing or a `monotone` constraint.
        loss: "log_loss" for classes. For a numeric target, "squared_error", or with a log link
            "poisson" for counts and "gamma" for positive amounts.
        **options: The keywords that `jaxnb.presets.AdditiveOptions` lists or inherits.

    Returns:
        A config for `fit`.

    Examples:
        >>> additive(monotone={"debt": +1}).families[0].learner.monotone
        (('debt', 1),)
    """
    keywords = "pairs", "monotone", "max_total_bins", "max_bins", "bin_edges", "special_values"
    check_keywords(options, AdditiveOptions, *keywords, "loss")
    n_members = options.get("n_members", 1)
    controls = read_controls(pairs, max_total_bins, max_bins, bin_edges, special_values)
    if controls.limits_bins and n_members != 1:
        raise ValueError(
            f"n_members is {n_members!r}, but max_total_bins and max_bins require one member, "
            "because each member would merge different bins. Omit n_members."
        )
    if monotone is not None and not hasattr(monotone, "items"):
        raise TypeError(f"monotone is {monotone!r}. Pass a dict, such as {{'debt': +1}}.")
    signs = () if monotone is None else tuple(sorted(monotone.items(), key=repr))
    labels, prior = read_prior(options.get("prior"))
    searches = 1 if controls.pairs else 0 if controls.max_pairs == 0 else Additive.searches
    # Several members are not pruned: the differences of their merged row counts would reveal rows.
    learner = Additive(searches, signs, prior, loss, controls._replace(prunes_pairs=n_members == 1))
    bootstrap = options.get("bootstrap", "none" if n_members == 1 else CROSS_FITTED)
    merged_options: Any = {
        **options,
        "n_members": n_members,
        "bootstrap": bootstrap,
        "pooling": "log",
    }
    cfg = build_single_family_config(learner, merged_options, labels=labels)
    cfg = replace(cfg, calendar=options.get("calendar", True))
    return check_column_kinds_only(cfg, "an additive model")


def check_flag(argument: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} is {value!r}. Pass True or False.")


def blend(trees: bool = False, **options: Unpack[BlendOptions]) -> Config:
    """The most accurate config: three families, stacked on out-of-bag rows.

    Additive members model main effects and interactions, rotated members model smooth decision
    boundaries, and mixtures model local structure. Up to 1,024 rows, weighted naive Bayes replaces
    the additive members, because it is as accurate and faster. `trees=True` adds a random forest as
    a fourth family.

    Args:
        trees: Whether to add a random forest.
        **options: The keywords that `jaxnb.presets.BlendOptions` lists.

    Returns:
        A config for `fit`.

    Examples:
        >>> [type(family.learner).__name__ for family in blend().families]
        ['ByLength', 'Rotated', 'Mixture']
    """
    check_keywords(options, BlendOptions, "trees")
    check_flag("trees", trees)
    # These learners benefit from every row, so each member holds out one fold instead of the 37% of
    # the rows that a bootstrap omits.
    families = tuple(
        Family(learner, CROSS_FITTED, n_members=N_FOLDS)
        for learner in (
            ByLength(Weighted(), Additive(), SMALL_TABLE_MAX_ROWS),
            Rotated(),
            Mixture(),
        )
    )
    forest = random_forest().families if trees else ()
    options = {"calendar": True, **options}
    return check_column_kinds_only(
        Config(families + forest, calibration="oob", **options), "a blend"
    )


def read_config(cfg: Config | None, default: Callable[[], Config] = pav_gnb) -> Config:
    if cfg is not None and not isinstance(cfg, Config):
        raise TypeError(f"cfg is {cfg!r}. Pass a jaxnb.Config, such as jaxnb.pav_gnb().")
    return default() if cfg is None else cfg


def build_naive_bayes_config(
    options: Options, ddof: int = 0, **defaults: Unpack[Options]
) -> Config:
    check_keywords(options, Options)
    merged_options: Options = {"feature_fraction": 0.5, **defaults, **options}
    labels, prior = read_prior(merged_options.get("prior"))
    learner = NaiveBayes(
        ddof, merged_options.get("alpha", 1.0), prior, merged_options.get("variance_prior", 0.0)
    )
    return build_single_family_config(learner, merged_options, merged_options.get("screen"), labels)


def build_tree_config(
    options: TreeOptions, columns_per_node: Setting | str | None = None
) -> Config:
    check_keywords(options, TreeOptions)
    cfg = build_single_family_config(build_tree(options, "gini", columns_per_node), options)
    return check_column_kinds_only(cfg, "a tree")


def check_column_kinds_only(cfg: Config, model_name: str) -> Config:
    """Return `cfg`, or raise if it declares a likelihood other than "nominal" or "gaussian"."""
    for likelihood in cfg.declared_likelihoods:
        if likelihood not in ("nominal", "gaussian"):
            raise ValueError(
                f"likelihood has {likelihood!r}, but {model_name} only distinguishes nominal from "
                "numeric columns. Pass 'nominal' or 'gaussian' (numeric), or use another preset."
            )
    return cfg


def build_tree(
    options: TreeOptions, criterion: str, node_fraction: Setting | str | None = None
) -> Tree:
    limits = options.get("max_depth"), options.get("min_leaf_weight", 0.0)
    return Tree(options.get("criterion", criterion), *limits, node_fraction)


def check_keywords(options: Mapping[str, Any], options_type: type, *parameters: str) -> None:
    """Raise if a key of `options` is neither in `options_type` nor in the named `parameters`."""
    keywords = [*parameters, *options_type.__annotations__]
    if unknown := sorted(options.keys() - keywords):
        raise TypeError(
            f"{unknown[0]!r} is not a keyword of this preset. "
            f"Its keywords are {', '.join(keywords)}."
        )


def build_single_family_config(
    learner: Learner,
    options: EnsembleOptions,
    screen: int | None = None,
    labels: tuple[Hashable, ...] | None = None,
) -> Config:
    # Validate here, so that an error names the preset's keyword instead of the `Family` field.
    bootstrap = options.get("bootstrap", "plain")
    check_bootstrap("bootstrap", bootstrap)
    fraction = read_fraction("feature_fraction", options.get("feature_fraction", 1.0))
    family = Family(
        learner,
        rows=bootstrap,
        columns=Subspace(fraction, screen),
        n_members=options.get("n_members", 100),
        pooling=options.get("pooling", "vote"),
    )
    return Config(
        (family,),
        options.get("likelihood"),
        options.get("calibration"),
        options.get("n_classes"),
        options.get("n_levels"),
        labels,
    )


def read_prior(prior: Any) -> tuple[tuple[Hashable, ...] | None, Any]:
    """Return the sorted labels (None unless `prior` is a mapping) and the ordered priors."""
    if prior is None:
        return None, None
    hint = "Pass one probability per class, non-negative and summing to 1."
    try:
        # A pandas Series also has keys, and `value_counts` does not sort them by label.
        labels = tuple(sorted(prior.keys())) if hasattr(prior, "keys") else None
        values = prior if labels is None else [prior[label] for label in labels]
        if is_traced(values):
            return labels, jnp.asarray(values, float)
        probabilities = tuple(map(float, values))
    except (TypeError, ValueError):
        raise ValueError(f"prior is {prior!r}. {hint}") from None
    for index, probability in enumerate(probabilities):
        if not probability >= 0:
            label = labels[index] if labels else index
            raise ValueError(f"prior[{label!r}] is {probability}. {hint}")
    if not math.isclose(sum(probabilities), 1, rel_tol=1e-5):
        raise ValueError(f"prior sums to {sum(probabilities):g}. {hint}")
    return labels, probabilities
