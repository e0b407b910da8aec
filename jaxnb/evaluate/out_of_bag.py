"""Out-of-bag evaluation from a single fit: posteriors, learning curves and tuning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxnb.api import match_input_type
from jaxnb.backend.compilation import use_auto_axes
from jaxnb.backend.progress import count_units, show_progress
from jaxnb.core.bags import Bags
from jaxnb.core.config import Config
from jaxnb.core.settings import check_concrete, read_key
from jaxnb.evaluate.display import TextTable, format_row
from jaxnb.evaluate.filter_rates import compute_dropped_fractions
from jaxnb.evaluate.metrics import Metrics
from jaxnb.evaluate.out_of_bag_scoring import (
    compute_out_of_bag_metrics,
    fit_with_held_out_rows,
    score_out_of_bag,
)
from jaxnb.presets import bnbdt, read_config
from jaxnb.training.arguments import Examples, read_examples
from jaxnb.training.observations import resolve_observations
from jaxnb.training.pipeline import FitResult, fit_examples

DEFAULT_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
MAX_CURVE_POINTS = 12
MIN_TUNED_MEMBERS = 10  # With fewer members, over 1% of the rows are never out of bag.


@use_auto_axes
def oob_posterior(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    bags: Bags | Sequence[Bags] | None = None,
) -> Float[Array, "rows classes"]:
    """Score each row with the members of `fit(key, X, y, cfg)` for which it is out of bag.

    The posterior is NaN for a row that is in every bag, as all rows are with `bootstrap="none"`.
    The single member of `additive()` is replaced by six cross-fitted members, each of which holds
    out one fold. Duplicate rows are sampled together, as if they formed one of the `groups`.

    Args:
        key: The PRNG key for all random sampling.
        X: The training table, in any format that `fit` accepts.
        y: One label per row.
        cfg: The model configuration; by default `pav_gnb()`.
        sample_weight: Relative weights of the rows.
        groups: The group of each row. The rows of a group are sampled together.
        bags: The rows and columns of each member, as returned by `draw`; by default they are
            sampled.

    Returns:
        [rows, classes].

    Examples:
        >>> import jax, jaxnb
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), 100, 4, overlap="none")
        >>> print((jaxnb.oob_posterior(jax.random.key(1), X, y).argmax(1) == y).mean())
        1.0
    """
    key, cfg = read_key(key), read_config(cfg)
    examples = resolve_observations(read_examples(X, y, cfg, sample_weight, groups))
    examples.schema.require_labels("oob_posterior")
    if bags is None and all(family.learner.cross_fits for family in cfg.families):
        cfg = replace(
            cfg,
            families=tuple(f.make_cross_fitted_family(member_fraction=1.0) for f in cfg.families),
        )
    fitted = fit_examples(key, examples, cfg, bags=bags, keep_bags=True)
    posterior = score_out_of_bag(fitted, examples)
    return match_input_type(examples.average_by_source(posterior), X)


class Curve(NamedTuple):
    """Out-of-bag metrics of the first `n_members` members.

    Attributes:
        n_members: [sizes]. Up to 12 increasing ensemble sizes. The last is the full size.
        accuracy: [sizes]. The fraction of rows that are classified correctly.
        f1_weighted: [sizes]. The mean of the per-class F1 scores, weighted by class size.
        log_loss: [sizes]. The mean cross-entropy. The loss of a row is capped at 34.5.
        brier: [sizes]. The squared error of the posterior, summed over the classes.
    """

    n_members: Int[np.ndarray, " points"]
    accuracy: Float[np.ndarray, " points"]
    f1_weighted: Float[np.ndarray, " points"]
    log_loss: Float[np.ndarray, " points"]
    brier: Float[np.ndarray, " points"]

    def __repr__(self) -> str:
        return build_curve_table(self).to_text()

    def _repr_html_(self) -> str:
        return build_curve_table(self).to_html()


def build_curve_table(curve: Curve) -> TextTable:
    rows = [format_row(size, scores) for size, *scores in zip(*curve, strict=True)]
    return TextTable("Out-of-bag scores as the ensemble grows", Curve._fields, rows)


@show_progress
def oob_curve(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
) -> Curve:
    """Compute out-of-bag metrics as a function of the ensemble size, from one fit.

    Each row is scored by about 37% of the members, so the curve is slightly pessimistic for small
    ensembles.

    Args:
        key: The PRNG key for all random sampling.
        X: The training table, in any format that `fit` accepts.
        y: One label per row.
        cfg: The model configuration; by default `pav_gnb()`.
        sample_weight: Relative weights of the rows.
        groups: The group of each row. The rows of a group are sampled together.

    Returns:
        A `Curve` with `n_members`, and `accuracy`, `f1_weighted`, `log_loss` and `brier` at each
        size.

    Examples:
        >>> import jax, jaxnb
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), 100, 4, overlap="none")
        >>> curve = jaxnb.oob_curve(jax.random.key(1), X, y)
        >>> print(curve.n_members[-1], curve.accuracy[-1])
        100 1.0
    """
    key, cfg = read_key(key), read_config(cfg)
    check_concrete("oob_curve", key, X, y, sample_weight, groups)
    examples = resolve_observations(read_examples(X, y, cfg, sample_weight, groups))
    examples.schema.require_labels("oob_curve")
    return compute_curve(fit_with_held_out_rows(key, examples, cfg), examples, cfg)


def compute_curve(fitted: FitResult, examples: Examples, cfg: Config) -> Curve:
    (member_mask,), (family,) = fitted.out_of_bag, fitted.params.model.families
    n_members = cfg.families[0].n_members
    folds_per_member = family.n_members // n_members
    sizes = np.unique(np.geomspace(1, n_members, MAX_CURVE_POINTS).round().astype(int))
    scores = []
    for size in sizes:
        is_included = np.arange(family.n_members) < size * folds_per_member
        truncated = fitted._replace(out_of_bag=(member_mask & is_included[None],))
        scores.append(compute_out_of_bag_metrics(truncated, examples))
    return Curve._make([sizes, *np.array(scores).T])


class Tuning(NamedTuple):
    """The hyperparameters that `tune` selected, and their out-of-bag metrics.

    Attributes:
        cfg: The selected config.
        feature_fraction: The selected fraction of columns.
        n_members: The selected number of members.
        scores: The metrics of each candidate fraction.
        curve: The `Curve` of the selected fraction.
    """

    cfg: Config
    feature_fraction: float
    n_members: int
    scores: dict[float, Metrics]
    curve: Curve

    def __repr__(self) -> str:
        return f"{build_fractions_table(self).to_text()}\n\n{self.curve!r}"

    def _repr_html_(self) -> str:
        return build_fractions_table(self).to_html() + self.curve._repr_html_()


def build_fractions_table(tuning: Tuning) -> TextTable:
    selection = f"feature_fraction={tuning.feature_fraction} and n_members={tuning.n_members}"
    rows = [format_row(fraction, scores) for fraction, scores in tuning.scores.items()]
    title = f"Chosen by the out-of-bag Brier score: {selection}"
    return TextTable(title, ("feature_fraction", *Metrics._fields), rows)


@show_progress
def tune(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    *,
    fractions: Sequence[float] = DEFAULT_FRACTIONS,
    tolerance: float = 0.01,
    sample_weight: Any = None,
    groups: Any = None,
) -> Tuning:
    """Select `feature_fraction` and `n_members` by the out-of-bag Brier score.

    The fraction is the one in `fractions` with the lowest score. `n_members` is the smallest size
    in `oob_curve` from which the score stays within a relative `tolerance` of the full ensemble's.

    Args:
        key: The PRNG key for all random sampling.
        X: The training table, in any format that `fit` accepts.
        y: One label per row.
        cfg: The base config; by default `pav_gnb()`.
        fractions: The values of `feature_fraction` to try.
        tolerance: The relative increase in the Brier score that is accepted for fewer members.
        sample_weight: Relative weights of the rows.
        groups: The group of each row. The rows of a group are sampled together.

    Returns:
        A `Tuning` with the selected `cfg`, its `feature_fraction` and `n_members`, the `scores` of
        all fractions, and the `curve` of the selected one.

    Examples:
        >>> import jax, jaxnb
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), 100, 4, overlap=(1.0, 0.0))
        >>> jaxnb.tune(jax.random.key(1), X, y, fractions=[0.25, 1.0]).feature_fraction
        1.0
    """
    key, cfg = read_key(key), read_config(cfg)
    check_concrete("tune", key, X, y, sample_weight, groups)
    examples = resolve_observations(read_examples(X, y, cfg, sample_weight, groups))
    examples.schema.require_labels("tune")
    if np.ndim(fractions) != 1 or not len(fractions) or not tolerance >= 0:
        raise ValueError(
            "fractions must be a non-empty list and tolerance must be non-negative, but got "
            f"fractions={fractions!r} and tolerance={tolerance!r}."
        )
    candidates = {
        fraction: replace(
            cfg, families=tuple(family.replace_fraction(fraction) for family in cfg.families)
        )
        for fraction in fractions
    }

    scores: dict[float, Metrics] = {}
    with count_units("fraction", len(candidates)) as advance:
        for fraction, candidate in candidates.items():
            fitted = fit_with_held_out_rows(key, examples, candidate)
            scores[fraction] = compute_out_of_bag_metrics(fitted, examples)
            if np.isnan(scores[fraction].brier):
                raise ValueError(
                    f"Some classes have no out-of-bag rows with feature_fraction={fraction}, so "
                    "the out-of-bag Brier score is undefined. Pass more rows or groups of each "
                    "class, or increase n_members."
                )
            if fraction == min(scores, key=lambda scored_fraction: scores[scored_fraction].brier):
                best_fit, best_fraction = fitted, fraction
            advance()

    curve = compute_curve(best_fit, examples, cfg)
    n_members = select_member_count(curve, tolerance)
    family = replace(candidates[best_fraction].families[0], n_members=n_members)
    return Tuning(replace(cfg, families=(family,)), best_fraction, n_members, scores, curve)


def select_member_count(curve: Curve, tolerance: float) -> int:
    """The smallest member count from which the Brier score is within `tolerance` of the final."""
    is_too_small = ~(curve.brier <= (1 + tolerance) * curve.brier[-1])
    is_too_small[:-1] |= curve.n_members[:-1] < MIN_TUNED_MEMBERS
    return int(curve.n_members[np.flatnonzero(np.r_[True, is_too_small])[-1]])


@show_progress
def dropped_share(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
) -> Float[np.ndarray, " rows"]:
    """For each row, the fraction of the bags containing it in which the filter dropped it.

    The bags and filters are those of `fit(key, X, y, cfg)`, but no tree is fitted. A value near 1
    indicates a possibly wrong label, or a row that naive Bayes cannot model. It is NaN for a row
    that is in no bag.

    Args:
        key: The PRNG key for all random sampling.
        X: The training table, in any format that `fit` accepts.
        y: One label per row.
        cfg: A config with a filter; by default `bnbdt()`.
        sample_weight: Relative weights of the rows.
        groups: The group of each row. The rows of a group are sampled together.

    Returns:
        [rows], from 0 to 1.

    Examples:
        >>> import jax, jaxnb
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), 100, 4, overlap="none")
        >>> y[7] = (y[7] + 1) % 3
        >>> print(jaxnb.dropped_share(jax.random.key(1), X, y).argmax())
        7
    """
    key, cfg = read_key(key), read_config(cfg, bnbdt)
    check_concrete("dropped_share", key, X, y, sample_weight, groups)
    examples = read_examples(X, y, cfg, sample_weight, groups)
    return compute_dropped_fractions(key, examples, cfg)
