"""Compare log loss with and without calibration, and out-of-bag with cross-validated accuracy."""

import argparse
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from joblib import Memory
from peers import make_bagging_pipeline
from real_sets import add_data_option, list_dataset_names, read_dataset, sample_rows
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import KFold, StratifiedKFold
from timing import print_header, print_row

import jaxnb
from jaxnb.evaluate.metrics import compute_metrics

N_FOLDS = 5
KEY = jax.random.key(0)


def compute_peer_posterior(X: pd.DataFrame, y: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Cross-validate bagged GaussianNB, calibrated by CalibratedClassifierCV's default method."""
    posterior = np.zeros((len(y), y.max() + 1))
    for fold_index in range(N_FOLDS):
        train, test = fold != fold_index, fold == fold_index
        pipeline = make_bagging_pipeline(n_jobs=1).set_params(baggingclassifier__random_state=0)
        encoder, bagging = pipeline[0].fit(X[train]), pipeline[1]
        # The default stratified folds reject a class with fewer than five rows.
        class_counts = np.unique(y[train], return_counts=True)[1]
        splitter_class = StratifiedKFold if class_counts.min() >= 5 else KFold
        splitter = splitter_class(5, shuffle=True, random_state=0)
        with warnings.catch_warnings(action="ignore"):
            splits = list(splitter.split(y[train], y[train]))
            model = CalibratedClassifierCV(bagging, cv=splits)
            model.fit(encoder.transform(X[train]), y[train])
            X_test = encoder.transform(X[test])
            posterior[np.ix_(test, model.classes_)] = model.predict_proba(X_test)
    return posterior


def evaluate_dataset(X: pd.DataFrame, y: np.ndarray, memory: Memory) -> list[float]:
    uncalibrated, calibrated = (
        jaxnb.cross_validate(KEY, X, y, jaxnb.pav_gnb(calibration=calibration), N_FOLDS)
        for calibration in (None, "oob")
    )
    peer_posterior = memory.cache(compute_peer_posterior)(X, y, uncalibrated.fold)
    out_of_bag = np.asarray(jaxnb.oob_posterior(KEY, X, y))
    scores = [
        compute_metrics(posterior, y, np.ones(len(y)))
        for posterior in (uncalibrated.posterior, calibrated.posterior, peer_posterior, out_of_bag)
    ]
    accuracy, oob_accuracy = scores[0].accuracy, scores[3].accuracy
    return [*(s.log_loss for s in scores[:3]), accuracy, oob_accuracy, abs(accuracy - oob_accuracy)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--cache", type=Path, help="the cache directory for scikit-learn's results")
    arguments = parser.parse_args()
    names = list_dataset_names(arguments.data)
    print_header("Set", "Log loss", "Calibrated", "scikit-learn", "Accuracy", "Out of bag", "Gap")
    results = []
    for name in names:
        X, y = sample_rows(*read_dataset(arguments.data, name))
        results.append(evaluate_dataset(X, y, Memory(arguments.cache, verbose=0)))
        print_row([name, *(f"{value:.3f}" for value in results[-1])])
        jax.clear_caches()  # Compiled executables are not reused across datasets.
    print_row([f"Mean of {len(names)}", *(f"{value:.4f}" for value in np.mean(results, axis=0))])


if __name__ == "__main__":
    main()
