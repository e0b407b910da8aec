"""Compare Shapley values with shap's permutation explainer, and time importance on token counts.

    python benchmarks/explanations.py              # simulated data; needs shap
    python benchmarks/explanations.py --data DIR   # the business tables adult and sms-spam

Both explainers use the same model and background rows, and their errors are measured against exact
enumeration. shap runs with its defaults, and jaxnb with the smallest `n_permutations` whose error
is no larger. `n_permutations` increases in steps of the background row count, so the last column
adjusts the speedup to equal error, using time ∝ 1 / error². Times are CPU times, and exclude
compilation unless stated.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from math import comb
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import shap
from practical_tables import read_table
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import CountVectorizer
from timing import format_milliseconds, print_header, print_row

import jaxnb
from jaxnb.core import ensemble
from jaxnb.runtime.scoring import score_matrix
from jaxnb.training.arguments import read_query

KEY = jax.random.key(0)
TRAINING_ROWS, BACKGROUND_ROWS, EXPLAINED_ROWS, VOCABULARY_SIZE = 2000, 100, 6, 7000
N_KEYS = 3  # All rows use the same permutations, so the error from a single key is noisy.
MODELS = {
    'pav_gnb(calibration="oob")': jaxnb.pav_gnb(calibration="oob"),
    "random_forest()": jaxnb.random_forest(),
    "blend()": jaxnb.blend(),
}


def load_table(data_directory: Path | None) -> tuple[Any, np.ndarray]:
    n_rows = TRAINING_ROWS + EXPLAINED_ROWS
    if data_directory:
        return read_table(data_directory, "adult", n_rows)
    return make_classification(n_rows, 9, n_informative=6, weights=[0.8], random_state=0)


def load_messages(data_directory: Path | None) -> tuple[Any, np.ndarray]:
    if data_directory:
        texts = pd.read_csv(data_directory / "sms-spam.csv.gz")
        y = texts.pop("target").to_numpy()
        return CountVectorizer(max_features=VOCABULARY_SIZE).fit_transform(texts.iloc[:, 0]), y
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=5000)
    token_probabilities = rng.gamma(2, size=(2, VOCABULARY_SIZE)) / np.r_[1 : VOCABULARY_SIZE + 1]
    token_probabilities /= token_probabilities.sum(1, keepdims=True)
    documents = [sparse.csr_array(rng.multinomial(15, token_probabilities[[k]])) for k in y]
    return sparse.vstack(documents), y


def measure_cpu_time(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def compute_exact_shapley(predict: Callable, row: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Enumerate, per background row, all coalitions of the columns where it differs from `row`."""
    total = np.zeros(len(row))
    for reference in background:
        columns = np.flatnonzero((row != reference) & ~(np.isnan(row) & np.isnan(reference)))
        n = len(columns)
        coalitions = (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(bool)
        masked_samples = np.tile(reference, (2**n, 1))
        masked_samples[:, columns] = np.where(coalitions, row[columns], reference[columns])
        weight = np.array([1 / (n * comb(n - 1, size)) for size in range(n)])
        size_without_column = coalitions.sum(1, keepdims=True) - coalitions
        signed_weight = np.where(coalitions, 1, -1) * weight[size_without_column]
        total[columns] += predict(masked_samples) @ signed_weight
    return total / len(background)


def compare_explainers(name: str, params: jaxnb.Params, rows: Any, background: Any) -> None:
    def predict_probability(matrix: np.ndarray) -> np.ndarray:
        """Score an already encoded matrix, so that shap's time excludes table parsing."""
        return score_matrix(ensemble.compute_posterior, params, matrix)[:, 1]

    matrix = np.ascontiguousarray(read_query(params, rows))
    background_matrix = np.ascontiguousarray(read_query(params, background))
    exact = np.array(
        [compute_exact_shapley(predict_probability, row, background_matrix) for row in matrix]
    )

    def compute_rmse(values: Any) -> float:
        return np.sqrt(np.mean((values - exact) ** 2))

    explainer = shap.PermutationExplainer(predict_probability, background_matrix, seed=0)
    explainer(matrix[:1], silent=True)
    shap_values, shap_seconds = measure_cpu_time(lambda: explainer(matrix, silent=True).values)
    shap_rmse = compute_rmse(shap_values)
    explain = partial(jaxnb.explain, params, rows, background=background)
    for n_permutations in count(BACKGROUND_ROWS, BACKGROUND_ROWS):
        runs = [
            measure_cpu_time(partial(explain, n_permutations=n_permutations, key=key))
            for key in jax.random.split(KEY, N_KEYS)
        ]
        jaxnb_rmse = compute_rmse([explanation.contributions[..., 1] for explanation, _ in runs])
        if jaxnb_rmse <= shap_rmse:
            break
    jaxnb_seconds = np.median([seconds for _, seconds in runs])
    times = [
        format_milliseconds(seconds / len(matrix)) for seconds in (shap_seconds, jaxnb_seconds)
    ]
    errors = [f"{rmse:.5f}" for rmse in (shap_rmse, jaxnb_rmse)]
    ratios = shap_seconds / jaxnb_seconds * np.array([1, (shap_rmse / jaxnb_rmse) ** 2])
    print_row([name, *errors, str(n_permutations), *times, *(f"{ratio:.1f}×" for ratio in ratios)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the directory of the business tables")
    data_directory = parser.parse_args().data

    X, y = load_table(data_directory)
    print(f"shap {shap.__version__}, {X.shape[1]} columns, {BACKGROUND_ROWS} background rows")
    errors, times = ("shap's RMSE", "Ours", "n_permutations"), ("shap, per row", "Ours")
    print_header("Model", *errors, *times, "Speed-up", "At equal error")
    for name, cfg in MODELS.items():
        params = jaxnb.fit(KEY, X[:TRAINING_ROWS], y[:TRAINING_ROWS], cfg)
        compare_explainers(name, params, X[TRAINING_ROWS:], X[:BACKGROUND_ROWS])

    X, y = load_messages(data_directory)
    params = jaxnb.fit(KEY, X[::2], y[::2])
    compute_importance = partial(jaxnb.importance, KEY, params, X[1::2], y[1::2])
    first, warm = (measure_cpu_time(compute_importance)[1] for _ in range(2))
    print(f"\nimportance on {X.shape[1]:,} words: {warm:.2f} s; with compiling, {first:.2f} s")


if __name__ == "__main__":
    main()
