"""Classify exact duplicate rows: copies, chance coincidences, or entries of a contingency table."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, Matrix, is_sparse, view_sparse_rows

SIGNIFICANCE_LEVEL = 0.01
DEPENDENCE_FACTOR = 4  # Multiplies the expected count, to allow for correlated columns.
# A pattern above this multiple of the mean size is treated as a row of default values, not copies.
DEFAULT_ROW_FACTOR = 10
# The minimum fraction of copies in a class. Independent rows also repeat, at lower rates.
MIN_COPIED_FRACTION = 0.25
# The minimum fraction of a count table's rows whose pattern has several labels.
MIN_MIXED_FRACTION = 0.1
# In a class of otherwise unique values, repeated patterns are copies if their number exceeds this.
MAX_DEFAULT_ROWS = 3
# The minimum count and fraction of unique values in a class for a column to be continuous.
MIN_UNIQUE_COUNT, MIN_UNIQUE_FRACTION = 20, 0.9
HASH_BLOCK_SIZE = 2**17  # The number of array elements that are hashed at a time.


class Patterns(NamedTuple):
    """The distinct rows of a table."""

    values: Matrix  # [patterns, columns].
    first_row: Int[np.ndarray, " patterns"]
    size: Int[np.ndarray, " patterns"]
    row_pattern: Int[np.ndarray, " rows"]


def find_patterns(matrix: Matrix) -> Patterns | None:
    """Return the distinct rows of `matrix`, or None if it has no duplicate rows."""
    # Two continuous columns usually suffice to prove that the rows are distinct.
    for columns in [matrix] if is_sparse(matrix) else [matrix[:, :2], matrix]:
        hashes = hash_rows(columns)
        if np.diff(np.sort(hashes)).all():
            return None
    _, first_row, row_pattern, size = np.unique(hashes, True, True, True)
    return Patterns(matrix[first_row], first_row, size, row_pattern)


def hash_rows(matrix: Matrix) -> np.ndarray:
    """Return a 64-bit hash per row: a random linear combination of the values' mixed bits."""
    generator = np.random.default_rng(0)
    factors = 2 * generator.integers(2**63, size=matrix.shape[1], dtype=np.uint64) + 1

    def mix_bits(values: AnyArray) -> np.ndarray:
        values = np.asarray(values, np.float64)
        # Canonicalize NaN and signed zero.
        bits = np.where(np.isnan(values), np.nan, values + 0).view(np.uint64)
        bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
        return bits ^ (bits >> 32)

    if is_sparse(matrix):
        return view_sparse_rows(matrix, values=mix_bits(matrix.data)) @ factors
    step = max(HASH_BLOCK_SIZE // len(factors), 1)
    blocks = (matrix[start : start + step] for start in range(0, len(matrix), step))
    return np.concatenate([mix_bits(block) @ factors for block in blocks])


def count_group_labels(
    groups: Int[np.ndarray, " rows"], y: Int[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Return the group, the label and the row count of each distinct (group, label) pair."""
    n_classes = int(y.max()) + 1
    pairs, pair_size = np.unique(groups * n_classes + y, return_counts=True)
    return pairs // n_classes, pairs % n_classes, pair_size


def count_labels(
    patterns: Patterns, y: Int[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " patterns"], Int[np.ndarray, " pairs"]]:
    """Count each pattern's distinct labels, and the rows of each (pattern, label) pair."""
    pair_pattern, _, pair_size = count_group_labels(patterns.row_pattern, y)
    return np.bincount(pair_pattern), pair_size


def is_count_table(
    patterns: Patterns, y: Int[np.ndarray, " rows"], weight: Float[np.ndarray, " rows"]
) -> bool:
    """Whether the rows are entries of one or more contingency tables, with counts `weight`.

    Nearly all (pattern, label) pairs then occur equally often. Unaggregated duplicate rows
    would have the same label with a probability of at least 1 / `n_classes`.
    """
    if (
        len(np.unique(y + 1j * weight)) == len(np.unique(y)) < len(y)
    ):  # `weight` is constant per class.
        return False
    label_count, pair_size = count_labels(patterns, y)
    irregular_count = len(pair_size) - np.bincount(pair_size).max()
    if irregular_count > np.ceil((len(pair_size) - len(label_count)) / (2 * (y.max() + 1))):
        return False
    is_mixed = label_count > 1
    is_mixed &= ~is_improbable(patterns, 0 * patterns.size, is_mixed)
    return bool(is_mixed[patterns.row_pattern].mean() >= MIN_MIXED_FRACTION)


def find_copied_patterns(
    patterns: Patterns, y: Int[np.ndarray, " rows"], is_numeric: Bool[np.ndarray, " columns"]
) -> Bool[np.ndarray, " patterns"]:
    """Find the significantly repeated patterns in classes with many duplicate rows."""
    size, label, class_size = patterns.size, y[patterns.first_row], np.bincount(y)
    label_count, pair_size = count_labels(patterns, y)
    if pair_size.max() == 1:  # Each row is listed once for each of its labels.
        return is_improbable(patterns, 0 * label, size > 1)

    def filter_by_class_fraction(is_copied: np.ndarray) -> np.ndarray:
        copy_count = np.bincount(label, is_copied * (size - 1))
        return is_copied & (copy_count[label] >= MIN_COPIED_FRACTION * class_size[label])

    mean_size = class_size[label] / np.bincount(label)[label]
    is_candidate = filter_by_class_fraction((size > 1) & (label_count == 1))
    is_copied = is_improbable(
        patterns, label, is_candidate & (size <= DEFAULT_ROW_FACTOR * mean_size)
    )
    if (is_candidate & ~is_copied).any():
        is_unique = is_candidate & has_unique_value(patterns.values[:, is_numeric], label, size)
        is_copied |= is_unique & (np.bincount(label, is_unique)[label] > MAX_DEFAULT_ROWS)
    return filter_by_class_fraction(is_copied)


def has_unique_value(
    values: Matrix, label: Int[np.ndarray, " patterns"], size: Int[np.ndarray, " patterns"]
) -> Bool[np.ndarray, " patterns"]:
    """Whether each pattern has a value that no other pattern has, in a continuous column.

    Copies inflate the frequency of their values, so only unrepeated rows define continuity.
    """
    result = np.zeros(len(size), bool)
    min_count = np.maximum(MIN_UNIQUE_COUNT, MIN_UNIQUE_FRACTION * np.bincount(label))
    for column in np.asarray(values.toarray() if is_sparse(values) else values).T:
        _, code, pattern_count = np.unique(column, return_inverse=True, return_counts=True)
        is_unique = (pattern_count[code] == 1) & (np.nan_to_num(column) != 0)
        is_single = is_unique & (size == 1)
        if (np.bincount(label, is_single) >= min_count).any():
            singles = column[is_single]
            result |= is_unique & (column > singles.min()) & (column < singles.max())
    return result


def is_improbable(
    patterns: Patterns,
    label: Int[np.ndarray, " patterns"],
    is_candidate: Bool[np.ndarray, " patterns"],
) -> Bool[np.ndarray, " patterns"]:
    """Test whether each candidate's count exceeds its Poisson expectation within its class."""
    result = np.zeros(len(label), bool)
    for candidate_label in np.unique(label[is_candidate]):
        from scipy.special import gammainc  # Deferred, because the import takes 0.1 s.

        indices = np.flatnonzero(label == candidate_label)
        size = patterns.size[indices]
        probability = np.exp(estimate_log_probability(patterns.values[indices], size))
        expected = DEPENDENCE_FACTOR * size.sum() * probability
        result[indices] = gammainc(np.maximum(size - 1, 1), expected) < SIGNIFICANCE_LEVEL
    return result & is_candidate


def estimate_log_probability(
    values: Matrix, size: Int[np.ndarray, " patterns"]
) -> Float[np.ndarray, " patterns"]:
    """Estimate each pattern's log probability by the chain rule over its columns."""
    if is_sparse(values):  # Use only the sparsity pattern: a pass per column would be slow.
        is_nonzero = view_sparse_rows(values, values=1.0 * (values.data != 0))
        return is_nonzero @ np.log((is_nonzero.T @ size / size.sum()).clip(1e-300))
    log_probability, prefix = np.zeros(len(size)), np.zeros(len(size), int)
    for column in np.asarray(values).T:
        code = np.unique(column, return_inverse=True)[1]
        marginal = np.bincount(code, size)[code] / size.sum()
        extended = np.unique(prefix * len(size) + code, return_inverse=True)[1]
        # Other patterns with this prefix show whether it determines the value, as in one-hot codes.
        conditional = (np.bincount(extended)[extended] - 1 + marginal) / np.bincount(prefix)[prefix]
        log_probability += np.log(np.maximum(marginal, conditional))
        prefix, highest = extended, np.exp(log_probability[size > 1].max())
        if DEPENDENCE_FACTOR * size.sum() * highest < SIGNIFICANCE_LEVEL:
            break
    return log_probability
