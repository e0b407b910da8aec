"""Classify real data with PAV-GNB, the additive model and a scorecard, and explain the predictions.

python examples/quickstart.py                     # the Wisconsin breast-cancer data
python examples/quickstart.py table.csv target    # your own table
"""

import argparse

import jax
import numpy as np
import pandas as pd
from csv_files import exit_on_input_error, parse_with_csv_options, read_labeled_table
from sklearn.datasets import load_breast_cancer

import jaxnb

TEST_FRACTION = 0.3
CONFIGS = {
    "PAV-GNB": jaxnb.pav_gnb(),
    "the additive model": jaxnb.additive(),
    "a scorecard of 20 bins": jaxnb.additive(max_total_bins=20),
}


def load_default_dataset() -> tuple[pd.DataFrame, pd.Series]:
    """Load the breast-cancer data of Wolberg, Street and Mangasarian, bundled with scikit-learn."""
    data = load_breast_cancer(as_frame=True)
    return data.data, pd.Series(data.target_names[data.target])


def evaluate_models(X: pd.DataFrame, y: pd.Series) -> None:
    is_test = np.random.default_rng(0).permutation(len(y)) < TEST_FRACTION * len(y)

    for name, cfg in CONFIGS.items():
        # Weight 0 excludes the test rows, while error messages keep the original row indices.
        params = jaxnb.fit(jax.random.key(0), X, y, cfg, sample_weight=~is_test)
        accuracy = np.mean(jaxnb.predict(params, X[is_test]) == y[is_test])
        print(f"{params}\nAccuracy of {name} on {is_test.sum()} held-out rows: {accuracy:.3f}\n")

    print(jaxnb.explain(params, X[is_test][:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify real data with three of jaxnb's models.")
    parser.add_argument("csv", nargs="?", help="a CSV file with a header row")
    parser.add_argument("target", nargs="?", help="the name of the label column")
    arguments = parse_with_csv_options(parser)
    if arguments.csv and not arguments.target:
        parser.error("pass the name of the target column after the CSV file")
    with exit_on_input_error():
        if arguments.csv:
            X, y = read_labeled_table(arguments.csv, arguments)
        else:
            X, y = load_default_dataset()
        evaluate_models(X, y)


if __name__ == "__main__":
    main()
