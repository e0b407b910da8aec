"""Reduce a fitted member to a scorecard with at most `max_bins` or `max_total_bins` bins.

The compact model is fitted to the predictions of the full one instead of the labels, which is
projection predictive inference (Piironen et al., 2020). It thus inherits the full model's
shrinkage, and choosing its bins does not overfit. Each stage

1. finds each term's best partitions of its current scores plus their residuals (`segmentation`),
2. chooses one partition per term, or drops the term, within that stage's budget, and
3. refits the scores of the merged bins, subject to the monotone constraints.

The budget decreases over the stages, so that a column can absorb the effect of a correlated one.
"""

from functools import partial
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, segment_sum
from jaxnb.backend.contraction import einsum
from jaxnb.backend.indexing import at, gather_rows
from jaxnb.backend.namespace import lax, xp
from jaxnb.learners.additive.controls import Controls
from jaxnb.learners.additive.fitting import Fit
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.monotone import fit_isotonic_regression
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN, MIN_BIN_ROWS, MISSING_BIN
from jaxnb.learners.additive.pruning import (
    assign_pair_groups,
    compute_loss_scale,
    expand_joint_bins,
    list_pair_options,
    mask_scored_joint_bins,
    store_interactions,
    sum_by_joint_bin,
)
from jaxnb.learners.additive.purification import center_columns
from jaxnb.learners.additive.segmentation import (
    MIN_HESSIAN,
    Axes,
    Options,
    choose_options,
    segment_axes,
)
from jaxnb.learners.additive.slots import Slots, build_slots
from jaxnb.learners.additive.solver import run_line_search
from jaxnb.learners.additive.tabulation import AdditiveMember, TermTable

BUDGET_FACTORS = (1.7, 1.0, 1.0)  # Each stage's budget, as a multiple of `max_total_bins`.
N_REFIT_STEPS = 5
MAX_SCORE_STEP = 3.0
RIDGE = 0.3  # The prior precision of a score, which matters only if a bin is nearly pure.
DEFAULT_MAX_BINS = 24
# A merged bin has at least MIN_ROW_FRACTION of the rows, or at least SUFFICIENT_ROWS rows.
MIN_ROW_FRACTION, SUFFICIENT_ROWS = 0.03, 30
# The gain that a record must achieve, and the penalty for each level of an edge's digits
# (`round_numbers`), as fractions of `compute_loss_scale`.
RECORD_PENALTY, DIGIT_PENALTY = 1e-4, 3e-4
MIN_RECORD_PENALTY = 0.1
# The fraction of a dropped column's redundant gain that the merged bins of other columns recover.
RECOVERABLE_FRACTION = 0.8


class Problem(NamedTuple):
    """The inputs of the compaction, which no stage changes."""

    grid: Grid
    controls: Controls
    fit: Fit
    slots: Slots
    signs: np.ndarray  # The signs of the monotone columns, which are the first candidates.
    is_allowed: Bool[Array, " candidates"]  # Whether the member may use the column.
    row_count: Float[Array, "slots 1"]
    full_residual: Float[Array, "rows logits"]  # The residual of the full model.

    @property
    def record_penalty(self) -> Float[Array, ""]:
        return xp.maximum(RECORD_PENALTY * compute_loss_scale(self.fit), MIN_RECORD_PENALTY)

    def compute_derivatives(self, logits: Array) -> tuple[Array, Array]:
        """The residual against the full model's prediction, and the Hessian."""
        residual, hessian = self.fit.loss.compute_derivatives(logits)
        return residual - self.full_residual, hessian

    def sum_by_slot(self, residual: Array, hessian: Array) -> list[Array]:
        sums = self.slots.matrix.sum_by_bin(xp.concatenate([residual, hessian], 1))
        return xp.split(sums, 2, axis=1)


class Partition(NamedTuple):
    """Each slot's group, which is the index of a slot of the same term."""

    group: Int[Array, " slots"]
    is_used: Bool[Array, " slots"]  # By group. An unused group has the score 0.
    pair_groups: Int[Array, "2 pairs interaction_bins"]

    def sum_by_group(self, per_slot: Array) -> Array:
        return segment_sum(per_slot, self.group, len(self.group))


class State(NamedTuple):
    scores: Float[Array, "slots logits"]
    bias: Float[Array, " logits"]
    partition: Partition


def compact_member(
    grid: Grid,
    controls: Controls,
    fit: Fit,
    member: AdditiveMember,
    bins: Int[Array, "columns rows"],
    sample_weight: Float[AnyArray, " rows"],
    columns: Bool[Array, " columns"],
    signs: np.ndarray,
) -> AdditiveMember:
    """Compact the purified `member`, which may use the masked `columns`."""
    slots = build_slots(grid, controls, member, fit.bin_hessian, bins, signs)
    problem = Problem(
        grid,
        controls,
        fit,
        slots,
        signs[signs != 0],
        xp.asarray(columns)[slots.columns],
        slots.matrix.sum_by_bin(xp.asarray(sample_weight > 0, fit.hessian.dtype)[:, None]),
        fit.loss.compute_derivatives(fit.logits)[0],
    )
    budget = min(controls.max_total_bins or 0, slots.matrix.n_bins)  # 0 if there is no budget.
    budgets = [round(factor * budget) for factor in BUDGET_FACTORS] if budget else [0]
    state, _ = lax.scan(
        partial(run_stage, problem, max(budgets)),
        initialize_state(problem, member),
        xp.asarray(budgets, xp.int32),
    )
    member = tabulate_columns(problem, state, member)
    if len(member.pairs):
        member = tabulate_interactions(problem, state, member)
    return center_columns(grid, member, bins, sample_weight)


def initialize_state(problem: Problem, member: AdditiveMember) -> State:
    """The scores of `member`, with a separate group for each slot."""
    slots, bin_hessian = problem.slots, problem.fit.bin_hessian
    sums, hessian = (
        segment_sum(values, slots.bin_slot, slots.n_column_slots)
        for values in (bin_hessian * member.columns.scores, bin_hessian)
    )
    pair_scores = lax.collapse(xp.asarray(member.interactions.scores), 0, 3)
    scores = xp.concatenate([divide_safely(sums, hessian), pair_scores])
    partition = Partition(
        xp.arange(len(scores), dtype=xp.int32),
        xp.ones(len(scores), bool),
        xp.zeros((2, len(member.pairs), N_INTERACTION_BINS), xp.int32),
    )
    return State(scores, xp.asarray(member.bias), partition)


def run_stage(problem: Problem, max_budget: int, state: State, budget: Array) -> tuple[State, None]:
    logits = state.bias[None] + problem.slots.matrix.sum_by_row(state.scores)
    residual, hessian = problem.sum_by_slot(*problem.compute_derivatives(logits))
    sums = hessian * state.scores
    partition = choose_partition(problem, sums + residual, hessian, budget, max_budget)
    sums, hessian = map(partition.sum_by_group, (sums, hessian))
    scores = xp.where(partition.is_used[:, None], divide_safely(sums, hessian), 0)
    scores = project_monotone_scores(problem, scores, hessian)
    scores, bias = refit_scores(problem, partition, scores, state.bias)
    scores = project_monotone_scores(problem, scores, hessian)  # This corrects rounding errors.
    return State(scores[partition.group], bias, partition), None


def project_monotone_scores(problem: Problem, scores: AnyArray, hessian: Array) -> Array:
    """Apply isotonic regression to the value slots, or to the groups, of the monotone columns."""
    scores, slots, n_monotone = xp.asarray(scores), problem.slots, len(problem.signs)
    if not n_monotone:
        return scores
    sign, is_value = problem.signs.astype(scores.dtype)[:, None], slots.is_value[:n_monotone]
    values, weight = (slots.slice_columns(x)[:n_monotone, :, 0] for x in (scores, hessian))
    weight = xp.where(is_value & (weight > 0), weight + 1e-6, 1e-20)
    isotonic = lax.map(lambda column: fit_isotonic_regression(*column), (sign * values, weight))
    values = xp.where(is_value, sign * isotonic, values).reshape(-1, 1)
    return xp.concatenate([values, scores[len(values) :]])


def build_column_axes(problem: Problem, sums: Array, hessian: Array) -> Axes:
    grid, slots, n_monotone = problem.grid, problem.slots, len(problem.signs)
    if n_monotone:
        sums = hessian * project_monotone_scores(problem, divide_safely(sums, hessian), hessian)
    sums, hessian, row_count = map(slots.slice_columns, (sums, hessian, problem.row_count))
    is_nominal = grid.is_nominal[slots.columns]
    is_unseen = is_nominal[:, None] & (np.arange(BINS_PER_COLUMN) == MISSING_BIN)[None]
    # The edge below a slot is the upper edge of the previous bin. Nominal columns have no edges.
    digits = xp.pad(cast(Array, grid.edge_digits), [(0, 1), (1, 0)])[:, :-1].astype(sums.dtype)
    numeric_index = xp.asarray(grid.bins.first)[slots.columns] // BINS_PER_COLUMN
    return Axes(
        sums - hessian * divide_safely(sums.sum(1), hessian.sum(1))[:, None],
        hessian,
        xp.where(is_unseen, 0, row_count[..., 0]),  # Unseen levels have no record.
        slots.is_value & ~slots.has_edges[:, None],
        is_nominal & (np.arange(len(sums)) >= n_monotone),
        DIGIT_PENALTY
        * compute_loss_scale(problem.fit)
        * digits[xp.where(is_nominal, -1, numeric_index)],
    )


def compute_unique_fractions(problem: Problem, axes: Axes) -> Float[Array, " candidates"]:
    """The fraction of each column's gain that the columns with a larger gain cannot replace.

    It is 1 - R² of regressing the column's scores on the scores of those columns, by Gram-Schmidt.
    """
    n_columns, scores = len(axes.sums), axes.sums / (axes.hessian + MIN_HESSIAN)
    per_row = gather_rows(lax.collapse(scores, 0, 2), problem.slots.matrix.bins[:n_columns])
    per_row = lax.collapse(per_row * xp.sqrt(problem.fit.hessian)[None], 1)
    gram = einsum("ir,jr->ij", per_row, per_row)
    squared_norm = xp.diagonal(gram)

    def project_out(remainder: Array, column: Array) -> tuple[Array, Array]:
        # The ridge term keeps the pivot positive if the column is collinear with earlier ones.
        pivot = remainder[column, column].clip(0) + 0.01 * squared_norm[column]
        update = divide_safely(remainder[column][:, None] * remainder[column][None], pivot)
        return remainder - update, remainder[column, column]

    # The columns in `bin_edges` are always retained, so they come first.
    order = xp.lexsort((-squared_norm, ~problem.slots.has_edges))
    unique = lax.scan(project_out, gram, order)[1][xp.argsort(order)]
    return xp.clip(divide_safely(unique, squared_norm), 0, 1)


def list_column_options(problem: Problem, sums: Array, hessian: Array) -> Options:
    """Option k merges a column's values into k groups, and option 0 drops the column."""
    controls, n_rows = problem.controls, problem.row_count[:BINS_PER_COLUMN].sum()
    limits = controls.max_bins or DEFAULT_MAX_BINS, controls.max_total_bins or MISSING_BIN
    axes = build_column_axes(problem, sums, hessian)
    segmentations = segment_axes(
        axes,
        max_groups=min(*limits, MISSING_BIN),
        min_rows=xp.clip(MIN_ROW_FRACTION * n_rows, MIN_BIN_ROWS, SUFFICIENT_ROWS),
    )
    gain = segmentations.gain
    if controls.max_total_bins:
        redundant_fraction = 1 - compute_unique_fractions(problem, axes)[:, None]
        gain = gain - RECOVERABLE_FRACTION * redundant_fraction * gain.max(1, keepdims=True)
    value = gain - problem.record_penalty * segmentations.size.astype(sums.dtype)
    value = xp.where(problem.is_allowed[:, None], value, -xp.inf)
    is_required = problem.slots.has_edges & problem.is_allowed
    drop_value = xp.where(is_required[:, None], -xp.inf, xp.zeros_like(value[:, :1]))
    size = xp.pad(segmentations.size, [(0, 0), (1, 0)])
    return Options(xp.concatenate([drop_value, value], 1), size, segmentations)


def choose_partition(
    problem: Problem, sums: Array, hessian: Array, budget: Array, max_budget: int
) -> Partition:
    """Merge the slots, whose target scores are `sums` / `hessian`, into at most `budget` groups."""
    grid, slots = problem.grid, problem.slots
    options = [list_column_options(problem, sums, hessian)]
    if len(slots.pairs):
        joint_count = slots.slice_pairs(problem.row_count)
        tables = slots.slice_pairs(sums), slots.slice_pairs(hessian), joint_count[..., 0]
        options.append(
            list_pair_options(grid, problem.controls, problem.record_penalty, slots.pairs, *tables)
        )
    column_option, pair_option = xp.split(
        choose_options(options, budget, max_budget), [len(slots.columns)]
    )

    indices = xp.arange(len(sums), dtype=xp.int32)[:, None]
    groups = options[0].segmentations.assign_groups(xp.maximum(column_option, 1))
    group = (slots.slice_columns(indices)[:, 0] + groups).ravel()
    is_used = xp.repeat(column_option > 0, BINS_PER_COLUMN)
    if not len(slots.pairs):
        return Partition(group, is_used, xp.zeros((2, 0, N_INTERACTION_BINS), xp.int32))
    pair_groups = assign_pair_groups(options[1], pair_option)
    merged_count = sum_by_joint_bin(joint_count, pair_groups)[..., 0]
    is_used_joint_bin = mask_scored_joint_bins(grid, slots.pairs, merged_count, pair_option > 0)
    return Partition(
        xp.concatenate([group, expand_joint_bins(slots.slice_pairs(indices), pair_groups).ravel()]),
        xp.concatenate([is_used, is_used_joint_bin.ravel()]),
        pair_groups,
    )


def refit_scores(
    problem: Problem, partition: Partition, scores: Array, bias: Array
) -> tuple[Float[Array, "slots logits"], Float[Array, " logits"]]:
    """Fit the groups' `scores` and the `bias` by projected diagonal Newton steps."""

    def take_step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scores, bias, logits = state
        row_residual, row_hessian = problem.compute_derivatives(logits)
        # The bias gets a separate Newton step. Otherwise every term would fit the mean residual.
        total_hessian = row_hessian.sum(0, keepdims=True) + MIN_HESSIAN
        bias_step = row_residual.sum(0, keepdims=True) / total_hessian
        slot_sums = problem.sum_by_slot(row_residual - row_hessian * bias_step, row_hessian)
        residual, hessian = map(partition.sum_by_group, slot_sums)
        ridge = RIDGE * (hessian > 0).astype(hessian.dtype)
        step = ((residual - ridge * scores) / (hessian + RIDGE)).clip(
            -MAX_SCORE_STEP, MAX_SCORE_STEP
        )
        step = project_monotone_scores(problem, scores + step, hessian) - scores
        step = xp.where(partition.is_used[:, None], step, 0)
        change = problem.slots.matrix.sum_by_row(step[partition.group])
        mean_change = (row_hessian * change).sum(0, keepdims=True) / total_hessian
        bias_step = bias_step.clip(-1, 1) - mean_change
        change = change + bias_step
        # Subtracting the full model's residual adds a linear term to the loss.
        slope = (problem.full_residual * change).sum() + (ridge * scores * step).sum()
        curvature = (ridge * step**2).sum()
        # A step size of at most 1 keeps the scores monotone.
        size = xp.minimum(run_line_search(problem.fit.loss, logits, change, slope, curvature), 1)
        return scores + size * step, bias + size * bias_step[0], logits + size * change

    logits = bias[None] + problem.slots.matrix.sum_by_row(scores[partition.group])
    return lax.fori_loop(0, N_REFIT_STEPS, take_step, (scores, bias, logits))[:2]


def tabulate_columns(problem: Problem, state: State, member: AdditiveMember) -> AdditiveMember:
    """Give each bin of `member` the score and the standard error of its group."""
    fit, slots, partition = problem.fit, problem.slots, state.partition
    hessian = partition.sum_by_group(slots.matrix.sum_by_bin(fit.hessian))
    centering = xp.maximum(1 - divide_safely(hessian, fit.hessian.sum(0, keepdims=True)), 0)
    variance = xp.where(partition.is_used[:, None], divide_safely(centering, hessian), 0)
    has_slot = (member.columns.rows > 0) & (slots.bin_slot < slots.n_column_slots)
    scores, variance = (
        xp.where(has_slot[:, None], at(per_slot)[slots.bin_slot].get(mode="clip"), 0)
        for per_slot in (state.scores, variance[partition.group])
    )
    error = xp.sqrt(variance * xp.asarray(fit.column_dispersion)[problem.grid.bin_columns, None])
    return member._replace(bias=state.bias, columns=TermTable(scores, error, member.columns.rows))


def tabulate_interactions(problem: Problem, state: State, member: AdditiveMember) -> AdditiveMember:
    """Store the centered interactions. Purifying them would split their columns' merged bins."""
    slots, partition = problem.slots, state.partition
    is_used = partition.is_used[partition.group][:, None]
    weight = xp.where(is_used, slots.matrix.sum_by_bin(problem.fit.loss.weight), 0)
    scores, weight, is_used = map(slots.slice_pairs, (state.scores, weight, is_used))
    mean = divide_safely((weight * scores).sum((1, 2)), weight.sum((1, 2)))
    return store_interactions(
        member._replace(bias=member.bias + mean.sum(0)),
        xp.where(is_used, scores - mean[:, None, None], 0),
        slots.slice_pairs(problem.row_count)[..., 0],
        partition.pair_groups,
        is_used.any((1, 2, 3)),
    )
