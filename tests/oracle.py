"""Reference implementation of bagged naive Bayes in float64. It shares no code with jaxnb."""

import numpy as np
from scipy.special import log_softmax, softmax
from scipy.stats import norm, poisson


def compute_moments(x, draws, weight, ddof):
    """Weighted mean and variance of the non-missing values of `x` that have a positive draw."""
    is_observed = (draws > 0) & ~np.isnan(x)
    x, n, w = x[is_observed], draws[is_observed].sum(), (draws * weight)[is_observed]
    if len(x) == 0:
        return np.nan, np.nan
    if x.min() == x.max():
        return x[0], 0.0
    mean = np.average(x, weights=w)
    return mean, np.average((x - mean) ** 2, weights=w) * n / (n - ddof)


def compute_variance_floor(x, y, weight, ddof):
    """The variance that replaces a variance of zero, or None for a constant column."""
    values = np.unique(x[~np.isnan(x)])
    if len(values) < 2:
        return None
    trimmed_range = values[-2] - values[1] if len(values) >= 4 else np.diff(values).min()
    variances = [compute_moments(x, 1.0 * (y == k), weight, ddof)[1] for k in np.unique(y)]
    return min([0.01 * trimmed_range**2] + [0.5 * v for v in variances if v > 0])


def compute_gaussian_log_density(x, y, draws, weight, query, ddof, variance_floor):
    """One column's log density [rows, classes] for one member."""
    estimates = np.array(
        [compute_moments(x, draws * (y == k), weight, ddof) for k in range(y.max() + 1)]
    )
    is_unobserved = np.isnan(estimates[:, 0])
    if variance_floor is None or (~is_unobserved).sum() < 2:
        return 0.0
    estimates[is_unobserved] = compute_moments(x, draws, weight, ddof)
    mean, variance = estimates.T
    density = norm.logpdf(
        query[:, None], mean, np.sqrt(np.where(variance > 0, variance, variance_floor))
    )
    return np.where(np.isnan(query)[:, None], 0.0, density)


def compute_discrete_log_density(kind, x, y, w, query, alpha):
    """One column's log probability [rows, classes], for the bag's row weights w."""
    is_observed = ~np.isnan(x)
    x, y, w = x[is_observed], y[is_observed], w[is_observed]
    if kind == "bernoulli":
        x, query = np.sign(x), np.sign(query)
    levels = [0, 1] if kind == "bernoulli" else np.unique(x)
    log_density = np.zeros((len(query), y.max() + 1))
    for k in range(y.max() + 1):
        total = w[y == k].sum()
        if kind == "poisson":
            rate = ((w * x)[y == k].sum() + alpha) / (total + alpha)
            log_density[:, k] = np.nan_to_num(poisson.logpmf(query, rate))
            continue
        for level in levels:
            probability = (w[(y == k) & (x == level)].sum() + alpha) / (total + alpha * len(levels))
            log_density[query == level, k] = np.log(probability)
    return log_density


def compute_multinomial_log_density(X, y, w, query, alpha):
    counts = np.array([w[y == k] @ np.nan_to_num(X[y == k]) for k in range(y.max() + 1)]) + alpha
    return np.nan_to_num(query) @ np.log(counts / counts.sum(1, keepdims=True)).T


def compute_member_scores(
    X, y, draws, columns, query, ddof, weight=None, prior=None, kinds=None, alpha=1
):
    """Log scores [members, rows, classes], for labels 0..K-1."""
    weight = np.ones(len(y)) if weight is None else weight / weight.mean()
    kinds = np.array(kinds or ["gaussian"] * X.shape[1])
    variance_floors = [compute_variance_floor(x, y, weight, ddof) for x in X.T]
    scores = []
    for draw_counts, column_mask in zip(draws, columns, strict=True):
        class_weights = np.bincount(y, draw_counts * weight)
        with np.errstate(divide="ignore"):
            score = np.log(class_weights if prior is None else prior * (class_weights > 0))
        score = np.tile(score, (len(query), 1))
        for j in np.flatnonzero(column_mask & (kinds == "gaussian")):
            score += compute_gaussian_log_density(
                X[:, j], y, draw_counts, weight, query[:, j], ddof, variance_floors[j]
            )
        for j in np.flatnonzero(column_mask & np.isin(kinds, ["nominal", "bernoulli", "poisson"])):
            score += compute_discrete_log_density(
                kinds[j], X[:, j], y, draw_counts * weight, query[:, j], alpha
            )
        is_token_count = column_mask & (kinds == "multinomial")
        score += compute_multinomial_log_density(
            X[:, is_token_count], y, draw_counts * weight, query[:, is_token_count], alpha
        )
        scores.append(score)
    return np.array(scores)


def pool(scores, pooling):
    if pooling == "mean":
        return softmax(scores, axis=2).mean(0)
    if pooling == "vote":
        return np.eye(scores.shape[2])[scores.argmax(2)].mean(0)
    return softmax(log_softmax(scores, axis=2).mean(0), axis=1)
