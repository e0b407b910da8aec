"""End-to-end user scripts. Imports are local, because import time is part of the measurement.

`scripts.py` runs each in a new process: `python user_scripts.py SCRIPT MODEL SEED DIRECTORY`.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np


def make_table(rng: np.random.Generator, n_rows: int, n_columns: int, n_classes: int, mixed: bool):
    y = rng.permutation(n_rows) % n_classes
    X = rng.normal(size=(n_rows, n_columns)) + 0.5 * rng.normal(size=(n_classes, n_columns))[y]
    if not mixed:
        return X, y
    import pandas as pd

    X[rng.random(X.shape) < rng.choice([0, 0.05])] = np.nan
    frame = pd.DataFrame(X).add_prefix("x")
    for name in frame.columns[: rng.integers(1, n_columns // 2 + 1)]:
        levels = pd.qcut(frame[name], int(2 ** rng.uniform(1, 4.5)), labels=False)
        frame[name] = levels.map("level {}".format, na_action="ignore")
    return frame, y


def generate_tables(seed: int, n_tables: int) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield tables of 150-3,000 rows, 2-60 columns and 2-7 classes. Two in three have text."""
    rng = np.random.default_rng(seed)
    for table_index in range(n_tables):
        n_rows, n_columns = np.exp(rng.uniform(np.log([150, 2]), np.log([3001, 61]))).astype(int)
        yield make_table(rng, n_rows, n_columns, rng.integers(2, 8), mixed=table_index % 3 > 0)


class Preset:
    """An estimator interface to the jaxnb preset `name`, built on the functional API."""

    def __init__(self, name: str) -> None:
        import jax

        import jaxnb

        self.jaxnb, self.key, self.cfg = jaxnb, jax.random.key(0), getattr(jaxnb, name)()

    def fit(self, X: Any, y: np.ndarray) -> "Preset":
        self.params = self.jaxnb.fit(self.key, X, y, self.cfg)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.jaxnb.posterior(self.params, X)


def make_estimator(name: str) -> Any:
    match name:
        case "bagging":
            from sklearn.ensemble import BaggingClassifier
            from sklearn.naive_bayes import GaussianNB

            # Starting workers would take longer than these fits.
            return BaggingClassifier(GaussianNB(), 100, max_features=0.25)
        case "forest":
            from sklearn.ensemble import RandomForestClassifier

            return RandomForestClassifier(n_jobs=-1)
        case "CatBoost":
            from catboost import CatBoostClassifier

            return CatBoostClassifier(verbose=False, allow_writing_files=False)
        case "LightGBM":
            from lightgbm import LGBMClassifier

            return LGBMClassifier(verbose=-1)
        case "EBM":
            from interpret.glassbox import ExplainableBoostingClassifier

            return ExplainableBoostingClassifier(n_jobs=-1)
        case "BaggedNBClassifier":
            from jaxnb.sklearn import BaggedNBClassifier

            return BaggedNBClassifier()
    return Preset(name)


def encode_for_model(name: str, X: Any) -> Any:
    """Encode text as integers and impute missing values, if the model `name` requires it."""
    if name not in ("bagging", "forest", "CatBoost", "LightGBM") or isinstance(X, np.ndarray):
        return X
    return X.apply(lambda c: c.fillna(c.mean()) if c.dtype == float else c.factorize()[0])


def fit_and_score(name: str, X: Any, y: np.ndarray) -> None:
    X, n_train = encode_for_model(name, X), 3 * len(y) // 4
    make_estimator(name).fit(X[:n_train], y[:n_train]).predict_proba(X[n_train:])


def fit_one_table(name: str, seed: int, model_directory: str) -> None:
    fit_and_score(name, *make_table(np.random.default_rng(seed), 667, 9, 2, mixed=False))


def fit_tables(name: str, seed: int, model_directory: str, n_tables: int) -> None:
    for X, y in generate_tables(seed, n_tables):
        fit_and_score(name, X, y)


def run_grid_search(name: str, seed: int, model_directory: str) -> None:
    from sklearn.model_selection import GridSearchCV

    model = make_estimator(name)
    fractions, member_counts = [0.2, 0.4, 0.6, 0.8], [10, 30, 100]
    if name == "bagging":
        grid = {"max_features": fractions, "n_estimators": member_counts}
    else:
        grid = {"feature_fraction": fractions, "n_members": member_counts}
    X, y = make_table(np.random.default_rng(seed), 1000, 20, 3, mixed=False)
    GridSearchCV(model, grid, cv=3).fit(X, y)


def make_mixed_table(seed: int) -> tuple[Any, np.ndarray]:
    return make_table(np.random.default_rng(seed), 2500, 20, 2, mixed=True)


def run_cross_validation(name: str, seed: int, model_directory: str) -> None:
    from sklearn.model_selection import cross_val_score

    X, y = make_mixed_table(seed)
    cross_val_score(make_estimator(name), encode_for_model(name, X), y)


def run_rfe(name: str, seed: int, model_directory: str) -> None:
    from sklearn.feature_selection import RFE

    X, y = make_mixed_table(seed)
    # RFE requires numeric input, for any estimator.
    RFE(make_estimator(name), n_features_to_select=10).fit(encode_for_model("forest", X), y)


def save_model(name: str, seed: int, model_directory: str) -> None:
    X, y = make_mixed_table(seed)
    model = make_estimator(name).fit(encode_for_model(name, X), y)
    if name == "forest":
        import joblib

        joblib.dump(model, f"{model_directory}/{name}")
    else:
        model.jaxnb.save(f"{model_directory}/{name}", model.params)


def load_and_score(name: str, seed: int, model_directory: str) -> None:
    if name == "forest":
        import joblib

        model = joblib.load(f"{model_directory}/{name}")
    else:
        model = Preset(name)
        model.params = model.jaxnb.load(f"{model_directory}/{name}")
    X = encode_for_model(name, make_mixed_table(seed)[0])
    for n_rows in (1, 7, 30, 100, 400, 1000, 2500):
        model.predict_proba(X[:n_rows])


SCRIPTS = {
    "one_fit": fit_one_table,
    "six_tables": partial(fit_tables, n_tables=6),
    "twelve_tables": partial(fit_tables, n_tables=12),
    "grid_search": run_grid_search,
    "cross_val_score": run_cross_validation,
    "rfe": run_rfe,
    "save": save_model,
    "load_and_score": load_and_score,
}

if __name__ == "__main__":
    script, name, seed, model_directory = sys.argv[1:]
    events = []
    if name not in ("bagging", "forest", "CatBoost", "LightGBM", "EBM"):
        import jax

        jax.monitoring.register_event_duration_secs_listener(lambda e, *_, **__: events.append(e))
    SCRIPTS[script](name, int(seed), model_directory)
    print(events.count("/jax/core/compile/backend_compile_duration"))
