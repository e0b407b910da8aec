"""Compare PAV-GNB with six other classifiers on the Pima diabetes data.

The paper reports one unspecified 70/30 split. This check averages many splits, and uses the
standard error of a single split. The peers are scikit-learn's, with settings close to R's defaults.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from common.claims import Claim, report_verdicts
from common.command import make_parser, show_progress
from common.data import encode_ordinal, load_datasets
from common.estimates import estimate_single_run
from common.figures import PUBLISHED_STYLE, open_figure, plot_estimates
from common.folds import make_test_masks, score_splits
from common.tables import print_table
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import jaxnb

N_SPLITS = 30
MODELS: dict[str, tuple[float, Any]] = {  # Each value is (published accuracy, model).
    "PAV-GNB": (0.762, jaxnb.pav_gnb()),
    "Gaussian NB": (0.758, GaussianNB()),
    "RBF SVM": (0.758, make_pipeline(StandardScaler(), SVC())),
    "5 neighbours": (0.753, make_pipeline(StandardScaler(), KNeighborsClassifier(5))),
    "Random forest": (0.745, RandomForestClassifier(random_state=0)),
    "Tree": (0.710, DecisionTreeClassifier(min_samples_leaf=7, random_state=0)),
    "Neural network": (
        0.662,
        MLPClassifier((5,), "logistic", solver="lbfgs", max_iter=100, random_state=0),
    ),
}


def print_comparison(accuracy: dict[str, np.ndarray], published: dict[str, float]) -> None:
    """Print the accuracy difference between the first model and each peer, paired by split."""
    model, *peers = MODELS
    differences = {peer: accuracy[model] - accuracy[peer] for peer in peers}
    rows = [
        [
            peer,
            f"{published[model] - published[peer]:.3f}",
            estimate_single_run(difference),
            (difference > 0).sum(),
            (difference < 0).sum(),
        ]
        for peer, difference in differences.items()
    ]
    header = ["Over", "Published", "Measured ± s.e. of one split", "Splits won", "Lost"]
    print_table(f"The lead of {model} on the same {N_SPLITS} splits", header, rows)
    win_count = (np.min(list(differences.values()), axis=0) > 0).sum()
    print(f"\n{model} beats all six, as in the paper, on {win_count} of {N_SPLITS} splits.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__, data=True).parse_args(argv)
    datasets, _ = load_datasets(arguments, ["pima"])
    table, y = datasets["pima"]
    test_masks = make_test_masks(StratifiedShuffleSplit(N_SPLITS, test_size=0.3, random_state=0), y)
    accuracy = {
        name: score_splits(model, encode_ordinal(table), y, test_masks, arguments.output).accuracy
        for name, (_, model) in show_progress(MODELS.items(), "Classifiers")
    }
    published = {name: value for name, (value, _) in MODELS.items()}
    measured = {name: estimate_single_run(splits) for name, splits in accuracy.items()}
    print_comparison(accuracy, published)

    with open_figure(arguments.output, "pima", panel_size=(6, 3.6)) as (ax,):
        plot_estimates(ax, list(MODELS), list(measured.values()), label="measured, ± one split")
        ax.plot(list(MODELS), list(published.values()), **PUBLISHED_STYLE, label="published")
        ax.set(ylabel="accuracy")
        ax.tick_params("x", rotation=30)
    claims = [
        Claim(f"{name}: accuracy", published[name], measured[name], n_comparisons=len(MODELS))
        for name in MODELS
    ]
    return report_verdicts(claims)


if __name__ == "__main__":
    sys.exit(main())
