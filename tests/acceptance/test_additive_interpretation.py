"""An additive model's explanations, scorecard and saved file agree with its training rows."""

import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.special import expit

import jaxnb
from jaxnb.backend.double_float import compute_midpoint, from_double_float, to_double_float
from tests.support import KEY, fit_and_score, slow

N_ROWS = 2000
ADDITIVE = jaxnb.additive()


def make_correlated_table(seed=0, n_rows=N_ROWS):
    rng = np.random.default_rng(seed)
    a, noise, c = rng.normal(size=(3, n_rows))
    b = 0.7 * a + np.sqrt(1 - 0.7**2) * noise
    y = (rng.random(n_rows) < expit(1.5 * a * b - 1)).astype(int)
    return pd.DataFrame({"a": a, "b": b, "c": c}), y


X, Y = make_correlated_table()


@pytest.fixture(scope="module")
def params():
    return jaxnb.fit(KEY, X, Y, ADDITIVE)


def is_inside(values, low, high):
    return (low is None or values > low) & (high is None or values <= high) & pd.notna(values)


def parse_bin(label, parse):
    sides = dict(part.rsplit(" ", 1) for part in label.replace(" 12:", "T12:").split(", "))
    return [parse(sides[side]) if side in sides else None for side in ("above", "up to")]


def get_records(params, term):
    return [record for record in jaxnb.scorecard(params) if record["term"] == term]


def test_baseline_is_the_mean_training_logit(params):
    log_posterior = np.log(np.asarray(jaxnb.posterior(params, X), float))
    explanation = jaxnb.explain(params, X)
    assert explanation.baseline[0, 1] == pytest.approx(np.diff(log_posterior).mean(), abs=1e-4)
    np.testing.assert_allclose(explanation.contributions.mean(0), 0, atol=1e-5)


def test_interaction_has_zero_mean_in_each_bin(params):
    explanation = jaxnb.explain(params, X)
    scores = np.asarray(explanation.contributions)[:, explanation.columns.index(("a", "b")), 1]
    assert scores.std() > 0.2
    for name in "ab":
        for edges in {tuple(r["cells"][name].values()) for r in get_records(params, "a × b")}:
            assert abs(scores[is_inside(X[name], *edges)].mean()) < 1e-4


@slow
def test_purification_keeps_the_posteriors(monkeypatch):
    def fit_unpruned(learner):
        return jaxnb.fit(KEY, X, Y, jaxnb.Config((jaxnb.Family(learner, "none", n_members=1),)))

    params = fit_unpruned(jaxnb.learners.Additive())
    monkeypatch.setattr(
        jaxnb.learners.additive.learner, "purify_member", lambda _, member, *__: member
    )

    class Unpurified(jaxnb.learners.Additive):
        """A distinct learner type, which does not reuse the cached executable of `Additive`."""

    unpurified, query = fit_unpruned(Unpurified()), make_correlated_table(seed=1)[0]
    baselines = [jaxnb.explain(model, query).baseline[0, 1] for model in (params, unpurified)]
    assert np.ptp(baselines) > 0.3
    expected = jaxnb.posterior(unpurified, query)
    np.testing.assert_allclose(jaxnb.posterior(params, query), expected, atol=1e-5)


@slow
def test_purification_with_members_classes_weights_and_unseen_values(rng):
    table = X.assign(c=pd.Series(np.digitize(X["a"] + X["c"], [-1, 0, 1])).map("level {}".format))
    y = np.where(rng.random(N_ROWS) < 0.8 * (table["c"] == "level 0") * (X["b"] > -0.5), 2, Y)
    weight = rng.uniform(0.5, 2, N_ROWS)
    params = jaxnb.fit(KEY, table, y, jaxnb.additive(n_members=3), sample_weight=weight)
    means = np.average(jaxnb.explain(params, table).contributions, 0, weight)
    np.testing.assert_allclose(means, 0, atol=1e-5)
    explanation = jaxnb.explain(params, table[:10].assign(a=np.nan, c="unseen"))
    assert {(0, 1), (1, 2)} <= set(explanation.terms)
    assert not explanation.contributions[:, [term != (1,) for term in explanation.terms]].any()
    assert sum(record["rows"] for record in get_records(params, "c")) == N_ROWS


def test_training_rows_lie_inside_their_printed_bins(params):
    for name in X:
        for record in get_records(params, name):
            printed = is_inside(X[name], *parse_bin(record["bin"], float))
            assert printed.equals(is_inside(X[name], *record["cells"][name].values()))
            assert printed.sum() == record["rows"]
            assert len(record["bin"]) < 40


@slow
@pytest.mark.parametrize("unit", ["D", "ms", "100us"])
def test_training_dates_lie_inside_their_printed_bins(unit, rng):
    offsets = pd.Timedelta(unit if unit[0].isdigit() else f"1{unit}") * rng.integers(
        900, size=N_ROWS
    )
    table = X.assign(c=pd.Timestamp("2020-01-01") + offsets)
    for record in get_records(jaxnb.fit(KEY, table, Y, ADDITIVE), "c"):
        edges = record["bin"].replace("above ", "").replace("up to ", "").split(", ")
        edges = [None] * ("above" not in record["bin"]) + list(map(pd.Timestamp, edges)) + [None]
        assert is_inside(table["c"], *edges[:2]).sum() == record["rows"]


@slow
def test_one_of_holds_the_original_values(rng):
    table = X.assign(b=pd.cut(X["b"], [-9, -1, 0, 1, 9]), c=rng.choice(["a\nb", " c", "d"], N_ROWS))
    params = jaxnb.fit(KEY, table, Y, ADDITIVE)
    for name in "bc":
        counts = {r["cells"][name]["one_of"][0]: r["rows"] for r in get_records(params, name)}
        assert counts == table[name].value_counts().to_dict()


def test_interaction_row_counts_are_exact_from_three_rows(params):
    records = get_records(params, "a × b")
    masks = ([is_inside(X[n].to_numpy(), *r["cells"][n].values()) for n in "ab"] for r in records)
    expected = np.array([(first & second).sum() for first, second in masks])
    result = np.array([record["rows"] for record in records])
    np.testing.assert_array_equal(result[expected >= 3], expected[expected >= 3])
    assert np.abs(result - expected).max() <= 2 and result.sum() == N_ROWS


@slow
@pytest.mark.parametrize("n_members", [1, 6])
def test_saved_model_does_not_reveal_training_rows(n_members, tmp_path):
    values = np.random.default_rng(0).normal(size=(20, 3))
    y = values[:, 0] * values[:, 1] > 0
    jaxnb.save(tmp_path / "model", jaxnb.fit(KEY, values, y, jaxnb.additive(n_members=n_members)))
    tensors = load_file(tmp_path / "model")
    model = {name: array for name, array in tensors.items() if name.startswith("params.model")}

    def get_tensor(suffix):
        (array,) = (array for name, array in model.items() if name.endswith(suffix))
        return array

    def count_matches(candidates, targets):
        return np.isclose(np.ravel(candidates)[:, None], np.ravel(targets), 1e-6, 0).any(0).sum()

    assert not any(count_matches(array, values) for array in model.values())
    for column, edges in zip(values.T, from_double_float(get_tensor("quantiles")).T, strict=True):
        edges = edges[np.isfinite(edges)]
        for start, ordered in ((column.min(), edges), (column.max(), edges[::-1])):
            reflected = itertools.accumulate(ordered, lambda x, edge: 2 * edge - x, initial=start)
            assert count_matches(list(reflected)[1:], column) == 0
    for counts in map(get_tensor, ("columns.rows", "of_pairs.rows")):
        assert not np.isin(counts, [1, 2]).any()
    for array in map(get_tensor, ("columns.rows", "columns.error")):
        assert (array == array[:1]).all()
    pairs, joint_counts = get_tensor("members.pairs"), get_tensor("of_pairs.rows")
    for pair in np.unique(pairs.reshape(-1, 2), axis=0):
        assert len(np.unique(joint_counts[(pairs == pair).all(2)], axis=0)) == 1
    errors = get_tensor("of_pairs.error").reshape(-1, *joint_counts.shape[2:])
    assert np.linalg.matrix_rank(errors).max() <= 1


@pytest.mark.parametrize("scale", [1e30, 1e-30, 1e38, 1e200])
@pytest.mark.parametrize(
    "function", [compute_midpoint, jax.jit(compute_midpoint)], ids=["host", "traced"]
)
def test_midpoint_is_that_of_the_uncompressed_values(function, scale, rng):
    low = np.r_[rng.normal(size=500), -1, 0, -2, 1]
    high = low + np.r_[0.01 + rng.exponential(size=500), 2, 2, 2, 2]
    result = (
        from_double_float(function(to_double_float(scale * low), to_double_float(scale * high)))
        / scale
    )
    assert np.abs((result - low) / (high - low) - 0.5).max() < 1e-4


@pytest.mark.parametrize("scale", [1e30, 1e-30, 1e200])
def test_extreme_scale_keeps_the_posteriors(params, scale):
    query = make_correlated_table(seed=1)[0]
    scaled = jaxnb.fit(KEY, scale * X, Y, ADDITIVE)
    expected = jaxnb.posterior(params, query)
    np.testing.assert_allclose(jaxnb.posterior(scaled, scale * query), expected, atol=1e-3)
    edges = jaxnb.plot.effect(scaled, "a").lines[0].get_xdata() / scale
    assert (np.diff(edges) >= 0).all() and 2 < edges[-1] < 5
    plt.close("all")


@slow
@pytest.mark.parametrize("config", [jaxnb.decision_tree(), jaxnb.blend()], ids=["tree", "blend"])
def test_extreme_scale_keeps_other_presets_posteriors(config):
    table, query = X[:300].to_numpy(), X[300:600].to_numpy()
    expected = fit_and_score(table, Y[:300], config, query)
    for scale in (1e30, 1e-30, 1e200):
        result = fit_and_score(scale * table, Y[:300], config, scale * query)
        np.testing.assert_allclose(result, expected, atol=2e-3)


@slow
@pytest.mark.parametrize("dtype", ["bool", "boolean"])
def test_monotone_boolean_column(dtype, rng):
    flags = pd.DataFrame(rng.random((N_ROWS, 2)) < 0.5, columns=["up", "down"]).astype(dtype)
    is_missing = (rng.random(N_ROWS) < 0.2) & (dtype == "boolean")
    logit = np.where(is_missing, -2, flags["up"].to_numpy(float)) + flags["down"].to_numpy(float)
    y = rng.random(N_ROWS) < expit(logit + X["a"] - 1)
    table = flags.assign(up=flags["up"].mask(is_missing), a=X["a"])
    # The data contradict the constraint on "down".
    params = jaxnb.fit(KEY, table, y, jaxnb.additive(monotone={"up": +1, "down": -1}))

    def compute_logit(**values):
        return np.diff(np.log(np.asarray(jaxnb.posterior(params, table.assign(**values)), float)))

    np.testing.assert_allclose(compute_logit(up=True) - compute_logit(up=False), 1, atol=0.3)
    np.testing.assert_allclose(compute_logit(down=True), compute_logit(down=False), atol=1e-5)
    if is_missing.any():
        np.testing.assert_allclose(compute_logit(up=None) - compute_logit(up=False), -2, atol=0.5)


def test_effect_accepts_scorecard_term_names(params):
    by_name, by_pair = (jaxnb.plot.effect(params, term).images[0] for term in ("a × b", ("a", "b")))
    np.testing.assert_array_equal(by_name.get_array(), by_pair.get_array())
    with pytest.raises(ValueError, match="no column 'a × z'"):
        jaxnb.plot.effect(params, "a × z")
    plt.close("all")


@slow
def test_scorecard_errors_name_the_cause(params):
    y = Y + (X["c"] > 1)
    with pytest.raises(ValueError, match="params is calibrated"):
        jaxnb.scorecard(jaxnb.calibrate(jaxnb.fit(KEY, X, y, ADDITIVE), X, y))
    with pytest.raises(ValueError, match="params concatenates several fits"):
        jaxnb.scorecard(jaxnb.concatenate([params, params]))
