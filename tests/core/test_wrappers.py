"""A learner behaves the same inside a wrapper."""

import numpy as np
import pytest

import jaxnb
from jaxnb.core.wrapper import Capabilities
from jaxnb.learners import ByLength, Filtered, Learner, NaiveBayes, Tree
from jaxnb.training.selection import Separate
from tests.support import KEY, fit_and_score, make_blobs, slow


def test_capabilities_lists_every_learner_flag():
    flags = {name for name, value in vars(Learner).items() if isinstance(value, bool)}
    assert flags == set(Capabilities._fields)


@pytest.mark.parametrize("flag", Capabilities._fields)
def test_every_wrapper_forwards_each_flag(flag):
    value = not getattr(Learner, flag)
    inner, other = type("Inner", (Learner,), {flag: value})(), NaiveBayes()
    for wrapper in (
        Separate(inner),
        Filtered(other, inner),
        ByLength(inner, other, 10),
        ByLength(other, Separate(inner), 10),
    ):
        assert getattr(wrapper, flag) == value


@slow
def test_calibration_preserves_prior_of_concatenated_models(rng):
    y = (rng.random(3000) < 0.05).astype(int)
    X = rng.normal(size=(3000, 2)) + y[:, None]
    cfg = jaxnb.naive_bayes(likelihood="kde", prior=[0.5, 0.5])
    fits = [jaxnb.fit(KEY, X[rows], y[rows], cfg) for rows in (slice(1000), slice(1000, 2000))]
    concatenated, single = (
        jaxnb.posterior(jaxnb.calibrate(params, X[2000:], y[2000:]), X)[:, 1].mean()
        for params in (jaxnb.concatenate(fits), fits[0])
    )
    assert concatenated == pytest.approx(single, abs=0.03)
    assert concatenated > 0.25


@pytest.mark.parametrize("max_rows", [10, 1000])
@slow
def test_drawn_bags_reproduce_weighted_by_length_fit(max_rows, rng):
    X, y = make_blobs()
    weight = rng.lognormal(size=len(y))
    cfg = jaxnb.Config((jaxnb.Family(ByLength(Tree(), NaiveBayes(), max_rows), n_members=8),))
    bags = jaxnb.draw(KEY, X, y, cfg, sample_weight=weight)
    np.testing.assert_allclose(
        fit_and_score(X, y, cfg, sample_weight=weight, bags=bags),
        fit_and_score(X, y, cfg, sample_weight=weight),
        atol=1e-5,
    )
