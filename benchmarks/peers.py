"""The scikit-learn baselines that the benchmarks compare jaxnb with."""

from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import BaggingClassifier
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.tree import DecisionTreeClassifier

FEATURE_FRACTION = 0.25


def make_bagging(
    n_jobs: int, n_members: int = 100, model: Any = None, **options: Any
) -> BaggingClassifier:
    options = {"max_features": FEATURE_FRACTION, **options}
    return BaggingClassifier(model or GaussianNB(), n_members, n_jobs=n_jobs, **options)


def make_bagging_pipeline(n_jobs: int) -> Pipeline:
    """Build bagged GaussianNB with ordinal encoding, which is faster than one-hot encoding."""
    ordinal_encoder = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1
    )
    encoder = make_column_transformer(
        (SimpleImputer(), make_column_selector(dtype_include="number")), remainder=ordinal_encoder
    )
    return make_pipeline(encoder, make_bagging(n_jobs, max_features=0.5))


def compute_member_posteriors(fitted: BaggingClassifier, X: np.ndarray) -> np.ndarray:
    members = zip(fitted.estimators_, fitted.estimators_features_, strict=True)
    return np.array([member.predict_proba(X[:, columns]) for member, columns in members])


def fit_in_batches(batches: list[tuple[np.ndarray, np.ndarray]], classes: np.ndarray) -> GaussianNB:
    model = GaussianNB()
    for X, y in batches:
        model.partial_fit(X, y, classes)
    return model


class FilteredTrees:
    """BNBDT implemented with scikit-learn's estimators."""

    def __init__(self, n_estimators: int, n_jobs: int) -> None:
        self.n_estimators, self.n_jobs = n_estimators, n_jobs

    def fit(self, X: np.ndarray, y: np.ndarray) -> "FilteredTrees":
        jobs = (delayed(fit_filtered_tree)(seed, X, y) for seed in range(self.n_estimators))
        self.trees, self.one_hot = Parallel(self.n_jobs)(jobs), np.eye(y.max() + 1)
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return sum(self.one_hot[tree.predict(X)] for tree in self.trees) / self.n_estimators


def fit_filtered_tree(seed: int, X: np.ndarray, y: np.ndarray) -> DecisionTreeClassifier:
    sampled_rows = np.random.default_rng(seed).integers(len(y), size=len(y))
    weight = np.bincount(sampled_rows, minlength=len(y))
    in_bag = np.flatnonzero(weight)
    naive_bayes = GaussianNB().fit(X[in_bag], y[in_bag], weight[in_bag])
    retained = in_bag[naive_bayes.predict(X[in_bag]) == y[in_bag]]
    tree = DecisionTreeClassifier(criterion="entropy")
    return tree.fit(X[retained], y[retained], weight[retained])
