"""Find each member's out-of-bag rows, and score rows with the members that did not draw them."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_namespace, segment_sum
from jaxnb.backend.compilation import is_transformed
from jaxnb.backend.execution import is_reference_path
from jaxnb.backend.namespace import lax
from jaxnb.backend.threads import can_run_concurrently, run_jobs
from jaxnb.core.data import Data, Rows
from jaxnb.core.ensemble import Model, compute_family_log_posteriors
from jaxnb.model.params import Params
from jaxnb.runtime.scoring import score_matrix
from jaxnb.training.arguments import Examples


def extend_bags_to_groups(in_bag: AnyArray, rows: Rows) -> Bool[AnyArray, "members rows"]:
    """Mark all rows of a group as in-bag for each member whose bag contains any of them."""
    xp, group = get_namespace(in_bag, rows), rows.group.clip(0)
    in_bag_counts = segment_sum(xp.asarray(in_bag, np.int32).T, group, len(group))
    return (in_bag_counts[group] > 0).T


def find_out_of_bag_rows(
    in_bag: AnyArray, rows: Rows, weight: AnyArray
) -> Bool[AnyArray, "rows members"]:
    """Return the out-of-bag mask in input row order. Rows of weight 0 are always out-of-bag."""
    is_drawn = get_namespace(in_bag, rows).asarray(in_bag).T[rows.locate_rows(weight)]
    return ~is_drawn | (weight == 0)[:, None]


def score_out_of_bag(
    params: Params, examples: Examples, out_of_bag: Bool[AnyArray, "rows members"]
) -> Float[AnyArray, "rows 1 classes"]:
    """Compute a single family's log posteriors from each row's out-of-bag members."""
    is_costly = params.model.families[0].learner.is_costly
    if is_costly and not is_transformed() and not is_reference_path():
        member_mask = out_of_bag & (examples.weight > 0)[:, None]
        if (member_mask.sum(1) <= 1).all():
            return score_disjoint_folds(params, examples, member_mask)
    score = partial(score_matrix, fit_row_count=len(examples.y))
    return score(compute_family_log_posteriors, params, examples.matrix, out_of_bag)


def score_disjoint_folds(
    params: Params, examples: Examples, member_mask: Bool[AnyArray, "rows members"]
) -> Float[np.ndarray, "rows 1 classes"]:
    """Score each row with only its one out-of-bag member. Rows without one get zeros."""
    score = partial(score_matrix, fit_row_count=len(examples.y))
    shape = len(member_mask), 1, len(params.model.class_size)
    log_posteriors = np.zeros(shape, examples.weight.dtype)

    def score_fold(member: int) -> None:
        if not len(rows := np.flatnonzero(member_mask[:, member])):
            return
        indices = np.full(len(rows), member, np.int32)
        log_posteriors[rows] = score(score_single_member, params, examples.matrix[rows], indices)

    run_jobs(score_fold, range(member_mask.shape[1]), parallel=can_run_concurrently())
    return log_posteriors


def score_single_member(model: Model, data: Data, member_index: Int[Array, " rows"]) -> Array:
    """Compute the log posteriors of the member `member_index[0]` for all rows."""
    (ensemble,) = model.ensembles
    member = jax.tree.map(
        lambda leaf: lax.dynamic_slice_in_dim(leaf, member_index[0], 1), ensemble.members
    )
    single_member_model = model._replace(ensembles=(replace(ensemble, members=member),))
    return compute_family_log_posteriors(single_member_model, data)
