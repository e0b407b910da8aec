"""A kernel classifier over cluster centers, with a learned diagonal metric (`metric`)."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import AnyArray, compute_safe_log, divide_safely, is_traced, segment_sum
from jaxnb.backend.contraction import einsum
from jaxnb.backend.namespace import lax, vmap, xp
from jaxnb.core.data import Block, Data
from jaxnb.core.learner import Learner, estimate_smoothed_prior
from jaxnb.core.settings import read_integer
from jaxnb.learners.blend.clustering import (
    MAX_CLUSTERS,
    ROWS_PER_CLUSTER,
    Patterns,
    compute_centers,
    compute_squared_distances,
    count_classes,
    find_patterns,
    merge_clusters,
    seed_clusters,
)
from jaxnb.learners.blend.embedding import (
    Embedding,
    View,
    embed_rows,
    fit_embedding,
    impute_hot_deck,
    sample_points,
)
from jaxnb.learners.blend.metric import compute_kernel, fit_scales, tune_bandwidth

MAX_ROWS = ROWS_PER_CLUSTER * MAX_CLUSTERS
# The weight of the prior, relative to one row of the nearest component, when that component is at
# the typical distance. The weight is proportional to the squared distance.
BACKGROUND_WEIGHT = 0.5
CAPACITIES = (64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, MAX_CLUSTERS)


class MixtureShared(NamedTuple):
    """The shared state during the fit. A fitted model stores only `embedding`."""

    embedding: Embedding
    patterns: Patterns


class MixtureMember(NamedTuple):
    prior: Float[AnyArray, " classes"]
    view: View
    scale: Float[AnyArray, " selected"]
    centers: Float[AnyArray, "components selected"]
    # Each component's weight per class. Unused components have weight 0, and come last.
    counts: Float[AnyArray, "classes components"]
    typical_distance: Float[AnyArray, ""]  # The mean distance from a row to its nearest component.


@dataclass(frozen=True)
class Mixture(Learner[Any, MixtureMember]):  # `finish` reduces `MixtureShared` to its `Embedding`.
    """P(k | x) ∝ Σ_c counts[k, c] · exp(-distance from x to component c) + a multiple of the prior.

    A component is the mean of three or more distinct neighboring rows, or a row that occurs in ten
    or more groups. The members of a fitted family share their components, so that no combination of
    components reveals a training row. Out-of-bag scores use the components of each member's bag.

    Each column's scale in the distance is fitted to the leave-one-out likelihood of the bag. This
    detects columns that are informative only jointly, and shrinks the scales of uninformative ones.

    Attributes:
        metric_steps: The number of gradient steps on the scales. With 0, all scales are equal.
    """

    metric_steps: int = 10

    vectorised: ClassVar[bool] = False
    compares: ClassVar[bool] = True
    supports_numpy: ClassVar[bool] = True
    uses_missing: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False
    is_costly: ClassVar[bool] = True

    def __post_init__(self) -> None:
        read_integer("metric_steps", self.metric_steps, minimum=0)

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        return n_members * MAX_CLUSTERS + MAX_ROWS

    def prepare(self, data: Data, y: AnyArray, weight: AnyArray, n_classes: int) -> MixtureShared:
        return MixtureShared(fit_embedding(data), find_patterns(data))

    def fit(
        self,
        key: Key[Array, ""],
        shared: MixtureShared,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> MixtureMember:
        prior = estimate_smoothed_prior(data.rows, weight)
        view, points = sample_points(key, shared.embedding, data, y, weight, columns, MAX_ROWS)
        column, allowed = view.get_columns(shared.embedding, columns)
        scale = fit_scales(points, column, allowed, self.metric_steps)
        clusters = seed_clusters(points, shared.patterns, scale)
        scale, typical_distance = tune_bandwidth(scale, points, clusters, len(prior))
        index = merge_clusters(clusters, scale)
        centers = compute_centers(points.z, index, clusters)
        counts = count_classes(index, points.y, points.weight, (len(prior), len(centers)))
        return MixtureMember(prior, view, scale, centers, counts, typical_distance)

    def finish(
        self, shared: MixtureShared, members: MixtureMember
    ) -> tuple[Embedding, MixtureMember]:
        """Truncate unused components, to the smallest sufficient size in CAPACITIES."""
        if is_traced(members):
            return shared.embedding, members
        centers, counts = np.asarray(members.centers), np.asarray(members.counts)
        n_used = np.flatnonzero(counts.any((0, 1))).max(initial=0) + 1
        size = next(size for size in CAPACITIES if size >= n_used)
        centers, counts = jax.device_put((centers[:, :size], counts[..., :size]))
        return shared.embedding, members._replace(centers=centers, counts=counts)

    def log_scores(
        self, shared: Embedding, member: MixtureMember, data: Data
    ) -> Float[Array, "rows classes"]:
        z = member.view(shared(data))
        is_used = xp.any(member.counts, 0)
        squares = compute_squared_distances(z, member.centers, member.scale, is_used, data.complete)
        kernel, nearest = compute_kernel(squares)
        background = BACKGROUND_WEIGHT * divide_safely(nearest, member.typical_distance) ** 2 + 1e-6
        votes = einsum("rc,kc->rk", kernel, member.counts)
        return compute_safe_log(votes + background * member.prior[None])


def share_components(
    keys: Key[Array, " members"],
    shared: MixtureShared,
    members: MixtureMember,
    data: Data,
    weights: Float[Array, "members rows"],
) -> MixtureMember:
    """Replace the per-member components by one partition of all rows that any of them drew.

    The sums over several partitions form a linear system that determines the rows. Each member
    keeps its scales, and counts only its own bag. These members must not score out-of-bag rows.
    """
    y, n_classes = xp.asarray(data.rows.label), members.prior.shape[1]
    points = embed_rows(keys[0], shared.embedding, data, y, weights.sum(0), MAX_ROWS)
    z = points.z if data.complete else impute_hot_deck(points.z)
    coordinates, mean = members.view
    squares = segment_sum(members.scale.ravel() ** 2, coordinates.ravel(), z.shape[1])
    squares, selected = lax.top_k(squares / len(weights), coordinates.shape[1])
    scale = xp.sqrt(squares)
    clusters = seed_clusters(points._replace(z=z[:, selected]), shared.patterns, scale)
    index = merge_clusters(clusters, scale)
    centers = compute_centers(z, index, clusters)
    counts = vmap(
        lambda weight: count_classes(index, points.y, weight[points.row], (n_classes, len(centers)))
    )(weights)
    centers = centers[:, coordinates].swapaxes(0, 1) - mean[:, None]
    is_used = counts.any(1)[..., None] & (members.scale > 0)[:, None]
    return members._replace(centers=xp.where(is_used, centers, 0), counts=counts)
