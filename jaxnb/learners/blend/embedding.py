"""Embed numeric and nominal columns as coordinates of comparable scale."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import (
    AnyArray,
    compute_observed_mask,
    divide_safely,
    fill_missing,
    get_namespace,
    jit_if_traced,
)
from jaxnb.backend.contraction import einsum
from jaxnb.backend.double_float import is_unseen_level
from jaxnb.backend.loop_invariants import hoist_from_loop
from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.backend.rng import derive_key, generate_uniform
from jaxnb.backend.xla import prevent_fusion
from jaxnb.core.data import Data, count_unordered_levels
from jaxnb.core.learner import sample_bag_rows
from jaxnb.learners.binning import (
    N_RANKS,
    compute_quantile_edges,
    compute_quantile_ranks,
    find_numeric_columns,
    sample_numeric_values,
    take_columns,
)

MAX_Z_SCORE = 4.0
NORMAL_SCORES = np.array([NormalDist().inv_cdf((rank + 0.5) / N_RANKS) for rank in range(N_RANKS)])
# The lower bound on a score's standard deviation, which limits a rare value's standardized score.
MIN_DEVIATION = 0.5
RADIX = 32  # A code with more levels is one-hot encoded digit by digit, in this base.
# The value of an active indicator. With this scale, the distance between two nominal levels is
# about that between two random standardized numeric values.
INDICATOR_SCALE = 1.2
MAX_COORDINATES = 128
N_DONORS = 64
# Means are rounded, because the exact means of two bags would reveal the sum of the rows in which
# they differ. The threshold is irrational, so that no mean of indicators equals it.
MEAN_STEP, ROUNDING_THRESHOLD = 0.125, math.pi / 6


class Embedding(NamedTuple):
    """A numeric value becomes its clipped z-score plus the normal score of its rank, standardized.

    The sum reflects both distances and ranks. A nominal column becomes indicators, and a numeric
    column with missing values gets a missing-value indicator.
    """

    quantiles: Float[AnyArray, "edges numeric 2"]
    value_scaler: Float[AnyArray, "2 numeric"]  # The location and inverse scale of the values.
    # The location and inverse scale of the summed scores.
    score_scaler: Float[AnyArray, "2 numeric"]
    numeric: Int[AnyArray, " numeric"]  # The indices of the numeric columns.
    # Each indicator's column, place value (a power of RADIX) and digit. A place value of 0 denotes
    # a missing-value indicator.
    indicators: Int[AnyArray, "3 indicators"]

    @property
    def columns(self) -> Int[Array, " coordinates"]:
        """Each coordinate's column; -1 for padding, which is constant."""
        return xp.concatenate([self.numeric, self.indicators[0]])

    def compute_scores(self, x: AnyArray, exact: AnyArray) -> AnyArray:
        xp = get_namespace(self, x)
        z = xp.clip((x - self.value_scaler[:1]) * self.value_scaler[1:], -MAX_Z_SCORE, MAX_Z_SCORE)
        return z + xp.asarray(NORMAL_SCORES, x.dtype)[compute_quantile_ranks(exact, self.quantiles)]

    @hoist_from_loop
    @prevent_fusion  # Otherwise XLA recomputes each coordinate for every member that selects it.
    def __call__(self, data: Data) -> Float[Array, "rows coordinates"]:
        """Embed `data`, with NaN for missing values. An unseen level has NaN in all indicators."""
        x, exact = (take_columns(values, self.numeric) for values in (data.values, data.pairs))
        numeric_coordinates = self.compute_scores(x, exact)
        numeric_coordinates = (numeric_coordinates - self.score_scaler[:1]) * self.score_scaler[1:]
        column, place_value, digit = self.indicators
        if not len(column):
            return numeric_coordinates
        codes = xp.where(column[None] < 0, 0, xp.take(data.values, column, 1, mode="clip"))
        # A place value is a power of two, so a bit mask extracts its digit.
        one_hot = (codes.astype(xp.int32) & (place_value * (RADIX - 1))[None]) == (
            place_value * digit
        )[None]
        one_hot = xp.where(place_value[None] == 0, xp.isnan(codes), one_hot).astype(codes.dtype)
        is_unseen = xp.take(is_unseen_level(data.pairs), column, 1, mode="clip")
        one_hot = xp.where(
            xp.isnan(codes) & ((place_value[None] > 0) | is_unseen),
            codes,
            INDICATOR_SCALE * one_hot,
        )
        return xp.concatenate([numeric_coordinates, one_hot], axis=1)


def fit_embedding(data: Data) -> Embedding:
    numeric = find_numeric_columns(data)
    indicators = make_indicators(count_unordered_levels(data.blocks))
    if not data.complete:
        missing_indicators = make_missing_indicators(data, numeric)
        indicators = get_namespace(missing_indicators).concatenate(
            [indicators, missing_indicators], 1
        )
    return fit_numeric_embedding(data, numeric, indicators)


def make_missing_indicators(data: Data, numeric: np.ndarray) -> Int[AnyArray, "3 flags"]:
    """An indicator for each numeric column with missing values, followed by padding."""
    xp = get_namespace(data.values)
    is_complete = ~xp.isnan(data.values).any(0)[numeric]
    column = xp.where(is_complete, -1, numeric)[xp.argsort(is_complete, stable=True)]
    if xp is np:
        column = column[: -(-(~is_complete).sum() // 8) * 8]
    return xp.stack([column, 0 * column, 0 * column]).astype(np.int32)


@jit_if_traced()
def fit_numeric_embedding(data: Data, numeric: AnyArray, indicators: AnyArray) -> Embedding:
    sample, exact = sample_numeric_values(data, numeric)
    value_scaler = fit_scaler(sample, min_deviation=0.0)
    edges = compute_quantile_edges(exact, data.rows.class_size.sum())
    embedding = Embedding(edges, value_scaler, value_scaler, numeric, indicators)
    score_scaler = fit_scaler(embedding.compute_scores(sample, exact), MIN_DEVIATION)
    return embedding._replace(
        score_scaler=score_scaler * (value_scaler[1:] > 0).astype(score_scaler.dtype)
    )


def fit_scaler(sample: AnyArray, min_deviation: float) -> Float[Array, "2 columns"]:
    """A robust location and the inverse standard deviation, which is 0 for a constant column.

    The location is one step of an M-estimator. The exact mean, minus the sums of a mixture's
    components, would reveal a row that only one of the two includes.
    """
    xp = get_namespace(sample)
    n_present = xp.maximum((~xp.isnan(sample)).sum(0), 1).astype(sample.dtype)
    mean = xp.nansum(sample, axis=0) / n_present
    deviation = xp.sqrt(xp.nansum((sample - mean[None]) ** 2, axis=0) / n_present)
    varies = deviation > 1e-6 * xp.abs(mean)
    inverse = 1 / xp.where(varies, xp.maximum(deviation, min_deviation), np.inf)
    shift = xp.nansum(xp.tanh((sample - mean[None]) * inverse[None]), axis=0) / n_present
    return xp.stack([mean + deviation * shift, inverse])


def make_indicators(sizes: AnyArray, padded: bool = True) -> np.ndarray:
    """The indicators of the nominal columns, whose level counts are `sizes`.

    The indicators are padded to a multiple of 8, so that a few more levels cause no recompilation.
    """
    indicators = [
        (column, place_value, digit)
        for column, levels in enumerate(sizes.tolist())
        for place_value in (RADIX**power for power in range(4))
        if levels > place_value or (place_value == 1 and levels)
        for digit in range(min(-(-levels // place_value), RADIX))
    ]
    indicators += [(-1, 1, RADIX)] * (-len(indicators) % 8 * padded)
    return np.array(indicators, np.int32).reshape(-1, 3).T


class Points(NamedTuple):
    """Embedded rows in random order. Padding rows have weight 0 and come last."""

    z: Float[Array, "rows coordinates"]
    y: Int[Array, " rows"]
    weight: Float[Array, " rows"]
    group: Int[Array, " rows"]  # Leave-one-out estimates exclude a row's entire group.
    row: Int[Array, " rows"]  # The index into the training rows.

    def count_rows(self) -> Int[Array, ""]:
        return (self.weight > 0).sum(dtype=xp.int32)

    def split_weights_by_class(self, n_classes: int) -> Float[Array, "classes rows"]:
        """A matrix with each row's weight at its class, and 0 at the other classes."""
        return self.weight[None] * nn.one_hot(self.y, n_classes, dtype=self.z.dtype, axis=0)


class View(NamedTuple):
    """The coordinates that a member uses, and their means in its bag, rounded to MEAN_STEP."""

    coordinates: Int[AnyArray, " selected"]
    mean: Float[AnyArray, " selected"]

    def __call__(self, embedded: Float[Array, "rows coordinates"]) -> Float[Array, "rows selected"]:
        has_all_coordinates = len(self.mean) == embedded.shape[1]
        return (embedded if has_all_coordinates else embedded[:, self.coordinates]) - self.mean[
            None
        ]

    def get_columns(
        self, embedding: Embedding, mask: Array
    ) -> tuple[Array, Bool[Array, " selected"]]:
        """Each coordinate's column, and whether the mask allows it."""
        column = embedding.columns[self.coordinates]
        return column, mask[column] & (column >= 0)


def embed_rows(
    key: Key[Array, ""],
    embedding: Embedding,
    data: Data,
    y: Int[Array, " rows"],
    weight: Float[Array, " rows"],
    max_rows: int,
) -> Points:
    """Up to `max_rows` rows of positive weight, in all coordinates, with NaN where missing."""
    rows, is_real = sample_bag_rows(key, data.rows, weight, max_rows)
    if len(rows) < len(y):
        z = embedding(data.map_values(lambda values: values[rows]))
    else:  # The members share one embedding of the table.
        z = embedding(data)[rows]
    return Points(z, y[rows], xp.where(is_real, weight[rows], 0), data.rows.group[rows], rows)


def sample_points(
    key: Key[Array, ""],
    embedding: Embedding,
    data: Data,
    y: Int[Array, " rows"],
    weight: Float[Array, " rows"],
    columns: Bool[Array, " columns"],
    max_rows: int,
) -> tuple[View, Points]:
    """Select a member's coordinates, and return its bag in them, centered and imputed."""
    points = embed_rows(key, embedding, data, y, weight, max_rows)
    z = points.z
    counts, column = points.split_weights_by_class(len(data.rows.class_size)), embedding.columns
    sums = einsum("kr,rd->kd", counts, fill_missing(z, 0, data.complete))
    class_weight = einsum("kr,rd->kd", counts, compute_observed_mask(z, data.complete))
    mean = divide_safely(sums.sum(0), class_weight.sum(0))
    mean = MEAN_STEP * xp.ceil(mean / MEAN_STEP - ROUNDING_THRESHOLD)
    view = View(xp.arange(len(column), dtype=xp.int32), mean)
    if len(column) > MAX_COORDINATES:
        class_scatter = compute_between_class_scatter(sums, class_weight)
        selected = draw_coordinates(
            derive_key(key, 0), class_scatter, view.get_columns(embedding, columns)[1]
        )
        view = View(selected, view.mean[selected])
    return view, points._replace(z=view(z) if data.complete else impute_hot_deck(view(z)))


def compute_between_class_scatter(
    class_sums: Float[Array, "classes coordinates"],
    class_weight: Float[Array, "classes #coordinates"],
) -> Float[Array, " coordinates"]:
    """Σ_k weight_k · (mean_k - overall mean)², for each coordinate."""
    overall = divide_safely(class_sums.sum(0), class_weight.sum(0))
    return (class_weight * (divide_safely(class_sums, class_weight) - overall[None]) ** 2).sum(0)


def draw_coordinates(
    key: Key[Array, ""],
    class_scatter: Float[Array, " coordinates"],
    allowed: Bool[Array, " coordinates"],
) -> Int[Array, " selected"]:
    """Sample MAX_COORDINATES coordinates without replacement, by the Gumbel top-k method.

    The sampling weight is (`class_scatter` + 1) ** exponent. The exponent grows with the number of
    coordinates, so that a few informative ones are still selected among many.
    """
    exponent = 0.5 * max(1.0, np.log2(len(allowed) / MAX_COORDINATES) / 2)
    noise = -xp.log(-xp.log(generate_uniform(key, class_scatter.shape, class_scatter.dtype)))
    priority = exponent * xp.log(class_scatter + 1) + noise
    return lax.top_k(xp.where(allowed, priority, -xp.inf), MAX_COORDINATES)[1]


def impute_hot_deck(z: Float[Array, "rows selected"]) -> Float[Array, "rows selected"]:
    """Impute from the first N_DONORS rows. Row order is random, so no class is favored."""

    def fill_forward(previous: Array, row: Array) -> tuple[Array, Array]:
        return (xp.where(xp.isnan(row), previous, row),) * 2

    _, donors = lax.scan(fill_forward, xp.zeros_like(z[0]), z[:N_DONORS])
    return xp.where(xp.isnan(z), donors[np.arange(len(z)) % N_DONORS], z)
