"""A binary additive model as a credit scorecard: integer points, with statistics per bin."""

import math
import textwrap
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxnb.backend.arrays import Matrix
from jaxnb.backend.progress import show_progress
from jaxnb.core.settings import read_setting
from jaxnb.evaluate.display import TextTable, truncate_end
from jaxnb.evaluate.row_values import format_value
from jaxnb.inspection.additive_attribution import decompose_by_terms
from jaxnb.inspection.additive_bins import MAX_LISTED_LEVELS, join_labels, merge_term_tables
from jaxnb.inspection.editing import ScoreEditor
from jaxnb.inspection.model_structure import read_additive_params
from jaxnb.inspection.scorecard import scorecard
from jaxnb.model.description import format_count
from jaxnb.model.outputs import check_no_offset
from jaxnb.model.params import Params, ParamsLike
from jaxnb.tables.values import format_values
from jaxnb.training.arguments import read_held_out_examples, read_query

EMPTY_CLASS_COUNT = 0.5  # Replaces a bin's count of 0 in one class, whose WoE is infinite.
MAX_DISPLAYED_RECORDS, MAX_DISPLAYED_LEVELS = 100, 200
NOTE_WIDTH = 90
ROWS_PER_BATCH = 2**14
HEADER = "term", "bin", "points", "count", "event rate", "WoE", "IV"


@dataclass(frozen=True, eq=False)
class PointsTable:
    """The result of `make_points_table`. A higher score means a lower probability of `event`.

    Attributes:
        event: The label of the second class.
        base_score: The score at `base_odds`.
        base_odds: Odds of the first class against the second.
        pdo: The points that double the odds.
        entries: The records, of which `records` returns a copy.
        indexer: A model whose scores are indices into `entries`, with 0 for no entry.
    """

    event: Hashable
    base_score: float
    base_odds: float
    pdo: float
    entries: tuple[dict[str, Any], ...]
    indexer: Params

    def records(self) -> list[dict[str, Any]]:
        """Return the table as records, in the order of `scorecard`.

        Returns:
            One dict for the base points, then one per bin, with `term`, `bin`, `points`, `count`,
            `events`, `event_rate`, `woe`, `iv` and the scorecard's `cells`.
        """
        return deepcopy(list(self.entries))

    @property
    def information_values(self) -> dict[str, float]:
        """Each term's information value: the sum of the `iv` of its bins."""
        totals: dict[str, float] = {}
        for entry in self.entries[1:]:
            totals[entry["term"]] = totals.get(entry["term"], 0.0) + entry["iv"]
        return totals

    def score(self, X: Any) -> Int[np.ndarray, " rows"]:
        """Add up each row's points. A value that is in no bin of a term gets 0 points.

        Args:
            X: The rows to score, with the columns that the model was fitted on.

        Returns:
            [rows]. The base points plus those of the row's bins.
        """
        base_points, *bin_points = (entry["points"] for entry in self.entries)
        points, matrix = np.array([0, *bin_points]), read_query(self.indexer, X)
        scores = np.full(matrix.shape[0], base_points)
        for rows, indices in iterate_record_indices(self.indexer, matrix):
            scores[rows] += points[indices].sum(1)
        return scores

    def __repr__(self) -> str:
        return build_text_table(self).to_text()

    def _repr_html_(self) -> str:
        return build_text_table(self).to_html()


@show_progress
def make_points_table(
    params: ParamsLike,
    X: Any,
    y: Any,
    base_score: float = 600,
    base_odds: float = 50,
    pdo: float = 20,
) -> PointsTable:
    """Scale a binary additive model to integer points, and describe its bins on labeled rows.

    The score is `base_score` + `pdo` · log₂(odds / `base_odds`), where the odds are those of the
    first class against the second, which is the event. Each record is rounded separately.

    A bin's weight of evidence (WoE) is ln(fraction of all non-events / fraction of all events), and
    its information value (IV) is the difference of these fractions times the WoE. If a bin has rows
    of only one class, the other counts as half a row. An empty bin has a WoE and an IV of 0.

    Args:
        params: A model of two classes, fitted with `additive()`.
        X: The rows for the statistics, such as the training rows. They do not affect the points.
        y: One label per row.
        base_score: The score at `base_odds`.
        base_odds: Odds of the first class against the second, such as 50 for 50 to 1.
        pdo: The points that double the odds.

    Returns:
        A `PointsTable`, which prints as a table and has `records()` and `score(X)`.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [{"late": n} for n in [0] * 80 + [1] * 20], [0] * 76 + [1] * 14 + [0] * 10
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive())
        >>> table = make_points_table(jaxnb.edit_term(params, "late", [-0.5, 2]), X, y)
        >>> for record in table.records()[1:]:
        ...     print(*(round(record[key], 2) for key in ("points", "count", "event_rate", "woe")))
        14 80 0.05 1.13
        -58 20 0.5 -1.82
    """
    params = read_additive_params("make_points_table", params)
    labels = params.schema.require_labels("make_points_table").values
    if len(labels) != 2:
        raise ValueError(
            f"make_points_table requires two classes, but params has {len(labels)}: "
            f"{format_values(labels)}. Use jaxnb.scorecard, or fit one class against the others."
        )
    check_no_offset("make_points_table", params.schema, "Use jaxnb.scorecard.")
    base_score = read_number("base_score", base_score, -math.inf)
    base_odds, pdo = read_number("base_odds", base_odds, 0), read_number("pdo", pdo, 0)
    examples = read_held_out_examples(X, y, params.schema)
    is_event = np.asarray(examples.y) == 1
    if is_event.all() or not is_event.any():
        raise ValueError("y has only one class. The WoE needs rows of both classes.")

    records, indexer = scorecard(params), build_indexer(params)
    points = np.array([list(record["points"].values())[1] for record in records])
    points *= -pdo / math.log(2)
    points[0] += base_score - pdo * math.log2(base_odds)
    counts = np.zeros((len(records), 2), int)
    for rows, indices in iterate_record_indices(indexer, examples.matrix):
        np.add.at(counts, (indices, is_event[rows, None].astype(int)), 1)
    counts[0] = np.bincount(is_event)
    entries = tuple(
        {"term": record["term"], "bin": record["bin"], "points": round(value)}
        | compute_bin_statistics(bin_counts, counts[0].tolist())
        | {"cells": record["cells"]}
        for record, value, bin_counts in zip(records, points.tolist(), counts.tolist(), strict=True)
    )
    return PointsTable(labels[1], base_score, base_odds, pdo, entries, indexer)


def read_number(argument: str, value: Any, lower_bound: float) -> float:
    number = read_setting(value)
    if not isinstance(number, float) or not lower_bound < number < math.inf:
        kind = "positive" if lower_bound == 0 else "finite"
        raise ValueError(f"{argument} is {value!r}. Pass a {kind} number.")
    return number


def build_indexer(params: Params) -> Params:
    """Return a model in which each bin's score is the index of its record in the scorecard."""
    editor, n_records = ScoreEditor(params), 0
    editor.members.columns.scores[:] = editor.members.interactions.scores[:] = 0
    for term, merged in merge_term_tables(params).items():
        for table_index in merged.list_table_indices():
            n_records += 1
            editor.set_scores(term, merged, table_index, n_records)
    return editor.build_params()


def iterate_record_indices(
    indexer: Params, matrix: Matrix
) -> Iterator[tuple[slice, Int[np.ndarray, "rows terms"]]]:
    """Yield batches of rows, and the index of the record that each row matches in each term."""
    for start in range(0, matrix.shape[0], ROWS_PER_BATCH):
        rows = slice(start, start + ROWS_PER_BATCH)
        contributions = np.asarray(decompose_by_terms(indexer, matrix[rows]).contributions)
        yield rows, contributions[..., 1].round().astype(int)


def compute_bin_statistics(counts: list[int], totals: list[int]) -> dict[str, Any]:
    """`counts` and `totals` are the numbers of non-events and events in the bin and in all rows."""
    row_count = sum(counts)
    if not row_count:
        return {"count": 0, "events": 0, "event_rate": math.nan, "woe": 0.0, "iv": 0.0}
    non_event_fraction, event_fraction = (
        (count or EMPTY_CLASS_COUNT) / total for count, total in zip(counts, totals, strict=True)
    )
    woe = math.log(non_event_fraction / event_fraction)
    return {
        "count": row_count,
        "events": counts[1],
        "event_rate": counts[1] / row_count,
        "woe": woe,
        "iv": (non_event_fraction - event_fraction) * woe,
    }


def format_level_groups(entries: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield lines that list the levels of each group whose `bin` text omits some of them."""
    groups = dict.fromkeys(
        (column, tuple(dict.fromkeys(map(format_value, condition.get("one_of", ())))))
        for entry in entries
        for column, condition in entry["cells"].items()
    )
    for column, labels in groups:
        abbreviation = join_labels(labels)
        if len(labels) > MAX_LISTED_LEVELS and any(abbreviation in e["bin"] for e in entries):
            listed = join_labels(labels, MAX_DISPLAYED_LEVELS)
            yield from textwrap.wrap(
                f"Group of {len(labels):,} levels in {format_value(column)}: {listed}",
                NOTE_WIDTH,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )


def build_text_table(table: PointsTable) -> TextTable:
    entries, rows = table.entries[:MAX_DISPLAYED_RECORDS], []
    for previous, entry in zip((None, *entries), entries, strict=False):
        is_first_bin = previous is None or previous["term"] != entry["term"]
        rows.append(
            [
                truncate_end(entry["term"]) if is_first_bin else "",
                entry["bin"],
                str(entry["points"]),
                f"{entry['count']:,}",
                f"{entry['event_rate']:.1%}" if entry["count"] else "",
                *([f"{entry['woe']:.3f}", f"{entry['iv']:.3f}"] if previous else ["", ""]),
            ]
        )
    title = (
        f"{table.base_score:g} points at odds of {table.base_odds:g} to 1 against "
        f"{truncate_end(repr(table.event))}; {table.pdo:g} more points double the odds."
    )
    notes = [*format_level_groups(entries), "A value in no bin gets 0 points."]
    if n_hidden := len(table.entries) - len(entries):
        notes.append(
            f"Not shown: {format_count(n_hidden, 'record')}. Use .records(), or fit "
            "additive(max_total_bins=40)."
        )
    return TextTable(title, HEADER, rows, n_text_columns=2, notes=notes)
