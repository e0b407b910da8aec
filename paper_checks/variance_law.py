"""Test the variance law: the mean of T members has variance σ²(1 + ρ(T - 1))/T.

With fixed training data, ρ is 0 and the variance decreases as 1/T. Over independent training sets,
it converges to the floor ρσ². The RFB-NB paper states the same law for votes.

In sample the law is an identity, so σ² and ρ are estimated on different fits from the variances
that they predict. "Published" is the law's value. Variances are averaged over test rows and
classes. As a control, independent training sets must deviate from 1/T, which tests the term in ρ.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from common.claims import Claim, Expectation, report_verdicts, select_worst_claim
from common.command import make_parser, show_progress
from common.estimates import (
    estimate_mean,
    estimate_with_jackknife,
    extrapolate_to_zero,
    fit_log_slope,
)
from common.figures import open_figure, plot_estimates
from common.refits import (
    Sampler,
    make_fixed_sampler,
    make_simulation_sampler,
    score_refits,
    simulate_queries,
)
from common.tables import print_table

import jaxnb
from jaxnb import theory

N_ROWS, N_QUERIES, N_COLUMNS = 120, 128, 8
MEMBER_COUNTS = 2 ** np.arange(8)  # The first T members of a fit are the ensemble of T.
N_GROUPS, N_FITS = 30, 12  # Each group predicts from N_FITS fits and measures on N_FITS others.


class Scenario(NamedTuple):
    name: str
    has_fixed_data: bool
    uses_votes: bool = False


SCENARIOS = [
    Scenario("Fixed data", has_fixed_data=True),
    Scenario("Fresh data", has_fixed_data=False),
    Scenario("Fresh data, RFB-NB votes", has_fixed_data=False, uses_votes=True),
]


def compute_member_votes(params: jaxnb.Params, X: Any) -> np.ndarray:
    predicted = np.asarray(jaxnb.member_posteriors(params, X)).argmax(-1)
    return np.eye(len(params.classes))[predicted]


def measure_variances(scenario: Scenario, sample: Sampler, queries: np.ndarray) -> np.ndarray:
    """Return the predicted variance, measured variance and floor: [groups, 3, member counts]."""
    preset = jaxnb.rfb_nb if scenario.uses_votes else jaxnb.pav_gnb
    score = compute_member_votes if scenario.uses_votes else jaxnb.member_posteriors
    fit_seeds = partial(
        score_refits,
        make_fixed_sampler(sample) if scenario.has_fixed_data else sample,
        preset(n_members=int(MEMBER_COUNTS[-1])),
        queries,
        score=score,
    )
    groups = []
    group_seeds = np.arange(N_GROUPS * 2 * N_FITS).reshape(-1, 2, N_FITS)
    for seeds, other_seeds in show_progress(group_seeds, "Fits"):
        variance, correlation = theory.member_moments(fit_seeds(seeds))
        correlation = 0 * correlation if scenario.has_fixed_data else correlation
        law = [
            theory.ensemble_variance(variance, correlation, n_members).mean()
            for n_members in MEMBER_COUNTS
        ]
        held_out_fits = fit_seeds(other_seeds)
        measured = [
            held_out_fits[:, :n_members].mean(1).var(0, ddof=1).mean()
            for n_members in MEMBER_COUNTS
        ]
        groups.append([law, measured, np.full(len(MEMBER_COUNTS), (correlation * variance).mean())])
    return np.array(groups)


def make_claims(scenario: Scenario, groups: np.ndarray) -> list[Claim]:
    name = scenario.name
    ratios = [
        estimate_with_jackknife(lambda g: g[1] / g[0], groups[..., t])
        for t in range(len(MEMBER_COUNTS))
    ]
    law, measured, floor = groups.swapaxes(0, 1)
    print_table(
        f"{name}: σ² = {law[:, 0].mean():.4f}, ρ = {floor.mean() / law[:, 0].mean():.3f}",
        ["T", "Law", "Measured ± s.e.", "Measured / law"],
        zip(
            MEMBER_COUNTS,
            map(estimate_mean, law.T),
            map(estimate_mean, measured.T),
            ratios,
            strict=True,
        ),
    )
    matches = [
        Claim(f"{name}: measured / law at the worst T ({n_members})", 1, ratio)
        for n_members, ratio in zip(MEMBER_COUNTS, ratios, strict=True)
    ]
    slope = estimate_with_jackknife(partial(fit_log_slope, MEMBER_COUNTS), measured)
    if scenario.has_fixed_data:
        return [
            select_worst_claim(matches),
            Claim(f"{name}: the variance falls as 1/T (log slope)", -1, slope),
        ]
    floor_ratio = estimate_with_jackknife(
        lambda g: extrapolate_to_zero(1 / MEMBER_COUNTS, g[1]) / g[2, 0], groups
    )
    return [
        select_worst_claim(matches),
        Claim(f"{name}: measured floor / ρσ²", 1, floor_ratio),
        Claim(f"{name}: control, the log slope if ρ were 0", -1, slope, Expectation.CONTROL),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__).parse_args(argv)
    sample = make_simulation_sampler(N_ROWS, n_columns=N_COLUMNS)
    queries = simulate_queries(N_QUERIES, n_columns=N_COLUMNS).X
    results = {scenario: measure_variances(scenario, sample, queries) for scenario in SCENARIOS}
    claims = [claim for result in results.items() for claim in make_claims(*result)]

    with open_figure(arguments.output, "variance_law", len(results), (3.6, 3.2)) as axes:
        for ax, (scenario, groups) in zip(axes, results.items(), strict=True):
            law, _, floor = groups.mean(0)
            ax.loglog(MEMBER_COUNTS, law, label="law, from other fits")
            ax.sharey(axes[0])
            plot_estimates(
                ax, MEMBER_COUNTS, [estimate_mean(v) for v in groups[:, 1].T], label="measured"
            )
            if not scenario.has_fixed_data:
                ax.plot(MEMBER_COUNTS, floor, ":", color="grey", label="floor ρσ²")
            ax.set(title=scenario.name, xlabel="members T", ylabel="variance of the mean")
    return report_verdicts(claims, "The variance law holds.")


if __name__ == "__main__":
    sys.exit(main())
