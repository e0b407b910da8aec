"""Subclasses of `NaiveBayes`, with and without overridden methods."""

from dataclasses import dataclass, replace

import chex
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxnb
from jaxnb.backend.namespace import use_backend
from jaxnb.learners import NaiveBayes
from tests import oracle
from tests.core.cases import CFG, X, Y, fit_cached
from tests.support import KEY, assert_close, fit_and_score, make_single_member_config, slow


def replace_learner(cfg, learner):
    return replace(cfg, families=(replace(*cfg.families, learner=learner),))


class EmptySubclass(NaiveBayes):
    pass


@dataclass(frozen=True)
class EmptyDataclass(NaiveBayes):
    pass


COUNTS = sparse.csr_array(np.abs(X).round())
FEATURES = {
    "screen": lambda cfg: fit_and_score(
        X, Y, replace(cfg, families=(replace(*cfg.families, columns=jaxnb.Subspace(1.0, 2)),))
    ),
    "sparse": lambda cfg: jaxnb.posterior(jaxnb.fit(KEY, COUNTS, Y, cfg), COUNTS),
    "stream": lambda cfg: jaxnb.posterior(jaxnb.fit_stream(KEY, [(X, Y)], cfg), X),
    "dask": lambda cfg: jaxnb.posterior(jaxnb.dask.fit(KEY, da.from_array(X, 45), Y, cfg), X),
    "explain": lambda cfg: jaxnb.explain(fit_cached(cfg), X).contributions,
    "importance": lambda cfg: jaxnb.importance(KEY, fit_cached(cfg), X, Y, n_swaps=90),
    "log_joint": lambda cfg: jaxnb.log_joint(fit_cached(cfg), X),
    "members": lambda cfg: jaxnb.members(fit_cached(cfg)),
    "uncertainty": lambda cfg: jaxnb.uncertainty(fit_cached(cfg), X),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("subclass", [EmptySubclass, EmptyDataclass])
@slow
@use_backend("jax")  # A subclass always runs on JAX, so the base class must too.
def test_empty_subclass_supports_every_feature(subclass, feature):
    actual = FEATURES[feature](replace_learner(CFG, subclass(ddof=1)))
    chex.assert_trees_all_close(actual, FEATURES[feature](CFG), rtol=0, atol=1e-6)


def test_empty_subclass_does_not_densify_sparse_input():
    wide = sparse.eye_array(4000, 300_000, format="csr")  # A dense copy would need 4.8 GB.
    actual = fit_and_score(
        wide, np.arange(4000) % 2, make_single_member_config(EmptySubclass()), wide[:4]
    )
    np.testing.assert_array_equal(actual.argmax(1), [0, 1, 0, 1])


class EqualPriors(NaiveBayes):
    def fit(self, key, shared, data, y, weight, columns):
        member = super().fit(key, shared, data, y, weight, columns)
        return member._replace(prior=jnp.full_like(member.prior, 1 / 3))


class Tempered(NaiveBayes):
    def log_scores(self, shared, member, data):
        return super().log_scores(shared, member, data) / 4


@pytest.mark.parametrize("path", [None, "plain", "products"])
@slow
def test_overridden_fit_and_log_scores_are_used(path):
    bags = jaxnb.draw(KEY, X, Y, CFG)
    equal = oracle.compute_member_scores(X, Y, *bags, X, ddof=1, prior=np.ones(3) / 3)
    tempered = oracle.compute_member_scores(X, Y, *bags, X, ddof=1) / 4
    with jaxnb.runtime.force(path):
        for subclass, scores in ((EqualPriors, equal), (Tempered, tempered)):
            actual = fit_and_score(X, Y, replace_learner(CFG, subclass(ddof=1)))
            assert_close(actual, oracle.pool(scores, "mean"))


@slow
@pytest.mark.parametrize("subclass", [EqualPriors, Tempered])
def test_overridden_methods_are_used_for_sparse_input(subclass):
    cfg = replace(replace_learner(CFG, subclass()), likelihood="multinomial")
    assert_close(fit_and_score(COUNTS, Y, cfg), fit_and_score(COUNTS.toarray(), Y, cfg))


def test_features_that_bypass_overrides_raise():
    with pytest.raises(ValueError, match="cannot be streamed"):
        FEATURES["stream"](replace_learner(CFG, EqualPriors(ddof=1)))
    with pytest.raises(ValueError, match="screen needs"):
        FEATURES["screen"](replace_learner(CFG, EqualPriors(ddof=1)))
    for feature in ("explain", "log_joint"):
        with pytest.raises(ValueError, match=f"{feature} requires"):
            FEATURES[feature](replace_learner(CFG, Tempered(ddof=1)))
