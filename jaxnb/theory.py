"""The variance formula and error bounds of posterior averaging (Srisuradetchai, 2025).

T is the number of members, σ² the variance of one member's posterior of a class at a point, and
ρ the correlation of two members. Arguments broadcast. Results are NumPy float64, or JAX arrays
where an argument is traced.
"""

from typing import NamedTuple

import numpy as np

from jaxnb.backend.arrays import AnyArray, divide_safely, get_namespace, is_traced
from jaxnb.backend.progress import show_progress

# Ridge penalty, relative to the mean Brier score, that gives identical members equal weights.
TIE_BREAK_RIDGE = 1e-10


class Moments(NamedTuple):
    """σ² and ρ, in the order that `ensemble_variance` takes them.

    Attributes:
        variance: σ², the variance of one member's posterior.
        correlation: ρ, the correlation of two members.
    """

    variance: AnyArray
    correlation: AnyArray


class Bounds(NamedTuple):
    """The values of `paper_margin_bound` and `margin_bound` for each row.

    Attributes:
        paper: [rows]. The paper's bound, which holds only for two classes.
        corrected: [rows]. The bound for any number of classes.
    """

    paper: AnyArray
    corrected: AnyArray


def ensemble_variance(
    variance: AnyArray, correlation: AnyArray, n_members: AnyArray | int
) -> AnyArray:
    r"""The variance of the mean of T members, :math:`σ^2 (1 + ρ (T - 1)) / T`.

    For fixed training data, ρ is 0. Over independent training sets, the variance tends to ρσ².

    Args:
        variance: σ², the variance of one member.
        correlation: ρ, the correlation of two members.
        n_members: T, the number of members.

    Returns:
        The variance, in the arguments' broadcast shape.

    Examples:
        >>> print(ensemble_variance(0.04, correlation=0.25, n_members=[1, 3, 300]).round(4))
        [0.04   0.02   0.0101]
    """
    variance, correlation, n_members = to_float_arrays(variance, correlation, n_members)
    check_range("variance", variance, 0, np.inf)
    check_range("correlation", correlation, -1, 1)
    check_range("n_members", n_members, 1, np.inf)
    # An estimate of ρ can be below -1/(T - 1), the minimum possible for T members.
    return variance * (correlation + (1 - correlation) / n_members).clip(0)


def member_moments(posteriors: AnyArray) -> Moments:
    r"""Estimate σ² and ρ from `member_posteriors` of independent fits: [fits, members, ...].

    The variance W within fits estimates :math:`σ^2 (1 - ρ)`, and the variance of the fits' means
    minus W/T estimates :math:`ρ σ^2`. Both are unbiased, so the estimate of ρ can be negative.

    Args:
        posteriors: At least two fits of at least two members.

    Returns:
        `Moments(variance, correlation)`, each without the first two axes.

    Examples:
        >>> variance, correlation = member_moments([[0.1, 0.3], [0.5, 0.7]])
        >>> print(f"{variance:.2f} {correlation:.2f}")
        0.09 0.78
    """
    (posteriors,) = to_float_arrays(posteriors)
    if posteriors.ndim < 2 or min(posteriors.shape[:2]) < 2:
        raise ValueError(
            f"posteriors has shape {posteriors.shape}. Pass [fits, members, ...] with at least "
            "two of each: the members' correlation cannot be estimated from one fit."
        )
    within = posteriors.var(1, ddof=1).mean(0)
    covariance = posteriors.mean(1).var(0, ddof=1) - within / posteriors.shape[1]
    variance = within + covariance
    xp = get_namespace(posteriors)
    return Moments(variance, xp.clip(divide_safely(covariance, variance, fill_value=0), -1, 1))


def members_needed(variance: AnyArray, standard_error: AnyArray) -> AnyArray:
    r"""The minimum number of members for a Monte Carlo error ε: :math:`\lceil σ^2/ε^2 \rceil`.

    σ² is the members' variance within one fit. Under mean pooling, it is the square of the `spread`
    that `uncertainty` returns.

    Args:
        variance: σ², the variance of one member.
        standard_error: ε, the target standard error of the mean.

    Returns:
        Integers of at least 1, in the arguments' broadcast shape.

    Examples:
        >>> print(members_needed(variance=0.04, standard_error=0.01))
        400
    """
    variance, standard_error = to_float_arrays(variance, standard_error)
    check_range("variance", variance, 0, 1)
    check_range("standard_error", standard_error, 1e-9, np.inf)
    xp = get_namespace(variance, standard_error)
    ratio = variance / standard_error**2
    # Prevent rounding error from increasing the ceiling by 1.
    ratio = ratio * (1 - 4 * xp.finfo(ratio.dtype).eps)
    return xp.maximum(xp.ceil(ratio), 1).astype(int)


def paper_margin_bound(margin: AnyArray, bias: AnyArray, variance: AnyArray) -> AnyArray:
    r"""The paper's bound on the probability that the prediction is not the Bayes class Y.

    The bound is :math:`v / \max(γ/2 - |b|, 0)^2`, clipped to 1. It holds for two classes and is
    **false for more**: use `margin_bound`.

    Args:
        margin: γ, the true posterior of Y minus the largest posterior of another class.
        bias: b, a member's expected posterior of Y minus the true posterior.
        variance: v, the variance of the ensemble's posterior of Y, from `ensemble_variance`.

    Returns:
        The bound, in the arguments' broadcast shape.

    Examples:
        >>> print(f"{paper_margin_bound(margin=0.6, bias=-0.1, variance=0.01):.2f}")
        0.25
    """
    margin, bias, variance = to_float_arrays(margin, bias, variance)
    check_range("margin", margin, 0, 1)
    check_range("variance", variance, 0, np.inf)
    xp = get_namespace(margin, bias, variance)
    slack = xp.maximum(margin / 2 - xp.abs(bias), 0)
    return xp.minimum(divide_safely(variance, slack**2, fill_value=1), 1)


def margin_bound(lead: AnyArray, variance: AnyArray) -> AnyArray:
    r"""A bound on the probability that the prediction is not class Y, for any number of classes.

    The bound is :math:`\sum_k v_k / (v_k + m_k^2)`, clipped to 1. A term is 1 if :math:`m_k \le 0`.

    Args:
        lead: [..., classes - 1]: m, the mean of the ensemble's P(Y) - P(k) for each other class k.
        variance: [..., classes - 1]: v, the variance of that difference.

    Returns:
        The bound, reduced over the last axis.

    Examples:
        >>> print(f"{margin_bound(lead=[0.3, 0.7], variance=[0.01, 0.01]):.2f}")
        0.12
    """
    lead, variance = to_float_arrays(lead, variance)
    check_range("variance", variance, 0, np.inf)
    xp = get_namespace(lead, variance)
    terms = xp.where(lead <= 0, 1, divide_safely(variance, variance + lead**2, fill_value=0))
    return xp.minimum(xp.atleast_1d(terms).sum(-1), 1)


@show_progress
def estimate_bounds(posteriors: AnyArray, truth: AnyArray, n_members: int) -> Bounds:
    """Compute both bounds for `n_members` members, with moments estimated from independent fits.

    Args:
        posteriors: [fits, members, rows, classes].
        truth: The true posterior, [rows, classes].
        n_members: The size of the ensemble to bound, which may differ from that of the fits.

    Returns:
        `Bounds(paper, corrected)`, each [rows].

    Examples:
        Members that all predict (0.4, 0.6, 0) never select the Bayes class 0, but the paper's
        bound on that error is 0.

        >>> posteriors = np.tile([0.4, 0.6, 0.0], (2, 2, 1, 1))
        >>> estimate_bounds(posteriors, truth=[[0.4, 0.3, 0.3]], n_members=100)
        Bounds(paper=array([0.]), corrected=array([1.]))
    """
    posteriors, truth = to_float_arrays(posteriors, truth)
    check_posteriors_and_truth(posteriors, truth, "fits", "members")
    xp = get_namespace(posteriors, truth)
    ranking = xp.argsort(-truth, axis=-1, stable=True)
    truth = xp.take_along_axis(truth, ranking, axis=-1)
    ranked = xp.take_along_axis(posteriors, ranking[None, None], axis=-1)
    bayes_class_posterior, leads = ranked[..., 0], ranked[..., :1] - ranked[..., 1:]

    def estimate_ensemble_variance(terms: AnyArray) -> AnyArray:
        variance, correlation = member_moments(terms)
        # Members are independent given the data, so a negative estimate is noise.
        return ensemble_variance(variance, xp.maximum(correlation, 0), n_members)

    margin, bias = truth[:, 0] - truth[:, 1], bayes_class_posterior.mean((0, 1)) - truth[:, 0]
    return Bounds(
        paper_margin_bound(margin, bias, estimate_ensemble_variance(bayes_class_posterior)),
        margin_bound(leads.mean((0, 1)), estimate_ensemble_variance(leads)),
    )


@show_progress
def brier_weights(posteriors: AnyArray, truth: AnyArray) -> np.ndarray:
    r"""The convex weights w that minimize :math:`\sum_{rows} \|\sum_t w_t P_t - truth\|^2`.

    In expectation over fits they are equal, since members are exchangeable. This runs on the
    host, so it cannot be traced.

    Args:
        posteriors: [members, rows, classes]. Concatenate several fits along the row axis.
        truth: [rows, classes]: the true posterior, or one-hot labels.

    Returns:
        [members]: non-negative weights that sum to 1.

    Examples:
        >>> print(brier_weights([[[0.9, 0.1]], [[0.5, 0.5]]], truth=[[0.8, 0.2]]).round(2))
        [0.75 0.25]
    """
    from scipy.optimize import nnls  # Deferred, because the import is slow.

    if is_traced(posteriors, truth):
        raise TypeError("posteriors or truth is traced. Call brier_weights outside jit and vmap.")
    posteriors, truth = to_float_arrays(posteriors, truth)
    check_posteriors_and_truth(posteriors, truth, "members")
    n_members = len(posteriors)
    errors = (posteriors - truth).reshape(n_members, -1)
    gram_matrix = errors @ errors.T
    gram_matrix = divide_safely(gram_matrix, gram_matrix.diagonal().mean(), fill_value=0)
    cholesky_factor = np.linalg.cholesky(gram_matrix + TIE_BREAK_RIDGE * np.eye(n_members)).T
    # The score is homogeneous in w, so a penalty on sum(w) - 1 changes only the optimum's scale.
    weights, _ = nnls(np.vstack([cholesky_factor, np.ones(n_members)]), np.eye(n_members + 1)[-1])
    return weights / weights.sum()


def to_float_arrays(*values: AnyArray | float) -> list[AnyArray]:
    xp = get_namespace(values)
    return [xp.asarray(value, dtype=float) for value in values]


def check_range(argument: str, values: AnyArray, low: float, high: float) -> None:
    if not is_traced(values) and (is_out_of_range := ~((values >= low) & (values <= high))).any():
        invalid_value = values[is_out_of_range][0]
        expected_range = f"of at least {low:g}" if high == np.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{argument} contains {invalid_value:g}. Pass numbers {expected_range}.")


def check_posteriors_and_truth(posteriors: AnyArray, truth: AnyArray, *leading_axes: str) -> None:
    if (
        truth.ndim != 2
        or truth.shape[1] < 2
        or posteriors.shape[len(leading_axes) :] != truth.shape
    ):
        raise ValueError(
            f"posteriors has shape {posteriors.shape} and truth {truth.shape}. Pass "
            f"[{', '.join(leading_axes)}, rows, classes] and [rows, classes], "
            "with two or more classes."
        )
    check_range("posteriors", posteriors, 0, 1)
    check_range("truth", truth, 0, 1)
