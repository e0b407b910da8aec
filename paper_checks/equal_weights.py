"""Test that equal weights minimize the expected Brier score of exchangeable members.

The expectation is over fits. Conditional on one fit's column subsets, its members are no longer
exchangeable, and weights tuned to that fit score better. This is the check's positive control.
Weights are always evaluated on different fits, or different rows, from those used to tune them.
"""

import sys
from collections.abc import Sequence

import numpy as np
from common.claims import Claim, Expectation, report_verdicts, select_worst_claim
from common.command import make_parser, show_progress
from common.estimates import Estimate, estimate_mean
from common.figures import PUBLISHED_STYLE, open_figure, plot_estimates
from common.refits import (
    make_simulation_sampler,
    score_refits,
    simulate_queries,
)

import jaxnb
from jaxnb import theory

N_ROWS, N_QUERIES, N_COLUMNS, N_MEMBERS = 120, 256, 8, 8
N_GROUPS, N_FITS = 20, 30  # Each group tunes on N_FITS fits and evaluates on N_FITS others.


def compute_brier_gain(
    weights: np.ndarray, members: np.ndarray, true_posterior: np.ndarray
) -> float:
    """Return the expected Brier score of equal weights minus that of `weights`.

    `members` has shape [members, rows, classes]. Label noise adds the same constant to both scores,
    so `true_posterior` can replace the labels.
    """
    equal, weighted = members.mean(0), np.tensordot(weights, members, 1)
    return ((equal - true_posterior) ** 2 - (weighted - true_posterior) ** 2).sum(-1).mean()


def concatenate_fits(fits: np.ndarray, true_posterior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(list(fits), axis=1), np.tile(true_posterior, (len(fits), 1))


def compute_within_fit_gain(members: np.ndarray, true_posterior: np.ndarray) -> float:
    weights = theory.brier_weights(members[:, ::2], true_posterior[::2])
    return compute_brier_gain(weights, members[:, 1::2], true_posterior[1::2])


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__).parse_args(argv)
    sample, cfg = (
        make_simulation_sampler(N_ROWS, n_columns=N_COLUMNS),
        jaxnb.pav_gnb(n_members=N_MEMBERS),
    )
    queries, _, true_posterior = simulate_queries(N_QUERIES, n_columns=N_COLUMNS)
    rng = np.random.default_rng(0)

    optimal_weights, gains = [], []
    for seeds in show_progress(np.arange(N_GROUPS * 2 * N_FITS).reshape(N_GROUPS, -1), "Fits"):
        fits = score_refits(sample, cfg, queries, seeds)
        tuning, scoring = (concatenate_fits(half, true_posterior) for half in np.split(fits, 2))
        optimal_weights.append(theory.brier_weights(*tuning))
        candidates = optimal_weights[-1], rng.dirichlet(np.ones(N_MEMBERS))
        within_fit_gain = np.mean(
            [compute_within_fit_gain(members, true_posterior) for members in fits]
        )
        gains.append(
            [*(compute_brier_gain(weights, *scoring) for weights in candidates), within_fit_gain]
        )

    # The standard error is pooled, as exchangeability implies. Weights are bounded below by 0, so
    # the sample variance of a small weight would be too low.
    error = np.sqrt(np.var(optimal_weights, axis=0, ddof=1).mean() / N_GROUPS)
    degrees_of_freedom = (N_MEMBERS - 1) * (N_GROUPS - 1)
    weights = [
        Estimate(mean, error, degrees_of_freedom) for mean in np.mean(optimal_weights, axis=0)
    ]
    tuned, random, tuned_within_fit = (estimate_mean(gain) for gain in np.transpose(gains))
    with open_figure(arguments.output, "equal_weights", 2) as (left, right):
        plot_estimates(left, range(N_MEMBERS), weights, label="optimal over fits")
        left.plot(np.full(N_MEMBERS, 1 / N_MEMBERS), **PUBLISHED_STYLE, label="1/T")
        left.set(xlabel="member", ylabel="weight", ylim=(0, 2 / N_MEMBERS))
        plot_estimates(
            right, ["random", "tuned over fits", "tuned to one"], [random, tuned, tuned_within_fit]
        )
        right.axhline(0, color="grey", linestyle=":")
        right.set(xlabel="weights", ylabel="Brier score gained on equal weights", xlim=(-0.5, 2.5))

    equalities = [Claim("Optimal weight of the worst member", 1 / N_MEMBERS, w) for w in weights]
    return report_verdicts(
        [
            select_worst_claim(equalities),
            Claim("Gain of weights tuned over fits", 0, tuned, at_most=True),
            Claim("Gain of random weights", 0, random, at_most=True),
            Claim(
                "Control: gain of weights tuned to one fit",
                0,
                tuned_within_fit,
                Expectation.CONTROL,
                at_most=True,
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
