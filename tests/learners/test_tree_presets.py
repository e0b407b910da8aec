"""The public API on tree presets. Tests share one table and few configs to limit compilation."""

import pickle
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxnb
from jaxnb.backend import threads
from jaxnb.core import settings
from jaxnb.runtime import padded_trees, sequential
from tests.support import (
    KEY,
    assert_probabilities,
    fit_and_score,
    make_blobs,
    mark_slow_after,
    slow,
)

N_MEMBERS = 12
BNBDT, BAGGED, FOREST = (
    p(n_members=N_MEMBERS) for p in (jaxnb.bnbdt, jaxnb.bagged_dt, jaxnb.random_forest)
)
TREE = jaxnb.decision_tree()
PRESETS = {"random_forest": FOREST, "decision_tree": TREE, "bnbdt": BNBDT, "bagged_dt": BAGGED}
parametrize_presets = pytest.mark.parametrize("cfg", mark_slow_after(PRESETS, 2))
parametrize_forest_and_bnbdt = pytest.mark.parametrize(
    "cfg", mark_slow_after({"random_forest": FOREST, "bnbdt": BNBDT})
)


def make_weather_table(n_rows, seed=0):
    """Two informative numeric columns, a nominal one and a constant one, with missing values."""
    values, y = make_blobs(n_rows, 2, seed=seed)
    rng = np.random.default_rng(seed)
    sky = np.array(["fog", "rain", "snow", "sun"])[(y + rng.integers(2, size=n_rows)) % 4]
    table = pd.DataFrame({"wind": values[:, 0] + 2 * y, "heat": values[:, 1], "sky": sky})
    return table.mask(rng.random(table.shape) < 0.1).assign(year=2024.0), y


TABLE, LABELS = make_weather_table(160)
X, Y, QUERY, QUERY_Y = TABLE[:60], LABELS[:60], TABLE[60:], LABELS[60:]


@cache
def fit_cached(cfg):
    return jaxnb.fit(KEY, X, Y, cfg)


def format_trees(params, count=None):
    count = count or params.model.ensembles[0].family.n_members
    return [jaxnb.tree_text(params, member, missing=True) for member in range(count)]


def replace_family(cfg, **changes):
    return replace(cfg, families=(replace(cfg.families[0], **changes),))


@parametrize_presets
@slow
def test_presets_exceed_accuracy_threshold(cfg):
    assert_probabilities(jaxnb.posterior(fit_cached(cfg), QUERY))
    assert (jaxnb.predict(fit_cached(cfg), QUERY) == QUERY_Y).mean() > 0.6


@parametrize_forest_and_bnbdt
def test_small_ensemble_is_prefix_of_large_ensemble(cfg):
    larger = format_trees(jaxnb.fit(KEY, X, Y, replace_family(cfg, n_members=30)))
    assert larger[:N_MEMBERS] == format_trees(fit_cached(cfg))
    assert len(set(larger)) == 30
    assert format_trees(jaxnb.fit(jax.random.key(1), X, Y, cfg)) != larger[:N_MEMBERS]


@parametrize_forest_and_bnbdt
@pytest.mark.parametrize("core_count", [1, 3])
@pytest.mark.parametrize("max_padded_trees", mark_slow_after({"padded": 30, "exact": 0}))
def test_members_are_independent_of_thread_count_and_batching(
    cfg, core_count, max_padded_trees, monkeypatch
):
    cfg = replace_family(cfg, n_members=30)
    expected = format_trees(fit_cached(cfg))
    monkeypatch.setattr(padded_trees, "MAX_PADDED_TREES", max_padded_trees)
    monkeypatch.setattr(threads, "count_usable_cores", lambda: core_count)
    monkeypatch.setattr(sequential, "BYTES_PER_ROUND", 1)
    assert format_trees(jaxnb.fit(KEY, X, Y, cfg)) == expected


@slow
def test_min_leaf_weight_is_relative_to_mean_sample_weight():
    cfg, weight = jaxnb.decision_tree(min_leaf_weight=6), 1.0 + np.arange(60) % 3
    scaled_down, scaled_up = (
        jaxnb.fit(KEY, X, Y, cfg, sample_weight=weight * s) for s in (1e-3, 1e3)
    )
    assert format_trees(scaled_down) == format_trees(scaled_up) != format_trees(fit_cached(cfg))
    nodes = jax.tree.map(lambda array: np.asarray(array[0]), scaled_down.model.ensembles[0].members)
    leaves = np.flatnonzero(nodes.left[: nodes.left.max() + 2] == 0)
    totals = [nodes.weights[nodes.list_start[i] : nodes.list_stop[i]].sum() for i in leaves]
    assert 6 <= min(totals) < 12
    assert sum(totals) == pytest.approx(60)


@parametrize_presets
def test_unseen_category_is_treated_as_missing(cfg):
    unseen, missing, seen = (
        jaxnb.posterior(fit_cached(cfg), QUERY.assign(sky=sky)) for sky in ("hail", None, "sun")
    )
    np.testing.assert_array_equal(unseen, missing)
    assert not np.allclose(seen, missing)


@parametrize_presets
def test_cross_validation_fold_matches_fit_on_training_rows(cfg):
    is_training = np.arange(60) < 45
    train, test = np.flatnonzero(is_training), np.flatnonzero(~is_training)
    actual = jaxnb.cross_validate(KEY, X, Y, cfg, [(train, test)]).posterior[test]
    np.testing.assert_array_equal(
        actual, fit_and_score(X, Y, cfg, X[45:], sample_weight=is_training)
    )


@pytest.mark.parametrize("cfg", [FOREST, TREE], ids=["random_forest", "decision_tree"])
def test_category_only_in_test_fold_is_treated_as_missing(cfg):
    # Missing values identify the minority class, which the majority child would not predict.
    y = np.repeat([0, 1, 2, 0], [10, 25, 15, 10])
    sky = np.r_[[None] * 10, np.resize(["fog", "rain", "snow"], 40), ["hail"] * 10]
    table = X.assign(sky=sky, wind=0.0, heat=0.0)
    result = jaxnb.cross_validate(KEY, table, y, cfg, [(np.arange(50), np.arange(50, 60))])
    np.testing.assert_array_equal(result.posterior[50:].argmax(1), 0)


def test_large_batch_matches_small_batch():
    large_batch = jaxnb.posterior(fit_cached(FOREST), pd.concat([QUERY] * 400))
    expected = np.tile(jaxnb.posterior(fit_cached(FOREST), QUERY), (400, 1))
    np.testing.assert_allclose(large_batch, expected, atol=1e-6)


@parametrize_forest_and_bnbdt
def test_posterior_is_finite_for_extreme_queries_and_single_row_class(cfg):
    y = np.r_[2, np.minimum(Y[1:], 1)]
    query = QUERY.assign(wind=QUERY["wind"] * 1e30)
    query.iloc[0] = None
    params = jaxnb.fit(KEY, X, y, cfg)
    posterior = jaxnb.posterior(params, query)
    assert_probabilities(posterior)
    assert posterior.shape == (100, 3)
    assert np.isfinite(jaxnb.log_posterior(params, query)).all()


def test_tree_predicts_single_row_class():
    y = np.r_[2, np.minimum(Y[1:], 1)]
    np.testing.assert_array_equal(jaxnb.predict(jaxnb.fit(KEY, X, y, TREE), X), y)


def test_uninformative_columns_give_class_priors():
    sky = np.array(["fog", "rain", "snow", "sun"])[np.arange(60) % 4]
    table, y = X.assign(wind=1.0, heat=np.nan, sky=sky), np.repeat([0, 1, 2], [8, 20, 32])
    expected = np.tile([8 / 60, 20 / 60, 32 / 60], (100, 1))
    np.testing.assert_allclose(fit_and_score(table, y, TREE, QUERY), expected, atol=1e-6)


@pytest.mark.parametrize(
    "cfg", mark_slow_after({"random_forest": FOREST, "bnbdt": BNBDT, "bagged_dt": BAGGED})
)
@slow
def test_grouped_oob_posterior_does_not_leak_labels(cfg):
    assert (np.nan_to_num(jaxnb.oob_posterior(KEY, X, Y, cfg)).argmax(1) == Y).mean() > 0.6
    subject = np.arange(60) // 3
    noise, y = X.iloc[subject], np.random.default_rng(0).permutation(20)[subject] % 3
    ungrouped_accuracy, grouped_accuracy = (
        (np.asarray(jaxnb.oob_posterior(KEY, noise, y, cfg, groups=groups)).argmax(1) == y).mean()
        for groups in (np.arange(60), subject)
    )
    assert grouped_accuracy < 0.6  # Random accuracy is 1/3, with a standard error of 0.1.
    # The margin is small because BNBDT's filter drops noisy rows.
    assert ungrouped_accuracy > grouped_accuracy + 0.1


def test_single_tree_has_no_out_of_bag_rows():
    assert np.isnan(jaxnb.oob_posterior(KEY, X, Y, TREE)).all()


@slow
@parametrize_presets
def test_calibration_reduces_overconfidence_on_noise(cfg):
    y = np.random.default_rng(0).permutation(Y)

    def compute_log_loss(cfg):
        return -np.log(fit_and_score(X, y, cfg, QUERY)[np.arange(100), QUERY_Y] + 1e-9).mean()

    calibrated_loss = compute_log_loss(replace(cfg, calibration="oob"))
    assert calibrated_loss < min(compute_log_loss(cfg), np.log(3) + 0.15)


@parametrize_presets
def test_importance_separates_informative_and_constant_columns(cfg):
    _, _, sky, year = jaxnb.importance(KEY, fit_cached(cfg), QUERY, QUERY_Y, n_swaps=100)
    assert sky > 0.05
    assert year == 0


@parametrize_presets
def test_uncertainty_reports_standard_error_over_members(cfg):
    standard_deviation, error, _ = jaxnb.uncertainty(fit_cached(cfg), QUERY)
    if cfg == TREE:  # Ties depend on the key, but one member gives no variance estimate.
        assert np.isnan(error).all()
    else:
        np.testing.assert_allclose(
            error, np.asarray(standard_deviation) / N_MEMBERS**0.5, atol=0.03
        )
        assert error.max() > 0.1


def test_tune_varies_columns_per_node_of_forest():
    tuning = jaxnb.tune(KEY, X, Y, FOREST, fractions=[0.25, 1.0])
    assert tuning.scores[0.25].brier != tuning.scores[1.0].brier
    best_settings = {"feature_fraction": tuning.feature_fraction, "n_members": tuning.n_members}
    assert tuning.cfg == jaxnb.random_forest(**best_settings)


@pytest.mark.parametrize("preset", [jaxnb.bnbdt, jaxnb.bagged_dt, jaxnb.random_forest])
def test_replace_fraction_matches_preset_feature_fraction(preset):
    family = preset().families[0].replace_fraction(1.0).replace_fraction(0.5)
    assert (family,) == preset(feature_fraction=0.5).families


def test_member_splits_only_on_its_selected_columns():
    cfg = jaxnb.bagged_dt(n_members=N_MEMBERS, feature_fraction=0.5)
    ensemble = fit_cached(cfg).model.ensembles[0]
    masks, nodes = jax.device_get((ensemble.columns, ensemble.members))
    assert (masks.sum(1) == 2).all()
    assert np.take_along_axis(masks, nodes.column, 1)[nodes.left > 0].all()


@slow
def test_jit_vmap_and_mesh_match_eager_fit():
    codes = X["sky"].astype("category").cat.codes.replace(-1, np.nan)
    values = X.assign(sky=codes).to_numpy(float)
    cfg = replace(BNBDT, likelihood={2: "nominal"}, n_classes=3, n_levels=4)
    mesh = jax.make_mesh((1,), ("members",))

    def fit_and_predict(key, values, y, weight):
        params = jaxnb.fit(key, values, y, cfg, sample_weight=weight, mesh=mesh)
        return jaxnb.posterior(params, values), params

    keys = jax.numpy.stack([KEY, jax.random.key(1), KEY])
    weights = np.ones((3, 60), np.float32)
    weights[2, 0] = -1  # A traced weight cannot raise, so the result must be NaN.
    batched_fit = jax.jit(jax.vmap(fit_and_predict, (0, None, None, 0)))
    actual, params = batched_fit(keys, values, Y, weights)
    for key, posterior in zip(keys[:2], actual, strict=False):
        np.testing.assert_allclose(posterior, fit_and_score(X, Y, BNBDT, key=key), atol=1e-6)
    assert np.isnan(actual[2]).all()
    with pytest.raises(ValueError, match="stack of models"):
        jaxnb.tree_text(params)


@parametrize_presets
def test_save_and_pickle_round_trips_preserve_model(cfg, tmp_path):
    params = fit_cached(cfg)
    jaxnb.save(tmp_path / "model", params)
    for restored in (jaxnb.load(tmp_path / "model"), pickle.loads(pickle.dumps(params))):
        assert format_trees(restored) == format_trees(params)
        assert jaxnb.summary(restored) == jaxnb.summary(params)
        np.testing.assert_array_equal(
            jaxnb.posterior(restored, QUERY), jaxnb.posterior(params, QUERY)
        )


@slow
def test_repr_and_summary_describe_trees():
    assert repr(fit_cached(FOREST)).splitlines()[2:] == [
        "  4 columns: 3 numeric, 1 nominal",
        "  12 Tree members: plain bootstrap, 4 columns each, mean pooling",
        "    gini splits, 2 columns per node",
    ]
    assert "3 gaussian" in repr(fit_cached(BNBDT))
    assert "rows filtered by NaiveBayes, entropy splits" in repr(fit_cached(BNBDT))
    lines = jaxnb.summary(fit_cached(TREE)).splitlines()
    assert f"Leaves per tree: {jaxnb.tree_text(fit_cached(TREE)).count(':')}" in lines
    assert lines[-1].split() == ["year", "numeric", "100%", "0%"]


def test_tree_text_formats_levels_thresholds_and_missing_values():
    sky = np.repeat(["sun", "fog", "rain", "snow"], [24, 12, 12, 12])
    wind = np.r_[np.repeat([1.7e9 + 1, 1.7e9 + 2, np.nan], [12, 6, 6]), 1.7e9 + np.arange(36) % 4]
    y = np.repeat(["sail", "row", "stay"], [12, 12, 36])
    params = jaxnb.fit(KEY, X.assign(wind=wind, heat=0.0, sky=sky), y, TREE)
    assert sorted(jaxnb.tree_text(params, missing=True).splitlines()) == [
        "sky in {sun}",
        "sky not in {sun} or missing: stay (36)",
        "|   wind <= 1700000001.5: sail (12)",
        "|   wind > 1700000001.5 or missing: row (12)",
    ]
    top = sorted(jaxnb.tree_text(params, max_depth=1).splitlines())
    assert top == ["sky in {sun}: …", "sky not in {sun}: stay (36)"]


def test_tree_text_formats_dates_and_missingness_splits():
    days = pd.to_datetime(np.repeat(["2024-01-01", "2024-01-03", None], [10, 10, 40]))
    sky = np.tile(["sun", "fog", "rain", "snow"], 15)
    table = X.assign(wind=days, heat=0.0, sky=sky)
    params = jaxnb.fit(KEY, table, np.repeat(["a", "b", "c"], [10, 10, 40]), TREE)
    assert jaxnb.tree_text(params).splitlines() == [
        "wind is present",
        "|   wind <= 2024-01-02: a (10)",
        "|   wind > 2024-01-02: b (10)",
        "wind is missing: c (40)",
    ]


@parametrize_presets
def test_unsupported_operations_raise(cfg):
    with pytest.raises(ValueError, match=r"explain requires .* Tree members\. Pass background="):
        jaxnb.explain(fit_cached(cfg), QUERY)
    with pytest.raises(ValueError, match=r"members requires .* tree_text"):
        jaxnb.members(fit_cached(cfg))
    with pytest.raises(ValueError, match=r"X is sparse.* 60 × 2,000,000 .* Use pav_gnb"):
        jaxnb.fit(
            KEY,
            sparse.eye_array(60, 2_000_000, format="csr"),
            Y,
            replace(cfg, families=TREE.families),
        )
    with pytest.raises(ValueError, match="member is 12, but the model has"):
        jaxnb.tree_text(fit_cached(cfg), N_MEMBERS)


def test_model_size_limit_uses_actual_tree_bytes(monkeypatch):
    model_bytes = sum(array.nbytes for array in fit_cached(FOREST).model.ensembles[0].members)
    monkeypatch.setattr(settings, "MAX_MODEL_BYTES", model_bytes)
    jaxnb.fit(KEY, X, Y, FOREST)
    monkeypatch.setattr(settings, "MAX_MODEL_BYTES", model_bytes - 1)
    with pytest.raises(ValueError, match=r"limit is .* 12 members .* max_depth or min_leaf_weight"):
        jaxnb.fit(KEY, X, Y, FOREST)


@pytest.mark.parametrize(
    ("preset", "keyword", "value"),
    [
        (jaxnb.bnbdt, "prior", [0.5, 0.5]),
        (jaxnb.bnbdt, "screen", 5),
        (jaxnb.bnbdt, "alpha", -1),
        (jaxnb.bagged_dt, "alpha", 1),
        (jaxnb.bagged_dt, "likelihood", "kde"),
        (jaxnb.decision_tree, "likelihood", {"x": "poisson"}),
        (jaxnb.random_forest, "prior", [0.5, 0.5]),
        (jaxnb.random_forest, "feature_fraction", 2),
        (jaxnb.random_forest, "feature_fraction", None),
        (jaxnb.pav_gnb, "max_depth", 3),
    ],
)
def test_inapplicable_keywords_are_rejected_by_name(preset, keyword, value):
    with pytest.raises((TypeError, ValueError), match=rf"^[^.]*{keyword}"):
        preset(**{keyword: value})
