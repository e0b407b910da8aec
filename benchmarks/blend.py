"""Measure the blend's speed, and its accuracy on pure interactions and on pure noise."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np
from lightgbm import LGBMClassifier
from real_sets import add_data_option, encode_ordinal, list_dataset_names, read_dataset, sample_rows
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss
from timing import format_milliseconds, print_header, print_row, time_jaxnb, time_job

import jaxnb

KEY, BLEND = jax.random.key(0), jaxnb.blend()
N_ROWS = 3000


def fit_and_score(X: Any, y: np.ndarray, query: Any) -> np.ndarray:
    return np.asarray(jaxnb.posterior(jaxnb.fit(KEY, X, y, BLEND), query))


def time_dataset(name: str, X: Any, X_encoded: np.ndarray, y: np.ndarray) -> list[float]:
    """Time fitting 80% of the rows and scoring the other 20%. Return the speedup over each peer."""
    n_train = 4 * len(y) // 5

    def run_peer(model: Any) -> np.ndarray:
        return model.fit(X_encoded[:n_train], y[:n_train]).predict_proba(X_encoded[n_train:])

    timing = time_jaxnb(
        lambda: fit_and_score(X[:n_train], y[:n_train], X[n_train:]), budget_seconds=0.3
    )
    peers = RandomForestClassifier(n_jobs=-1), LGBMClassifier(verbose=-1, n_jobs=-1)
    ratios = [time_job(partial(run_peer, model), 0.2).warm / timing.warm for model in peers]
    print_row([name, *map(format_milliseconds, timing), *(f"{ratio:.2f}×" for ratio in ratios)])
    return ratios


def run_speed_benchmark(data_directory: Path, stride: int) -> None:
    print_header("Set", "First call", "Warm", "Forest", "LightGBM")
    ratios = []
    for name in list_dataset_names(data_directory)[::stride]:
        X, y = sample_rows(*read_dataset(data_directory, name))
        label = f"{name}, {X.shape[0]:,} × {X.shape[1]}"
        ratios.append(time_dataset(label, X, encode_ordinal(X), y))
    means = (f"{geometric_mean(peer_ratios):.2f}×" for peer_ratios in np.transpose(ratios))
    print_row(["Geometric mean", "", "", *means])


def run_scaling_benchmark() -> None:
    print_header("Rows × 20, 3 classes", "First call", "Warm")
    for n_rows in (10_000, 100_000, 1_000_000):
        X, y, _ = jaxnb.datasets.simulate(KEY, n_rows, 20)
        n_train = 4 * n_rows // 5
        job = partial(fit_and_score, X[:n_train], y[:n_train], X[n_train:])
        timing = time_jaxnb(job, budget_seconds=0)
        print_row([f"{n_rows:,}", *map(format_milliseconds, timing)])


def generate_interaction_problems() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield (name, X, y) for each problem. All but the 8 × 8 checkerboard have ten columns."""
    rng = np.random.default_rng(0)
    uniform = rng.random((2 * N_ROWS, 10))
    yield "parity of 4 bits", 1.0 * (uniform > 0.5), (uniform[:, :4] > 0.5).sum(1) % 2
    yield "parity of 3 signs", uniform, (uniform[:, :3] > 0.5).sum(1) % 2
    yield "4 × 4 checkerboard", uniform, (4 * uniform[:, :2]).astype(int).sum(1) % 2
    plane = uniform[:, :2]
    yield "8 × 8 checkerboard, no noise", plane, (8 * plane).astype(int).sum(1) % 2
    a, b, c, d, e, f = (levels := (4 * uniform).astype(int)).T[:6]
    rule = (a == b) | (((c == 1) & (d < 2)) ^ ((e == 3) & (f != 0)))
    yield "rules over nominal columns", np.array(list("wxyz"))[levels], rule


def run_interaction_benchmark() -> None:
    print_header("Problem", "blend()", "Forest")
    for name, X, y in generate_interaction_problems():
        predicted = fit_and_score(X[:N_ROWS], y[:N_ROWS], X[N_ROWS:]).argmax(1)
        codes = X if X.dtype.kind == "f" else np.searchsorted(np.unique(X), X)
        forest = RandomForestClassifier(random_state=0).fit(codes[:N_ROWS], y[:N_ROWS])
        scores = np.mean(predicted == y[N_ROWS:]), forest.score(codes[N_ROWS:], y[N_ROWS:])
        print_row([name, *(f"{score:.3f}" for score in scores)])


def run_noise_benchmark() -> None:
    print_header("Noise", "Mean test log loss of 8 draws", "Worst")
    for n_rows, n_columns in [(100, 300), (5000, 20)]:
        losses = []
        for seed in range(8):
            X = np.random.default_rng(seed).normal(size=(n_rows + 1000, n_columns))
            y = np.arange(len(X)) % 2
            losses.append(log_loss(y[n_rows:], fit_and_score(X[:n_rows], y[:n_rows], X[n_rows:])))
        print_row([f"{n_rows:,} × {n_columns}", f"{np.mean(losses):.3f}", f"{max(losses):.3f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["speed", "growth", "stress"])
    parser.add_argument(
        "--every", type=int, default=1, help="time only every Nth dataset", metavar="N"
    )
    add_data_option(parser)
    arguments = parser.parse_args()
    if arguments.benchmark == "speed":
        run_speed_benchmark(arguments.data, arguments.every)
    elif arguments.benchmark == "growth":
        run_scaling_benchmark()
    else:
        run_interaction_benchmark()
        run_noise_benchmark()


if __name__ == "__main__":
    main()
