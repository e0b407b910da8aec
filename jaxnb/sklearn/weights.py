"""scikit-learn's weight conventions: class weights, scalar weights and classes of weight 0."""

import math
from collections.abc import Mapping
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np

from jaxnb.tables.labels import Labels, factorize_labels, find_label_codes, read_vector
from jaxnb.tables.values import factorize_values, format_values, is_missing
from jaxnb.tables.vectors import check_weights


def apply_class_weight(class_weight: Any, y: Any, sample_weight: Any, classes: Any = None) -> Any:
    """Multiply each row's `sample_weight` by the weight of its class.

    Args:
        classes: All class labels, if some may be absent from `y`.
    """
    if class_weight is None:
        return sample_weight
    n_rows = get_length(y)
    weight = np.ones(n_rows) if sample_weight is None else check_weights(sample_weight, n_rows)
    if not weight.any():
        return weight
    labels, codes = encode_all_labels(y, weight) or factorize_labels(y, n_rows, None, None)
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(codes, weight)
        return weight / np.where(totals > 0, totals, 1)[codes]
    check_class_weight(class_weight, labels.to_array() if classes is None else classes)
    # The appended 1.0 is for labels without a class weight, whose index is -1.
    factors = np.array([*class_weight.values(), 1.0], float)
    return weight * factors[find_label_codes(labels.to_array(), class_weight)][codes]


def match_to_classes(y: Any, classes: np.ndarray) -> Any:
    """Replace each text label in `y` with the entry of `classes` that it matches."""
    labels = np.asarray(y)
    if classes.dtype.kind not in "OSUT" or labels.dtype.kind not in "OSUT":
        return y
    distinct, indices = factorize_values(labels.ravel())
    codes = find_label_codes(distinct, classes)
    return np.where(codes >= 0, classes[codes], distinct)[indices].reshape(labels.shape)


def broadcast_weight(sample_weight: Any, y: Any) -> Any:
    """Broadcast a scalar `sample_weight` to every row, as scikit-learn does."""
    is_scalar = isinstance(sample_weight, Real) or getattr(sample_weight, "shape", None) == ()
    return np.full(get_length(y), sample_weight) if is_scalar else sample_weight


def get_length(y: Any) -> int:
    return len(y) if hasattr(y, "__len__") else np.asarray(y).size


def check_class_weight(class_weight: Any, classes: Any) -> None:
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f"class_weight is {class_weight!r}. Pass 'balanced', a dict by label, or None."
        )
    for label, weight in class_weight.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"class_weight[{label!r}] is {weight!r}. Pass a finite, non-negative weight."
            )
    # An unknown label is valid, since a class may be absent from a fold. If a class is also missing
    # from `class_weight`, however, the unknown label indicates a misspelling.
    unknown_labels = list(compress(class_weight, find_label_codes(class_weight, classes) < 0))
    if unknown_labels and (find_label_codes(classes, class_weight) < 0).any():
        raise ValueError(
            f"class_weight has the labels {format_values(unknown_labels)}, but the classes are "
            f"{format_values(classes)}. Use the labels in y, or specify a weight per class."
        )


def encode_all_labels(y: Any, sample_weight: Any) -> tuple[Labels, Any] | None:
    """Return the labels including those of zero-weight rows, and each row's code.

    The result is None if every row has a positive weight.
    """
    if sample_weight is None or (n_rows := np.asarray(y).size) != np.asarray(sample_weight).size:
        return None  # `fit` reports which length differs from that of X.
    if (has_weight := check_weights(sample_weight, n_rows) > 0).all():
        return None
    distinct, row_codes = factorize_values(np.asarray(read_vector(y, "y", n_rows)))
    has_label = ~np.array([is_missing(label) for label in distinct])[row_codes]
    retained_rows = np.flatnonzero(has_weight | has_label)
    return (
        factorize_labels(y, n_rows, retained_rows, n_classes=None) if retained_rows.size else None
    )
