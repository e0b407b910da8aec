"""Reproduce the seven simulation experiments of the PAV-GNB paper, with ANOVA and Tukey's test.

Each setting is averaged over 10 repeats. A repeat fits n rows and predicts 5,000 new ones. The
Bayes column is the accuracy of the true posterior on those rows, an upper bound in expectation.
Without --full, n is at most 20,000 and the classes experiment uses 5,000 × 100 values instead of
100,000 × 1,000. Times are medians of fit plus predict. The published times are for R on other
hardware, and are not tested.
"""

import multiprocessing
import os
import sys
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations
from typing import NamedTuple

import jax
import numpy as np
from common.claims import Claim, Expectation, report_verdicts
from common.command import make_parser, show_progress
from common.estimates import estimate_mean
from common.figures import PUBLISHED_STYLE, open_figure, plot_estimates
from common.tables import print_table
from matplotlib.axes import Axes
from scipy import stats

import jaxnb

N_REPEATS, N_TEST = 10, 5000
# The tolerance exceeds the standard errors, because the paper omits its data generator.
TOLERANCE = 0.02


class Setting(NamedTuple):
    """Simulation parameters. The `repr` seeds the data, so renaming a field changes the results."""

    n_rows: int = 5000
    n_columns: int = 100
    n_classes: int = 3
    overlap: str = "moderate"
    fraction: float | str = 0.25
    n_members: int = 100
    cores: int | None = None


class Level(NamedTuple):
    """A factor level, with its published accuracy or the published range of its experiment."""

    name: str
    setting: Setting
    published: tuple[float, ...] = ()
    seconds: float | None = None


class Runs(NamedTuple):
    """Measurements of one setting, with one value per repeat."""

    accuracy: np.ndarray
    bayes: np.ndarray
    seconds: np.ndarray


def define_experiments(full: bool) -> dict[str, list[Level]]:
    overlaps = {"none": 1, "low": 1, "moderate": 0.896, "high": 0.598}
    cores = {1: 15.2, 2: 8.03, 4: 5.04, 8: 4.47, 16: 5.55}
    columns = {10: (0.879,), 50: (), 100: (), 500: (), 1000: (0.899,), 2000: (0.897,)}
    column_seconds = {500: 41, 1000: 87, 2000: 160}
    rows = {500: None, 5000: None, 20_000: 10, 50_000: 27, 100_000: 53, 200_000: 107}
    fractions: list[float | str] = ["sqrt", 0.1, 0.2, 0.25, 1 / 3, 0.5, 1]
    classes = {(2, "moderate"): (0.92,), (10, "high"): (0.46,)}
    classes_setting = Setting(100_000, 1000) if full else Setting()
    # The cores experiment needs CPU affinity, which some platforms lack.
    available_core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_setaffinity") else 0
    return {
        "overlap": [
            Level(name, Setting(1000, 50, overlap=name), (accuracy,), 7.8)
            for name, accuracy in overlaps.items()
        ],
        "cores": [
            Level(str(count), Setting(cores=count), (0.938, 0.942), seconds)
            for count, seconds in cores.items()
            if count <= available_core_count
        ]
        or [Level("all", Setting(), (0.938, 0.942))],
        "columns": [
            Level(f"{p:,}", Setting(n_columns=p), accuracy, column_seconds.get(p))
            for p, accuracy in columns.items()
        ],
        "rows": [
            Level(f"{n:,}", Setting(n), (), seconds)
            for n, seconds in rows.items()
            if full or n <= 20_000
        ],
        "fraction": [
            Level(f if isinstance(f, str) else f"{f:.2g}", Setting(fraction=f), (0.889, 0.898))
            for f in fractions
        ],
        "classes": [
            Level(
                f"{k}, {o}",
                classes_setting._replace(n_classes=k, overlap=o),
                classes.get((k, o), ()),
            )
            for o in ("moderate", "high")
            for k in (2, 3, 5, 10)
        ],
        "members": [
            Level(str(count), Setting(10_000, n_members=count), (0.89, 0.90))
            for count in (10, 50, 100, 300, 500)
        ],
    }


def run_setting(setting: Setting) -> Runs:
    cfg = jaxnb.pav_gnb(n_members=setting.n_members, feature_fraction=setting.fraction)
    # ANOVA assumes independent levels, so each setting has a different seed. Settings that differ
    # only in `cores` share a seed, because their results must be identical.
    root_key = jax.random.key(zlib.crc32(repr(setting._replace(cores=None)).encode()))
    n, repeats = setting.n_rows, []
    for data_key, fit_key in jax.random.split(root_key, (N_REPEATS, 2)):
        X, y, true_posterior = jaxnb.datasets.simulate(
            data_key, n + N_TEST, setting.n_columns, setting.n_classes, setting.overlap
        )
        start = time.perf_counter()
        predicted = jaxnb.predict(jaxnb.fit(fit_key, X[:n], y[:n], cfg), X[n:])
        seconds = time.perf_counter() - start
        repeats.append(
            [np.mean(predicted == y[n:]), np.mean(true_posterior[n:].argmax(1) == y[n:]), seconds]
        )
    return Runs(*np.transpose(repeats))


def run_with_core_affinity(setting: Setting) -> Runs:
    if setting.cores is None:
        return run_setting(setting)
    # Use a new process, because XLA sizes its thread pool only once.
    cores = sorted(os.sched_getaffinity(0))[: setting.cores]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, os.sched_setaffinity, (0, cores)) as pool:
        return pool.submit(run_setting, setting).result()


def describe_differences(levels: Sequence[Level], samples: Sequence[np.ndarray]) -> str:
    if len(samples) < 2 or all(np.array_equal(sample, samples[0]) for sample in samples):
        return "all levels have identical results"
    anova, tukey = stats.f_oneway(*samples), stats.tukey_hsd(*samples).pvalue
    significant: list[str] = []
    nonsignificant: list[str] = []
    for i, j in combinations(range(len(levels)), 2):
        pairs = significant if tukey[i, j] < 0.05 else nonsignificant
        pairs.append(f"{levels[i].name} | {levels[j].name}")
    if len(significant) <= len(nonsignificant):
        label, listed_pairs = "different", significant
    else:
        label, listed_pairs = "not different", nonsignificant
    return (
        f"ANOVA F = {anova.statistic:.3g}, p = {anova.pvalue:.2g}. Tukey's test at 0.05 separates "
        f"{len(significant)} of {len(significant + nonsignificant)} pairs; "
        f"{label}: {'; '.join(listed_pairs) or 'none'}"
    )


def print_results(name: str, levels: Sequence[Level], results: Sequence[Runs]) -> None:
    rows = [
        [
            level.name,
            " to ".join(map(str, level.published)),
            estimate_mean(runs.accuracy),
            estimate_mean(runs.bayes),
            level.seconds or "",
            f"{np.median(runs.seconds):.3f}",
        ]
        for level, runs in zip(levels, results, strict=True)
    ]
    header = [name.title(), "Published", "Measured ± s.e.", "Bayes", "Published s", "Measured s"]
    print_table(f"Accuracy by {name}", header, rows)
    print(f"\n{describe_differences(levels, [runs.accuracy for runs in results])}")


def make_claims(name: str, level: Level, runs: Runs) -> list[Claim]:
    if not level.published:
        return []
    text, accuracy = f"{name.title()} {level.name}: accuracy", estimate_mean(runs.accuracy)
    if name == "cores":  # Other experiments publish 0.89 for the same settings.
        nearest, bayes = min(level.published), estimate_mean(runs.bayes)
        return [
            Claim(text, nearest, accuracy, Expectation.FALSE, tolerance=TOLERANCE),
            Claim(f"{text} of the Bayes classifier", nearest, bayes, Expectation.FALSE),
        ]
    farthest = max(level.published, key=lambda end: abs(end - accuracy.value))
    return [Claim(text, farthest, accuracy, tolerance=TOLERANCE)]


def plot_results(ax: Axes, name: str, levels: Sequence[Level], results: Sequence[Runs]) -> None:
    names = [level.name for level in levels]
    plot_estimates(ax, names, [estimate_mean(runs.accuracy) for runs in results], label="measured")
    ax.plot(names, [runs.bayes.mean() for runs in results], "_", markersize=14, label="Bayes")
    if published := [(level.name, end) for level in levels for end in level.published]:
        ax.plot(*zip(*published, strict=True), **PUBLISHED_STYLE, label="published")
    ax.set(xlabel=name, ylabel="accuracy", ymargin=0.6)  # Leaves space for the legend.
    ax.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--full", action="store_true", help="run the paper's largest sizes too")
    parser.add_argument(
        "--only", choices=list(define_experiments(full=False)), help="run one experiment"
    )
    arguments = parser.parse_args(argv)
    selected_experiments = {
        n: e for n, e in define_experiments(arguments.full).items() if arguments.only in (None, n)
    }

    claims = []
    title = "_".join(filter(None, ["simulations", arguments.only]))
    with open_figure(arguments.output, title, len(selected_experiments), (3.4, 3.2)) as axes:
        for ax, (name, levels) in zip(axes, selected_experiments.items(), strict=True):
            results = [
                run_with_core_affinity(level.setting) for level in show_progress(levels, name)
            ]
            print_results(name, levels, results)
            plot_results(ax, name, levels, results)
            for level, runs in zip(levels, results, strict=True):
                claims += make_claims(name, level, runs)
            if name == "rows":  # No accuracy is published; the target is the Bayes accuracy.
                shortfall = estimate_mean(results[-1].bayes - results[-1].accuracy)
                text = f"Rows {levels[-1].name}: shortfall from the Bayes accuracy"
                claims.append(Claim(text, 0, shortfall, tolerance=TOLERANCE))
    return report_verdicts(claims)


if __name__ == "__main__":
    sys.exit(main())
