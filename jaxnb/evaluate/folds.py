"""Train/test splits for cross-validation: stratified, grouped or user-supplied."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxnb.backend.arrays import AnyArray
from jaxnb.training.arguments import Examples


class Split(NamedTuple):
    train: np.ndarray  # `train` and `test` are row indices.
    test: np.ndarray


def make_stratified_splits(
    generator: np.random.Generator, examples: Examples, n_folds: int
) -> list[Split]:
    """Stratified k-fold splits of the rows with positive weight. No group spans two folds."""
    rows = np.flatnonzero(examples.weight)
    # Codes follow the order of first appearance, so the folds do not depend on how classes and
    # groups are named.
    y = encode_by_first_appearance(examples.y[rows])
    groups = None if examples.groups is None else encode_by_first_appearance(examples.groups[rows])
    n_units, unit_name = (len(rows), "rows") if groups is None else (groups.max() + 1, "groups")
    if n_folds > n_units:
        raise ValueError(
            f"folds is {n_folds}, but there are only {n_units} {unit_name}. Pass a value of at "
            f"most {n_units}."
        )
    permutation = generator.permutation(n_units)
    if groups is None:
        fold = np.empty(len(rows), int)
        fold[permutation[np.argsort(y[permutation], stable=True)]] = np.arange(len(rows)) % n_folds
    else:
        fold = assign_groups_to_folds(permutation, groups, y, n_folds)[groups]
    return [
        Split(rows[fold != fold_index], rows[fold == fold_index]) for fold_index in range(n_folds)
    ]


def encode_by_first_appearance(values: AnyArray) -> np.ndarray:
    """Integer codes for `values`, numbered in order of first appearance."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]


def assign_groups_to_folds(
    permutation: np.ndarray, groups: np.ndarray, y: np.ndarray, n_folds: int
) -> np.ndarray:
    """Return the fold of each group, by greedy stratified assignment.

    In order of decreasing size, each group joins the fold that has the smallest fraction of the
    group's classes. `permutation` orders groups of equal size.
    """
    labels_by_group = np.split(
        y[np.argsort(groups, stable=True)], np.cumsum(np.bincount(groups))[:-1]
    )
    fraction_per_row = 1 / np.bincount(y)
    class_fractions, fold_sizes = np.zeros((len(fraction_per_row), n_folds)), np.zeros(n_folds)
    fold = np.empty(len(labels_by_group), int)
    for group in sorted(permutation, key=lambda group: -len(labels_by_group[group])):
        labels = labels_by_group[group]
        fold[group] = best_fold = np.lexsort((fold_sizes, class_fractions[labels].sum(0)))[0]
        np.add.at(class_fractions[:, best_fold], labels, fraction_per_row[labels])
        fold_sizes[best_fold] += len(labels)
    return fold


def read_splits(folds: Any, examples: Examples) -> list[Split]:
    """Validate user-supplied (train, test) pairs. Raise if a pair shares a row or a group."""
    hint = "Pass a fold count, a list of (train, test) pairs of row indices, or a splitter."
    if not isinstance(folds, Iterable) or not (pairs := list(folds)):
        raise ValueError(f"folds is {folds!r}. {hint}")
    splits = []
    for fold_index, pair in enumerate(pairs):
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"folds[{fold_index}] is not a pair. {hint}")
        split = Split(
            *(read_row_indices(rows, f"folds[{fold_index}]", examples.weight) for rows in pair)
        )
        if (overlap := split.test[np.isin(split.test, split.train)]).size:
            raise ValueError(
                f"folds[{fold_index}] has row {overlap[0]} in both train and test. Remove it from "
                "one of them."
            )
        groups = examples.groups
        if (
            groups is not None
            and (is_leaked := np.isin(groups[split.test], groups[split.train])).any()
        ):
            raise ValueError(
                f"folds[{fold_index}] has row {split.test[is_leaked][0]} in test, but its train "
                "indices contain other rows of the same group. Assign each group entirely to train "
                "or to test, or pass an integer as folds."
            )
        splits.append(split)
    return splits


def read_row_indices(selection: Any, parameter_name: str, weight: AnyArray) -> np.ndarray:
    """Convert row indices or a boolean mask to the indices of the rows with positive weight."""
    rows, n_rows = np.asarray(selection), len(weight)
    if rows.dtype == bool and rows.shape == (n_rows,):
        rows = np.flatnonzero(rows)
    is_valid = rows.ndim == 1 and rows.dtype.kind in "iu" and ((rows >= 0) & (rows < n_rows)).all()
    if not is_valid or not weight[rows].any():
        raise ValueError(
            f"{parameter_name} must contain row indices from 0 to {n_rows - 1} in both train and "
            "test, and at least one row of each must have a positive weight."
        )
    return rows[weight[rows] > 0]
