"""Held-out accuracy and weighted F1, for jaxnb and its peers on the same splits."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import f1_score

import jaxnb


class Scores(NamedTuple):
    """Test metrics, with one value per split."""

    accuracy: np.ndarray
    f1_weighted: np.ndarray


def make_test_masks(splitter: Any, y: np.ndarray) -> np.ndarray:
    """Return the test rows of a scikit-learn splitter as boolean masks [splits, rows]."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        return np.array([np.isin(np.arange(len(y)), test) for _, test in splitter.split(y, y)])


def score_splits(
    model: Any, X: np.ndarray, y: np.ndarray, test_masks: np.ndarray, output_directory: Path
) -> Scores:
    """Score a jaxnb config or a scikit-learn estimator on each split.

    An estimator's scores are cached in `output_directory`, keyed by its parameters, version, data
    and splits. jaxnb is under test, so its scores are never cached.
    """
    if isinstance(model, jaxnb.Config):
        folds = [(~is_test, is_test) for is_test in test_masks]
        result = jaxnb.cross_validate(jax.random.key(0), X, y, model, folds)
        return Scores(result.accuracy, result.f1_weighted)
    cached = joblib.Memory(output_directory / "cache", verbose=0).cache(score_estimator)
    return Scores(*cached(model, X, y, test_masks))


def score_estimator(model: Any, X: np.ndarray, y: np.ndarray, test_masks: np.ndarray) -> np.ndarray:
    scores = []
    for is_test in test_masks:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            predicted = clone(model).fit(X[~is_test], y[~is_test]).predict(X[is_test])
        f1 = f1_score(y[is_test], predicted, average="weighted", zero_division=0)
        scores.append((np.mean(predicted == y[is_test]), f1))
    return np.transpose(scores)
