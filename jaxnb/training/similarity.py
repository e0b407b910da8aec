"""Similarities of two rows, in nats: about -log P(a random row is at least as close).

The metrics use only each column's ranks, so they are invariant to monotone transformations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.threads import run_jobs

MAX_FRACTION = 0.5  # A rank distance above this fraction of the rows adds no agreement.
COLUMNS_PER_PRODUCT = 4  # A product of this many fractions cannot underflow float32.
MIN_PARALLEL_ROWS = 5000


class Ranks(NamedTuple):
    """Column ranks, scaled so that a distance in `position` is the fraction of rows within it."""

    position: Float[np.ndarray, "columns *rows"]  # 2 · mid-rank / row count.
    frequency: Float[np.ndarray, "columns *rows"]  # The fraction of rows with the same value.
    cardinality: Int[np.ndarray, " columns"]
    is_nominal: Bool[np.ndarray, " columns"]

    def select_columns(self, columns: np.ndarray | slice) -> "Ranks":
        return Ranks._make(array[columns] for array in self)

    def select_rows(self, rows: np.ndarray) -> "Ranks":
        return Ranks(self.position.take(rows, 1), self.frequency.take(rows, 1), *self[2:])


# Maps the `Ranks` of query rows and the broadcastable `position` of other rows to similarities.
Metric: TypeAlias = Callable[[Ranks, np.ndarray], np.ndarray]


def rank_columns(
    matrix: Float[np.ndarray, "rows all_columns"],
    columns: Int[np.ndarray, " columns"],
    is_nominal: Bool[np.ndarray, " all_columns"],
) -> Ranks:
    """Rank each column. Unequal levels, or a missing and an observed value, are 1 or more apart."""
    n_rows = len(matrix)
    position, frequency = np.empty((2, len(columns), n_rows), np.float32)
    distinct_positions = np.arange(1, 2 * n_rows, 2, dtype=np.float32) / n_rows

    def rank_column(index: int) -> int:
        values = np.fmin(matrix[:, columns[index]], np.inf)  # Unlike NaN, infinity equals itself.
        order = np.argsort(values)
        values = values[order]
        is_new = values[1:] != values[:-1]
        if is_new.all() and not is_nominal[columns[index]]:
            position[index][order], frequency[index] = distinct_positions, 1 / n_rows
            return n_rows
        bounds = np.flatnonzero(np.concatenate([[True], is_new, [True]]))
        counts = bounds[1:] - bounds[:-1]
        value_position = (bounds[:-1] + bounds[1:]) / n_rows
        if is_nominal[columns[index]]:
            value_position = np.arange(len(counts), dtype=float)
        value_position[-1] += values[-1] == np.inf
        position[index][order] = value_position.astype(np.float32).repeat(counts)
        frequency[index][order] = (counts / n_rows).astype(np.float32).repeat(counts)
        return len(counts)

    cardinality = run_jobs(rank_column, range(len(columns)), parallel=n_rows >= MIN_PARALLEL_ROWS)
    return Ranks(position, frequency, np.array(cardinality), is_nominal[columns])


def compute_fractions(ranks: Ranks, position: np.ndarray) -> Float[np.ndarray, "columns *pairs"]:
    """Return, per column, the fraction of rows that are at least as close, up to MAX_FRACTION."""
    fractions = ranks.position - position
    np.abs(fractions, out=fractions)
    np.maximum(fractions, ranks.frequency, out=fractions)
    return np.minimum(fractions, MAX_FRACTION, out=fractions)


def compute_agreement(ranks: Ranks, position: np.ndarray) -> Float[np.ndarray, "*pairs"]:
    """Σ -log(fraction) over the columns, as in Fellegi and Sunter's (1969) match weight.

    The similarity is high if some columns agree closely, regardless of the other columns.
    """
    total = len(position) * math.log(MAX_FRACTION)
    for start in range(0, len(position), COLUMNS_PER_PRODUCT):
        columns = slice(start, start + COLUMNS_PER_PRODUCT)
        fractions = compute_fractions(ranks.select_columns(columns), position[columns])
        total -= np.log(fractions.prod(0))
    return np.asarray(total)


def compute_equality(ranks: Ranks, position: np.ndarray) -> Float[np.ndarray, "*pairs"]:
    """Σ -log(frequency) over the columns whose values are equal. Close values add nothing."""
    columns = zip(ranks.position, position, -np.log(ranks.frequency), strict=True)
    return np.asarray(sum((first == second) * weight for first, second, weight in columns))


def compute_proximity(ranks: Ranks, position: np.ndarray) -> Float[np.ndarray, "*pairs"]:
    """-d log(root mean square distance), the log volume of a ball in d continuous columns.

    The similarity is high if all distances are small, as after added noise or interpolation.
    """
    total = np.float32(0)
    for first, second, frequency in zip(ranks.position, position, ranks.frequency, strict=True):
        distance = first - second
        np.square(distance, out=distance)
        total = total + np.maximum(distance, frequency**2, out=distance)
    return -len(position) / 2 * np.log(total / len(position))
