"""Estimates with standard errors, and the tolerances derived from them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 2 * stats.norm.sf(3)  # The two-sided normal tail at three standard errors.


class Estimate(NamedTuple):
    value: float
    error: float
    degrees_of_freedom: float = np.inf  # The degrees of freedom of the standard error estimate.

    def compute_tolerance(self, n_comparisons: int = 1) -> float:
        """Return three standard errors, adjusted by Student's t and the Bonferroni correction."""
        return self.error * stats.t.isf(
            SIGNIFICANCE_LEVEL / (2 * n_comparisons), self.degrees_of_freedom
        )

    def __str__(self) -> str:
        decimals = 3 if not self.error > 0 else int(np.clip(1 - np.log10(self.error), 3, 7))
        return f"{self.value:.{decimals}f} ± {self.error:.{decimals}f}"


def estimate_mean(replicates: np.ndarray) -> Estimate:
    return Estimate(float(np.mean(replicates)), stats.sem(replicates), len(replicates) - 1)


def estimate_single_run(replicates: np.ndarray) -> Estimate:
    """Return the mean with the prediction error of one new replicate, for single-run results."""
    mean = estimate_mean(replicates)
    return mean._replace(error=mean.error * np.sqrt(len(replicates) + 1))


def estimate_proportion(count: int, n_trials: int) -> Estimate:
    """Estimate a proportion. Two pseudo-counts per outcome keep the error positive at 0 and 1."""
    smoothed = (count + 2) / (n_trials + 4)
    return Estimate(count / n_trials, np.sqrt(smoothed * (1 - smoothed) / n_trials))


def estimate_with_jackknife(
    statistic: Callable[[np.ndarray], float], replicates: np.ndarray
) -> Estimate:
    """Estimate `statistic` of the mean of `replicates` (axis 0), with its jackknife error.

    `statistic` must be smooth, and the replicates independent.
    """
    count, total = len(replicates), replicates.sum(0)
    leave_one_out = [statistic((total - replicate) / (count - 1)) for replicate in replicates]
    error = np.sqrt((count - 1) * np.var(leave_one_out))
    return Estimate(float(statistic(total / count)), error, count - 1)


def fit_log_slope(x: np.ndarray, y: np.ndarray) -> float:
    return np.polyfit(np.log(x), np.log(y), 1)[0]


def extrapolate_to_zero(x: np.ndarray, y: np.ndarray) -> float:
    """Return the intercept of the line through the last two points."""
    return np.polyfit(x[-2:], y[-2:], 1)[1]
