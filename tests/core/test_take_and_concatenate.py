"""Selecting members with `take`, and merging ensembles with `concatenate`."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnb
from tests.core.cases import (
    CFG,
    FOREST,
    N_MEMBERS,
    OTHER_KEY,
    SINGLE_MEMBER,
    TWO_FAMILIES,
    X,
    Y,
    fit_cached,
    make_cases,
)
from tests.support import KEY, assert_close, make_blobs, slow


@pytest.mark.parametrize("cfg", make_cases({"pav_gnb": CFG}, {"forest": FOREST}))
def test_take_accepts_indices_mask_or_slice(cfg):
    params = fit_cached(cfg)
    members = jaxnb.member_posteriors(params, X)
    for selection in ([4, 2, 2], [-1, 0, 1], np.isin(range(len(members)), [0, 1, 3]), slice(1, 4)):
        subset = jaxnb.take(params, selection)
        assert_close(jaxnb.member_posteriors(subset, X), members[selection])
        assert_close(jaxnb.posterior(subset, X), members[selection].mean(0))
    assert " 3 " in repr(subset)


def test_take_indexes_across_families_and_drops_empty_family():
    params = fit_cached(TWO_FAMILIES)
    members = jaxnb.member_posteriors(params, X)
    assert_close(jaxnb.member_posteriors(jaxnb.take(params, [1, 6, 9]), X), members[[1, 6, 9]])
    assert_close(jaxnb.posterior(jaxnb.take(params, [5, 6, 9]), X), members[[5, 6, 9]].mean(0))


def test_take_accepts_traced_indices():
    params, indices = fit_cached(CFG), np.array([4, 0, 1])
    actual = jax.jit(lambda indices: jaxnb.posterior(jaxnb.take(params, indices), X))(indices)
    assert_close(actual, jaxnb.member_posteriors(params, X)[indices].mean(0))


@pytest.mark.parametrize(
    "members", [[N_MEMBERS], [], [0.5], [True, False], np.zeros(N_MEMBERS, bool)]
)
def test_take_rejects_invalid_members(members):
    with pytest.raises(ValueError, match=r"members .* indices from 0 to 4"):
        jaxnb.take(fit_cached(CFG), members)


@pytest.mark.parametrize(
    "cfg",
    make_cases(
        {"gaussian": CFG, "kde": replace(CFG, likelihood="kde")},
        {
            "mixed": replace(CFG, likelihood={2: "nominal", 3: "poisson"}),
            "two families": TWO_FAMILIES,
            "forest": FOREST,
            "bnbdt": jaxnb.bnbdt(n_members=12),
            "blend": replace(jaxnb.blend(), calibration=None),
            "additive": jaxnb.additive(n_members=6),
        },
    ),
)
@slow
def test_concatenate_preserves_member_posteriors_across_scalers(cfg, tmp_path):
    tables = []
    for seed, (scale, offset) in enumerate([(1e6, 0), (3e6, 2e6), (5e5, -1e6)]):
        table, y = make_blobs(seed=seed)
        table[:, :2] = table[:, :2] * scale + offset + 1e15
        table[:, 2:] = np.clip(table[:, 2:].round() + 1, 0, 2)
        tables.append((table, y))
    models = [jaxnb.fit(jax.random.key(seed), *table, cfg) for seed, table in enumerate(tables)]
    query = np.concatenate([table[:30] for table, _ in tables])
    by_model = [
        np.split(jaxnb.member_posteriors(params, query), len(cfg.families)) for params in models
    ]
    # The members are ordered by family, then by model.
    expected = np.concatenate(np.concatenate(by_model, axis=1))

    concatenated = jaxnb.concatenate(models)
    jaxnb.save(tmp_path / "model", concatenated)
    nested = jaxnb.concatenate([models[0], jaxnb.concatenate(models[1:])])
    for params in (concatenated, jaxnb.load(tmp_path / "model"), nested):
        assert_close(jaxnb.member_posteriors(params, query), expected, 1e-4)
    if len(cfg.families) == 1:
        pooled = jaxnb.pool(expected, cfg.families[0].pooling)
        assert_close(jaxnb.posterior(concatenated, query), pooled, 1e-4)


def test_concatenate_preserves_moments_and_log_joint():
    models = [fit_cached(CFG), jaxnb.fit(OTHER_KEY, 300 * X + 50, Y, CFG)]
    concatenated = jaxnb.concatenate(models)
    expected = jax.tree.map(lambda *parts: np.concatenate(parts), *map(jaxnb.members, models))
    chex.assert_trees_all_close(jaxnb.members(concatenated), expected, rtol=1e-5, atol=1e-5)
    densities = np.concatenate([jaxnb.log_joint(params, X) for params in models])
    np.testing.assert_allclose(jaxnb.log_joint(concatenated, X), densities, 1e-5, 1e-5)


def test_concatenate_rejects_incompatible_models():
    for other, message in [
        (fit_cached(FOREST), "their learners or their pooling"),
        (
            fit_cached(jaxnb.pav_gnb(n_members=N_MEMBERS, pooling="log")),
            "their learners or their pooling",
        ),
        (
            jaxnb.fit(KEY, X, Y + 1, jaxnb.pav_gnb(n_members=N_MEMBERS)),
            "their labels",
        ),
    ]:
        with pytest.raises(ValueError, match=rf"models\[0\] and models\[1\] differ in {message}"):
            jaxnb.concatenate([fit_cached(CFG), other])
    for models in ([], fit_cached(CFG)):
        with pytest.raises(TypeError, match="a list of one or more params"):
            jaxnb.concatenate(models)


def test_take_and_concatenate_reject_calibrated_model():
    calibrated = jaxnb.calibrate(fit_cached(CFG), X, Y)
    with pytest.raises(ValueError, match=r"take would change the members .* calibrated"):
        jaxnb.take(calibrated, [0])
    with pytest.raises(ValueError, match=r"concatenate would change the members .* calibrated"):
        jaxnb.concatenate([fit_cached(CFG), calibrated])


def test_concatenate_preserves_posterior_of_model_with_large_offset():
    shifted_params = jaxnb.fit(KEY, X + 1e4, Y, SINGLE_MEMBER)
    with jaxnb.runtime.force("plain"):
        actual = jaxnb.member_posteriors(
            jaxnb.concatenate([fit_cached(SINGLE_MEMBER), shifted_params]), X + 1e4
        )
    assert_close(actual[1], jaxnb.posterior(shifted_params, X + 1e4), 5e-3)


@slow
def test_take_with_out_of_range_traced_index_gives_nan():
    params = fit_cached(CFG)
    score_member = jax.vmap(lambda index: jaxnb.posterior(jaxnb.take(params, index), X))
    actual = score_member(jnp.array([3, N_MEMBERS]))
    assert_close(actual[0], jaxnb.member_posteriors(params, X)[3])
    assert np.isnan(actual[1]).all()
