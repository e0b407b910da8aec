"""Validate and encode class labels."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnb.backend.arrays import AnyArray, is_traced
from jaxnb.tables.columns import is_categorical
from jaxnb.tables.values import (
    decode_bytes,
    factorize_values,
    find_conflicting_spellings,
    fold_text,
    format_values,
    is_missing,
    normalize_text,
)
from jaxnb.tables.vectors import read_vector, unwrap_single_column

MAX_UNCHECKED_CLASSES = 50
# The fraction of rows in singleton classes is the Good-Turing estimate of the probability of an
# unseen class. The higher limit applies to labels that are dense class indices.
MAX_SINGLETON_FRACTION, MAX_INDEX_SINGLETON_FRACTION = 0.2, 0.5
# Signs such as +, -, # and < distinguish classes, and so does a single prime.
TRAILING_PUNCTUATION, LEADING_PUNCTUATION = ".,;:!?。、/\\\0 ", ",; "
QUOTED_TEXT = re.compile(r"[\"'`‘“„«*]+(.+?)[\"'`’”“»*]+")
WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_]{2})[_-](?=[^\W\d_]{2})")
REGRESSION_ADVICE = (
    "For a numeric target, fit additive(loss='squared_error'), or use loss='poisson' for counts "
    "and loss='gamma' for positive amounts."
)


@dataclass(frozen=True)
class Labels:
    """The sorted class labels, and the NumPy dtype of `y`."""

    values: tuple[Hashable, ...]
    dtype: str

    def __len__(self) -> int:
        return len(self.values)

    def to_array(self) -> np.ndarray:
        return np.fromiter(self.values, self.dtype, len(self))


def encode_labels(
    raw_labels: Any, n_rows: int, retained_rows: np.ndarray | None, n_classes: int | None
) -> tuple[Labels, AnyArray]:
    """Apply `factorize_labels` to a full training set, and reject a regression target."""
    labels, codes = factorize_labels(raw_labels, n_rows, retained_rows, n_classes)
    if (
        n_classes is None
        and len(labels) > MAX_UNCHECKED_CLASSES
        and not is_categorical(unwrap_single_column(raw_labels))
    ):
        check_class_sizes(
            labels, np.bincount(codes if retained_rows is None else codes[retained_rows])
        )
    return labels, codes


def check_class_sizes(labels: Labels, class_size: np.ndarray) -> None:
    """Reject numeric `labels` with many single-row classes, which indicate a regression target."""
    values: Any = labels.values
    is_numeric = np.dtype(labels.dtype).kind in "iufO" and isinstance(values[0], Real | Decimal)
    if len(labels) <= MAX_UNCHECKED_CLASSES or not is_numeric:
        return
    are_indices = values[0] in (0, 1) and values[-1] < 2 * len(labels)
    max_fraction = MAX_INDEX_SINGLETON_FRACTION if are_indices else MAX_SINGLETON_FRACTION
    n_singletons, n_rows = int((class_size == 1).sum()), int(class_size.sum())
    if n_singletons > max_fraction * n_rows:
        raise ValueError(
            f"y appears to be a regression target: it has {len(labels):,} distinct values in "
            f"{n_rows:,} rows, and {n_singletons:,} of them occur once. {REGRESSION_ADVICE} "
            "If the values are classes, convert y to a categorical dtype, or pass "
            f"n_classes={len(labels)} to the preset."
        )


def factorize_labels(
    raw_labels: Any, n_rows: int, retained_rows: np.ndarray | None, n_classes: int | None
) -> tuple[Labels, AnyArray]:
    """Return the classes of `retained_rows` (None for all rows), and every row's code."""
    y = read_vector(raw_labels, "y", n_rows)
    if is_traced(y):
        if n_classes is None:
            raise ValueError(
                "y is traced, so its classes cannot be inferred. Pass n_classes to the preset, "
                "as in pav_gnb(n_classes=3), with labels 0..n_classes-1."
            )
        codes = y.astype(np.int32)
        is_integer = codes.astype(y.dtype) == y
        return Labels(tuple(range(n_classes)), y.dtype.str), jnp.where(is_integer, codes, -1)

    distinct, codes = factorize_values(np.asarray(y))
    check_labels(distinct, mask_excluded_rows(codes, retained_rows))
    classes = distinct if retained_rows is None else distinct[np.unique(codes[retained_rows])]
    if classes.dtype.kind in "OSUT" and not is_categorical(unwrap_single_column(raw_labels)):
        classes = merge_spellings(classes)
        check_spelling(classes)
    if n_classes is not None and len(classes) != n_classes:
        if y.dtype.kind not in "iuf" or classes.min() < 0 or classes.max() >= n_classes:
            raise ValueError(
                f"n_classes is {n_classes}, but y has the labels {format_values(classes)}. "
                f"Omit n_classes, or pass labels in 0..{n_classes - 1}."
            )
        classes = np.arange(n_classes).astype(y.dtype)
    classes = sort_labels(classes)
    # A label outside `classes` has weight 0, so its code is arbitrary.
    code_map = find_label_codes(distinct.tolist(), classes.tolist()).clip(0)
    dtype = {"T": "T", "V": "float32"}.get(y.dtype.kind, y.dtype.str)  # bfloat16 has kind "V".
    return Labels(tuple(classes.tolist()), dtype), code_map.take(codes)


def normalize_label(label: Hashable) -> Hashable:
    text = decode_bytes(label)
    return normalize_text(text) if isinstance(text, str) else label


def merge_spellings(labels: np.ndarray) -> np.ndarray:
    """Keep one of each group of labels that differ only in whitespace or Unicode composition.

    The retained label is the normalized form if it occurs, and otherwise the first in sort order.
    """
    index_by_form: dict[Hashable, int] = {}
    for index, label in enumerate(labels := sort_labels(labels)):
        normalized = normalize_label(label)
        if normalized not in index_by_form or decode_bytes(label) == normalized:
            index_by_form[normalized] = index
    return labels[list(index_by_form.values())]


def find_label_codes(labels: Iterable[Hashable], classes: Iterable[Hashable]) -> np.ndarray:
    """Return each label's index in `classes`, by equality or normalized form; -1 if absent."""
    exact = {label: code for code, label in enumerate(classes)}
    normalized: dict[Hashable, int] = {}
    for label, code in exact.items():
        form = normalize_label(label)
        normalized[form] = -1 if form in normalized else code
    codes = (exact[x] if x in exact else normalized.get(normalize_label(x), -1) for x in labels)
    return np.fromiter(codes, np.int32)


def sort_labels(labels: np.ndarray) -> np.ndarray:
    try:
        return np.sort(labels)
    except TypeError:
        raise ValueError(
            f"y mixes labels of several types: {format_values(labels)}. Convert them to one type."
        ) from None


def encode_known_labels(
    raw_labels: Any, n_rows: int, labels: Labels, retained_rows: np.ndarray | None = None
) -> np.ndarray:
    """Encode `raw_labels` with a fitted model's `labels`, validating only `retained_rows`."""
    distinct, row_codes = factorize_values(np.asarray(read_vector(raw_labels, "y", n_rows)))
    row_codes = mask_excluded_rows(row_codes, retained_rows)
    check_labels(distinct, row_codes)
    # The appended entry is the code of the excluded rows, whose index is -1.
    codes = np.append(find_label_codes(distinct, labels.to_array()), np.int32(0))[row_codes]
    if (codes < 0).any():
        row = codes.argmin()
        raise ValueError(
            f"y contains {format_values([distinct[row_codes[row]]])} in row {row}, but "
            f"the model's classes are {format_values(labels.values)}. Drop or relabel such rows."
        )
    return codes


def mask_excluded_rows(codes: np.ndarray, retained_rows: np.ndarray | None) -> np.ndarray:
    """Set `codes` to -1 outside `retained_rows`."""
    return (
        codes
        if retained_rows is None
        else np.where(np.isin(np.arange(len(codes)), retained_rows), codes, -1)
    )


def check_labels(distinct: np.ndarray, codes: np.ndarray) -> None:
    """Reject missing and non-integer numeric labels, ignoring the rows whose code is -1."""
    for code, label in enumerate(distinct.tolist()):
        is_invalid = is_missing(label) or (
            isinstance(label, Real) and not float(label).is_integer()
        )
        if not is_invalid or code not in codes:
            continue
        if is_missing(label):
            raise ValueError(
                f"y has a missing label in row {np.argmax(codes == code)}. "
                "Drop the rows without a label, or assign them a label."
            )
        raise ValueError(  # scikit-learn's estimator checks require the word "continuous".
            f"y contains the non-integer label {label} in row {np.argmax(codes == code)}, as in a "
            f"continuous target. {REGRESSION_ADVICE} For classes, pass integer or string labels, "
            "or bin the values."
        )


def check_spelling(labels: Iterable[Hashable]) -> None:
    if conflicts := find_conflicting_spellings(labels, fold_label):
        raise ValueError(
            f"y has the labels {format_values(conflicts)}, which differ only in case, "
            "punctuation, spacing or Unicode form. Normalize them or, if they are different "
            "classes, convert y to a categorical dtype."
        )


def fold_label(label: str) -> str:
    """Remove differences of case, Unicode form, enclosing punctuation and word separators."""
    text = fold_text(label)
    stripped = quoted[1] if (quoted := QUOTED_TEXT.fullmatch(text)) else text
    stripped = stripped.rstrip(TRAILING_PUNCTUATION).lstrip(LEADING_PUNCTUATION)
    return WORD_SEPARATOR.sub(" ", stripped) if any(map(str.isalnum, stripped)) else text
