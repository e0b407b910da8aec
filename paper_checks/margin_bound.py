"""Test the margin bound on the probability that the ensemble does not predict the Bayes class.

The paper's bound holds for two classes and is false for three, both for synthetic members and for
a fitted PAV-GNB. The corrected bound holds in all cases. Bounds and error rates are estimated from
disjoint sets of fits, each on a new training set. Each verdict reports the worst query row.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from common.claims import Claim, Expectation, report_verdicts
from common.command import make_parser, show_progress
from common.estimates import Estimate, estimate_proportion
from common.figures import open_figure
from common.refits import (
    QUERY_SEED,
    score_refits,
)
from common.tables import print_table
from scipy.special import softmax

import jaxnb
from jaxnb import theory

N_ROWS, N_QUERIES, N_MEMBERS = 2000, 1024, 100
N_BOUND_FITS, N_ERROR_FITS = 100, 400

# The paper's simulated class means are collinear, so naive Bayes recovers the Bayes boundaries.
# MEANS is not collinear, so correlation biases naive Bayes: the posterior can be accurate for only
# some classes.
MEANS = np.array([[0.0, 0, 0, 0], [1, 1, 0.5, 0.5], [0.5, 0, -1, -1]])
COVARIANCE = 0.5 + 0.5 * np.eye(4)


class Case(NamedTuple):
    name: str
    true_posterior: np.ndarray  # [rows, classes]
    pooled: np.ndarray  # [fits, rows, classes]
    bounds: theory.Bounds

    def estimate_error_rates(self) -> list[Estimate]:
        is_error = self.pooled.argmax(-1) != self.true_posterior.argmax(-1)
        return [estimate_proportion(count, len(is_error)) for count in is_error.sum(0)]


def make_counterexample() -> Case:
    true_posterior = np.array([[0.4, 0.3, 0.3]])
    members = np.tile([0.4, 0.6, 0], (N_ERROR_FITS, 2, 1, 1))
    bounds = theory.estimate_bounds(members, true_posterior, N_MEMBERS)
    return Case("Counterexample", true_posterior, members.mean(1), bounds)


def make_fitted_case(n_classes: int) -> Case:
    means = MEANS[:n_classes]

    def sample_dataset(seed: int, n_rows: int = N_ROWS) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        y = rng.integers(n_classes, size=n_rows)
        return means[y] + rng.multivariate_normal(0 * means[0], COVARIANCE, n_rows), y

    queries, _ = sample_dataset(QUERY_SEED, N_QUERIES)
    coefficients = np.linalg.solve(COVARIANCE, means.T)
    true_posterior = softmax(queries @ coefficients - 0.5 * np.diag(means @ coefficients), axis=1)
    cfg = jaxnb.pav_gnb(n_members=N_MEMBERS)
    members = score_refits(sample_dataset, cfg, queries, range(N_BOUND_FITS))
    seeds = show_progress(range(N_BOUND_FITS, N_BOUND_FITS + N_ERROR_FITS), "Fits")
    pooled = score_refits(sample_dataset, cfg, queries, seeds, jaxnb.posterior)
    bounds = theory.estimate_bounds(members, true_posterior, N_MEMBERS)
    return Case(f"Fitted, {n_classes} classes", true_posterior, pooled, bounds)


def evaluate_bound(case: Case, bound_name: str) -> tuple[Claim, list[object]]:
    """Return the claim for the row that exceeds the bound most, and a row of the summary table."""
    bound, rates = getattr(case.bounds, bound_name), case.estimate_error_rates()
    excess = np.array([rate.value - rate.compute_tolerance(len(rates)) for rate in rates]) - bound
    row = int(np.where(bound < 1, excess, -np.inf).argmax())  # A bound of 1 is vacuous.
    is_false = bound_name == "paper" and case.true_posterior.shape[1] > 2
    expect = Expectation.FALSE if is_false else Expectation.TRUE
    text = f"{case.name}: error rate within the {bound_name} bound"
    claim = Claim(text, bound[row], rates[row], expect, at_most=True, n_comparisons=len(rates))
    row_counts = len(bound), (bound < 1).sum(), (excess > 0).sum()
    posteriors = case.true_posterior[row].round(2), case.pooled[:, row].mean(0, float).round(2)
    return claim, [case.name, bound_name, *row_counts, *posteriors]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__).parse_args(argv)
    cases = [make_fitted_case(2), make_fitted_case(3), make_counterexample()]
    evaluations = [
        evaluate_bound(case, bound_name) for case in cases for bound_name in theory.Bounds._fields
    ]
    claims, evidence = zip(*evaluations, strict=True)
    header = ["Case", "Bound", "Rows", "Bound < 1", "Violated", "Worst row: truth", "Its ensemble"]
    print_table("Rows at which each bound is non-vacuous, and is violated", header, evidence)

    with open_figure(arguments.output, "margin_bound", 2) as axes:
        for ax, case in zip(axes, cases[:2], strict=True):
            rates = [rate.value for rate in case.estimate_error_rates()]
            ax.fill([0, 0, 1], [0, 1, 1], color="0.93", label="bound violated")
            bounds = case.bounds._asdict()
            for (bound_name, bound), marker in zip(bounds.items(), "o.", strict=True):
                ax.plot(bound, rates, marker, markersize=4, label=bound_name)
            ax.set(title=case.name, xlabel="bound", ylabel="measured error rate")
    return report_verdicts(claims)


if __name__ == "__main__":
    sys.exit(main())
