"""An unseen level of an ordered column gives no evidence, although a missing value does."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxnb
from tests.exported import score_onnx
from tests.support import KEY, slow

N_ROWS = 1000
LEVELS = {"numeric": [10, 20, 30], "text": ["low", "mid", "high"]}
UNSEEN = {"numeric": 25, "text": "extreme"}


def fit_model(kind, config):
    """Missing values have a logit of 4 + 2x, and present values a logit of -1 - x."""
    rng = np.random.default_rng(0)
    codes, x = rng.choice([-1, 0, 1, 2], N_ROWS), rng.normal(size=N_ROWS)
    y = rng.random(N_ROWS) < expit(np.where(codes < 0, 4 + 2 * x, -1 - x))
    grade = pd.Categorical.from_codes(codes, LEVELS[kind], ordered=True)
    return jaxnb.fit(KEY, pd.DataFrame({"grade": grade, "x": x}), y, config)


def make_query(kind):
    return pd.DataFrame({"grade": [UNSEEN[kind], None, LEVELS[kind][0]], "x": 1.0})


@pytest.fixture(scope="module", params=LEVELS)
def case(request):
    return fit_model(request.param, jaxnb.additive()), make_query(request.param)


def test_unseen_level_adds_zero(case):
    params, query = case
    explanation = jaxnb.explain(params, query)
    assert explanation.terms == ((0,), (1,), (0, 1))
    scores = np.asarray(explanation.contributions)[:, [0, 2], 1]
    assert not scores[0].any() and (scores[1] > 0.5).all()
    np.testing.assert_allclose(explanation.posterior, jaxnb.posterior(params, query), atol=1e-5)


def test_shapley_values_distinguish_unseen_from_missing(case):
    params, query = case
    posterior = jaxnb.posterior(params, query)
    explanation = jaxnb.explain(params, query[:1], background=query[1:2])
    expected = [posterior[0] - posterior[1], [0, 0]]
    np.testing.assert_allclose(explanation.contributions[0], expected, atol=1e-5)


def test_traced_scoring_matches_the_host():
    params, query = fit_model("numeric", jaxnb.additive()), make_query("numeric")
    result = jax.jit(jaxnb.posterior)(params, query.to_numpy(np.float32))
    np.testing.assert_allclose(result, jaxnb.posterior(params, query), atol=1e-5)


def score_with_onnx(params, query, path):
    jaxnb.onnx.export(path, params)
    return score_onnx(path, query)


def test_onnx_matches_jaxnb(case, tmp_path):
    result = score_with_onnx(*case, tmp_path / "model.onnx")
    np.testing.assert_allclose(result, jaxnb.posterior(*case), atol=1e-5)


def test_concatenated_model_exports(case, tmp_path):
    params, query = case
    result = score_with_onnx(jaxnb.concatenate([params, params]), query, tmp_path / "model.onnx")
    np.testing.assert_allclose(result, jaxnb.posterior(params, query), atol=1e-5)


@slow
def test_blend_does_not_score_an_unseen_level_as_missing(tmp_path):
    params, query = fit_model("text", jaxnb.blend()), make_query("text")
    posterior = jaxnb.posterior(params, query)
    # `marginal` is P(y = 1) at x = 1, marginalized over missing and present grades.
    marginal = 0.25 * expit(6) + 0.75 * expit(-2)
    assert posterior[1, 1] > 0.9
    assert posterior[0, 1] == pytest.approx(marginal, abs=0.15)
    result = score_with_onnx(params, query, tmp_path / "model.onnx")
    np.testing.assert_allclose(result, posterior, atol=1e-4)
