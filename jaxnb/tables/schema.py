"""The static description of a training table: column names, likelihoods, levels and labels."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from jaxnb.backend.arrays import round_up_level_count
from jaxnb.backend.double_float import UNSEEN_LEVEL
from jaxnb.core.data import Block
from jaxnb.tables.calendar import CalendarColumn, name_calendar_columns
from jaxnb.tables.columns import get_library_name
from jaxnb.tables.dates import to_epoch_seconds
from jaxnb.tables.intervals import IntervalIndex, build_interval_index
from jaxnb.tables.labels import Labels
from jaxnb.tables.targets import NumericTarget
from jaxnb.tables.time_zones import TimeZone
from jaxnb.tables.values import format_values, is_missing, to_category, to_match_key

SCALED_LIKELIHOODS = ("gaussian", "kde")  # All other likelihoods require unscaled values.
# Maps each library name to the names of its scalar types that `jaxnb.storage` can serialize.
SERIALIZABLE_TYPES = {
    "builtins": ("str", "bytes", "bool", "int", "float"),
    "datetime": ("date", "datetime", "time", "timedelta"),
    "decimal": ("Decimal",),
    "numpy": ("datetime64", "timedelta64"),
    "pandas": ("Interval", "Period", "Timedelta", "Timestamp"),
}


@dataclass(frozen=True)
class Categories:
    """The levels of a nominal column. A level's code is its index in `values`."""

    column: int
    values: tuple[Hashable, ...]
    ordered: bool = False  # If True, `values` has all levels of the dtype, in its order.
    # (code, training value) pairs of each level that has a value other than its normalized form.
    original_values: tuple[tuple[int, Hashable], ...] = field(default=(), compare=False)
    # The fraction of the non-missing training values whose level was dropped for having one row.
    dropped_fraction: float = field(default=0.0, compare=False)

    def record_original_values(self, pairs: Iterable[tuple[Hashable, Any]]) -> "Categories":
        """Record the (level, training value) `pairs`, ignoring levels that are not in `values`."""
        code_of = {level: code for code, level in enumerate(self.values)}
        coded_values = [
            (code_of[level], to_serializable(v, level)) for level, v in pairs if level in code_of
        ]
        changed_codes = {
            code
            for code, value in coded_values
            if not (isinstance(value, str | int | float) and value == self.values[code])
        }
        # `original_values` is sorted, so that it does not depend on the row order or batch order.
        unique = {
            (code, repr(value)): (code, value)
            for code, value in coded_values
            if code in changed_codes
        }
        return replace(self, original_values=tuple(unique[key] for key in sorted(unique)))

    def iterate_original_values(self) -> Iterator[tuple[Hashable, Hashable]]:
        """Yield (level, training value) pairs."""
        for code, level in enumerate(self.values):
            yield from ((level, value) for value in self.get_original_values(code))

    def replace_levels(self, levels: Iterable[Hashable]) -> "Categories":
        """Replace `values`. The levels that remain keep their original values."""
        pairs = self.iterate_original_values() if self.original_values else ()
        return replace(self, values=tuple(levels)).record_original_values(pairs)

    def get_original_values(self, code: int) -> tuple[Hashable, ...]:
        """Return the unnormalized training values of the level `code`."""
        return self.original_values_by_code.get(code, (self.values[code],))

    @cached_property
    def original_values_by_code(self) -> dict[int, tuple[Hashable, ...]]:
        by_code: dict[int, tuple[Hashable, ...]] = {}
        for code, value in self.original_values:
            by_code[code] = (*by_code.get(code, ()), value)
        return by_code

    @property
    def non_missing_levels(self) -> tuple[Hashable, ...]:
        """The levels without the trailing None that represents missing values, if there is one."""
        return self.values[:-1] if self.values and self.values[-1] is None else self.values

    @cached_property
    def missing_code(self) -> float:
        return (
            len(self.non_missing_levels)
            if len(self.non_missing_levels) < len(self.values)
            else np.nan
        )

    @property
    def unseen_code(self) -> float:
        """The NaN for an unseen level; in an ordered column, it has a payload.

        The payload distinguishes it from `missing_code`.
        """
        return UNSEEN_LEVEL if self.ordered else np.nan

    @cached_property
    def exact_codes(self) -> dict[Hashable, float]:
        """Codes by stored and normalized level, as a saved model may use an older normalization."""
        spellings = map(to_category, self.non_missing_levels), self.non_missing_levels
        return {value: code for values in spellings for code, value in enumerate(values)}

    @cached_property
    def codes_by_match_key(self) -> dict[Hashable, float]:
        codes: dict[Hashable, float] = {}
        for code, form in enumerate(map(to_match_key, map(to_category, self.non_missing_levels))):
            codes[form] = np.nan if form in codes else code
        return codes

    @cached_property
    def intervals(self) -> IntervalIndex | None:
        return build_interval_index(self.non_missing_levels)

    def encode(self, value: Hashable) -> float:
        """Return the code of `value`: NaN if it is unseen, or missing without a missing level.

        A number or a date that is not a level gets the code of the interval that contains it.
        """
        if is_missing(value):
            return self.missing_code
        code = self.exact_codes.get(value)
        if code is None:
            code = self.exact_codes.get(normalized := to_category(value))
        if code is None:
            code = self.codes_by_match_key.get(to_match_key(normalized))
        if code is None and self.intervals:
            code = self.intervals.find_code(value)
        return self.unseen_code if code is None or math.isnan(code) else code


def to_serializable(value: Any, default: Hashable) -> Hashable:
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    return (
        value
        if type(value).__name__ in SERIALIZABLE_TYPES.get(get_library_name(value), ())
        else default
    )


@dataclass(frozen=True)
class Schema:
    """The static, hashable part of the params.

    Its columns are the input columns, followed by the `calendar` columns that derive from them.
    """

    names: tuple[Hashable, ...] | None  # The input columns' names; None if the table had none.
    likelihoods: tuple[Hashable, ...]
    categories: tuple[Categories, ...]
    dates: tuple[int, ...]  # The indices of the date columns, which are encoded as Unix time.
    target: Labels | NumericTarget
    # (column, field order) for date strings such as 25/01/2024: "dmy", "mdy" or "ymd".
    date_orders: tuple[tuple[int, str], ...] = ()
    # (column, decimal mark) for numeric strings such as 1,010.12 or 1010,12: "." or ",".
    decimal_marks: tuple[tuple[int, str], ...] = ()
    calendar: tuple[CalendarColumn, ...] = ()
    time_zones: tuple[tuple[int, TimeZone], ...] = ()  # (column, zone) for each calendar source.
    has_offset: bool = False  # Whether `fit` had an offset, which scoring then requires.

    def require_labels(self, function: str) -> Labels:
        """Return the class labels, or raise an error that names `function` if there are none."""
        if isinstance(self.target, NumericTarget):
            raise ValueError(
                f"{function} needs classes, but additive(loss={self.target.loss!r}) has a numeric "
                "target. Use predict for its mean, and cross_validate to evaluate it."
            )
        return self.target

    @property
    def labels(self) -> Labels:
        return self.require_labels("This operation")

    @property
    def is_numeric_target(self) -> bool:
        return isinstance(self.target, NumericTarget)

    @property
    def output_names(self) -> np.ndarray:
        """The class labels, or ["target"] for a numeric target."""
        return np.array(["target"]) if self.is_numeric_target else self.labels.to_array()

    @property
    def n_outputs(self) -> int:
        """The number of classes. A fit treats the rows of a numeric target as one class."""
        return 1 if self.is_numeric_target else len(self.labels)

    @property
    def n_logits(self) -> int:
        return 1 if self.n_outputs == 2 else self.n_outputs

    @property
    def origin(self) -> float:
        """The constant that must be added to an additive model's bias; usually 0."""
        return self.target.origin if isinstance(self.target, NumericTarget) else 0.0

    @property
    def logit_scale(self) -> Literal["log odds", "target units", "log mean"]:
        """The unit of an additive model's scores."""
        if not isinstance(self.target, NumericTarget):
            return "log odds"
        return "target units" if self.target.link == "identity" else "log mean"

    @property
    def n_columns(self) -> int:
        return len(self.likelihoods)

    @property
    def n_input_columns(self) -> int:
        return self.n_columns - len(self.calendar)

    @cached_property
    def calendar_by_column(self) -> dict[int, CalendarColumn]:
        return dict(enumerate(self.calendar, self.n_input_columns))

    @property
    def source_columns(self) -> np.ndarray:
        """The index of the input column that each column is read or derived from."""
        return np.array([*range(self.n_input_columns), *(c.source for c in self.calendar)])

    @property
    def input_schema(self) -> "Schema":
        """This schema without its calendar columns."""
        if not self.calendar:
            return self
        return replace(
            self,
            likelihoods=self.likelihoods[: self.n_input_columns],
            categories=self.categories[: -len(self.calendar)],
            calendar=(),
            time_zones=(),
        )

    @cached_property
    def column_names(self) -> tuple[Hashable, ...]:
        """The names of all columns. An input column without a name has its index."""
        input_names = self.names or tuple(range(self.n_input_columns))
        return input_names + name_calendar_columns(input_names, self.calendar)

    def get_time_zone(self, column: int) -> TimeZone:
        """Return the zone of the timestamp `column`, which is the source of calendar columns."""
        return dict(self.time_zones)[column]

    def get_name(self, column: int) -> Hashable:
        return self.column_names[column]

    def find_column(self, column: Hashable) -> int:
        """Resolve a name or an index. A negative index counts from the last input column."""
        is_negative = isinstance(column, int | np.integer) and column < 0
        names = self.column_names[: self.n_input_columns] if is_negative else self.column_names
        return find_columns([column], names, len(names), "The model")[0]

    def encode_date(self, column: int, value: Any) -> float | None:
        """Return `value` as Unix time, as in the date `column`, or None if it is not a date."""
        return to_epoch_seconds(value, dict(self.date_orders).get(column))

    @cached_property
    def categories_by_column(self) -> dict[int, Categories]:
        return {categories.column: categories for categories in self.categories}

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The column blocks, sorted independently of the column order to reduce recompilation."""
        if not self.categories and self.likelihoods.count(self.likelihoods[0]) == self.n_columns:
            return (
                Block(
                    self.likelihoods[0],
                    np.arange(self.n_columns, dtype=np.int32),
                    spans_all_columns=True,
                ),
            )
        levels = {c.column: max(len(c.values), 1) for c in self.categories}
        ordered = {c.column for c in self.categories if c.ordered}
        groups: dict[tuple[Hashable, int, bool], list[int]] = {}
        for j, likelihood in enumerate(self.likelihoods):
            signature = likelihood, get_level_count_bucket(levels.get(j, 0)), j in ordered
            groups.setdefault(signature, []).append(j)
        blocks = []
        for signature in sorted(groups, key=lambda signature: (str(signature[0]), *signature[1:])):
            columns, level_counts = (
                np.array(groups[signature], np.int32),
                [levels.get(j, 0) for j in groups[signature]],
            )
            sizes = np.array(level_counts, np.int32) if any(level_counts) else None
            blocks.append(
                Block(
                    signature[0],
                    columns,
                    sizes,
                    round_up_level_count(max(level_counts)),
                    signature[2],
                    len(groups) == 1,
                )
            )
        return tuple(blocks)

    def select_columns(self, columns: np.ndarray) -> "Schema":
        """Return the schema of `columns`, without column names."""
        selected, nominal = columns.tolist(), self.categories_by_column
        categories = (replace(nominal[j], column=i) for i, j in enumerate(selected) if j in nominal)
        return Schema(
            None, tuple(self.likelihoods[j] for j in selected), tuple(categories), (), self.target
        )

    def mask_likelihoods(self, likelihoods: tuple[str, ...]) -> np.ndarray:
        """Return a mask of the columns whose likelihood is in `likelihoods`."""
        mask = np.zeros(self.n_columns, bool)
        for block in self.blocks:
            mask[block.index] = block.likelihood in likelihoods
        return mask


def find_columns(
    requested: Sequence[Hashable],
    names: tuple[Hashable, ...] | None,
    n_columns: int,
    error_subject: str,
) -> list[int]:
    """Resolve each of `requested` to a column index, by name or otherwise as an index."""
    index_by_name = {name: column for column, name in enumerate(names or ())}
    for column_id in requested:
        if column_id in index_by_name:
            continue
        if not isinstance(column_id, int | np.integer) or not -n_columns <= column_id < n_columns:
            raise ValueError(
                f"{error_subject} has no column {column_id!r}. "
                f"Use one of {format_values(names or range(n_columns))}."
            )
        index_by_name[column_id] = int(column_id) % n_columns
    return [index_by_name[column_id] for column_id in requested]


def get_level_count_bucket(n_levels: int) -> int:
    """Bucket `n_levels` logarithmically, since a block pads its columns to one level count."""
    return (max(n_levels - 1, 15).bit_length() + 1) // 2
