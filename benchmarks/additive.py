"""Measure how the additive model's time and memory scale, in a new process for each shape."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax
import numpy as np
from lightgbm import LGBMClassifier
from scipy import sparse
from timing import print_header, print_row, time_call

import jaxnb

SHAPES = (500, 9), (10_000, 30), (100_000, 30), (1_000_000, 30), (10_000, 200), (10_000, 2000)
TOKEN_SHAPE, TOKENS_PER_ROW = (10_000, 3000), 40


def measure_shape(n_rows: int, n_columns: int) -> list[str]:
    """Fit all rows and score 10%. All columns are informative, and adjacent ones interact."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    logit = sum(np.sin(X[:, j]) + X[:, j] * X[:, j - 1] / 2 for j in range(n_columns))
    y = 3 * logit / n_columns**0.5 > rng.logistic(size=n_rows)

    def fit_and_score() -> np.ndarray:
        params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive())
        return jaxnb.posterior(params, X[: n_rows // 10])

    first_seconds = time_call(fit_and_score)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return [
        f"{first_seconds:.2f} s",
        f"{time_call(fit_and_score):.2f} s",
        f"{peak_bytes / 1e9:.2f} GB",
    ]


def compare_on_tokens(n_rows: int, n_tokens: int) -> None:
    """Fit sparse token counts with Zipf frequencies. A fifth of the tokens are informative."""
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(5, n_tokens + 5)
    tokens = rng.choice(n_tokens, n_rows * TOKENS_PER_ROW, p=frequency / frequency.sum())
    rows = np.arange(n_rows).repeat(TOKENS_PER_ROW)
    X = sparse.csr_matrix((np.ones(len(rows)), (rows, tokens)), (n_rows, n_tokens))
    logit = X @ (rng.normal(size=n_tokens) * (rng.random(n_tokens) < 0.2))
    y = logit - logit.mean() > rng.logistic(size=n_rows)
    seconds = (
        time_call(lambda: jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive())),
        time_call(lambda: LGBMClassifier(verbose=-1).fit(X, y)),
    )
    print_header("Rows × tokens", "additive()", "LightGBM")
    print_row([f"{n_rows:,} × {n_tokens:,}", *(f"{value:.2f} s" for value in seconds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", action="store_true", help="time sparse token counts instead")
    if parser.parse_args().tokens:
        return compare_on_tokens(*TOKEN_SHAPE)
    print_header("Rows × columns", "First call", "Warm", "The process's peak memory")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for shape in SHAPES:
            print_row(["{:,} × {:,}".format(*shape), *pool.submit(measure_shape, *shape).result()])


if __name__ == "__main__":
    main()
