"""Reproduce the RFB-NB paper: five classifiers on 20 datasets, by 10-fold cross-validation.

The paper gives neither the member count T nor the columns per member m. Here T = 100 and m is half
of the p columns, and RFB-NB is also run with other m. Text columns are encoded as integers. The
forest and KNN use scikit-learn's defaults, on unscaled columns.

Only the per-dataset results of the naive Bayes methods are tested. The paper gives no settings for
the forest and KNN, and its means and mean differences include two datasets whose public versions
differ from the paper's, so those results are only compared. The first run takes several minutes.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from common.claims import Claim, Expectation, report_verdicts
from common.command import make_parser, show_progress
from common.data import encode_ordinal, load_datasets
from common.estimates import Estimate, estimate_mean
from common.figures import PUBLISHED_STYLE, open_figure, plot_estimates
from common.folds import Scores, make_test_masks, score_splits
from common.rfb_nb_paper import (
    DATASETS,
    KNN,
    MEANS,
    MISMATCHED_DATASETS,
    NB,
    RF,
    RF_NB,
    RFB_NB,
    UNSHUFFLED_DATASETS,
)
from common.tables import print_table
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import jaxnb

FoldScores: TypeAlias = dict[str, np.ndarray]  # Maps a method to one metric, [datasets, folds].

N_FOLDS = 10
PUBLISHED_LABEL = f"Published, on {len(DATASETS)} sets"  # The paper has no means over subsets.
METHODS: dict[str, Any] = {
    RF: RandomForestClassifier(random_state=0),
    RFB_NB: jaxnb.rfb_nb(),
    RF_NB: jaxnb.rf_nb(),
    NB: jaxnb.naive_bayes(),
    KNN: make_pipeline(SimpleImputer(strategy="median"), KNeighborsClassifier()),
}
FRACTION_VARIANTS = {
    "m = √p": jaxnb.rfb_nb(feature_fraction="sqrt"),
    "m = p/2": jaxnb.rfb_nb(feature_fraction=0.5),
    "m = 3p/4": jaxnb.rfb_nb(feature_fraction=0.75),
    "m = p": jaxnb.rfb_nb(feature_fraction=1.0),
}


def evaluate_dataset(
    name: str, table: pd.DataFrame, y: np.ndarray, output_directory: Path
) -> dict[str, Scores]:
    shuffling = {} if name in UNSHUFFLED_DATASETS else {"shuffle": True, "random_state": 0}
    X, test_masks = encode_ordinal(table), make_test_masks(StratifiedKFold(N_FOLDS, **shuffling), y)
    models = METHODS | FRACTION_VARIANTS
    scores = {
        model: score_splits(model, X, y, test_masks, output_directory)
        for model in set(models.values())
    }
    return {method: scores[model] for method, model in models.items()}


def format_friedman_p_value(samples: Sequence[np.ndarray]) -> str:
    is_tied = np.ptp(samples, axis=0).max() == 0
    return f"{1 if is_tied else stats.friedmanchisquare(*samples).pvalue:.2g}"


def compute_wilcoxon_p_value(difference: np.ndarray) -> float:
    difference = difference.round(12)  # Remove rounding error, so that equal differences tie.
    return stats.wilcoxon(difference[difference != 0]).pvalue if difference.any() else 1.0


def estimate_mean_over_datasets(scores: np.ndarray) -> Estimate:
    """Estimate the mean score. The datasets are fixed, so the error is over folds only."""
    return estimate_mean(scores.mean(0))


def print_dataset_scores(metric: str, fold_scores: FoldScores, names: Sequence[str]) -> None:
    rows = []
    for index, name in enumerate(names):
        dataset_scores = {method: fold_scores[method][index] for method in METHODS}
        differences = {
            method: dataset_scores[RFB_NB] - dataset_scores[method] for method in METHODS
        }
        significant = {
            method: difference.mean()
            for method, difference in differences.items()
            if compute_wilcoxon_p_value(difference) < 0.05
        }
        rows.append(
            [
                name,
                *map(estimate_mean, dataset_scores.values()),
                format_friedman_p_value(list(dataset_scores.values())),
                ", ".join(method for method, difference in significant.items() if difference > 0),
                ", ".join(method for method, difference in significant.items() if difference < 0),
            ]
        )
    title = f"{metric} ± s.e. over folds; Friedman's test, and Wilcoxon's at 0.05"
    print_table(title, ["Set", *METHODS, "Friedman p", "RFB-NB beats", "Loses to"], rows)


def print_mean_scores(metric: str, fold_scores: FoldScores) -> None:
    means = {method: scores.mean(1) for method, scores in fold_scores.items()}
    compared = [means[method] for method in METHODS]
    ranks = stats.rankdata(-np.round(compared, 12), axis=0).mean(1)
    print_table(
        f"{metric} over {len(means[NB])} sets: Friedman p = {format_friedman_p_value(compared)}",
        ["Method", PUBLISHED_LABEL, "Measured ± s.e.", "Mean rank", "Wilcoxon p against RFB-NB"],
        (
            [
                m,
                MEANS[metric][m],
                estimate_mean_over_datasets(fold_scores[m]),
                f"{rank:.2f}",
                f"{p:.2g}",
            ]
            for m, rank in zip(METHODS, ranks, strict=True)
            for p in [compute_wilcoxon_p_value(means[RFB_NB] - means[m])]
        ),
    )
    print_table(
        f"{metric} of RFB-NB by its columns",
        ["Columns", "Measured ± s.e.", "Lead over NB ± s.e. over sets", "Wilcoxon p"],
        (
            [
                m,
                estimate_mean_over_datasets(fold_scores[m]),
                estimate_mean(difference),
                f"{compute_wilcoxon_p_value(difference):.2g}",
            ]
            for m in FRACTION_VARIANTS
            for difference in [means[m] - means[NB]]
        ),
    )


def make_claims(metric: str, fold_scores: FoldScores, names: Sequence[str]) -> list[Claim]:
    comparable = [index for index, name in enumerate(names) if name not in MISMATCHED_DATASETS]
    if not comparable:
        return []
    claims = []
    for index in comparable:
        method, value = getattr(DATASETS[names[index]], metric)
        is_tested = isinstance(METHODS[method], jaxnb.Config)
        expect = Expectation.TRUE if is_tested else Expectation.UNKNOWN
        text = f"{names[index]}: {metric} of {method}"
        claims.append(Claim(text, value, estimate_mean(fold_scores[method][index]), expect))
    for baseline in (NB, RF_NB):
        difference = estimate_mean(
            (fold_scores[RFB_NB] - fold_scores[baseline])[comparable].mean(1)
        )
        text = f"{len(comparable)} sets: lead in {metric} of RFB-NB over {baseline}"
        # The published means are over all datasets.
        published_difference = MEANS[metric][RFB_NB] - MEANS[metric][baseline]
        claims.append(Claim(text, published_difference, difference, Expectation.UNKNOWN))
    return claims


def plot_results(output_directory: Path, results: dict[str, FoldScores]) -> None:
    with open_figure(output_directory, "rfb_nb", len(results) + 1, (3.8, 3.2)) as all_axes:
        *axes, fraction_ax = all_axes
        for ax, (metric, fold_scores) in zip(axes, results.items(), strict=True):
            means = [estimate_mean_over_datasets(fold_scores[method]) for method in METHODS]
            plot_estimates(ax, list(METHODS), means, label=f"Measured, on {len(fold_scores[NB])}")
            published = [MEANS[metric][method] for method in METHODS]
            ax.plot(list(METHODS), published, **PUBLISHED_STYLE, label=PUBLISHED_LABEL)
            ax.set(ylabel=f"mean {metric}")
            differences = [
                estimate_mean((fold_scores[m] - fold_scores[NB]).mean(1)) for m in FRACTION_VARIANTS
            ]
            plot_estimates(
                fraction_ax, list(FRACTION_VARIANTS), differences, fmt="o-", label=metric
            )
        fraction_ax.axhline(0, color="grey", linestyle=":")
        fraction_ax.set(ylabel="lead of RFB-NB over NB")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__, data=True).parse_args(argv)
    datasets, skipped = load_datasets(arguments, DATASETS)
    names = list(datasets)
    evaluations = [
        evaluate_dataset(name, *datasets[name], arguments.output)
        for name in show_progress(names, "Sets")
    ]
    results = {
        metric: {
            method: np.array([getattr(s[method], metric) for s in evaluations])
            for method in evaluations[0]
        }
        for metric in Scores._fields
    }
    for result in results.items():
        print_dataset_scores(*result, names)
        print_mean_scores(*result)
    plot_results(arguments.output, results)
    claims = [claim for result in results.items() for claim in make_claims(*result, names)]
    return report_verdicts(claims, skipped=skipped)


if __name__ == "__main__":
    sys.exit(main())
