"""Save small models of every kind, and their posteriors, into a new directory.

Run it with each release that changes the format: `python tests/saved_models/write.py DIRECTORY`.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.sparse

import jaxnb
from jaxnb import stream

KEY = jax.random.key(0)
QUERY_OFFSET = 0.5
BAGGED = "pav_gnb", "rf_nb", "rfb_nb", "bagged_nb", "bnbdt", "bagged_dt", "random_forest"


def make_mixed_table(rng, n_rows, step_in_tenths):
    """Round `dose` to `step_in_tenths` / 10, so that a finer query can fall on a threshold."""
    y = np.arange(n_rows) % 3

    def draw_signal():
        return y + rng.normal(0, 0.9, n_rows)

    table = pd.DataFrame(
        {
            "far": 1.7e9 + draw_signal().round(3),
            "tiny": 1e-12 * (5 + draw_signal()).round(3),
            "dose": ((4 * draw_signal() + 10) / step_in_tenths).round() * step_in_tenths / 10,
            "visits": rng.poisson(1 + 2 * y),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta((90 * draw_signal()).round(), "D"),
            "member": draw_signal() > 1,
            "plan": np.array(["basic", "für alle", "pro"])[
                draw_signal().round().clip(0, 2).astype(int)
            ],
        }
    )
    for name in ("far", "dose", "joined", "plan"):
        table[name] = table[name].mask(rng.random(n_rows) < 0.1)
    return table, np.array(["high", "low", "mid"])[y]


def make_town_table(rng, n_rows):
    town = np.arange(n_rows) * 7 % 80
    y = (town % 3 == 0) ^ (rng.random(n_rows) < 0.1)
    return pd.DataFrame({"town": [f"town {t}" for t in town], "x": rng.normal(y).round(2)}), y


def make_token_counts(rng, n_rows):
    y = np.arange(n_rows) % 3
    return rng.poisson(np.where(np.arange(12) % 3 == y[:, None], 0.6, 0.15)), y


def to_records(table):
    values = table.astype(object).where(table.notna(), None)
    return json.loads(json.dumps(values.to_dict("records"), default=lambda day: str(day.date())))


def score_rows(params, rows):
    """Return the posterior, or a numeric target's mean."""
    schema = params.schema
    if not schema.is_numeric_target:
        return jaxnb.posterior(params, rows)
    return jaxnb.predict(params, rows, offset=QUERY_OFFSET if schema.has_offset else None)


def main(directory):
    directory.mkdir()
    rng = np.random.default_rng(0)
    X, y = make_mixed_table(rng, 60, 2)
    towns, (token_counts, topic) = make_town_table(rng, 240), make_token_counts(rng, 90)
    queries = {
        "mixed": to_records(make_mixed_table(rng, 36, 1)[0]),
        "towns": to_records(make_town_table(rng, 36)[0]),
        "sparse": make_token_counts(rng, 36)[0].tolist(),
    }
    *bayes, forest = jaxnb.blend(trees=True).families
    small_cfg = jaxnb.pav_gnb(n_members=4)
    configs = {name: getattr(jaxnb, name)(n_members=4) for name in BAGGED} | {
        "naive_bayes": jaxnb.naive_bayes(),
        "decision_tree": jaxnb.decision_tree(),
        "additive": jaxnb.additive(),
        "blend": jaxnb.blend(),
        "blend_trees": replace(jaxnb.blend(True), families=(*bayes, replace(forest, n_members=8))),
        "calibrated": jaxnb.pav_gnb(n_members=8, calibration="oob"),
    }
    models = {name: (jaxnb.fit(KEY, X, y, cfg), "mixed") for name, cfg in configs.items()}
    long_table = make_mixed_table(np.random.default_rng(1), 1100, 2)
    narrow_table = long_table[0][["dose", "plan"]], long_table[1] == "low"
    models["blend_long"] = jaxnb.fit(KEY, *narrow_table, jaxnb.blend()), "mixed"
    joined = long_table[0]["joined"] + pd.to_timedelta(np.arange(1100) % 24, "h")
    timestamps = pd.DataFrame({"joined": joined.dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo")})
    is_late = timestamps["joined"].dt.hour.between(1, 8) ^ (long_table[1] == "low")
    models["calendar"] = jaxnb.fit(KEY, timestamps, is_late, jaxnb.additive()), "mixed"
    compact = jaxnb.additive(
        pairs=[("dose", "plan")],
        max_total_bins=30,
        bin_edges={"dose": [1.0, 2.0]},
        special_values={"visits": [0]},
    )
    models["compact"] = jaxnb.fit(KEY, *long_table, compact), "mixed"
    columns, visits = X.drop(columns="visits"), X["visits"]
    poisson, squared_error = (jaxnb.additive(loss=loss) for loss in ("poisson", "squared_error"))
    models["poisson"] = (
        jaxnb.fit(KEY, columns, visits, poisson, offset=np.linspace(0, 1, 60)),
        "mixed",
    )
    models["squared_error"] = jaxnb.fit(KEY, columns, 1e9 + visits, squared_error), "mixed"
    batches = [(X[:25], y[:25]), (X[25:], y[25:])]
    models |= {
        "sparse": (
            jaxnb.fit(KEY, scipy.sparse.csr_array(token_counts), topic, small_cfg),
            "sparse",
        ),
        "many_levels": (jaxnb.fit(KEY, *towns, small_cfg), "towns"),
        "many_levels_forest": (jaxnb.fit(KEY, *towns, jaxnb.random_forest(n_members=3)), "towns"),
        "streamed": (jaxnb.fit_stream(KEY, batches, small_cfg), "mixed"),
        "stream": (stream.consume(stream.start(KEY, small_cfg), batches), "mixed"),
    }
    expected = {}
    for name, (model, rows) in models.items():
        jaxnb.save(directory / f"{name}.safetensors", model)
        params = stream.finish(model) if isinstance(model, stream.Stream) else model
        query = scipy.sparse.csr_array(queries[rows]) if rows == "sparse" else queries[rows]
        posterior = np.asarray(score_rows(params, query), np.float64).round(7)
        expected[name] = {"rows": rows, "posterior": posterior.tolist()}
    for name, content in (("rows", queries), ("posteriors", expected)):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (directory / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
