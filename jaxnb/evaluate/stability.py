"""The population stability index (PSI) of each column of new rows, and of their scores."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import Matrix, is_sparse
from jaxnb.model.params import Params
from jaxnb.tables.histograms import (
    NAN_BIN,
    Distributions,
    Histograms,
    assign_bins,
    fit_histograms,
    transpose_to_float32,
)
from jaxnb.tables.profile import FLOAT32_MAX
from jaxnb.training.distributions import (
    MAX_SAMPLE_ROWS,
    compute_scores,
    describe_scores,
    sample_rows,
)

EMPTY_BIN_COUNT = 0.5  # Replaces a count of 0, whose logarithm is infinite.
MIN_SYNTHETIC_ROWS = 1024


class Stability(NamedTuple):
    """The fields of `Drift` that compare distributions."""

    psi: Float[np.ndarray, " columns"]
    score_psi: float
    mean_prediction: tuple[float, ...]
    training_mean_prediction: tuple[float, ...]
    is_score_estimated: bool


def measure_stability(
    params: Params, matrix: Matrix, reference: Matrix | None, bounds: np.ndarray
) -> Stability:
    """Compare `matrix` with `reference`, or with `params.distributions` if that is None.

    `bounds` has the training minimum and maximum of each column, with NaN where unknown.
    """
    nominal_columns = list(params.schema.categories_by_column)
    matrix = clip_infinite_values(matrix)
    stored = params.distributions if reference is None else fit_distributions(params, reference)
    columns, training = jax.device_get(stored or (Histograms.make_unknown(0), None))
    training = training if training and training.histograms.is_known else None
    is_estimated = training is None and columns.is_known
    psi = np.full(params.schema.n_columns, np.nan)
    if columns.is_known:
        dense = matrix.toarray() if is_sparse(matrix) else np.asarray(matrix)
        psi = compute_psi(columns, dense, nominal_columns)
        if training is None or training.mean is None:
            synthetic = match_marginals(columns, dense, nominal_columns, bounds)
            estimate = describe_scores(params, synthetic)
            training = (training or estimate)._replace(mean=estimate.mean)
    scores, mean = compute_scores(params, matrix)
    score_psi, training_mean = np.nan, np.full_like(mean, np.nan)
    if training and training.mean is not None:
        score_psi, training_mean = compute_psi(training.histograms, scores, []).max(), training.mean
    means = tuple(mean.tolist()), tuple(training_mean.tolist())
    return Stability(psi[: params.schema.n_input_columns], float(score_psi), *means, is_estimated)


def clip_infinite_values(matrix: Matrix) -> Matrix:
    """Make the values finite: `drift` reports infinite ones, whereas scoring rejects them."""
    return matrix if is_sparse(matrix) else np.asarray(matrix).clip(-FLOAT32_MAX, FLOAT32_MAX)


def fit_distributions(params: Params, reference: Matrix) -> Distributions:
    reference = clip_infinite_values(reference)
    if is_sparse(reference):
        columns = Histograms.make_unknown(0)
    else:
        columns = fit_histograms(np.asarray(reference), list(params.schema.categories_by_column))
    return Distributions(columns, describe_scores(params, reference))


def compute_psi(
    histograms: Histograms, matrix: np.ndarray, nominal_columns: list[int]
) -> Float[np.ndarray, " columns"]:
    """Σ (actual - expected) · ln(actual / expected), over the fractions of rows in each bin."""
    nominal = set(nominal_columns)
    bins = (
        assign_bins(values, np.asarray(histograms.edges[column]), column in nominal)
        for column, values in enumerate(transpose_to_float32(matrix))
    )
    counts = np.array([np.bincount(column_bins, minlength=NAN_BIN + 1) for column_bins in bins])
    n_actual, n_expected = len(matrix), float(histograms.counts[0].sum())
    actual, expected = counts / n_actual, histograms.counts.astype(float) / n_expected
    # An empty bin never gets a larger fraction than it has in the other distribution.
    actual, expected = (
        np.where(actual > 0, actual, np.minimum(EMPTY_BIN_COUNT / n_actual, expected)),
        np.where(expected > 0, expected, np.minimum(EMPTY_BIN_COUNT / n_expected, actual)),
    )
    ratio = np.divide(actual, expected, out=np.ones_like(actual), where=expected > 0)
    return ((actual - expected) * np.log(ratio)).sum(1)


def match_marginals(
    histograms: Histograms, matrix: np.ndarray, nominal_columns: list[int], bounds: np.ndarray
) -> np.ndarray:
    """Return synthetic training rows: `matrix`, with each column quantile-mapped to its histogram.

    The ranks are preserved, and with them the dependence between the columns.
    """
    # A short table is repeated, to resolve bins that are smaller than one of its rows.
    sample = sample_rows(matrix, np.ones(len(matrix)), MAX_SAMPLE_ROWS).astype(float)
    synthetic = np.tile(sample, (max(MIN_SYNTHETIC_ROWS // len(sample), 1), 1))
    rng, nominal = np.random.default_rng(0), set(nominal_columns)
    for column, (edges, counts) in enumerate(zip(*histograms, strict=True)):
        shuffled_rows = rng.permutation(len(synthetic))  # Breaks ties at random.
        values = synthetic[shuffled_rows, column]
        bins = assign_bins(transpose_to_float32(values), edges, column in nominal)
        cumulative = np.round(counts.cumsum(dtype=float) * len(values) / counts.sum())
        sizes = np.diff(cumulative, prepend=0).astype(int)
        if column in nominal:
            defaults, order = edges, order_by_level(bins, sizes)
        else:
            defaults, order = compute_bin_centers(edges), order_by_value(values, sizes[NAN_BIN])
        resampled = resample_bins(values, bins, sizes, defaults)
        synthetic[shuffled_rows[order], column] = resampled
    return synthetic.clip(np.fmax(bounds[:1], -np.inf), np.fmin(bounds[1:], np.inf))


def resample_bins(
    values: np.ndarray, bins: np.ndarray, sizes: np.ndarray, defaults: np.ndarray
) -> np.ndarray:
    """Concatenate `sizes[k]` quantiles of the values in each bin k, or else `defaults[k]`."""
    parts = []
    for index in np.flatnonzero(sizes):
        if not len(bin_values := np.sort(values[bins == index])):
            bin_values = np.array([np.nan if index == NAN_BIN else defaults[index]])
        ranks = (2 * np.arange(sizes[index]) + 1) * len(bin_values) // (2 * sizes[index])
        parts.append(bin_values[ranks])
    return np.concatenate(parts)


def compute_bin_centers(edges: np.ndarray) -> np.ndarray:
    """The midpoint of each bin. The outer bins get the median width of the inner bins."""
    inner = edges[edges < FLOAT32_MAX].astype(float)
    if not len(inner):
        return np.zeros(1)
    width = np.median(np.diff(inner)) if len(inner) > 1 else 1.0
    return np.r_[inner[0] - width / 2, (inner[1:] + inner[:-1]) / 2, inner[-1] + width / 2]


def order_by_value(values: np.ndarray, n_missing: int) -> np.ndarray:
    """Sort the rows by value, except for `n_missing` last rows, which are preferably missing.

    `values` is in random order. The other missing values get random ranks.
    """
    by_missingness = np.argsort(np.isnan(values), stable=True)
    rows, missing_rows = np.split(by_missingness, [len(values) - n_missing])
    n_present = np.count_nonzero(~np.isnan(values[rows]))
    present_quantiles = (values[rows[:n_present]].argsort(stable=True).argsort() + 0.5) / n_present
    quantiles = np.r_[present_quantiles, np.linspace(0, 1, len(rows) - n_present)]
    return np.r_[rows[quantiles.argsort()], missing_rows]


def order_by_level(bins: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Sort the rows by bin, after moving each bin's excess over `sizes` to the underfull bins."""
    bins = bins.copy()
    excess_rows = np.concatenate([np.flatnonzero(bins == k)[n:] for k, n in enumerate(sizes)])
    deficits = np.maximum(sizes - np.bincount(bins, minlength=len(sizes)), 0)
    bins[np.sort(excess_rows)] = np.repeat(np.arange(len(sizes)), deficits)
    return bins.argsort(stable=True)
