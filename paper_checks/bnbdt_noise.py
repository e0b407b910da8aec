"""Test the motivation for the BNBDT filter: whether it makes the trees robust to label noise.

A random fraction of the labels is flipped to another class. Models are fitted on the noisy labels
and evaluated on the true ones, by 5-fold cross-validation. The paper gives no results for this, so
the check has no pass criterion. It also reports how well `dropped_share` detects flipped labels.
"""

import argparse
import sys
from collections.abc import Sequence

import jax
import numpy as np
from bnbdt_sets import Dataset, load_complete_datasets, make_bnbdt_parser, run_with_checkpoint
from common.command import show_progress
from common.estimates import estimate_mean
from common.figures import open_figure, plot_estimates
from common.tables import print_skipped, print_table
from sklearn.metrics import roc_auc_score

import jaxnb

N_FOLDS = 5
NOISE_RATES = (0.0, 0.1, 0.2, 0.3)
# Every fourth dataset, in alphabetical order, of the paper's datasets with fewer than 1,000 rows.
DEFAULT_DATASETS = (
    "appendicitis", "bands", "cleveland", "haberman", "indian-liver-patient",
    "led7digit", "newthyroid", "spectfheart", "vertebral-column-3c", "wpbc",
)  # fmt: skip
BAGGED_DT, GAUSSIAN = "Bagged DT", "BNBDT Gauss"
METHODS = {
    BAGGED_DT: jaxnb.bagged_dt(),
    GAUSSIAN: jaxnb.bnbdt(),
    "BNBDT kde": jaxnb.bnbdt(likelihood="kde"),
}
KEY = jax.random.key(0)


def flip_labels(rng: np.random.Generator, y: np.ndarray, noise_rate: float) -> np.ndarray:
    n_classes = y.max() + 1
    is_flipped = rng.permutation(len(y)) < round(noise_rate * len(y))
    return np.where(is_flipped, (y + rng.integers(1, n_classes, len(y))) % n_classes, y)


def score_with_label_noise(dataset: Dataset, cfg: jaxnb.Config, noise_rate: float) -> np.ndarray:
    """Return the accuracy in percent and, for a filter, its AUC at detecting flipped labels."""
    y_noisy = flip_labels(np.random.default_rng(0), dataset.y, noise_rate)
    splits = [(~is_test, is_test) for is_test in dataset.make_fold_masks(N_FOLDS)]
    result = jaxnb.cross_validate(KEY, dataset.X, y_noisy, cfg, splits)
    accuracy = 100 * np.mean(result.classes[result.posterior.argmax(1)] == dataset.y)
    if not noise_rate or not isinstance(cfg.families[0].learner, jaxnb.Filtered):
        return np.array([accuracy, np.nan])
    drop_rate = np.nan_to_num(jaxnb.dropped_share(KEY, dataset.X, y_noisy, cfg))
    return np.array([accuracy, roc_auc_score(y_noisy != dataset.y, drop_rate)])


def evaluate_dataset(dataset: Dataset, arguments: argparse.Namespace) -> list[list[np.ndarray]]:
    scores = [
        [
            run_with_checkpoint(arguments, score_with_label_noise, dataset, cfg, noise_rate)
            for noise_rate in NOISE_RATES
        ]
        for cfg in METHODS.values()
    ]
    jax.clear_caches()  # Compiled executables are not reused across datasets.
    return scores


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_bnbdt_parser(__doc__).parse_args(argv)
    datasets, skipped = load_complete_datasets(arguments, DEFAULT_DATASETS)
    scores = np.array(
        [
            evaluate_dataset(dataset, arguments)
            for dataset in show_progress(datasets.values(), "Sets")
        ]
    )
    accuracy, auc = (dict(zip(METHODS, s, strict=True)) for s in scores.transpose(3, 1, 2, 0))
    gains = {m: accuracy[m] - accuracy[BAGGED_DT] for m in METHODS if m != BAGGED_DT}
    header = ["Flipped labels", *(f"{noise_rate:.0%}" for noise_rate in NOISE_RATES)]
    rows = [[method, *(f"{a.mean():.1f}" for a in accuracy[method])] for method in METHODS]
    for method, gain in gains.items():
        estimates = map(estimate_mean, gain)
        rows += [
            [f"{method}: lead ± s.e.", *(f"{e.value:+.1f} ± {e.error:.1f}" for e in estimates)],
            [f"{method}: sets ahead", *(gain > 0).sum(1)],
            [f"{method}: AUC of dropped_share", "", *(f"{a.mean():.2f}" for a in auc[method][1:])],
        ]
    print_table(
        f"Mean accuracy over {len(datasets)} sets; leads are over {BAGGED_DT}", header, rows
    )
    with open_figure(arguments.output, "bnbdt_noise") as (ax,):
        for method, gain in gains.items():
            plot_estimates(ax, header[1:], list(map(estimate_mean, gain)), fmt="o-", label=method)
        ax.axhline(0, color="grey", linestyle=":")
        ax.set(xlabel="flipped labels", ylabel=f"lead over {BAGGED_DT}, points")
    print_skipped(skipped)
    return 0


if __name__ == "__main__":
    sys.exit(main())
