"""The reference implementation of the bagging ensemble.

Fitting, for each family:

    1. `split_key` (`jaxnb.backend.key_splitting`) derives one PRNG key per member.
    2. `prepare_family` computes the state that all members share.
    3. `fit_members` samples each member's rows and columns (`jaxnb.core.bags`), and fits it.
    4. `Learner.finish`, called by `jaxnb.runtime.fitting.fit_family`, postprocesses the stacked
       members and the shared state. Scoring receives its results.

Scoring:

    5. `Ensemble.compute_scores` computes each member's log scores.
    6. `jaxnb.core.pooling` combines them into one posterior per family.
    7. `jaxnb.core.calibration` combines the families, if there are several or a calibrator.

This module is the specification of the optimized paths in `jaxnb.runtime`, and
`jaxnb.runtime.force("plain")` runs it directly.

Internally, scores have the rows on the last axis, because a reduction over a short last axis of
classes is slow on a CPU. The functions that take a `Model` return the rows on the first axis. Their
optional `member_masks` are one boolean array [rows, members] per family, which selects the members
to pool for each row, such as those for which the row is out-of-bag.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
from jaxtyping import Array, Bool, Float, Shaped

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.namespace import xp
from jaxnb.core.bags import COLUMN_STREAM, LEARNER_STREAM, Bags, Seed, Subspace, draw_rows
from jaxnb.core.calibration import Calibrator, apply_calibrator
from jaxnb.core.config import Family
from jaxnb.core.data import STATIC, Data
from jaxnb.core.learner import Counting, Learner, Linear, map_members, supports_protocol
from jaxnb.core.pooling import (
    MemberWeights,
    PooledPosterior,
    Scores,
    normalize_scores,
    pool_log_scores,
    pool_scores,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FitInputs:
    """The inputs that are common to all members of a family."""

    learner: Learner
    bootstrap: str = field(metadata=STATIC)
    subspace: Subspace
    data: Data
    shared: Any  # The result of `learner.prepare`.

    def draw_columns(self, seed: Seed, scores: Callable[[], AnyArray] | None = None) -> Array:
        """Sample a member's column mask. `scores` computes the scores for screening."""
        key = seed.derive_key(COLUMN_STREAM)
        return self.subspace.draw_mask(key, self.data.values.shape[1], scores)


class FittedMembers(NamedTuple):
    """The result of fitting one member, or several that are stacked along a first axis."""

    members: Any
    columns: Float[AnyArray, "members columns"]  # A 0/1 mask, or column weights for naive Bayes.
    in_bag: Bool[AnyArray, "members rows"] | None  # None unless `keep_bags` is set.


def prepare_family(family: Family, data: Data) -> FitInputs:
    """Compute the learner's shared state from all training rows."""
    rows = data.rows
    shared = family.learner.prepare(data, rows.label, rows.weight, len(rows.class_size))
    return FitInputs(family.learner, family.rows, family.columns, data, shared)


def fit_members(
    inputs: FitInputs, seeds: Seed, user_bags: Bags, keep_bags: bool = False
) -> FittedMembers:
    """Fit one member per seed.

    Args:
        inputs: The result of `prepare_family`.
        seeds: The members' stacked seeds.
        user_bags: Explicit rows or columns for each member. A field that is None is sampled.
        keep_bags: Whether to return the in-bag mask, which out-of-bag estimates need.
    """
    draws = user_bags.rows
    if draws is None:
        draws = draw_rows(seeds, inputs.data.rows, inputs.bootstrap, inputs.learner.resamples)
    fit_one_member = partial(fit_member, inputs, keep_bags=keep_bags)
    if len(seeds.key) == 1:  # `vmap` slows down a learner's loops even with a batch size of 1.
        arguments = jax.tree.map(
            lambda leaf: leaf[0], (seeds, xp.atleast_2d(draws), user_bags.columns)
        )
        return jax.tree.map(lambda leaf: leaf[None], fit_one_member(*arguments))
    in_axes = 0 if draws.ndim == 2 else (0, None, 0)  # Without a bootstrap, members share `draws`.
    return map_members(inputs.learner, fit_one_member, in_axes)(seeds, draws, user_bags.columns)


def fit_member(
    inputs: FitInputs,
    seed: Seed,
    draws: Shaped[AnyArray, " rows"],
    columns: AnyArray | None,
    keep_bags: bool,
) -> FittedMembers:
    """Fit one member on the row counts `draws`, sampling its `columns` if they are None."""
    learner: Any = inputs.learner
    shared, data = inputs.shared, inputs.data
    if columns is not None and columns.dtype != bool and not learner.accepts_column_weights:
        # The learner accepts only a mask. Traced values cannot raise an error, so a column weight
        # other than 0 or 1 sets the parameters to NaN.
        fitted = fit_member(inputs, seed, draws, columns != 0, keep_bags)
        is_mask = ((columns == 0) | (columns == 1)).all()
        return fitted._replace(members=replace_invalid_with_nan(fitted.members, is_mask))
    if supports_protocol(learner, Counting):
        statistics = learner.count(shared, data, draws)
        member, columns = estimate_member(inputs, seed, statistics, columns)
    else:
        if columns is None:
            columns = inputs.draw_columns(seed)
        key = seed.derive_key(LEARNER_STREAM)
        weight = data.rows.apply_sample_weight(draws)
        member = learner.fit(key, shared, data, data.rows.label, weight, columns)
    in_bag = data.rows.apply_sample_weight(draws) > 0 if keep_bags else None
    return FittedMembers(member, columns.astype(data.rows.weight.dtype), in_bag)


def replace_invalid_with_nan(tree: Any, is_valid: AnyArray) -> Any:
    """Set all floating-point leaves of `tree` to NaN unless `is_valid`."""

    def replace_leaf(leaf: Array) -> Array:
        is_float = xp.issubdtype(xp.result_type(leaf), xp.floating)
        return xp.where(is_valid, leaf, xp.nan) if is_float else leaf

    return jax.tree.map(replace_leaf, tree)


def estimate_member(
    inputs: FitInputs, seed: Seed, statistics: Any, columns: AnyArray | None
) -> tuple[Any, AnyArray]:
    """Estimate a member from the sufficient `statistics` of its bag. Return it and its columns.

    If `columns` is None, they are sampled, after any screening on `statistics`.
    """
    learner, shared, data = cast(Counting, inputs.learner), inputs.shared, inputs.data
    if columns is None:
        scores = partial(learner.column_scores, shared, data, statistics)
        columns = inputs.draw_columns(seed, scores)
    return learner.estimate(shared, data, statistics, columns), columns


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ensemble:
    """A fitted family. Each array in `members` has the members on its first axis."""

    family: Family = field(metadata=STATIC)
    shared: Any
    members: Any
    # The column masks; None for a `Linear` learner, which stores them as `members.columns`.
    masks: Float[AnyArray, "members columns"] | None

    @staticmethod
    def from_members(family: Family, shared: Any, members: Any, columns: AnyArray) -> "Ensemble":
        """Build an ensemble. The data fields of `family` are erased, because it becomes static."""
        fitted_family = replace(family.erase_data_fields(), n_members=len(columns))
        masks = None if supports_protocol(family.learner, Linear) else columns
        return Ensemble(fitted_family, shared, members, masks)

    @property
    def columns(self) -> Float[AnyArray, "members columns"]:
        return self.members.columns if self.masks is None else self.masks

    def compute_scores(self, data: Data) -> Scores:
        """Return each member's log posterior, up to an additive constant per row."""
        log_scores = partial(self.family.learner.log_scores, self.shared, data=data)
        return map_members(self.family.learner, log_scores)(self.members).transpose(0, 2, 1)

    def compute_pooled_posterior(
        self, data: Data, member_mask: MemberWeights = None
    ) -> PooledPosterior:
        return pool_scores(self.family.pooling, self.compute_scores(data), member_mask)


class Model(NamedTuple):
    """The fitted state that scoring needs. It contains no column names or labels."""

    ensembles: tuple[Ensemble, ...]
    # The number of training rows of positive weight in each class.
    class_size: Float[AnyArray, " classes"]
    calibrator: Calibrator | None = None

    @property
    def families(self) -> list[Family]:
        return [ensemble.family for ensemble in self.ensembles]

    @property
    def n_members(self) -> int:
        return sum(len(ensemble.columns) for ensemble in self.ensembles)

    @property
    def is_single_pool(self) -> bool:
        """Whether the posterior is the pooled posterior of one family, without calibration."""
        return len(self.ensembles) == 1 and self.calibrator is None


def compute_posterior(
    model: Model, data: Data, *member_masks: Array
) -> Float[Array, "rows classes"]:
    """Return the model's class probabilities."""
    if model.is_single_pool:
        (ensemble,) = model.ensembles
        return ensemble.compute_pooled_posterior(data, get_member_weights(0, member_masks)).T
    return xp.exp(compute_log_posterior(model, data, *member_masks))


def compute_log_posterior(
    model: Model, data: Data, *member_masks: Array
) -> Float[Array, "rows classes"]:
    """Return the logarithm of `compute_posterior`, pooled in log space to avoid underflow."""
    if model.is_single_pool:
        (ensemble,) = model.ensembles
        scores, weights = ensemble.compute_scores(data), get_member_weights(0, member_masks)
        return pool_log_scores(ensemble.family.pooling, scores, weights).T
    log_posteriors = compute_family_log_posteriors(model, data, *member_masks)
    return apply_calibrator(model.calibrator, log_posteriors.transpose(1, 2, 0)).T


def compute_family_log_posteriors(
    model: Model, data: Data, *member_masks: Array
) -> Float[Array, "rows families classes"]:
    """Return each family's pooled log posterior, which is the input of the calibrator."""
    log_posteriors = []
    for index, ensemble in enumerate(model.ensembles):
        # Hard votes discard the members' confidence, which calibration cannot recover.
        pooling = "mean" if ensemble.family.pooling == "vote" else ensemble.family.pooling
        scores, weights = ensemble.compute_scores(data), get_member_weights(index, member_masks)
        log_posteriors.append(pool_log_scores(pooling, scores, weights))
    return xp.stack(log_posteriors).transpose(2, 0, 1)


def compute_member_posteriors(model: Model, data: Data) -> Float[Array, "rows members classes"]:
    """Return the class probabilities of every member of every family, before pooling."""
    scores = xp.concatenate([ensemble.compute_scores(data) for ensemble in model.ensembles])
    return normalize_scores(scores).transpose(2, 0, 1)


def compute_log_joint(
    model: Model, data: Data, log_unit: Float[Array, " columns"]
) -> Float[Array, "rows members classes"]:
    """Return each member's log p(x, class). All learners must be `Linear`.

    `log_unit` is the log scale of each column, which converts densities to the original units.
    """

    def score_family(ensemble: Ensemble) -> Array:
        learner = cast(Linear, ensemble.family.learner)
        score_member = partial(learner.log_joint, ensemble.shared, data=data, log_unit=log_unit)
        return map_members(ensemble.family.learner, score_member)(ensemble.members)

    return xp.concatenate(list(map(score_family, model.ensembles))).swapaxes(0, 1)


def get_member_weights(family_index: int, member_masks: tuple[Array, ...]) -> MemberWeights:
    """Return a family's mask as pooling weights. A row that selects no member uses all members."""
    if not member_masks:
        return None
    mask = member_masks[family_index]
    return (mask | ~mask.any(1, keepdims=True)).T
