"""Record linkage: group rows that describe one entity, from the features alone.

1. A few query rows are compared with all rows. A query's matches are the neighbors that exceed
   the exponential tail of its more distant neighbors, by the Benjamini-Hochberg procedure.
   Fitting that tail to the data keeps correlated columns from counting as independent evidence.
2. That test is repeated on the columns in which nearest neighbors agree, so that the columns that
   vary within an entity do not mask the others. The comparison with the most matches is used.
3. Locality-sensitive hashing proposes pairs among all rows. The groups are the connected
   components of the pairs that are as similar as the queries' matches.

The cost is O(n log n) for n rows, and a table of independent rows stops after step 2.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.threads import run_jobs
from jaxnb.training.similarity import (
    MAX_FRACTION,
    MIN_PARALLEL_ROWS,
    Metric,
    Ranks,
    compute_agreement,
    compute_equality,
    compute_fractions,
    compute_proximity,
    rank_columns,
)

MAX_COLUMNS = 64
QUERY_COUNT, MAX_NEIGHBORS = 40, 256
# Matches by agreement must be equal, to within one percentile, in MIN_AGREEING_COLUMNS columns
# whose values each have a frequency of at most 1 / MIN_CARDINALITY.
MIN_AGREEING_COLUMNS, MAX_AGREEING_DISTANCE, MIN_CARDINALITY = 2, 0.01, 20
MAX_SUBSET_FRACTION = 2 / 3  # A larger subset of stable columns is not tested separately.
# Bounds on cardinality / row count for the columns compared by equality and by proximity.
MAX_TIED_FRACTION, MIN_CONTINUOUS_FRACTION = 2 / 3, 1 / 3
MAX_CORRELATION, CORRELATION_ROWS = 0.99, 256  # A more correlated column is redundant.
MAX_GROUP_FRACTION = 0.05  # A larger component is a cluster of the data, not an entity.
MAX_DUPLICATE_DISTANCE = 0.05  # The largest distance in `Ranks.position` between near duplicates.
HASH_ROUNDS, BUCKET_WIDTH_FACTOR = 8, 4
# A component above MAX_SIZE_FACTOR times the largest query group is split, at up to SPLIT_STEPS
# increasing similarity thresholds.
MAX_SIZE_FACTOR, SPLIT_STEPS = 3, 4
ROWS_PER_BLOCK, PAIRS_PER_BLOCK = 2048, 2**14


class Criterion(NamedTuple):
    """Rows are dependent if `query_count` queries have a match at false discovery rate `rate`."""

    query_count: int
    rate: float
    link_rate: float  # The maximum false discovery rate of the linked neighbors.


# Each metric requires a low false discovery rate in few queries, or a higher rate in more queries.
# Added noise and interpolation leave no similarity gap around a group, so `compute_proximity` has
# a higher `link_rate`.
CRITERIA: dict[Metric, tuple[Criterion, ...]] = {
    compute_agreement: (Criterion(7, 0.001, 0.02), Criterion(30, 0.1, 0.1)),
    compute_equality: (Criterion(20, 0.02, 0.02), Criterion(30, 0.1, 0.1)),
    compute_proximity: (Criterion(7, 0.01, 0.2), Criterion(14, 0.1, 0.2)),
}


class Matches(NamedTuple):
    """The queries' matches under one metric, as pairs of row indices."""

    ranks: Ranks
    metric: Metric
    evidence: float  # The sum over the matches of -log(their false discovery rate).
    queries: Int[np.ndarray, " pairs"]
    neighbors: Int[np.ndarray, " pairs"]
    threshold: float  # The median similarity midway between a last match and the next neighbor.
    median_similarity: float


class Neighbors(NamedTuple):
    """Each query's nearest rows, the most similar first."""

    rows: Int[np.ndarray, "queries neighbors"]
    similarity: Float[np.ndarray, "queries neighbors"]


class Linkage(NamedTuple):
    groups: Int[np.ndarray, " rows"]
    has_near_duplicates: bool  # False if the linked rows only form diffuse clusters.


def link_rows(
    matrix: Float[np.ndarray, "rows columns"], is_nominal: Bool[np.ndarray, " columns"]
) -> Linkage | None:
    """Return each row's group, or None if the rows appear independent."""
    n_rows, n_columns = matrix.shape
    if n_rows < QUERY_COUNT or n_columns < 2:
        return None
    columns = np.linspace(0, n_columns - 1, min(n_columns, MAX_COLUMNS)).astype(int)
    ranks = drop_redundant_columns(rank_columns(matrix, columns, is_nominal))
    if not has_identifying_columns(ranks):
        return None
    generator = np.random.default_rng(0)
    queries = select_queries(ranks, generator)
    candidates = filter(None, iterate_comparisons(ranks, queries))
    if not (matches := max(candidates, key=lambda candidate: candidate.evidence, default=None)):
        return None
    groups = find_components(matches, propose_pairs(matches, generator))
    # The proximity of two rows is -log(their root mean square distance) per column.
    min_proximity = -len(matches.ranks.position) * math.log(MAX_DUPLICATE_DISTANCE)
    is_diffuse = matches.metric is compute_proximity and matches.median_similarity < min_proximity
    return Linkage(groups, not is_diffuse)


def drop_redundant_columns(ranks: Ranks) -> Ranks:
    """Drop each column that is nearly a monotone function of an earlier one."""
    sample = ranks.position[:, :: max(ranks.position.shape[1] // CORRELATION_ROWS, 1)]
    sample = sample - sample.mean(1, keepdims=True)
    norm = np.linalg.norm(sample, axis=1)
    is_correlated = np.abs(sample @ sample.T) > MAX_CORRELATION * np.outer(norm, norm)
    is_redundant = np.tril(is_correlated, -1).any(1)
    return ranks.select_columns(~is_redundant) if is_redundant.any() else ranks


def select_queries(ranks: Ranks, generator: np.random.Generator) -> Int[np.ndarray, " queries"]:
    """Sample rows systematically along a random projection, independently of the row order."""
    direction = generator.standard_normal((len(ranks.position), 1), np.float32)
    order = np.argsort((direction * ranks.position).sum(0))
    return order[(2 * np.arange(QUERY_COUNT) + 1) * len(order) // (2 * QUERY_COUNT)]


def iterate_comparisons(ranks: Ranks, queries: np.ndarray) -> Iterator[Matches | None]:
    """Test all columns, and then the subsets that an entity's varying columns could mask."""
    neighbors = find_neighbors(ranks, compute_agreement, queries)
    yield find_matches(ranks, compute_agreement, queries, neighbors)
    is_stable = find_stable_columns(ranks, queries, neighbors.rows[:, 0])
    distinct_fraction = ranks.cardinality / ranks.position.shape[1]
    for columns, metric in (
        (is_stable & (is_stable.mean() <= MAX_SUBSET_FRACTION), compute_agreement),
        (is_stable & (distinct_fraction < MAX_TIED_FRACTION), compute_equality),
        (is_stable & (distinct_fraction > MIN_CONTINUOUS_FRACTION), compute_proximity),
    ):
        subset = ranks if columns.all() else ranks.select_columns(columns)
        # Agreement in nominal columns alone indicates nested categories, not an entity.
        if has_identifying_columns(subset) and (~subset.is_nominal).any():
            yield find_matches(subset, metric, queries, find_neighbors(subset, metric, queries))


def has_identifying_columns(ranks: Ranks) -> bool:
    return (ranks.cardinality >= MIN_CARDINALITY).sum() >= MIN_AGREEING_COLUMNS


def find_neighbors(ranks: Ranks, metric: Metric, queries: np.ndarray) -> Neighbors:
    n_rows, query_ranks = ranks.position.shape[1], ranks.select_rows(queries[:, None])
    similarity = np.empty((len(queries), n_rows), np.float32)

    def fill_block(start: int) -> None:
        rows = slice(start, start + ROWS_PER_BLOCK)
        similarity[:, rows] = metric(query_ranks, ranks.position[:, None, rows])

    run_jobs(fill_block, range(0, n_rows, ROWS_PER_BLOCK), parallel=n_rows >= MIN_PARALLEL_ROWS)
    similarity[np.arange(len(queries)), queries] = -np.inf
    count = min(MAX_NEIGHBORS, n_rows // 3)

    def select_nearest(similarities: np.ndarray) -> np.ndarray:
        return np.argpartition(similarities, -count)[-count:].copy()

    rows = np.stack(
        run_jobs(select_nearest, list(similarity), parallel=n_rows >= MIN_PARALLEL_ROWS)
    )
    rows = np.take_along_axis(rows, np.argsort(-np.take_along_axis(similarity, rows, 1)), 1)
    return Neighbors(rows, np.take_along_axis(similarity, rows, 1))


def estimate_tail_scale(similarity: Float[np.ndarray, "queries neighbors"]) -> np.ndarray:
    """Estimate the tail scale: the expected row count above similarity s is ∝ exp(-s / scale).

    The scale is 1 for one column, and grows with the number of columns and with their redundancy.
    So each doubling of the neighbor count lowers s by scale · log 2. The end of a group is a single
    large drop, which the median over the doublings ignores. A query's scale is raised to that of
    its distant neighbors, because the local intrinsic dimension of the data may vary.
    """
    counts = similarity.shape[1] >> np.arange(similarity.shape[1].bit_length())
    drops = np.diff(similarity[:, counts - 1]) / math.log(2)
    typical = max(np.median(drops[:, 0]), np.median(np.median(drops, axis=1)), 1)
    return np.maximum(np.median(drops[:, :3], axis=1, keepdims=True), typical)


def estimate_discovery_rates(
    similarity: Float[np.ndarray, "queries neighbors"], n_rows: int
) -> Float[np.ndarray, "queries candidates"]:
    """Estimate the false discovery rate of the first k neighbors, for each group size k."""
    neighbor_count = similarity.shape[1]
    max_count = min(neighbor_count // 2, int(MAX_GROUP_FRACTION * n_rows))
    scale = estimate_tail_scale(similarity)
    candidates = similarity[:, :max_count]
    expected = np.maximum(
        neighbor_count * np.exp((similarity[:, -1:] - candidates) / scale),
        n_rows * np.exp(-candidates.clip(0)),
    )
    is_tied_with_next = candidates == similarity[:, 1 : max_count + 1]
    return np.where(is_tied_with_next, 1, expected / np.arange(1, max_count + 1))


def find_matches(
    ranks: Ranks, metric: Metric, queries: np.ndarray, neighbors: Neighbors
) -> Matches | None:
    """Return the queries' matches, or None if they meet none of the metric's CRITERIA."""
    rows, similarity = neighbors
    rates = estimate_discovery_rates(similarity, ranks.position.shape[1])
    lowest = rates.min(1)
    passed = (c for c in CRITERIA[metric] if (lowest <= c.rate).sum() >= c.query_count)
    if (link_rate := next((criterion.link_rate for criterion in passed), None)) is None:
        return None
    # A query's matches end at the largest drop in similarity whose rate is at most link_rate.
    matched = np.flatnonzero(lowest <= link_rate)
    gaps = -np.diff(similarity[:, : rates.shape[1] + 1]) * np.arange(1, rates.shape[1] + 1)
    last = np.where(rates <= link_rate, gaps, 0).argmax(1)[matched]
    query, rank = np.nonzero(np.arange(rates.shape[1]) <= last[:, None])
    pairs = queries[matched[query]], rows[matched[query], rank]
    if (
        metric is not compute_proximity
        and count_agreeing_columns(ranks, *pairs) < MIN_AGREEING_COLUMNS
    ):
        return None
    return Matches(
        ranks,
        metric,
        evidence=-float((last + 1) @ np.log(rates[matched, last].clip(1e-6))),
        queries=pairs[0],
        neighbors=pairs[1],
        threshold=float(np.median(similarity[matched, last] + similarity[matched, last + 1])) / 2,
        median_similarity=float(np.median(similarity[matched[query], rank])),
    )


def count_agreeing_columns(ranks: Ranks, first: np.ndarray, second: np.ndarray) -> int:
    distance = np.abs(ranks.position[:, first] - ranks.position[:, second])
    is_rare = ranks.frequency[:, first] * MIN_CARDINALITY <= 1
    return int((((distance <= MAX_AGREEING_DISTANCE) & is_rare).mean(1) > 0.5).sum())


def find_stable_columns(
    ranks: Ranks, queries: np.ndarray, nearest: np.ndarray
) -> Bool[np.ndarray, " columns"]:
    """Find the columns whose agreement is half the best column's, or 90% of their maximum."""
    query_ranks = ranks.select_rows(queries)
    gain, attainable = (
        np.log(MAX_FRACTION / compute_fractions(query_ranks, ranks.position[:, rows])).mean(1)
        for rows in (nearest, queries)
    )
    return (gain >= gain.max() / 2) | (gain > 0.9 * attainable)


def propose_pairs(matches: Matches, generator: np.random.Generator) -> Int[np.ndarray, "2 pairs"]:
    """Pair the rows in each bucket of randomly shifted grids over random column subsets."""
    ranks = matches.ranks
    n_columns, n_rows = ranks.position.shape
    distance = np.abs(ranks.position[:, matches.queries] - ranks.position[:, matches.neighbors])
    width = np.maximum(BUCKET_WIDTH_FACTOR * np.quantile(distance, 0.75, axis=1), 1 / n_rows)
    collision_probability = np.maximum(width / 2, ranks.frequency.mean(1)).clip(max=1)

    def hash_rows(round_generator: np.random.Generator) -> np.ndarray:
        keys, collision_count = np.zeros(n_rows, np.uint64), float(n_rows)
        for j in round_generator.permutation(n_columns):
            bucket = (ranks.position[j] / width[j] + round_generator.random()).astype(np.uint64)
            keys += bucket * round_generator.integers(2**63, dtype=np.uint64)
            if (collision_count := collision_count * collision_probability[j]) < 1:
                break
        order = np.argsort(keys)
        is_collision = np.diff(keys[order]) == 0
        return np.stack([order[:-1][is_collision], order[1:][is_collision]])

    generators = generator.spawn(HASH_ROUNDS)
    return np.concatenate(run_jobs(hash_rows, generators, parallel=n_rows >= MIN_PARALLEL_ROWS), 1)


def find_components(
    matches: Matches, pairs: Int[np.ndarray, "2 pairs"]
) -> Int[np.ndarray, " rows"]:
    """Single-linkage clustering. An oversized component is split at a higher threshold."""
    ranks, n_rows = matches.ranks, matches.ranks.position.shape[1]
    n_blocks = pairs.shape[1] // PAIRS_PER_BLOCK + 1
    similarity = np.concatenate(
        [
            matches.metric(ranks.select_rows(first), ranks.position.take(second, 1))
            for first, second in np.array_split(pairs, n_blocks, axis=1)
        ]
    )
    max_size = MAX_SIZE_FACTOR * (np.bincount(matches.queries).max() + 1)
    is_oversized = np.ones(n_rows, bool)
    for threshold in np.linspace(matches.threshold, matches.median_similarity, SPLIT_STEPS):
        is_linked = (similarity >= np.float32(threshold)) | ~is_oversized[pairs[0]]
        pairs, similarity = pairs[:, is_linked], similarity[is_linked]
        groups = label_components(pairs, n_rows)
        if not (is_oversized := np.bincount(groups)[groups] > max_size).any():
            break
    is_entity = np.bincount(groups)[groups] <= MAX_GROUP_FRACTION * n_rows
    return np.where(is_entity, groups, n_rows + np.arange(n_rows))


def label_components(pairs: Int[np.ndarray, "2 pairs"], n_rows: int) -> Int[np.ndarray, " rows"]:
    """Label the connected components of the graph whose edges are `pairs`."""
    from scipy.sparse import coo_array, csgraph  # Deferred, because the import takes 0.1 s.

    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (n_rows, n_rows))
    return csgraph.connected_components(graph, directed=False)[1]
