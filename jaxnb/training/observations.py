"""Identify a table's independent observations, so that out-of-bag estimates are unbiased.

A held-out row leaks if a duplicate, or another record of its entity, is in the training set, so
such rows are grouped. A row of a contingency table represents many observations, so it is repeated.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxnb.backend.arrays import Matrix, get_float_dtype, is_sparse, is_traced
from jaxnb.model.params import Grouping
from jaxnb.training.arguments import Examples
from jaxnb.training.duplicates import Patterns, find_copied_patterns, find_patterns, is_count_table
from jaxnb.training.entities import select_entities
from jaxnb.training.linkage import MAX_NEIGHBORS, label_components, link_rows

MAX_OBSERVATIONS = 2**15
MIN_IDENTIFIER_ROWS = 50
IDENTIFIER_SAMPLE_ROWS = 64


def resolve_observations(examples: Examples, detect_groups: bool = True) -> Examples:
    """Expand a table of counts or else, with `detect_groups`, group the dependent rows.

    The result has a `source`, and is not examined again. User-supplied `groups` take precedence.
    """
    matrix, y, weight = examples[:3]
    is_concrete = not is_traced(matrix, y, weight, examples.target)
    if examples.source is not None or examples.groups is not None or not is_concrete:
        return examples
    if not detect_groups and weight.min() == weight.max():
        return examples
    rows = np.flatnonzero(weight)
    examples = examples._replace(source=np.arange(len(y)))
    matrix, y = matrix[rows] if len(rows) < len(y) else matrix, np.asarray(y)[rows]
    if examples.target is not None:
        y = split_at_median(np.asarray(examples.target)[rows])
    schema = examples.schema.input_schema
    # Calendar columns would make rows of nearby timestamps look like records of one entity.
    matrix = matrix[:, : schema.n_columns] if examples.schema.calendar else matrix
    is_feature = ~find_identifier_columns(matrix)
    matrix = matrix if is_feature.all() else matrix[:, is_feature]
    patterns = find_patterns(matrix)
    has_classes = examples.target is None
    if has_classes and patterns and is_count_table(patterns, y, np.asarray(weight)[rows]):
        return expand_counts(examples)
    if not detect_groups:
        return examples
    is_nominal, is_numeric = (
        schema.mask_likelihoods(kinds)[is_feature] for kinds in (("nominal",), ("gaussian", "kde"))
    )
    links = list(iterate_links(matrix, y, patterns, is_nominal, is_numeric))
    if not links:
        return examples
    groups = np.arange(len(weight), dtype=np.int32)
    components = label_components(np.concatenate(links, axis=1), len(rows))
    groups[rows] = rows[find_first_rows(components)]
    return examples._replace(groups=groups)


def split_at_median(target: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Convert a numeric target to two classes, for the tests of whether similar rows share it."""
    median = np.median(target)
    is_above, is_below = target > median, target < median
    return (is_above if is_above.sum() >= is_below.sum() else is_below).astype(np.int32)


def expand_frequency_weights(batch: Examples) -> Examples:
    """Expand a stream's batch if it is a table of integer counts. The total weight is unchanged."""
    weight = batch.weight
    if is_traced(batch[:3]) or (weight != weight.round()).any():
        return batch
    expanded = resolve_observations(batch._replace(unit=1.0), detect_groups=False)
    if len(expanded.y) == len(weight):
        return batch
    return expanded._replace(weight=expanded.weight * (weight.sum() / expanded.weight.sum()))


def find_identifier_columns(matrix: Matrix) -> Bool[np.ndarray, " columns"]:
    """Find the columns of distinct integers, such as row IDs, which would hide duplicate rows."""
    n_rows, n_columns = matrix.shape
    if is_sparse(matrix) or n_rows < MIN_IDENTIFIER_ROWS:
        return np.zeros(n_columns, bool)
    sample = np.sort(matrix[:: n_rows // IDENTIFIER_SAMPLE_ROWS + 1], axis=0)
    is_identifier = (sample == np.round(sample)).all(0) & (sample[1:] > sample[:-1]).all(0)
    # From 2^23 on, a continuous column is integer too if it was ever stored as float32.
    is_identifier &= np.abs(np.median(np.diff(sample, axis=0), axis=0)) < 2**23
    for column in np.flatnonzero(is_identifier):
        is_identifier[column] = np.diff(np.sort(matrix[:, column])).all()
    return is_identifier & ~is_identifier.all()


def iterate_links(
    matrix: Matrix,
    y: Int[np.ndarray, " rows"],
    patterns: Patterns | None,
    is_nominal: Bool[np.ndarray, " columns"],
    is_numeric: Bool[np.ndarray, " columns"],
) -> Iterator[Int[np.ndarray, "2 pairs"]]:
    """Yield pairs of dependent rows: exact copies, and then records of one entity."""
    if patterns and (is_copied := find_copied_patterns(patterns, y, is_numeric)).any():
        rows = np.flatnonzero(is_copied[patterns.row_pattern])
        yield np.stack([rows, patterns.first_row[patterns.row_pattern[rows]]])
    if is_sparse(matrix):
        return
    rows = np.arange(len(y))
    # Exclude the rows of frequent patterns, which would fill the neighbor lists of `link_rows`.
    if patterns and patterns.size.max() > MAX_NEIGHBORS // 2:
        rows = np.flatnonzero(patterns.size[patterns.row_pattern] <= MAX_NEIGHBORS // 2)
        matrix = matrix[rows]
    linkage = link_rows(np.asarray(matrix), is_nominal)
    if linkage and (groups := select_entities(linkage, y[rows])) is not None:
        yield np.stack([rows, rows[find_first_rows(groups)]])


def find_first_rows(groups: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Return, for each row, the index of the first row of its group."""
    _, first_row, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first_row[inverse]


def expand_counts(examples: Examples) -> Examples:
    """Repeat each row by its count, or in proportion to it if that exceeds MAX_OBSERVATIONS."""
    weight = examples.weight.astype(np.float64)
    unit = max(examples.unit or weight[weight > 0].min(), weight.sum() / MAX_OBSERVATIONS)
    repeats = np.maximum(np.round(weight / unit), 1).astype(int)
    source = np.repeat(np.arange(len(weight)), repeats)
    weight = (weight / repeats)[source]
    weight = (weight / weight.max()).astype(examples.weight.dtype)
    return examples.select_rows(source)._replace(weight=weight, source=source)


def summarize_grouping(examples: Examples) -> Grouping | None:
    """Count the detected groups and their rows; None if there are none, or for user groups."""
    if examples.source is None or examples.groups is None:
        return None
    sizes = np.bincount(examples.groups)
    sizes = sizes[sizes > 1]
    return Grouping._make(np.array(count, get_float_dtype()) for count in (sizes.sum(), len(sizes)))
