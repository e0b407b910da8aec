"""Reproduce the BNBDT paper's table: six methods on 52 datasets, by 10-fold cross-validation.

BNBDT is run with the Gaussian filter that the paper's text describes, and with the kernel filter
that its results suggest. Single and bagged naive Bayes also use kernel densities. scikit-learn's
forest uses the same folds, with categories encoded as integers. Wins and losses are decided by a
paired two-tailed t-test over the folds, at the 0.05 level.

By default, a few small datasets are run. The paper's means over the datasets that were run are
tested only if those are at least 75% of all. That needs --full, about 35 minutes of CPU time.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import jax
import numpy as np
import pandas as pd
from bnbdt_sets import Dataset, load_complete_datasets, make_bnbdt_parser, run_with_checkpoint
from common.claims import Claim, Expectation, report_verdicts
from common.command import show_progress
from common.estimates import estimate_mean
from common.figures import open_figure
from common.folds import score_splits
from common.published import BNBDT_TABLE
from common.tables import print_table
from scipy import stats
from sklearn.ensemble import RandomForestClassifier

import jaxnb
from jaxnb.backend.threads import run_jobs

Accuracies: TypeAlias = dict[str, np.ndarray]  # Maps a method to percentages [datasets, folds].

N_FOLDS = 10
DEFAULT_DATASETS = ("balance", "haberman", "heart", "iris", "pima", "vehicle")
KERNEL, GAUSSIAN, BAGGED_DT, FOREST = "BNBDT kde", "BNBDT Gauss", "Bagged DT", "Forest"
PEER = "sklearn forest"
METHODS = {  # Each value is (config, column in the paper's table).
    KERNEL: (jaxnb.bnbdt(likelihood="kde"), "bnbdt"),
    BAGGED_DT: (jaxnb.bagged_dt(), "bagged_dt"),
    GAUSSIAN: (jaxnb.bnbdt(), "bnbdt"),
    "Bagged NB": (jaxnb.bagged_nb(likelihood="kde"), "bagged_nb"),
    FOREST: (jaxnb.random_forest(), "rf"),
    "NB": (jaxnb.naive_bayes(likelihood="kde"), "nb"),
    "DT": (jaxnb.decision_tree(), "dt"),
}
PUBLISHED_COUNTS = {
    "Bagged NB": "22/28/2",
    BAGGED_DT: "4/36/12",
    FOREST: "9/32/11",
    "NB": "24/26/2",
    "DT": "23/26/3",
}
TESTED_METHODS = (KERNEL, BAGGED_DT, FOREST)
# These tolerances are in percentage points of accuracy. The datasets and the trees differ in detail
# from the paper's, so the tolerances are fixed, not derived from standard errors.
PAPER_TOLERANCE, PEER_TOLERANCE, OUTLIER_THRESHOLD = 1.5, 0.5, 5
MIN_DATASETS = 0.75 * len(BNBDT_TABLE)  # Deviations do not average out over fewer datasets.


def compute_fold_accuracies(dataset: Dataset, cfg: jaxnb.Config, repeat: int) -> np.ndarray:
    splits = [(~is_test, is_test) for is_test in dataset.make_fold_masks(N_FOLDS, repeat)]
    return jaxnb.cross_validate(jax.random.key(repeat), *dataset, cfg, splits).accuracy


def evaluate_dataset(dataset: Dataset, arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    repeats = range(arguments.repeats)

    def evaluate_method(method: str) -> np.ndarray:
        cfg, _ = METHODS[method]
        run_repeat = partial(run_with_checkpoint, arguments, compute_fold_accuracies, dataset, cfg)
        return np.concatenate([run_repeat(repeat) for repeat in repeats])

    # Run the methods in parallel, because compilation dominates the time on a small dataset.
    results = run_jobs(evaluate_method, list(METHODS), parallel=True)
    accuracies = dict(zip(METHODS, results, strict=True))
    jax.clear_caches()  # Compiled executables are not reused across datasets.
    test_masks = np.concatenate([dataset.make_fold_masks(N_FOLDS, repeat) for repeat in repeats])
    codes = {name: column.cat.codes for name, column in dataset.X.select_dtypes("category").items()}

    forest = RandomForestClassifier(random_state=0)
    X_encoded = dataset.X.assign(**codes).to_numpy(float)
    peer_scores = score_splits(forest, X_encoded, dataset.y, test_masks, arguments.output)
    accuracies[PEER] = peer_scores.accuracy
    return accuracies


def count_wins_ties_losses(accuracy: np.ndarray, baseline_accuracy: np.ndarray) -> str:
    difference = accuracy - baseline_accuracy
    n_folds = difference.shape[1]
    threshold = stats.t.isf(0.025, n_folds - 1) * difference.std(1, ddof=1) / n_folds**0.5
    wins = (difference.mean(1) > threshold).sum()
    losses = (difference.mean(1) < -threshold).sum()
    return f"{wins}/{len(difference) - wins - losses}/{losses}"


def print_results(accuracies: Accuracies, means: pd.DataFrame, published: pd.DataFrame) -> None:
    def format_accuracies(measured_row: pd.Series, published_row: pd.Series) -> list[str]:
        return [
            *(f"{measured_row[m]:.1f} ({published_row[m]:.1f})" for m in METHODS),
            f"{measured_row[PEER]:.1f}",
        ]

    rows = [
        [name, *format_accuracies(means.loc[name], published.loc[name])] for name in means.index
    ]
    rows.append(["Mean", *format_accuracies(means.mean(), published.mean())])
    print_table("Accuracy in percent, measured (published)", ["Set", *METHODS, PEER], rows)
    print_table(
        "Wins/ties/losses of BNBDT",
        ["Against", "Published, on 52 sets", KERNEL, GAUSSIAN],
        (
            [
                baseline,
                counts,
                *(
                    count_wins_ties_losses(accuracies[m], accuracies[baseline])
                    for m in (KERNEL, GAUSSIAN)
                ),
            ]
            for baseline, counts in PUBLISHED_COUNTS.items()
        ),
    )
    deviations = (means - published)[list(TESTED_METHODS)].stack()
    print_table(
        f"Over {OUTLIER_THRESHOLD} points from the paper",
        ["Set", "Method", "Measured - published"],
        (
            [*index, f"{deviation:+.1f}"]
            for index, deviation in deviations[deviations.abs() > OUTLIER_THRESHOLD].items()
        ),
    )


def make_claims(accuracies: Accuracies, published: pd.DataFrame) -> list[Claim]:
    has_min_datasets = len(published) >= MIN_DATASETS
    expect = Expectation.TRUE if has_min_datasets else Expectation.UNKNOWN
    claims = [
        Claim(f"Mean of {m}", published[m].mean(), mean, expect, tolerance=PAPER_TOLERANCE)
        for m in TESTED_METHODS
        for mean in [estimate_mean(accuracies[m].mean(0))]
    ]
    peer_gain = estimate_mean((accuracies[PEER] - accuracies[FOREST]).mean(0))
    tolerance = PEER_TOLERANCE if has_min_datasets else None
    return [*claims, Claim(f"Lead of the {PEER}", 0, peer_gain, at_most=True, tolerance=tolerance)]


def plot_results(output_directory: Path, means: pd.DataFrame, published: pd.DataFrame) -> None:
    """Reproduce the paper's scatter plots. A dataset is above the diagonal if BNBDT wins on it."""
    n_panels = len(PUBLISHED_COUNTS) + 1
    with open_figure(output_directory, "bnbdt_table", n_panels, (3.4, 3.4)) as axes:
        for ax, baseline in zip(axes, PUBLISHED_COUNTS, strict=False):
            ax.plot(published[baseline], published[KERNEL], "kx", markersize=4, label="paper")
            ax.plot(means[baseline], means[KERNEL], "o", markersize=4, alpha=0.7, label="measured")
            ax.set(xlabel=f"{baseline}, %", ylabel=f"{KERNEL}, %")
        for method in (GAUSSIAN, KERNEL):
            axes[-1].plot(published[method], means[method], "o", markersize=4, label=method)
        axes[-1].set(xlabel="published BNBDT, %", ylabel="measured, %")
        for ax in axes:
            ax.axline((80, 80), slope=1, color="grey", linestyle=":")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_bnbdt_parser(__doc__)
    parser.add_argument(
        "--repeats", type=int, default=1, help="cross-validation repeats (the paper uses 10)"
    )
    arguments = parser.parse_args(argv)
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    datasets, skipped = load_complete_datasets(arguments, DEFAULT_DATASETS)
    table = BNBDT_TABLE.loc[list(datasets)]
    published = pd.DataFrame({m: table[f"{column}_mean"] for m, (_, column) in METHODS.items()})
    results = [
        evaluate_dataset(dataset, arguments) for dataset in show_progress(datasets.values(), "Sets")
    ]
    accuracies = {method: 100 * np.array([r[method] for r in results]) for method in results[0]}
    means = pd.DataFrame(
        {method: accuracies[method].mean(1) for method in accuracies}, list(datasets)
    )
    print_results(accuracies, means, published)
    plot_results(arguments.output, means, published)
    return report_verdicts(make_claims(accuracies, published), skipped=skipped)


if __name__ == "__main__":
    sys.exit(main())
