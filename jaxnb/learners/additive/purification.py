"""Functional ANOVA of a fitted member under the training distribution (Lengerich et al., 2020).

Each interaction's main effects move to its columns' terms, and each term's mean to the bias, which
then is the mean training logit. The logits of observed values do not change.

All members use all training rows, not their bags: the differences between their row counts would
otherwise reveal the bins of each fold's rows.
"""

from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, segment_sum
from jaxnb.backend.contraction import einsum
from jaxnb.backend.indexing import at, gather_rows
from jaxnb.backend.namespace import lax, xp
from jaxnb.backend.one_hot import OneHotMatrix
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.numeric_bins import MIN_BIN_ROWS
from jaxnb.learners.additive.tabulation import AdditiveMember
from jaxnb.learners.additive.terms import encode_pairs

BACKFITTING_DOUBLINGS = 10  # 10 doublings equal 2**10 backfitting iterations.
# A zero conditional mean is a linear equation in a bin's joint row counts, which reveals them
# if the bin has few rows. Smaller datasets therefore use the product of the marginals.
MIN_ROWS_FOR_JOINT = 200


def purify_member(
    grid: Grid,
    member: AdditiveMember,
    bins: Int[Array, "columns rows"],
    sample_weight: Float[AnyArray, " rows"],
) -> AdditiveMember:
    """Purify `member` and set its row counts. Joint counts below MIN_BIN_ROWS are stored as 0."""
    if len(member.pairs):
        member = purify_interactions(grid, member, bins, sample_weight)
    return center_columns(grid, member, bins, sample_weight)


def stack_count_and_weight(sample_weight: AnyArray) -> Float[Array, "rows 2"]:
    return xp.stack([(sample_weight > 0).astype(sample_weight.dtype), sample_weight], 1)


def center_columns(
    grid: Grid,
    member: AdditiveMember,
    bins: Int[Array, "columns rows"],
    sample_weight: Float[AnyArray, " rows"],
) -> AdditiveMember:
    """Move each column's weighted mean score to the bias, and set its row counts."""
    per_row = stack_count_and_weight(sample_weight)
    count, weight = at(OneHotMatrix(bins, grid.bin_count).sum_by_bin(per_row))[-1].set(0).T
    column, scores = grid.bin_columns, member.columns.scores
    total, total_weight = (
        segment_sum(values, column, len(bins))
        for values in (weight[:, None] * scores, weight[:, None])
    )
    mean = divide_safely(total, total_weight)
    scores = xp.where(count[:, None] > 0, scores - mean[column], 0)
    columns = member.columns._replace(scores=scores, rows=count)
    return member._replace(bias=member.bias + mean.sum(0), columns=columns)


def count_joint_bins(
    grid: Grid,
    pairs: Int[AnyArray, "pairs 2"],
    bins: Int[Array, "columns rows"],
    sample_weight: Float[AnyArray, " rows"],
    *per_row: Array,
) -> Float[Array, "pairs interaction_bins interaction_bins values"]:
    """Each interaction's histograms of the row count, the weight, and any `per_row` values."""
    values = xp.concatenate([stack_count_and_weight(sample_weight), *per_row], 1)
    interaction_bins = gather_rows(grid.interaction_bins.astype(xp.uint8), bins)
    # The slots in use precede the unused ones.
    encoded = encode_pairs(interaction_bins, pairs, pairs.any(1).sum(dtype=xp.int32))
    zeros = xp.zeros((len(pairs), encoded.n_bins, values.shape[1]), values.dtype)
    histograms = encoded.map_histograms(lambda _, histogram: histogram, values, zeros)
    return histograms.reshape(len(pairs), N_INTERACTION_BINS, N_INTERACTION_BINS, -1)


def mask_seen_joint_bins(
    grid: Grid,
    pairs: Int[AnyArray, "pairs 2"],
    joint_count: Float[Array, "pairs interaction_bins interaction_bins"],
) -> Bool[Array, "pairs interaction_bins interaction_bins"]:
    """Mask the joint bins whose two bins have rows, except a nominal column's unseen-level bin."""
    is_last = xp.arange(N_INTERACTION_BINS)[None] == N_INTERACTION_BINS - 1
    first, second = (
        (joint_count.sum(2 - side) > 0) & ~(is_last & grid.is_nominal[pairs[:, side], None])
        for side in (0, 1)
    )
    return first[:, :, None] & second[:, None]


def purify_interactions(
    grid: Grid,
    member: AdditiveMember,
    bins: Int[Array, "columns rows"],
    sample_weight: Float[AnyArray, " rows"],
) -> AdditiveMember:
    """Purify each interaction, and set its row counts. Unseen values keep a score of 0."""
    histograms = count_joint_bins(grid, member.pairs, bins, sample_weight)
    joint_count = histograms[..., 0]
    mask = mask_seen_joint_bins(grid, member.pairs, joint_count)
    member, scores = move_main_effects(grid, member, member.interactions.scores, histograms, mask)
    rows = xp.where(joint_count >= MIN_BIN_ROWS, joint_count, 0)
    return member._replace(interactions=member.interactions._replace(scores=scores, rows=rows))


def move_main_effects(
    grid: Grid,
    member: AdditiveMember,
    scores: Float[AnyArray, "pairs interaction_bins interaction_bins logits"],
    histograms: Float[Array, "pairs interaction_bins interaction_bins values"],
    mask: Bool[Array, "pairs interaction_bins interaction_bins"],
    groups: Int[Array, "2 pairs interaction_bins"] | None = None,
) -> tuple[AdditiveMember, Float[Array, "pairs interaction_bins interaction_bins logits"]]:
    """Add the main effects and the means of `scores` to `member`. Return it and the remainder.

    The remainder is 0 outside `mask`. `histograms` is the result of `count_joint_bins`. If the
    tables are indexed by merged bins, `groups` maps each interaction bin to its merged bin.
    """
    weight = xp.where(mask, histograms[..., 1], 0)
    joint = divide_safely(weight, weight.sum((1, 2), keepdims=True))
    product = xp.where(mask, joint.sum(2, keepdims=True) * joint.sum(1, keepdims=True), 0)
    uses_joint = histograms[0, ..., 0].sum() >= MIN_ROWS_FOR_JOINT
    effects = fit_main_effects(scores, xp.where(uses_joint, joint, product))
    residual = scores - effects[:, 0, :, None] - effects[:, 1, None]
    means = (joint[..., None] * residual).sum((1, 2))

    if groups is not None:
        effects = xp.take_along_axis(effects, groups.swapaxes(0, 1)[..., None], 2)
    n_columns = len(grid.bins.first)
    by_column = segment_sum(lax.collapse(effects, 0, 2), member.pairs.ravel(), n_columns)
    interaction_bin = grid.bin_columns * N_INTERACTION_BINS + grid.interaction_bins
    column_scores = member.columns.scores + lax.collapse(by_column, 0, 2)[interaction_bin]
    columns = member.columns._replace(scores=column_scores)
    member = member._replace(bias=member.bias + means.sum(0), columns=columns)
    return member, xp.where(mask[..., None], residual - means[:, None, None], 0)


def fit_main_effects(
    scores: Float[AnyArray, "pairs interaction_bins interaction_bins logits"],
    joint: Float[Array, "pairs interaction_bins interaction_bins"],
) -> Float[Array, "pairs 2 interaction_bins logits"]:
    """Fit scores[a, b] ≈ first[a] + second[b] by least squares weighted by `joint`.

    A backfitting iteration is the affine map second ← start + T · second. Squaring the transition
    matrix T doubles the number of iterations.
    """
    second_given_first = divide_safely(joint, joint.sum(2, keepdims=True))
    first_given_second = divide_safely(joint, joint.sum(1, keepdims=True))

    def fit_first_effect(second: Array) -> Array:
        return (second_given_first[..., None] * (scores - second[:, None])).sum(2)

    def double_iterations(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        second, transition = state
        second = second + einsum("pbc,pck->pbk", transition, second)
        return second, einsum("pbc,pcd->pbd", transition, transition)

    residual = scores - fit_first_effect(xp.zeros_like(scores[:, 0]))[:, :, None]
    start = (
        (first_given_second[..., None] * residual).sum(1),
        einsum("pab,pac->pbc", first_given_second, second_given_first),
    )
    second, _ = lax.fori_loop(0, BACKFITTING_DOUBLINGS, double_iterations, start)
    return xp.stack([fit_first_effect(second), second], axis=1)
