"""Upgrade records from earlier format versions to the current version.

A record's new field needs no upgrade if its default is backward-compatible. Records whose
change depends on the schema stay dicts until the params or the stream are built. The keys of such
a dict are stored names, which must not change when a Python attribute is renamed.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnb.backend.double_float import DoubleFloat, to_double_float
from jaxnb.backend.rng import derive_key
from jaxnb.core.data import Block, count_unordered_levels
from jaxnb.core.ensemble import Ensemble
from jaxnb.core.learner import Learner
from jaxnb.learners.binning import Bins, assign_bin_indices
from jaxnb.learners.blend.clustering import MIN_CLUSTER_ROWS
from jaxnb.learners.blend.embedding import Embedding, make_indicators
from jaxnb.learners.blend.mixture import MixtureMember
from jaxnb.learners.blend.weighted import Weighted
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.naive_bayes.discrete import LogOdds, Rate
from jaxnb.learners.naive_bayes.gaussian import Normal, Reference
from jaxnb.learners.naive_bayes.learner import Member, NaiveBayes
from jaxnb.learners.naive_bayes.likelihood import Density
from jaxnb.learners.tree.learner import Tree
from jaxnb.model.params import Params
from jaxnb.storage.records import RECORDS, VERSION
from jaxnb.stream.state import Stream
from jaxnb.tables.scaling import Scaler
from jaxnb.tables.schema import Schema

Upgrade = Callable[[dict[str, Any]], Any]


def upgrade_v1_params(fields: dict[str, Any]) -> Params:
    model, scaler, schema = fields["model"], fields["units"], fields["schema"]
    ensembles = []
    for v1_ensemble in model.ensembles:
        family, columns = v1_ensemble["family"], v1_ensemble["columns"]
        shared, members = upgrade_v1_members(
            family.learner, v1_ensemble["shared"], v1_ensemble["members"], columns, scaler, schema
        )
        ensembles.append(Ensemble.from_members(family, shared, members, columns))
    return Params(model._replace(ensembles=tuple(ensembles)), scaler, schema)


def upgrade_v1_members(
    learner: Learner, shared: Any, members: Any, columns: Any, scaler: Scaler, schema: Schema
) -> tuple[Any, Any]:
    levels = count_unordered_levels(schema.blocks)
    numeric = np.flatnonzero(levels == 0).astype(np.int32)
    match learner:
        case Filtered():
            shared, members = upgrade_v1_members(
                learner.learner, shared[1], members, columns, scaler, schema
            )
            return (None, shared), members
        case NaiveBayes():
            return upgrade_v1_naive_bayes(shared, members, columns, schema.blocks)
        case Tree():
            return shared, members._replace(
                threshold=unscale_thresholds(members.threshold, members.column, scaler)
            )
        case Weighted():
            column, first = assign_bin_indices(levels, padded=False)
            return Bins(
                unscale_thresholds(shared, numeric, scaler), numeric, column, first
            ), members
    indicator_columns = make_indicators(levels, padded=False)
    quantiles = unscale_thresholds(shared["quantiles"], numeric, scaler)
    embedding = Embedding(quantiles, shared["inner"], shared["outer"], numeric, indicator_columns)
    return embedding, members


def unscale_thresholds(thresholds: np.ndarray, columns: np.ndarray, scaler: Scaler) -> DoubleFloat:
    """Convert version 1 `thresholds` to the original units.

    Version 1 compared centered float32 values, so each threshold is raised by half an ulp.
    """
    scale, origin = scaler.to_affine()
    limit = (thresholds.astype(float) + np.nextafter(thresholds, np.inf)) / 2
    return to_double_float(
        np.where(np.isinf(thresholds), thresholds, limit * scale[columns] + origin[columns])
    )


def upgrade_v1_naive_bayes(
    shared: Any, members: Any, columns: np.ndarray, blocks: tuple[Block, ...]
) -> tuple[Any, Member]:
    """Convert version 1 coefficients and offsets, which are 0 for an uninformative column."""
    shared_by_block, parameters, columns = [], [], columns.copy()
    block_parameters: Normal | Rate | LogOdds | Density
    for block, index in zip(blocks, get_v1_block_indices(blocks), strict=True):
        density, block_shared = members["densities"][index], shared[index]
        coefficients = np.moveaxis(density.slope, members["slope_axes"][index], 0)
        if block.likelihood == "gaussian":
            is_uninformative = ~coefficients.any((1, 2)) & density.variance.any(1)
            columns[:, block.index] *= ~is_uninformative
            block_shared = Reference(block_shared["centre"])
            block_parameters = Normal(density.mean, density.variance)
        elif block.likelihood == "poisson":
            columns[:, block.index] *= coefficients.any((1, 2))
            block_parameters = Rate(density.mean)
        elif block.likelihood == "bernoulli":
            block_parameters = LogOdds(coefficients[:, :, 0])
        else:
            block_shared = pad_levels(block_shared, block)
            block_parameters = Density(pad_levels(coefficients, block))
        shared_by_block.append(block_shared)
        parameters.append(block_parameters)
    return tuple(shared_by_block), Member(members["prior"], columns, tuple(parameters))


def get_v1_block_indices(blocks: tuple[Block, ...]) -> np.ndarray:
    """Return each block's index in version 1, which sorted the blocks by their first column."""
    return np.argsort(np.argsort([block.columns[0] for block in blocks]))


def pad_levels(array: Any, block: Block) -> Any:
    """Pad the level axis (-2) of a version 1 `array` with zeros to `block.depth`."""
    if not block.depth:
        return array
    return np.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, block.depth - array.shape[-2]), (0, 0)])


def upgrade_v1_stream(fields: dict[str, Any]) -> Stream:
    """Derive the member keys from a version 1 stream's single key, and reorder its blocks."""
    key = fields.pop("key")
    n_members = max(family.n_members for family in fields["cfg"].families)
    keys = np.asarray(jax.random.key_data(jax.vmap(partial(derive_key, key))(np.arange(n_members))))
    state = RECORDS["stream"].build_instance(fields | {"keys": keys})
    if state.schema is None or state.tally is None:
        return state
    blocks, sums = state.schema.blocks, state.tally.blocks
    reordered = (
        sums[p]._replace(features=pad_levels(sums[p].features, b))
        for b, p in zip(blocks, get_v1_block_indices(blocks), strict=True)
    )
    return replace(state, tally=state.tally._replace(blocks=tuple(reordered)))


def upgrade_v1_rotated_member(fields: dict[str, Any]) -> Any:
    fields["coefficients"] = fields.pop("slope")
    return RECORDS["rotated_member"].build_instance(fields)


def upgrade_v3_additive_grid(fields: dict[str, Any]) -> Any:
    """Drop the bin medians, and match a new fit's structure so that the two can be concatenated."""
    tolerance = np.zeros(len(fields["middle"]), np.float32)
    fields |= {"middle": None, "edge_tolerance": tolerance}
    return RECORDS["additive_grid"].build_instance(fields)


def may_contain_training_rows(params: Params) -> bool:
    """Whether `params` may contain a version 1 mixture, whose components were single rows.

    The mixture may have been saved again in a later version, so it is detected by its low-weight
    components. Sample weights also produce such components, so params with a profile are exempt.
    """
    nodes = jax.tree.leaves(params.model, lambda node: isinstance(node, MixtureMember))
    weights = (np.sum(node.counts, -2) for node in nodes if isinstance(node, MixtureMember))
    return params.profile is None and any(((w > 0) & (w < MIN_CLUSTER_ROWS)).any() for w in weights)


UPGRADES: dict[int, dict[str, Upgrade]] = {
    1: dict.fromkeys(("ensemble", "naive_bayes_member", "gaussian_reference", "embedding"), dict)
    | {
        "params": upgrade_v1_params,
        "stream": upgrade_v1_stream,
        "rotated_member": upgrade_v1_rotated_member,
    },
    2: {},
    3: {"additive_grid": upgrade_v3_additive_grid},
    4: {},
}


def get_upgrade(version: int, tag: str) -> Upgrade | None:
    """Return the function that upgrades the record `tag` from `version`, or None."""
    return UPGRADES[version].get(tag) if version < VERSION else None
