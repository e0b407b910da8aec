"""Evaluating, explaining and deploying models of a numeric target, and their errors."""

import pickle
from decimal import Decimal
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics
from sklearn.utils.estimator_checks import check_estimator

import jaxnb
from jaxnb.sklearn import AdditiveClassifier, AdditiveRegressor
from tests.adapters.test_sklearn import EXPECTED_FAILED_CHECKS
from tests.numeric_targets import LOSSES, fit_model, make_features, sample_target
from tests.support import KEY, slow

X, SIGNAL = make_features(400)
OFFSET = np.random.default_rng(3).normal(0, 0.5, 400)
TARGETS = {loss: sample_target(loss, SIGNAL + OFFSET) for loss in LOSSES}
TARGETS["log_loss"] = TARGETS["squared_error"] > 0
TARGETS["squared_error"] += 1e9  # Exceeds the precision of float32.
COUNTS, POISSON = TARGETS["poisson"], jaxnb.additive(loss="poisson")
TWEEDIE_POWERS = {"squared_error": 0, "poisson": 1, "gamma": 2}


@cache
def get_model(loss):
    return fit_model(X, TARGETS[loss], loss, offset=OFFSET)


def assert_equal_means(actual, expected):
    """Compare with a tolerance that is relative to the spread, not to the magnitude."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.std(expected))


def satisfies_condition(values, condition):
    if "one_of" in condition:
        return values.isin(condition["one_of"])
    low, high = condition["above"], condition["up_to"]
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    return values.between(low, high, "right") & ~values.isin(condition.get("except", []))


def sum_scorecard(records, table):
    total = np.zeros(len(table))
    for record in records:
        conditions = [satisfies_condition(table[name], c) for name, c in record["cells"].items()]
        total += record["points"]["target"] * np.all(conditions, axis=0)
    return total


@pytest.mark.parametrize("loss", LOSSES)
def test_scorecard_and_explanations_sum_to_the_prediction(loss):
    params, inverse_link = get_model(loss), np.asarray if loss == "squared_error" else np.exp
    expected = jaxnb.predict(params, X, offset=OFFSET)
    assert_equal_means(inverse_link(sum_scorecard(jaxnb.scorecard(params), X) + OFFSET), expected)
    for background in (None, X[:20]):
        why = jaxnb.explain(params, X[:5], offset=OFFSET[:5], background=background)
        assert_equal_means(
            inverse_link(why.baseline + why.contributions.sum(1))[:, 0], expected[:5]
        )
        assert_equal_means(why.prediction, expected[:5])
        assert "row 0: prediction from" in repr(why)
        assert why.reasons(1)[0]["column"] != "noise"


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("limit", [{"max_total_bins": 30, "pairs": [("a", "b")]}, {"max_bins": 4}])
def test_scorecard_keywords_apply_to_every_loss(loss, limit):
    table = X.assign(noise=X.noise.mask(X.kind == "u", -99), kind=X.kind.replace("u", "v"))
    options = {
        "bin_edges": {"c": [-1, 0, 1]},
        "special_values": {"noise": [-99]},
        "monotone": {"c": 1},
    }
    regressor = AdditiveRegressor(loss=loss, **options, **limit)
    mean = regressor.fit(table, TARGETS[loss], offset=OFFSET).predict(table, offset=OFFSET)
    records = jaxnb.scorecard(regressor)
    logits = sum_scorecard(records, table) + OFFSET
    assert_equal_means(logits if loss == "squared_error" else np.exp(logits), mean)
    assert np.corrcoef(logits - OFFSET, SIGNAL)[0, 1] > 0.8

    terms = pd.DataFrame(records[1:]).groupby("term")
    assert terms.size().sum() <= limit.get("max_total_bins", np.inf)
    assert terms.size().filter(["a", "b"]).le(limit.get("max_bins", np.inf)).all()
    assert {"noise": {"one_of": [-99]}} in list(terms.get_group("noise").cells)
    assert {cells["c"]["up_to"] for cells in terms.get_group("c").cells} <= {-1, 0, 1, None}
    assert (np.diff([points["target"] for points in terms.get_group("c").points]) >= 0).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_cross_validation_matches_sklearn_metrics_and_separate_fits(loss, rng):
    y, weight, cfg = TARGETS[loss], rng.uniform(0.5, 1, 400), jaxnb.additive(False, loss=loss)
    result = jaxnb.cross_validate(KEY, X, y, cfg, 2, sample_weight=weight, offset=OFFSET)
    test = result.fold == 1
    params = jaxnb.fit(
        KEY, X[~test], y[~test], cfg, sample_weight=weight[~test], offset=OFFSET[~test]
    )
    assert_equal_means(result.prediction[test], jaxnb.predict(params, X[test], offset=OFFSET[test]))
    arguments = {
        "y_true": y[test],
        "y_pred": result.prediction[test],
        "sample_weight": weight[test],
    }
    expected = [
        metrics.root_mean_squared_error(**arguments),
        metrics.mean_absolute_error(**arguments),
        metrics.r2_score(**arguments),
        metrics.mean_tweedie_deviance(**arguments, power=TWEEDIE_POWERS[loss]),
    ]
    actual = result.rmse[1], result.mae[1], result.r2[1], result.deviance[1]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert repr(pickle.loads(pickle.dumps(result))).splitlines()[1].split()[1:] == [
        *result._fields[:4]
    ]


@pytest.mark.parametrize("loss", LOSSES)
def test_importance_is_the_increase_in_deviance(loss, rng):
    params, y = get_model(loss), TARGETS[loss]

    def compute_deviance(table):
        mean = jaxnb.predict(params, table, offset=OFFSET)
        return metrics.mean_tweedie_deviance(y, mean, power=TWEEDIE_POWERS[loss])

    permuted = np.mean([compute_deviance(X.assign(c=rng.permutation(X.c))) for _ in range(10)])
    importance = jaxnb.importance(KEY, params, X, y, offset=OFFSET)
    np.testing.assert_allclose(importance[2], permuted - compute_deviance(X), rtol=0.15)
    assert importance.argmin() == 3


@pytest.mark.parametrize("loss", [*LOSSES, "log_loss"])
def test_saved_model_predicts_the_same(loss, tmp_path):
    params = get_model(loss)
    jaxnb.save(tmp_path / "model", params)
    for loaded in (jaxnb.load(tmp_path / "model"), pickle.loads(pickle.dumps(params))):
        assert jaxnb.summary(loaded) == jaxnb.summary(params)
        np.testing.assert_array_equal(
            jaxnb.predict(loaded, X, offset=OFFSET), jaxnb.predict(params, X, offset=OFFSET)
        )


@slow
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "log_loss"])
def test_onnx_matches_jaxnb(loss, tmp_path):
    table = X.rename(columns={"a": "offset"})
    params = fit_model(table, TARGETS[loss], loss, offset=OFFSET)
    jaxnb.onnx.export(tmp_path / "model", params)
    inputs = {name: values.to_numpy() for name, values in table.items()}
    inputs |= {"offset_": inputs["offset"], "offset": OFFSET}
    name, score = (
        ("prediction", jaxnb.predict) if loss in LOSSES else ("posterior", jaxnb.posterior)
    )
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model").run([name], inputs)
    assert_equal_means(actual, score(params, table, offset=OFFSET))


@slow
@pytest.mark.parametrize("loss", LOSSES)
def test_regressor_passes_sklearn_checks(loss):
    results = check_estimator(
        AdditiveRegressor(loss=loss), expected_failed_checks=EXPECTED_FAILED_CHECKS, on_fail=None
    )
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 40


def test_estimators_match_the_functions():
    regressor = AdditiveRegressor(loss="poisson").fit(X, COUNTS, offset=pd.Series(OFFSET))
    expected = jaxnb.predict(get_model("poisson"), X, offset=OFFSET)
    np.testing.assert_array_equal(regressor.predict(X, offset=OFFSET), expected)
    assert regressor.score(X, COUNTS, offset=OFFSET) == metrics.r2_score(COUNTS, expected)
    assert regressor.feature_importances_.argmin() == 3
    classifier = AdditiveClassifier().fit(X, TARGETS["log_loss"], offset=OFFSET)
    expected = jaxnb.posterior(get_model("log_loss"), X, offset=OFFSET)
    np.testing.assert_allclose(classifier.predict_proba(X, offset=OFFSET), expected, atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y.astype(np.uint8)[:, None],
        lambda y: pd.Series(y, dtype="Int64"),
        lambda y: pd.DataFrame({"count": y}),
        lambda y: [Decimal(value) for value in y],
        pl.Series,
    ],
)
def test_target_may_have_any_numeric_type(convert):
    params = fit_model(X, convert(COUNTS), "poisson", offset=list(OFFSET))
    expected = jaxnb.predict(get_model("poisson"), X, offset=OFFSET)
    np.testing.assert_array_equal(jaxnb.predict(params, X, offset=pl.Series(OFFSET)), expected)


def replace_row(values, value):
    return [*values[:3], value, *values[4:]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": replace_row(COUNTS, -2)}, "y is -2 in row 3, but loss='poisson' needs a non-neg"),
        ({"y": replace_row(COUNTS, None)}, r"y has a missing value \(NaN\) in row 3"),
        ({"y": pd.Series(replace_row(COUNTS, None), dtype="Int64")}, "missing value .* row 3"),
        ({"y": replace_row(COUNTS, np.inf)}, r"y has an infinite value \(inf\) in row 3"),
        ({"y": X.kind}, "y is '.' in row 0, which is not a number"),
        ({"y": 0 * COUNTS}, "y is 0 in every row"),
        ({"y": 1e40 * COUNTS}, "y has a median magnitude of .* another unit"),
        ({"cfg": jaxnb.additive(loss="gamma")}, r"y is 0 in row \d+, but .* positive target"),
        ({"offset": OFFSET[1:]}, "offset has 399 values, but X has 400 rows"),
        ({"offset": replace_row(OFFSET, -np.inf)}, "offset has an infinite .* row 3.*exposure"),
        ({"offset": np.linspace(1, 365, 400)}, r"from 1 to 365.*offset=np.log\(exposure\)"),
        ({"y": pd.to_timedelta(COUNTS, "D")}, "not a number.* days for a duration"),
        ({"offset": "a"}, "offset is 'a', which is not a number"),
        ({"offset": pd.Series(OFFSET)[::-1]}, "indexes of X and offset"),
        ({"cfg": jaxnb.additive(), "y": X.kind, "offset": OFFSET}, r"shape \(400, 3\)"),
        ({"cfg": jaxnb.blend(), "y": X.kind, "offset": 0}, r"only additive\(\) without calib"),
        ({"cfg": jaxnb.additive(calibration="oob"), "offset": 0}, "without calibration"),
        *(
            ({"cfg": preset(), "y": y}, r"additive\(loss='squared_error'\)")
            for preset in (jaxnb.pav_gnb, jaxnb.blend, jaxnb.random_forest, jaxnb.additive)
            for y in (SIGNAL, (1e4 * SIGNAL).astype(int))
        ),
    ],
)
def test_fit_rejects_invalid_targets_and_offsets(overrides, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.fit(**{"key": KEY, "X": X, "y": COUNTS, "cfg": POISSON, **overrides})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse"}, "loss is 'mse'. Pass one of .*'squared_error'"),
        ({"loss": "gamma", "prior": [0.5, 0.5]}, "prior is set, but loss='gamma' has no classes"),
        ({"loss": "gamma", "calibration": "oob"}, "calibration is 'oob', but loss='gamma'"),
        ({"loss": "gamma", "n_classes": 2}, "n_classes is 2, but loss='gamma'"),
    ],
)
def test_preset_rejects_options_for_classes(options, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.additive(**options)


def test_functions_that_need_classes_name_predict():
    params = get_model("poisson")
    scorers = "posterior", "log_posterior", "member_posteriors", "log_joint", "uncertainty"
    arguments = {
        **dict.fromkeys(scorers, (params, X)),
        **dict.fromkeys(("oob_posterior", "oob_curve", "tune"), (KEY, X, COUNTS, POISSON)),
        "calibrate": (params, X, COUNTS),
    }
    for name, values in arguments.items():
        with pytest.raises(ValueError, match=f"^{name} needs classes, but .*poisson.* Use predict"):
            getattr(jaxnb, name)(*values)


@pytest.mark.parametrize("loss", ["poisson", "log_loss"])
def test_scoring_requires_an_offset_exactly_if_the_fit_had_one(loss):
    params, y = get_model(loss), TARGETS[loss]
    for function, arguments in [
        (jaxnb.predict, (params, X)),
        (jaxnb.explain, (params, X)),
        (jaxnb.importance, (KEY, params, X, y)),
    ]:
        with pytest.raises(ValueError, match="offset is None, but the model was fitted with"):
            function(*arguments)
    with pytest.raises(ValueError, match="offset is set, but the model was fitted without"):
        jaxnb.predict(fit_model(X[:50], y[:50], loss), X, offset=OFFSET)


@pytest.mark.parametrize("make_vector", [np.array, list, pd.Series, pl.Series])
def test_numeric_strings_are_parsed_as_a_target(make_vector):
    params = fit_model(X, make_vector([str(count) for count in COUNTS]), "poisson", offset=OFFSET)
    actual, expected = (jaxnb.predict(p, X, offset=0) for p in (params, get_model("poisson")))
    np.testing.assert_array_equal(actual, expected)
