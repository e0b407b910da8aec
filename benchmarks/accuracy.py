"""Compare accuracy and log loss with the peer models, on the same five folds of each dataset.

Every second dataset in alphabetical order was used to develop the blend. The others were held out.
"""

import argparse
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from configs import ABLATIONS, CONFIGS
from joblib import Memory, Parallel, delayed
from lightgbm import LGBMClassifier
from real_sets import (
    MAX_SAMPLED_ROWS,
    add_data_option,
    encode_ordinal,
    list_dataset_names,
    read_dataset,
    sample_rows,
)
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from timing import print_header, print_row

import jaxnb
from jaxnb.backend.arrays import pad_rows, round_up_row_count
from jaxnb.core.calibration import apply_calibrator, fit_calibrator
from jaxnb.evaluate.metrics import compute_metrics
from jaxnb.training.calibration import MIN_CALIBRATION_CLASS_ROWS

KEY, N_FOLDS, FOREST = jax.random.key(0), 5, "random forest"
PROBABILITY_SMOOTHING = 0.003  # The smoothing is about a third of one vote among 100 trees.


def calibrate_forest_posterior(
    forest: RandomForestClassifier, y: np.ndarray, posterior: np.ndarray
) -> np.ndarray:
    """Calibrate `posterior` with jaxnb's calibrator, fitted on the forest's out-of-bag output."""

    def compute_padded_log(probabilities: np.ndarray) -> np.ndarray:
        log_probabilities = np.log(probabilities + PROBABILITY_SMOOTHING)
        return pad_rows(log_probabilities, round_up_row_count(len(probabilities)))

    padded_row_count = round_up_row_count(len(y))
    codes = np.searchsorted(forest.classes_, y)
    class_size = 1.0 * np.bincount(codes)
    calibrator = jax.jit(fit_calibrator)(
        compute_padded_log(forest.oob_decision_function_)[:, None],
        pad_rows(codes, padded_row_count),
        pad_rows(np.ones(len(y)), padded_row_count),
        np.ones(padded_row_count, bool),
        class_size,
        class_size < MIN_CALIBRATION_CLASS_ROWS,
    )
    log_posterior = jax.jit(apply_calibrator)(calibrator, compute_padded_log(posterior).T[None])
    return np.exp(log_posterior).T[: len(posterior)]


def compute_peer_posteriors(
    X: np.ndarray, y: np.ndarray, fold: np.ndarray
) -> dict[str, np.ndarray]:
    posteriors: dict[str, np.ndarray] = {}
    for fold_index in range(N_FOLDS):
        train, test = fold != fold_index, fold == fold_index
        X_imputed = SimpleImputer().fit(X[train]).transform(X)
        forest = RandomForestClassifier(oob_score=True, random_state=0)
        peers = {
            "GaussianNB": (GaussianNB(), X_imputed),
            "bagged GaussianNB": (BaggingClassifier(GaussianNB(), random_state=0), X_imputed),
            "LightGBM": (LGBMClassifier(verbose=-1, n_jobs=1), X),
            FOREST: (forest, X),
        }
        with warnings.catch_warnings(action="ignore"):
            fold_posteriors = {
                name: model.fit(features[train], y[train]).predict_proba(features[test])
                for name, (model, features) in peers.items()
            }
        fold_posteriors["calibrated forest"] = calibrate_forest_posterior(
            forest, y[train], fold_posteriors[FOREST]
        )
        for name, posterior in fold_posteriors.items():
            all_rows_posterior = posteriors.setdefault(name, np.zeros((len(y), y.max() + 1)))
            all_rows_posterior[np.ix_(test, forest.classes_)] = posterior
    return posteriors


def evaluate_dataset(
    data_directory: Path, name: str, max_rows: int | None, configs: dict, memory: Memory
) -> pd.DataFrame:
    X, y = sample_rows(*read_dataset(data_directory, name), max_rows)
    # Folds are independent of X, as in scikit-learn, so duplicate rows can be in different folds.
    row_indices = np.arange(len(y))[:, None]
    fold = jaxnb.cross_validate(KEY, row_indices, y, jaxnb.naive_bayes(), N_FOLDS).fold
    folds = [(fold != fold_index, fold == fold_index) for fold_index in range(N_FOLDS)]
    results = {name: jaxnb.cross_validate(KEY, X, y, cfg, folds) for name, cfg in configs.items()}
    posteriors = memory.cache(compute_peer_posteriors)(encode_ordinal(X), y, fold)
    posteriors |= {name: result.posterior for name, result in results.items()}
    scores = [compute_metrics(posterior, y, np.ones(len(y))) for posterior in posteriors.values()]
    return pd.DataFrame(scores, index=list(posteriors))[["accuracy", "log_loss"]]


def print_summary(title: str, scores: dict[str, pd.DataFrame]) -> None:
    print(f"\n{title}: {len(scores)} sets")
    table = pd.concat(scores, axis=1, join="inner")
    accuracy, log_loss = (table.xs(score, axis=1, level=1) for score in ("accuracy", "log_loss"))
    accuracy_difference = 100 * (accuracy - accuracy.loc[FOREST])
    print_header("Model", "Accuracy", "Log loss", "Points over the forest", "Worst set")
    for model, differences in accuracy_difference.iterrows():
        means = (f"{score.loc[model].mean():.4f}" for score in (accuracy, log_loss))
        worst = f"{differences.min():+.1f}, {differences.idxmin()}"
        print_row([model, *means, f"{differences.mean():+.2f} ± {differences.sem():.2f}", worst])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--cache", type=Path, help="the cache directory for the peers' results")
    parser.add_argument("--whole", action="store_true", help="use all rows of the larger datasets")
    parser.add_argument(
        "--ablate", action="store_true", help="also run ablations on the development datasets"
    )
    arguments = parser.parse_args()
    data_directory, memory = arguments.data, Memory(arguments.cache, verbose=0)
    names = list_dataset_names(data_directory)
    development_names, max_rows = names[::2], None if arguments.whole else MAX_SAMPLED_ROWS
    if arguments.whole:
        names = [
            name for name in names if len(read_dataset(data_directory, name)[1]) > MAX_SAMPLED_ROWS
        ]
    configs = dict.fromkeys(development_names, CONFIGS | ABLATIONS) if arguments.ablate else {}
    jobs = (
        delayed(evaluate_dataset)(data_directory, n, max_rows, configs.get(n, CONFIGS), memory)
        for n in names
    )
    scores = {}
    for name, table in zip(names, Parallel(-1, return_as="generator")(jobs), strict=True):
        scores[name] = table
        print(name, *(f"{a:.4f}/{b:.4f}" for a, b in table.to_numpy()), flush=True)
    print_summary("All", scores)
    development_scores = {name: scores[name] for name in names if name in development_names}
    held_out_scores = {name: scores[name] for name in names if name not in development_names}
    print_summary("Developed on", development_scores)
    print_summary("Not developed on", held_out_scores)


if __name__ == "__main__":
    main()
