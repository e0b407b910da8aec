"""Attribute-weighted naive Bayes on binned columns. The weights discount redundant columns."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import (
    AnyArray,
    compute_safe_log,
    divide_safely,
    jit_if_traced,
    segment_sum,
)
from jaxnb.backend.contraction import einsum
from jaxnb.backend.indexing import at
from jaxnb.backend.linalg import solve_bounded_newton_step
from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.core.data import Block, Data, count_unordered_levels
from jaxnb.core.learner import Learner, estimate_smoothed_prior, sample_bag_rows
from jaxnb.learners.binning import (
    N_RANKS,
    Bins,
    assign_bin_indices,
    compute_quantile_edges,
    find_numeric_columns,
    sample_numeric_values,
)

# The smoothing kernel's standard deviation, as a fraction of all ranks, is BANDWIDTH · n^(-1/5).
BANDWIDTH = 0.25
PSEUDO_COUNT = 2.0  # The pseudo-count of each bin, divided among the classes by their proportions.
SHRINKAGE = 8.0  # The L2 penalty on the column weights' deviations from their mean.
MAX_WEIGHT = 3.0
MAX_COLUMNS = 128
MAX_SAMPLE_ROWS = 1024
N_NEWTON_STEPS = 3


class WeightedMember(NamedTuple):
    prior: Float[Array, " classes"]
    # The weighted log ratio of each bin of all columns. The last bin is for missing values.
    evidence: Float[Array, "bins classes"]


@dataclass(frozen=True)
class Weighted(Learner[Bins, WeightedMember]):
    """log P(k | x) = log prior + Σ_j w_j · log[P(k | bin of x_j) / prior] + a constant.

    Numeric columns are binned by rank, and their counts are smoothed across neighboring bins. The
    weights w ≥ 0 minimize the leave-one-out log loss on the member's bag.
    """

    compares: ClassVar[bool] = True
    supports_numpy: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        n_bins = sum(len(block.columns) * (block.depth or N_RANKS) for block in blocks)
        n_weighted = min(sum(len(block.columns) for block in blocks), MAX_COLUMNS)
        return n_members * (n_bins + n_weighted * MAX_SAMPLE_ROWS)

    def prepare(self, data: Data, y: AnyArray, weight: AnyArray, n_classes: int) -> Bins:
        numeric = find_numeric_columns(data)
        column, first = assign_bin_indices(count_unordered_levels(data.blocks))
        return Bins(fit_quantile_edges(data, numeric), numeric, column, first)

    def fit(
        self,
        key: Key[Array, ""],
        shared: Bins,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> WeightedMember:
        prior, bins = estimate_smoothed_prior(data.rows, weight), shared.assign_bins(data)
        bin_columns = shared.column
        raw_counts = xp.zeros((len(bin_columns) + 1, len(prior)), weight.dtype)
        raw_counts = at(raw_counts)[bins, y[:, None]].add(weight[:, None], mode="promise_in_bounds")
        raw_counts = at(raw_counts)[-1].set(0)
        counts = smooth_ranks(raw_counts, len(shared.numeric), weight.sum())
        fractions = compute_observed_fractions(raw_counts, weight, prior, data, bin_columns)
        bin_fractions = fractions[xp.pad(bin_columns, (0, 1))]
        selected = select_columns(raw_counts, counts, bin_fractions, bin_columns, columns)

        rows, is_real = sample_bag_rows(key, data.rows, weight, MAX_SAMPLE_ROWS)
        label = nn.one_hot(y[rows], len(prior), dtype=weight.dtype)
        leave_one_out_counts = counts[bins[rows].T[selected]] - (weight[rows, None] * label)[None]
        # A row has its sample weight, regardless of how often it was drawn.
        row_weight = xp.where(is_real, data.rows.weight[rows], 0)
        leave_one_out_evidence = compute_log_ratio(
            xp.maximum(leave_one_out_counts, 0), fractions[selected][:, None]
        )
        weights = fit_weights(leave_one_out_evidence, label, row_weight, prior, columns[selected])
        per_bin = at(xp.zeros(len(columns), weight.dtype))[selected].set(weights)[bin_columns]
        return WeightedMember(
            prior, xp.pad(per_bin, (0, 1))[:, None] * compute_log_ratio(counts, bin_fractions)
        )

    def log_scores(
        self, shared: Bins, member: WeightedMember, data: Data
    ) -> Float[Array, "rows classes"]:
        evidence = at(member.evidence)[shared.assign_bins(data).T].get(mode="promise_in_bounds")
        return evidence.sum(0) + compute_safe_log(member.prior)[None]


@jit_if_traced()
def fit_quantile_edges(data: Data, numeric: AnyArray) -> Float[Array, "edges numeric 2"]:
    return compute_quantile_edges(
        sample_numeric_values(data, numeric)[1], data.rows.class_size.sum()
    )


def smooth_ranks(counts: Float[Array, "bins classes"], n_numeric: int, n_rows: Array) -> Array:
    """Smooth each numeric column's `counts` across its ranks with a Gaussian kernel."""
    distances = (
        np.subtract.outer(np.arange(N_RANKS), np.arange(N_RANKS)).astype(counts.dtype) / N_RANKS
    )
    kernel = xp.exp(-0.5 * (distances * (n_rows + 1) ** 0.2 / BANDWIDTH) ** 2)
    numeric, nominal = xp.split(counts, [n_numeric * N_RANKS])
    smoothed = einsum("ab,jbk->jak", kernel, numeric.reshape(n_numeric, N_RANKS, counts.shape[1]))
    return xp.concatenate([smoothed.reshape(numeric.shape), nominal])


def compute_observed_fractions(
    counts: Float[Array, "bins classes"],
    weight: Array,
    prior: Float[Array, " classes"],
    data: Data,
    bin_columns: AnyArray,
) -> Float[Array, "columns classes"]:
    """The class proportions among each column's observed values.

    With these proportions as the baseline, missingness itself gives no evidence.
    """
    n_columns = data.values.shape[1]
    if data.complete:
        return xp.broadcast_to(prior[None], (n_columns, len(prior)))
    totals = segment_sum(counts[:-1], bin_columns, n_columns)
    is_complete = totals.sum(1, keepdims=True) >= (1 - 1e-4) * weight.sum()
    return xp.where(is_complete, prior[None], divide_safely(totals, totals.sum(1, keepdims=True)))


def compute_log_ratio(
    counts: Float[Array, "*bins classes"], fractions: Float[Array, "*#bins classes"]
) -> Array:
    """log[P(class | bin) / fraction]; 0 for an empty bin or a class fraction of 0.

    P(class | bin) = (count + PSEUDO_COUNT · fraction) / (Σ counts + PSEUDO_COUNT)
    """
    gain = xp.log1p(divide_safely(counts, PSEUDO_COUNT * fractions))
    return xp.where(fractions > 0, gain - xp.log1p(counts.sum(-1, keepdims=True) / PSEUDO_COUNT), 0)


def select_columns(
    raw_counts: Float[Array, "bins classes"],
    smoothed: Float[Array, "bins classes"],
    fractions: Float[Array, "bins classes"],
    bin_columns: AnyArray,
    allowed: Bool[Array, " columns"],
) -> Int[Array, " selected"] | slice:
    """All columns, or the MAX_COLUMNS with the best univariate leave-one-out likelihood."""
    if len(allowed) <= MAX_COLUMNS:
        return slice(None)
    gain = (raw_counts * compute_log_ratio(xp.maximum(smoothed - 1, 0), fractions)).sum(1)[:-1]
    score = segment_sum(gain, bin_columns, len(allowed))
    return lax.top_k(xp.where(allowed, score, -xp.inf), MAX_COLUMNS)[1]


def fit_weights(
    evidence: Float[Array, "columns rows classes"],
    label: Float[Array, "rows classes"],
    row_weight: Float[Array, " rows"],
    prior: Float[Array, " classes"],
    allowed: Bool[Array, " columns"],
) -> Float[Array, " columns"]:
    """Minimize the penalized log loss over weights in [0, MAX_WEIGHT] by projected Newton steps."""
    dtype, label_evidence = (
        evidence.dtype,
        einsum("jrk,rk->j", evidence, row_weight[:, None] * label),
    )
    evidence, used = evidence.transpose(0, 2, 1), allowed.astype(dtype)
    identity = xp.eye(len(allowed), dtype=dtype)
    penalty = SHRINKAGE * (identity - xp.outer(used, used) / used.sum()) + 0.01 * identity

    def take_newton_step(_: Array, weights: Array) -> Array:
        logits = einsum("j,jkr->kr", weights, evidence) + compute_safe_log(prior)[:, None]
        p = nn.softmax(logits, axis=0)
        mean = (evidence * p[None]).sum(1)
        gradient = (
            einsum("jr,r->j", mean, row_weight)
            - label_evidence
            + einsum("ij,j->i", penalty, weights)
        )
        deviation = lax.collapse(
            (evidence - mean[:, None]) * xp.sqrt(p * row_weight[None])[None], 1
        )
        hessian = einsum("if,jf->ij", deviation, deviation) + penalty
        hessian = xp.where(allowed[:, None] & allowed[None], hessian, identity)
        return xp.minimum(
            weights + solve_bounded_newton_step(hessian, used * gradient, -weights), MAX_WEIGHT
        )

    return lax.fori_loop(
        0, N_NEWTON_STEPS, take_newton_step, used * xp.minimum(0.5, 2 / used.sum())
    )
