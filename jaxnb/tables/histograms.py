"""Coarse histograms of the training columns and scores, for the population stability index."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxnb.backend.arrays import AnyArray
from jaxnb.tables.profile import FLOAT32_MAX

MAX_BINS, MIN_BINS = 10, 4
# Sampling noise adds about (bins - 1) / rows to the index, so a small table gets fewer bins.
ROWS_PER_BIN = 200
MIN_BIN_ROWS = 5  # The edges of a smaller bin would locate individual rows.
NAN_BIN = MAX_BINS


class Histograms(NamedTuple):
    """One histogram per column, in float32. Its shapes depend only on the number of columns.

    A numeric column has a bin (edges[k - 1], edges[k]] for each k. For a nominal column, `edges`
    has the codes of the most frequent levels, with one bin each. Unused edges are FLOAT32_MAX. The
    last bin is for NaN, and for all other levels. Unknown histograms have counts of 0.
    """

    edges: Float[AnyArray, "columns edges"]
    counts: Float[AnyArray, "columns bins"]

    @property
    def is_known(self) -> bool:
        return bool(self.counts.any())

    @staticmethod
    def make_unknown(n_columns: int) -> "Histograms":
        edges = np.full((n_columns, MAX_BINS - 1), FLOAT32_MAX, np.float32)
        return Histograms(edges, np.zeros((n_columns, MAX_BINS + 1), np.float32))


class ScoreDistribution(NamedTuple):
    """The distribution of a model's outputs. Two classes have one output, that of the second."""

    histograms: Histograms  # Of the outputs on the link's scale, such as log odds.
    mean: Float[AnyArray, " outputs"] | None  # The mean prediction; None after a calibration.


class Distributions(NamedTuple):
    """The distributions with which `drift` compares new rows."""

    columns: Histograms
    scores: ScoreDistribution | None = None


def fit_histograms(matrix: np.ndarray, nominal_columns: Sequence[int] = ()) -> Histograms:
    """Bin each column of `matrix` at its quantiles, or by level if it is in `nominal_columns`."""
    n_bins = min(max(len(matrix) // ROWS_PER_BIN, MIN_BINS), MAX_BINS)
    histograms = Histograms.make_unknown(matrix.shape[1])
    values = transpose_to_float32(matrix)
    for column in nominal_columns:
        codes, counts = find_frequent_levels(values[column])
        histograms.edges[column, : len(codes)] = codes
        histograms.counts[column, : len(codes)] = counts
    numeric = np.delete(np.arange(len(values)), nominal_columns) if nominal_columns else slice(None)
    edges, counts = find_quantile_bins(values[numeric], n_bins)
    histograms.edges[numeric, : n_bins - 1], histograms.counts[numeric, :n_bins] = edges, counts
    histograms.counts[:, NAN_BIN] = len(matrix) - histograms.counts.sum(1)
    return histograms


def transpose_to_float32(matrix: np.ndarray) -> Float[np.ndarray, "columns rows"]:
    with np.errstate(over="ignore"):
        values = matrix.T.astype(np.float32, order="C")
    return values.clip(-FLOAT32_MAX, FLOAT32_MAX, out=values)


def find_frequent_levels(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending codes of the most frequent levels, and their row counts."""
    counts = np.bincount(codes[codes >= 0].astype(np.intp))
    frequent = np.sort(np.argsort(-counts, stable=True)[: MAX_BINS - 1])
    frequent = frequent[counts[frequent] >= MIN_BIN_ROWS]
    return frequent, counts[frequent]


def find_quantile_bins(
    values: Float[np.ndarray, "columns rows"], n_bins: int
) -> tuple[Float[np.ndarray, "columns edges"], Int[np.ndarray, "columns bins"]]:
    """Sort `values` in place, and return the edges and row counts of their quantile bins.

    Each edge lies between the two distinct values that are nearest in rank to its quantile.
    """
    values.sort(axis=1)
    (n_columns, n_rows), flat = values.shape, values.ravel()
    start = n_rows * np.arange(n_columns)[:, None]  # All ranks below are indices into `flat`.
    has_nan = np.isnan(values[:, -1])
    stop = start + n_rows
    stop[has_nan, 0] -= np.isnan(values[has_nan]).sum(1)
    target = start + (stop - start) * np.arange(1, n_bins) // n_bins

    # A cut is the rank of the first value above an edge. It moves to an end of a run of ties.
    before, after = target, target
    if not (flat[target] > flat[target - 1]).all():
        run_starts = np.concatenate([[0], np.flatnonzero(flat[1:] > flat[:-1]) + 1, [len(flat)]])
        index = np.searchsorted(run_starts, target, side="right")
        before, after = run_starts[index - 1], run_starts[index]
    is_before_valid, is_after_valid = before - start >= MIN_BIN_ROWS, stop - after >= MIN_BIN_ROWS
    uses_before = is_before_valid & (~is_after_valid | (target - before <= after - target))
    cuts = np.sort(np.where(uses_before, before, after), axis=1)
    is_valid = (np.diff(cuts, prepend=start) >= MIN_BIN_ROWS) & (stop - cuts >= MIN_BIN_ROWS)
    cuts = np.sort(np.where(is_valid, cuts, stop), axis=1)

    edges, is_used = np.full(cuts.shape, FLOAT32_MAX, np.float32), cuts < stop
    edges[is_used] = choose_edges(flat[cuts[is_used] - 1], flat[cuts[is_used]])
    return edges, np.diff(np.concatenate([start, cuts, stop], axis=1))


def choose_edges(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Round each midpoint to a multiple of a power of two, so that it determines neither value."""
    gap = above.astype(float) - below
    step = 2 ** np.floor(np.log2(gap / 2))
    edges = (np.round((below + gap / 2) / step) * step).astype(np.float32)
    return np.where(edges < above, edges, below)  # No float32 lies between adjacent floats.


def assign_bins(values: np.ndarray, edges: np.ndarray, is_nominal: bool) -> np.ndarray:
    """Return the bin index of each of one column's float32 `values`."""
    bins = np.searchsorted(edges, values)
    is_other = edges.take(bins, mode="clip") != values if is_nominal else np.isnan(values)
    return np.where(is_other, NAN_BIN, bins)
