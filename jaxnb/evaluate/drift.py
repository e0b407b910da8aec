"""Data drift: compare the columns and scores of a new table with those of the training data."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import Matrix, is_sparse
from jaxnb.backend.progress import show_progress
from jaxnb.core.settings import check_concrete
from jaxnb.evaluate.display import truncate_end
from jaxnb.evaluate.stability import measure_stability
from jaxnb.model.description import format_count
from jaxnb.model.markup import render_html
from jaxnb.model.params import read_params
from jaxnb.tables.conversion import factorize_table_column, match_columns, read_matrix
from jaxnb.tables.profile import Profile, find_range_columns, round_to_float32
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.sources import open_table
from jaxnb.tables.values import Factorized, is_missing
from jaxnb.training.arguments import read_query

MAX_DISPLAYED_COLUMNS = 20
MAX_NEW_LEVELS = 3
# The customary thresholds of the population stability index in credit scoring.
SHIFT_THRESHOLDS = {"major shift": 0.25, "moderate shift": 0.1, "stable": -np.inf}
CRITICAL_CHI_SQUARE = 21.7  # Without a shift, rows × PSI exceeds it in 1% of samples.
MAX_STABLE_MEAN_RATIO = 1.5  # A shift within the highest bin changes the mean, but not the index.
HEADER = (
    *("column", "PSI", "missing", "in training", "unseen", "out of range"),
    "training range, new levels",
)
NO_HISTOGRAMS_NOTE = "The model has no training histograms. For the PSI, pass reference=X_train."
NO_PROFILE_NOTE = "The model file predates stored training fractions and ranges. Refit the model."


@dataclass(frozen=True, eq=False)
class Drift:
    """Per-column fractions of the rows of a new table. NaN means unknown or not applicable.

    The training range includes every training value, so it has no out-of-range fraction.

    Attributes:
        columns: The names or indices of the model's columns.
        missing: The fraction of rows with a missing value.
        training_missing: The fraction of training rows with a missing value.
        unseen: The fraction of rows with a level that the model does not have.
        out_of_range: The fraction of rows with a number or date below `training_low` or above
            `training_high`.
        training_low: The training minimum, in float32 precision. Dates are seconds since 1970.
        training_high: The training maximum.
        new_levels: For each column, its most frequent unseen levels.
        dates: The indices of the date columns.
        n_rows: The row count of the new table.
        training_unseen: The fraction of training rows whose level the model dropped as too rare.
        psi: The population stability index, Σ (new - training) · ln(new / training) over the
            fractions of rows in up to 10 bins and the missing-value bin. By convention, 0.1 is a
            moderate shift and 0.25 a major one.
        score_psi: The PSI of the model's score; for over two classes, the maximum over the classes.
        mean_prediction: The mean probability of each of `outputs` in the new table, or the mean
            prediction of a numeric target. Scores and predictions exclude any offset.
        training_mean_prediction: The `mean_prediction` of the training rows.
        outputs: The second class of a binary model, or else all classes; () for a numeric target.
        is_score_estimated: Whether the training scores are estimated, from the new rows with each
            column mapped to its training distribution.
    """

    columns: tuple[Hashable, ...]
    missing: Float[np.ndarray, " columns"]
    training_missing: Float[np.ndarray, " columns"]
    unseen: Float[np.ndarray, " columns"]
    out_of_range: Float[np.ndarray, " columns"]
    training_low: Float[np.ndarray, " columns"]
    training_high: Float[np.ndarray, " columns"]
    new_levels: tuple[tuple[Hashable, ...], ...]
    dates: tuple[int, ...]
    n_rows: int
    # The defaults apply to reports that earlier releases pickled.
    training_unseen: Float[np.ndarray, " columns"] | float = 0.0
    psi: Float[np.ndarray, " columns"] | float = np.nan
    score_psi: float = np.nan
    mean_prediction: tuple[float, ...] = ()
    training_mean_prediction: tuple[float, ...] = ()
    outputs: tuple[Hashable, ...] = ()
    is_score_estimated: bool = False

    @property
    def change(self) -> Float[np.ndarray, " columns"]:
        """The drift score of each column.

        It is the out-of-range fraction, plus the increase in the unseen fraction, plus the absolute
        change in the missing fraction.
        """
        missing_shift = np.abs(self.missing - np.nan_to_num(self.training_missing))
        excess_unseen = np.maximum(self.unseen - self.training_unseen, 0)
        return np.nansum([missing_shift, excess_unseen, self.out_of_range], axis=0)

    def records(self) -> list[dict[str, Any]]:
        """Return the report as records, for a data frame or a log.

        Returns:
            One dict per column, with `column`, the fractions, the training range, `psi`, `change`
            and `new_levels`.
        """
        arrays = {
            name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        arrays["change"] = self.change
        return [
            {"column": column}
            | {name: array[index].item() for name, array in arrays.items()}
            | {"new_levels": self.new_levels[index]}
            for index, column in enumerate(self.columns)
        ]

    def __repr__(self) -> str:
        rows, notes = [HEADER, *format_table_rows(self)], format_table_notes(self)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(
                [name.ljust(widths[0]), *map(str.rjust, fractions, widths[1:]), detail]
            ).rstrip()
            for name, *fractions, detail in rows
        )
        return "\n".join([*lines, *notes])

    def _repr_html_(self) -> str:
        return render_html(
            header=HEADER, rows=format_table_rows(self), notes=format_table_notes(self)
        )


@show_progress
def drift(params: Any, X: Any, *, reference: Any = None) -> Drift:
    """Compare the columns of `X`, and their scores, with those of the training rows.

    The report has the population stability index (PSI), and the missing, unseen and out-of-range
    fractions. Scoring accepts all such values without an error, so this is the only check that
    detects a faulty data source.

    Args:
        params: A fitted model or estimator.
        X: New rows, with the columns that the model was fitted on.
        reference: Rows that replace the training rows in `psi`, `score_psi` and
            `training_mean_prediction`. Streams, traced or sparse fits and older files have no
            histograms, so their PSI requires `reference`.

    Returns:
        A `Drift`, with one array per statistic. It prints the columns in order of decreasing
        `psi` plus `change`.

    Examples:
        >>> import jax, jaxnb
        >>> X = [{"age": 20 + i % 40, "plan": "ab"[i % 3 == 0]} for i in range(120)]
        >>> y = [row["age"] >= 50 for row in X]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> report = jaxnb.drift(params, [{**row, "age": row["age"] + 8} for row in X])
        >>> print(report.psi.round(2), report.out_of_range[0], report.score_psi > 0.25)
        [0.44 0.  ] 0.2 True
    """
    params = read_params(params)
    check_concrete("drift", params, X)
    schema, input_table = params.schema.input_schema, open_table(X)
    if not (n_rows := input_table.shape[0]):
        raise ValueError("X has no rows. Pass at least one row to compare with the training data.")
    table, table_indices = match_columns(input_table, schema)
    factorized_columns = {
        j: factorize_table_column(table, int(table_indices[j]), schema.get_name(j))
        for j in schema.categories_by_column
    }
    training_missing, low, high = get_training_statistics(params.profile, schema)
    matrix = read_matrix(input_table, params.schema, factorized_columns)
    n_missing, n_outside = count_missing_and_out_of_range(matrix[:, : schema.n_columns], low, high)
    if reference is not None and not (reference := read_query(params, reference)).shape[0]:
        raise ValueError("reference has no rows. Pass rows to compare X with, or None.")
    bounds = get_training_statistics(params.profile, params.schema)[1:]
    stability = measure_stability(params, matrix, reference, bounds)

    n_unseen, training_unseen = np.full((2, schema.n_columns), np.nan)
    new_levels: list[tuple[Hashable, ...]] = [()] * schema.n_columns
    for column, factorized in factorized_columns.items():
        categories = schema.categories_by_column[column]
        level_counts = count_levels(factorized, categories)
        n_missing[column], n_unseen[column], new_levels[column] = level_counts
        present_fraction = 1 - np.nan_to_num(training_missing[column])
        training_unseen[column] = categories.dropped_fraction * present_fraction
    return Drift(
        columns=tuple(map(schema.get_name, range(schema.n_columns))),
        missing=n_missing / n_rows,
        training_missing=training_missing,
        unseen=n_unseen / n_rows,
        out_of_range=np.where(np.isnan(low), np.nan, n_outside / n_rows),
        training_low=low,
        training_high=high,
        new_levels=tuple(new_levels),
        dates=schema.dates,
        n_rows=n_rows,
        training_unseen=training_unseen,
        outputs=() if schema.is_numeric_target else schema.labels.values[-schema.n_logits :],
        **stability._asdict(),
    )


def get_training_statistics(
    profile: Profile | None, schema: Schema
) -> Float[np.ndarray, "3 columns"]:
    """The missing fraction, minimum and maximum of each column; NaN where unknown."""
    statistics = np.full((3, schema.n_columns), np.nan)
    if profile is not None:
        statistics[0] = profile.missing[: schema.n_columns]
        statistics[1:, find_range_columns(schema)] = profile.bounds
    return np.where(np.isinf(statistics), np.nan, statistics)


def count_missing_and_out_of_range(
    matrix: Matrix, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the NaN values in each column, and the values outside [`low`, `high`]."""

    def is_out_of_range(values: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        rounded = round_to_float32(values.astype(float, copy=False))
        return cast(np.ndarray, (rounded < low[columns]) | (rounded > high[columns]))

    if not is_sparse(matrix):
        return np.isnan(matrix).sum(0), is_out_of_range(np.asarray(matrix)).sum(0)

    def count_by_column(selection: Any) -> np.ndarray:
        return np.bincount(matrix.indices[selection], minlength=len(low))

    n_implicit_zeros = matrix.shape[0] - count_by_column(slice(None))
    zeros_outside = n_implicit_zeros * is_out_of_range(np.zeros(len(low)))
    stored_outside = count_by_column(is_out_of_range(matrix.data, matrix.indices))
    return count_by_column(np.isnan(matrix.data)), stored_outside + zeros_outside


def count_levels(
    factorized: Factorized, categories: Categories
) -> tuple[int, int, tuple[Hashable, ...]]:
    """Return the missing count, the unseen count and the most frequent unseen levels.

    The counts use the original values, because missing and unseen values can have the same code.
    """
    distinct = (
        factorized.distinct
        if factorized.distinct.dtype.kind in "Mm"
        else factorized.distinct.tolist()
    )
    counts = np.bincount(factorized.codes, minlength=len(distinct))
    is_missing_level = np.fromiter(map(is_missing, distinct), bool)
    unseen_counts = counts * (np.isnan(list(map(categories.encode, distinct))) & ~is_missing_level)
    most_frequent = np.argsort(-unseen_counts, stable=True)[:MAX_NEW_LEVELS]
    return (
        counts[is_missing_level].sum(),
        unseen_counts.sum(),
        tuple(distinct[i] for i in most_frequent if unseen_counts[i]),
    )


def format_table_rows(report: Drift) -> list[tuple[str, ...]]:
    fractions = report.missing, report.training_missing, report.unseen, report.out_of_range
    psi = np.broadcast_to(report.psi, report.missing.shape)
    severity = np.nan_to_num(psi) + report.change
    return [
        (
            truncate_end(str(report.columns[j])),
            "" if np.isnan(psi[j]) else f"{psi[j]:.3f}",
            *(format_percentage(fraction[j]) for fraction in fractions),
            format_range_or_levels(report, j),
        )
        for j in np.argsort(-severity, stable=True)[:MAX_DISPLAYED_COLUMNS].tolist()
    ]


def format_table_notes(report: Drift) -> list[str]:
    caption = f"Fractions of {format_count(report.n_rows, 'row')}."
    if (n_hidden := len(report.columns) - MAX_DISPLAYED_COLUMNS) > 0:
        caption += f" Not shown: {format_count(n_hidden, 'column')} that changed no more."
    notes = [caption, NO_HISTOGRAMS_NOTE if np.isnan(report.score_psi) else describe_score(report)]
    has_profile = not np.isnan(report.training_missing).all()
    return notes if has_profile else [*notes, NO_PROFILE_NOTE]


def describe_score(report: Drift) -> str:
    """State the score's PSI, and the mean prediction of the output that changed the most."""
    means = np.array([report.training_mean_prediction, report.mean_prediction])
    output = int(np.ptp(means, axis=0).argmax())
    before, after = means[:, output]
    shift_label = next(text for text, low in SHIFT_THRESHOLDS.items() if report.score_psi >= low)
    has_mean_shift = max(before, after) > MAX_STABLE_MEAN_RATIO * min(before, after)
    if shift_label == "stable" and report.outputs and has_mean_shift:
        shift_label = "shift in the mean"
    if shift_label != "stable" and report.score_psi * report.n_rows < CRITICAL_CHI_SQUARE:
        shift_label = "too few rows to distinguish a shift from noise"
    name = f"P({truncate_end(str(report.outputs[output]))})" if report.outputs else "prediction"
    return (
        f"Score PSI {'about ' * report.is_score_estimated}{report.score_psi:.3f}: {shift_label}. "
        f"Mean {name} from {before:.4g} to {after:.4g}."
    )


def format_range_or_levels(report: Drift, column: int) -> str:
    """Format the training range of `column`, or its new levels if it has no range."""
    bounds = report.training_low[column], report.training_high[column]
    if np.isnan(bounds[0]):
        levels = ", ".join(truncate_end(repr(level)) for level in report.new_levels[column])
        baseline = np.broadcast_to(report.training_unseen, report.unseen.shape)[column]
        if baseline > 0:
            return f"{levels} ({format_percentage(baseline)} unseen in training)".lstrip()
        return levels
    # Round to hours first: float32 rounding can move midnight into the previous day.
    if column in report.dates:
        hours = (np.datetime64(round(bound / 3600), "h") for bound in bounds)
        return " to ".join(str(hour.astype("datetime64[D]")) for hour in hours)
    return " to ".join(f"{bound:.7g}" for bound in bounds)


def format_percentage(fraction: float) -> str:
    return "" if np.isnan(fraction) else "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"
