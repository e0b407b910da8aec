"""Time trees against scikit-learn and its Intel extension, with many zeros, classes or rows.

A job is a warm fit plus scoring of 25% of the rows. A ratio is the peer's time divided by jaxnb's.
`--real` times the forest on the larger real datasets instead.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import real_sets
from peers import FilteredTrees
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from timing import (
    format_milliseconds,
    measure_best_time,
    print_header,
    print_row,
    time_call,
    time_peer,
)

import jaxnb

MIN_REAL_ROWS = 5000
PEERS: dict[Callable[..., jaxnb.Config], dict[str, Any]] = {
    jaxnb.random_forest: {"scikit-learn": RandomForestClassifier},
    jaxnb.bnbdt: {"scikit-learn": FilteredTrees},
}
if find_spec("sklearnex"):
    from sklearnex.ensemble import RandomForestClassifier as IntelForest

    PEERS[jaxnb.random_forest]["intelex"] = IntelForest


class Case(NamedTuple):
    name: str
    preset: Callable[..., jaxnb.Config]
    n_members: int
    X: Any
    y: np.ndarray


def simulate_table(n_rows: int, n_columns: int, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    options = {"n_informative": n_columns // 2, **options}
    X, y = make_classification(n_rows, n_columns, random_state=0, **options)
    return X / X.std(0), y


def generate_simulated_cases(max_rows: int) -> Iterator[Case]:
    X, y = simulate_table(4600, 57)
    many_zeros = "4,600 × 57, 77% zeros", np.maximum(X - 0.75, 0).round(2), y
    X, y = simulate_table(
        20_000, 16, n_informative=12, n_classes=26, n_clusters_per_class=1, class_sep=2
    )
    many_classes = "20,000 × 16, 26 classes, few values", np.round(2.5 * X), y
    for name, X, y in (many_zeros, many_classes):
        yield Case(name, jaxnb.random_forest, 100, X, y)
        yield Case(name, jaxnb.bnbdt, 50, X, y)
    yield Case(f"{max_rows:,} × 20", jaxnb.random_forest, 10, *simulate_table(max_rows, 20))


def generate_real_cases(data_directory: Path) -> Iterator[Case]:
    for name in real_sets.list_dataset_names(data_directory):
        X, y = real_sets.sample_rows(*real_sets.read_dataset(data_directory, name), max_rows=None)
        if len(y) >= MIN_REAL_ROWS:
            yield Case(f"{name}, {len(y):,} × {X.shape[1]}", jaxnb.random_forest, 50, X, y)


def time_case(case: Case) -> tuple[float, float, dict[str, float]]:
    """Return jaxnb's first-call and warm times, and its speedup over each peer."""
    _, preset, n_members, X, y = case
    cfg, n_scored = preset(n_members=n_members), len(y) // 4
    # Intel's forest rejects missing values.
    X_encoded = (
        X if isinstance(X, np.ndarray) else np.nan_to_num(real_sets.encode_ordinal(X), nan=-1)
    )

    def run_jaxnb() -> Any:
        return jaxnb.posterior(jaxnb.fit(jax.random.key(0), X, y, cfg), X[:n_scored])

    # The peer's threads race to reset the warning filters, causing a warning for every tree.
    @patch("warnings.warn", lambda *_, **__: None)
    def run_peer(model: Any, n_jobs: int) -> Any:
        fitted = model(n_estimators=n_members, n_jobs=n_jobs).fit(X_encoded, y)
        return fitted.predict_proba(X_encoded[:n_scored])

    first, warm = time_call(run_jaxnb), measure_best_time(run_jaxnb, budget_seconds=1)
    peers = PEERS[preset].items()
    return first, warm, {name: time_peer(partial(run_peer, model)) / warm for name, model in peers}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=400_000, help="the row count of the largest table"
    )
    parser.add_argument("--real", action="store_true", help="time the larger real datasets")
    real_sets.add_data_option(parser)
    options = parser.parse_args()

    ratios: dict[str, list[float]] = {name: [] for name in PEERS[jaxnb.random_forest]}
    print_header("Table", "Preset", "Members", "First call", "Warm", *ratios)
    if options.real:
        cases = generate_real_cases(options.data)
    else:
        cases = generate_simulated_cases(options.rows)
    for case in cases:
        first, warm, case_ratios = time_case(case)
        for name, ratio in case_ratios.items():
            ratios[name].append(ratio)
        ratio_columns = [
            f"{case_ratios[name]:.2f}×" if name in case_ratios else "" for name in ratios
        ]
        labels = case.name, case.preset.__name__, str(case.n_members)
        print_row([*labels, format_milliseconds(first), format_milliseconds(warm), *ratio_columns])
    means = (f"{np.exp(np.log(peer_ratios).mean()):.2f}×" for peer_ratios in ratios.values())
    print_row(["Geometric mean", "", "", "", "", *means])


if __name__ == "__main__":
    main()
