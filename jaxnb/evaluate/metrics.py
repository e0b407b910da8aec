"""Metrics of a posterior or of a predicted mean against the true target, in NumPy."""

from typing import NamedTuple

import numpy as np

from jaxnb.backend.arrays import AnyArray

# Caps the log loss of a row at 34.5, since voting can give the true class probability 0.
MIN_PROBABILITY = 1e-15
MIN_COVERED_FRACTION = 0.9


class Metrics(NamedTuple):
    accuracy: float
    f1_weighted: float
    log_loss: float
    brier: float


def compute_metrics(posterior: AnyArray, y: AnyArray, weight: AnyArray) -> Metrics:
    """Weighted metrics of `posterior` for the class codes `y`.

    Rows with a NaN posterior are excluded, and the other rows of their class are reweighted to the
    full class weight: with a balanced bootstrap, rows of a small class are out of bag far less
    often than those of a large one. All metrics are NaN unless the classes with a scored row have
    more than `MIN_COVERED_FRACTION` of the total weight.
    """
    posterior, weight = np.asarray(posterior), np.asarray(weight)
    is_scored = ~np.isnan(posterior[:, 0]) & (weight > 0)
    class_weight = np.bincount(y, weight)
    if class_weight[np.unique(y[is_scored])].sum() <= MIN_COVERED_FRACTION * class_weight.sum():
        return Metrics(np.nan, np.nan, np.nan, np.nan)
    posterior, y, weight = posterior[is_scored].astype(float), y[is_scored], weight[is_scored]
    weight = weight * class_weight[y] / np.bincount(y, weight)[y]
    weight = weight / weight.sum(dtype=float)
    predicted, n_classes = posterior.argmax(1), posterior.shape[1]
    support = np.bincount(y, weight, n_classes)
    true_positives = np.bincount(y, weight * (predicted == y), n_classes)
    f1 = (
        2 * true_positives / np.maximum(support + np.bincount(predicted, weight, n_classes), 1e-300)
    )
    true_class_probability = posterior[np.arange(len(y)), y]
    return Metrics(
        accuracy=true_positives.sum() / support.sum(),
        f1_weighted=support @ f1,
        log_loss=-weight @ np.log(np.maximum(true_class_probability, MIN_PROBABILITY)),
        brier=weight @ ((posterior**2).sum(1) - 2 * true_class_probability + 1),
    )


class RegressionMetrics(NamedTuple):
    rmse: float
    mae: float
    r2: float
    deviance: float


def compute_regression_metrics(
    loss: str, prediction: AnyArray, y: AnyArray, weight: AnyArray
) -> RegressionMetrics:
    """Weighted metrics of the predicted means. R² is NaN if `y` is constant."""
    weight = np.asarray(weight, float) / weight.sum(dtype=float)
    squared_error = weight @ (y - prediction) ** 2
    variance = weight @ (y - weight @ y) ** 2
    return RegressionMetrics(
        rmse=np.sqrt(squared_error),
        mae=weight @ np.abs(y - prediction),
        r2=1 - squared_error / variance if np.ptp(y) else np.nan,
        deviance=weight @ compute_deviances(loss, prediction, y),
    )


def compute_deviances(loss: str, prediction: AnyArray, y: AnyArray) -> AnyArray:
    """Each row's unit deviance: twice the loss of `prediction` minus twice that of `y` itself."""
    if loss == "squared_error":
        return (y - prediction) ** 2
    ratio = y / prediction
    log_ratio = np.log(np.where(y > 0, ratio, 1))
    return 2 * (y * log_ratio - y + prediction if loss == "poisson" else ratio - 1 - log_ratio)


def compute_log_odds(log_posterior: AnyArray) -> np.ndarray:
    """Compute log(p / (1 - p)) per class in float64, without saturating where p rounds to 1."""
    log_p = np.asarray(log_posterior, float)
    log_p = log_p - log_p.max(1, keepdims=True)
    odds = np.exp(log_p)
    total = odds.sum(1, keepdims=True)
    # For a class with p > 0.5, 1 - p suffers from cancellation, so the other classes are summed.
    is_majority = 2 * odds > total
    log_other_classes = np.logaddexp.reduce(
        np.where(is_majority, -np.inf, log_p), axis=1, keepdims=True
    )
    return log_p - np.where(
        is_majority, log_other_classes, np.log(np.where(is_majority, 1, total - odds))
    )


def compute_ranking_scores(posterior: AnyArray, log_posterior: AnyArray) -> np.ndarray:
    """Scores that rank rows by `posterior`, and by log odds where `posterior` is 0 or 1."""
    posterior = np.asarray(posterior, float)
    # Round the log odds, so that floating-point error does not break ties such as equal votes.
    log_odds = compute_log_odds(log_posterior).round(2)
    return posterior + np.where((posterior <= 0) | (posterior >= 1), log_odds, 0)


def compute_auc(scores: AnyArray, y: AnyArray, weight: AnyArray) -> float:
    """The one-vs-rest area under the ROC curve, averaged over the classes in `y`.

    `scores` is [rows, classes], and a tie counts as 0.5. The result is NaN if `y` has one class.
    """
    classes, areas = np.unique(y[weight > 0]), []
    if len(classes) < 2:
        return np.nan
    for k in classes:
        _, rank = np.unique(scores[:, k], return_inverse=True)
        positives, negatives = (np.bincount(rank, weight * mask) for mask in (y == k, y != k))
        areas.append(
            positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum())
        )
    return float(np.mean(areas))
