"""Test the paper's claim that the posterior converges to the true posterior as n grows.

It converges if each member has all columns (f = 1) and the columns are conditionally independent
given the class. Otherwise it converges to a different posterior. The error is the mean |P - p*|
over test rows and classes. Its limit is extrapolated linearly in 1/√n from the two largest n.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from common.claims import Claim, Expectation, report_verdicts
from common.command import make_parser, show_progress
from common.estimates import (
    estimate_mean,
    estimate_with_jackknife,
    extrapolate_to_zero,
    fit_log_slope,
)
from common.figures import open_figure, plot_estimates
from common.refits import (
    make_simulation_sampler,
    simulate_queries,
)
from common.tables import print_table

import jaxnb

ROW_COUNTS = np.array([100, 1000, 10_000, 100_000])
N_QUERIES, N_COLUMNS, N_REPEATS = 1024, 8, 12
MEAN_SEPARATION = 0.5  # The separation is small enough that every column affects the posterior.


class Case(NamedTuple):
    feature_fraction: float
    correlation: float = 0.0

    def __str__(self) -> str:
        return (
            f"f = {self.feature_fraction:g}, {'correlated' if self.correlation else 'independent'}"
        )


CASES = [Case(1), Case(0.5), Case(0.25), Case(1, correlation=0.5)]


def measure_errors(case: Case) -> np.ndarray:
    """Return the mean absolute error of the posterior, with shape [repeats, row counts]."""
    population = {"n_columns": N_COLUMNS, "overlap": (MEAN_SEPARATION, case.correlation)}
    queries, _, true_posterior = simulate_queries(N_QUERIES, **population)
    sample = make_simulation_sampler(int(ROW_COUNTS[-1]), **population)
    cfg = jaxnb.pav_gnb(feature_fraction=case.feature_fraction)
    errors = np.empty((N_REPEATS, len(ROW_COUNTS)))
    for seed in show_progress(range(N_REPEATS), str(case)):
        X, y = sample(seed)
        for index, n_rows in enumerate(ROW_COUNTS):
            # Selecting rows by weight lets all row counts share one compiled executable.
            is_used = np.arange(len(y)) < n_rows
            params = jaxnb.fit(jax.random.key(seed), X, y, cfg, sample_weight=is_used)
            posterior = np.asarray(jaxnb.posterior(params, queries))
            errors[seed, index] = np.abs(posterior - true_posterior).mean()
    return errors


def make_claims(case: Case, errors: np.ndarray) -> list[Claim]:
    limit = estimate_with_jackknife(partial(extrapolate_to_zero, ROW_COUNTS**-0.5), errors)
    if case != Case(1):
        return [Claim(f"{case}: limit of the error", 0, limit, Expectation.FALSE)]
    slope = estimate_with_jackknife(partial(fit_log_slope, ROW_COUNTS), errors)
    return [
        Claim(f"{case}: limit of the error", 0, limit),
        Claim(f"{case}: it falls as 1/√n (log slope)", -0.5, slope),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__).parse_args(argv)
    results = {case: measure_errors(case) for case in CASES}
    curves = {
        str(case): [estimate_mean(size) for size in errors.T] for case, errors in results.items()
    }
    header = ["Columns", *(f"n = {size:,}" for size in ROW_COUNTS)]
    print_table("Mean |P - p*|", header, ([name, *curve] for name, curve in curves.items()))

    with open_figure(arguments.output, "consistency", panel_size=(5, 3.6)) as (ax,):
        for name, curve in curves.items():
            plot_estimates(ax, ROW_COUNTS, curve, fmt="o-", label=name)
        ax.set(xscale="log", yscale="log", xlabel="training rows n", ylabel="mean |P - p*|")
    return report_verdicts([claim for result in results.items() for claim in make_claims(*result)])


if __name__ == "__main__":
    sys.exit(main())
