"""Pickle small objects of every kind, and write their posteriors, into a new directory.

Usage: `python -m tests.saved_models.write_pickles OUTPUT_DIRECTORY`.
"""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxnb
from jaxnb import stream
from jaxnb.sklearn import BaggedNBClassifier, BNBDTClassifier
from tests.saved_models import user_components as user
from tests.saved_models.write import KEY, make_mixed_table, to_records


def fit_objects(X, y, numeric_X, numeric_y):
    """Return {name: (object, name of its query rows)}."""
    small, kde = jaxnb.pav_gnb(n_members=4), jaxnb.pav_gnb(n_members=2, likelihood="kde")
    narrow = X[["dose", "plan"]], y == "low"
    batches = [(X[:25], y[:25]), (X[25:], y[25:])]
    user_options = {"likelihood": user.Exponential(0.5), "pooling": user.pool_median}
    user_config = jaxnb.pav_gnb(n_members=3, **user_options)
    user_families = (
        jaxnb.Family(user.NearestMean(2.0), rows="stratified", n_members=3),
        jaxnb.Family(user.TemperedNaiveBayes(ddof=1), rows="stratified", n_members=3),
    )
    user_config = replace(user_config, families=user_config.families + user_families)
    incremental = BaggedNBClassifier(4, random_state=0)
    for batch in batches:
        incremental.partial_fit(*batch)
    # A batch of weight 0 leaves only its labels in the estimator.
    pending = BaggedNBClassifier(4, random_state=0).partial_fit(X, y, sample_weight=np.zeros(60))
    pipeline = make_pipeline(FunctionTransformer(), BNBDTClassifier(4, random_state=0))
    kde_parts = [jaxnb.fit(KEY, numeric_X[i::2], numeric_y[i::2], kde) for i in (0, 1)]
    mixed = {
        "pav_gnb": jaxnb.fit(KEY, X, y, small),
        "additive": jaxnb.fit(KEY, *narrow, jaxnb.additive()),
        "blend": jaxnb.fit(KEY, *narrow, jaxnb.blend()),
        "bnbdt": jaxnb.fit(KEY, X, y, jaxnb.bnbdt(n_members=4)),
        "calibrated": jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(n_members=8, calibration="oob")),
        "stream": stream.consume(stream.start(KEY, small), batches),
        "estimator": BaggedNBClassifier(4, random_state=0).fit(X, y),
        "estimator_partial_fit": incremental,
        "pipeline": pipeline.fit(X, y),
    }
    numeric = {
        "concatenated_kde": jaxnb.concatenate(kde_parts),
        "user_components": jaxnb.fit(KEY, numeric_X, numeric_y, user_config),
        "estimator_user_components": BaggedNBClassifier(3, random_state=0, **user_options).fit(
            numeric_X, numeric_y
        ),
    }
    unfitted = {
        "config": jaxnb.pav_gnb(n_members=4, alpha=0.5, likelihood={"visits": "poisson"}),
        "config_blend": jaxnb.blend(trees=True),
        "estimator_pending_labels": pending,
    }
    groups = {"mixed": mixed, "numeric": numeric, None: unfitted}
    return {name: (value, rows) for rows, group in groups.items() for name, value in group.items()}


def compute_posterior(model, rows):
    rows = pd.DataFrame(rows) if isinstance(rows[0], dict) else np.array(rows)
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)
    params = stream.finish(model) if isinstance(model, stream.Stream) else model
    return np.asarray(jaxnb.posterior(params, rows), np.float64)


def main(output_directory):
    output_directory.mkdir()
    rng = np.random.default_rng(0)
    X, y = make_mixed_table(rng, 60, 2)
    numeric_y = np.arange(60) % 3
    numeric_X = rng.exponential(1 + numeric_y[:, None], (60, 2))
    queries = {
        "mixed": to_records(make_mixed_table(rng, 36, 1)[0]),
        "numeric": rng.exponential(2, (12, 2)).round(3).tolist(),
    }
    expected = {}
    for name, (model, rows) in fit_objects(X, y, numeric_X, numeric_y).items():
        # Score before pickling, so that the pickles contain the cached properties.
        if rows is not None:
            posterior = compute_posterior(model, queries[rows]).round(7)
            expected[name] = {"rows": rows, "posterior": posterior.tolist()}
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
        joblib.dump(model, output_directory / f"{name}.joblib", compress=name != "pav_gnb")
    for name, content in (("rows", queries), ("posteriors", expected)):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (output_directory / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
