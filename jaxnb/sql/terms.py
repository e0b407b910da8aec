"""One CASE expression per term of an additive model, with a nested CASE for an interaction."""

from collections.abc import Callable, Sequence

import numpy as np
from sqlglot import exp

from jaxnb.backend.double_float import from_double_float, is_greater, to_double_float
from jaxnb.inspection.additive_bins import Bin, MergedTerm
from jaxnb.inspection.additive_terms import Term
from jaxnb.model.params import Params
from jaxnb.sql.columns import LevelMatcher
from jaxnb.sql.expressions import Expression, make_case, make_double

# A double-float resolves a double to within 2 ** ROUNDING_BITS units in the last place.
ROUNDING_BITS = 10


class ColumnLookup:
    """Builds CASE expressions that select a result by the bin of one encoded column."""

    def __init__(self, params: Params, column: int, value: Expression) -> None:
        self.value, self.matcher = value, LevelMatcher(params.schema, column, value)
        self.is_nominal = column in params.schema.categories_by_column
        self.thresholds = np.zeros(0) if self.is_nominal else compute_thresholds(params, column)

    def build_case(
        self, bins: Sequence[Bin], is_nonzero: np.ndarray, build_result: Callable[[int], Expression]
    ) -> Expression:
        """Return `build_result(i)` for a value in `bins[i]`, and 0 for a value in no bin."""
        levels = [i for i, bin_ in enumerate(bins) if bin_.levels and is_nonzero[i]]
        branches = [(self.matcher.match_levels(bins[i].levels), build_result(i)) for i in levels]
        intervals = [i for i, bin_ in enumerate(bins) if not bin_.levels and not self.is_nominal]
        matched = {level for i in levels for level in bins[i].levels}
        if unmatched := [v for i in intervals for v in bins[i].excluded if v not in matched]:
            branches.append((self.matcher.match_levels(unmatched), exp.convert(0)))
        branches += [(self.match_upper_edge(bins[i].high), build_result(i)) for i in intervals]
        return make_case(branches, exp.convert(0))

    def match_upper_edge(self, edge: float) -> Expression:
        if edge == np.inf:
            return self.value.is_(exp.null()).not_(copy=False)
        return self.value <= make_double(self.thresholds[np.abs(self.thresholds - edge).argmin()])


def compute_thresholds(params: Params, column: int) -> np.ndarray:
    """For each stored edge of `column`, the largest double that the model puts in the lower bin.

    The model compares about 14 digits, so that 0.1 + 0.2 does not exceed an edge at 0.3.
    """
    bins = params.model.ensembles[0].shared.bins
    edges = np.asarray(bins.quantiles)[:, np.searchsorted(np.asarray(bins.numeric), column)]
    edges = edges[np.isfinite(edges[:, 0])]
    unit = np.abs(np.spacing(thresholds := from_double_float(edges)))
    for bit in reversed(range(ROUNDING_BITS)):
        candidates = thresholds + unit * 2**bit
        thresholds = np.where(
            is_greater(to_double_float(candidates), edges), thresholds, candidates
        )
    return thresholds


def build_term(
    lookups: dict[int, ColumnLookup], term: Term, merged: MergedTerm, logit: int
) -> Expression:
    """Return the score that `term` adds to the logit with the index `logit`."""
    # The conditions of the inner column are repeated, so it is the one with fewer levels.
    axes = sorted(range(len(term)), key=lambda a: -sum(len(b.levels) for b in merged.bins[a]))

    def build_lookup(scores: np.ndarray, axes: list[int]) -> Expression:
        if not axes or not scores.any():
            return make_double(scores.flat[0])
        is_nonzero = np.count_nonzero(scores.reshape(len(scores), -1), axis=1) > 0
        return lookups[term[axes[0]]].build_case(
            merged.bins[axes[0]], is_nonzero, lambda index: build_lookup(scores[index], axes[1:])
        )

    scores = np.asarray(merged.table.scores[..., logit], np.float32)
    return build_lookup(scores.transpose(axes), axes)
