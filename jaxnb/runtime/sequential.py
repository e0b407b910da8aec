"""Fit `Sequential` learners from the host, with one thread-pool job per member."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Key, Shaped

from jaxnb.backend.arrays import AnyArray, concatenate_padded_arrays
from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import use_backend, vmap_broadcasting, xp
from jaxnb.backend.rng import wrap_key_data
from jaxnb.backend.threads import run_jobs
from jaxnb.core.bags import (
    COLUMN_STREAM,
    LEARNER_STREAM,
    Bags,
    Seed,
    Subspace,
    draw_rows,
    select_members,
)
from jaxnb.core.data import Data, Rows
from jaxnb.core.ensemble import FitInputs, FittedMembers
from jaxnb.core.learner import Learner
from jaxnb.core.settings import check_member_size
from jaxnb.core.wrapper import FilterWrapper
from jaxnb.learners.sequential import Sequential

BYTES_PER_ROUND = 2**29  # Limit on the size of the row weights that are in memory together.
BAG_BATCH_SIZE = 25


class MemberJob(NamedTuple):
    """The inputs of one member's fit, after any filter has been applied to its bag."""

    learner: Learner
    shared: Any
    key: Key[Array, ""]
    bag_weight: Float[np.ndarray, " rows"]  # Before filtering.
    weight: Float[np.ndarray, " rows"]
    columns: Shaped[np.ndarray, " columns"]


def fit_members_sequentially(
    inputs: FitInputs, seeds: Seed, bags: Bags, keep_bags: bool
) -> FittedMembers:
    """Fit each member as one thread-pool job, and trim it as soon as it is fitted."""
    n_members, device_inputs = len(seeds.key), jax.device_put(inputs)  # One transfer for all jobs.
    data = replace(device_inputs.data, blocks=inputs.data.blocks)
    batches = split_into_batches(inputs.learner, n_members)
    batch_size = len(batches[0])
    batches_per_round = max(BYTES_PER_ROUND // (batch_size * data.rows.weight.nbytes), 1)

    def prepare_jobs(indices: np.ndarray) -> list[MemberJob]:
        batch = select_members((seeds, bags), indices)
        keys, bag_weights, masks = draw_bag_weights(inputs, *batch)
        learner, shared, weights = cast(Sequential, inputs.learner).filter_bags(
            keys, device_inputs.shared, data, bag_weights, masks
        )
        per_member = zip(keys, *map(np.asarray, (bag_weights, weights, masks)), strict=True)
        return [MemberJob(learner, shared, *arrays) for arrays in per_member]

    run_job = partial(run_member_job, data=data, n_members=n_members, keep_bags=keep_bags)
    fitted: list[FittedMembers] = []
    for start in range(0, len(batches), batches_per_round):
        prepared = run_jobs(prepare_jobs, batches[start : start + batches_per_round], parallel=True)
        jobs = list(chain.from_iterable(prepared))[: n_members - len(fitted)]
        fitted += run_jobs(run_job, jobs, parallel=True, unit="member")
    return jax.device_put(jax.tree.map(concatenate_padded_arrays, *fitted))


def run_member_job(job: MemberJob, data: Data, n_members: int, keep_bags: bool) -> FittedMembers:
    """Fit one of `n_members` members. The result is in NumPy, with a member axis of length 1."""
    arguments: tuple[Any, ...] = job.key, job.shared, data, data.rows.label, job.weight, job.columns
    if isinstance(job.learner, Sequential):
        member = job.learner.trim_padding(job.learner.fit(*arguments))
    else:
        member = fit_under_jit(job.learner, *arguments)
    check_member_size(member, n_members)
    in_bag = job.bag_weight > 0 if keep_bags else None
    fitted = FittedMembers(member, job.columns.astype(job.weight.dtype), in_bag)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], fitted)


def split_into_batches(learner: Learner, n_members: int) -> list[np.ndarray]:
    """Split the member indices into batches. Indices from `n_members` on pad the last batch."""
    # A filter gets a fixed batch size, so that its rounding errors do not depend on `n_members`.
    size = BAG_BATCH_SIZE if isinstance(learner, FilterWrapper) else min(BAG_BATCH_SIZE, n_members)
    return list(np.arange(-(-n_members // size) * size).reshape(-1, size))


def draw_bag_weights(inputs: FitInputs, seeds: Seed, bags: Bags) -> tuple[Any, Any, Any]:
    """Return each member's key, row weights and column mask.

    They are drawn on NumPy at any size, because a sequential fit takes far longer than its draws.
    """
    rows, n_columns = inputs.data.rows, inputs.data.values.shape[1]
    settings = inputs.bootstrap, inputs.learner.resamples, inputs.subspace, n_columns
    with use_backend("numpy"):
        key_data, draws, masks = draw_bags(seeds, bags, rows, *settings)
    return wrap_key_data(key_data), rows.apply_sample_weight(draws), masks


@jit("bootstrap", "resamples", "n_columns")
def draw_bags(
    seeds: Seed,
    bags: Bags,
    rows: Rows,
    bootstrap: str,
    resamples: bool,
    subspace: Subspace,
    n_columns: int,
) -> tuple[Key[Array, " members"], Float[Array, "members rows"], Bool[AnyArray, "members columns"]]:
    """Draw each member's learner key, row counts and column mask, without column screening.

    Rows or columns in `bags` replace the drawn ones.
    """
    draws = draw_rows(seeds, rows, bootstrap, resamples) if bags.rows is None else bags.rows

    def draw_key_and_columns(seed: Seed) -> tuple[Array, Array]:
        learner_key, column_key = seed.derive_key(LEARNER_STREAM), seed.derive_key(COLUMN_STREAM)
        return learner_key, subspace.draw_mask(column_key, n_columns)

    keys, masks = vmap_broadcasting(draw_key_and_columns)(seeds)
    draws = xp.broadcast_to(draws.astype(rows.weight.dtype), (len(keys), len(rows.weight)))
    return keys, draws, masks if bags.columns is None else bags.columns


@jit()
def fit_under_jit(learner: Learner, *arguments: Any) -> Any:
    return learner.fit(*arguments)
