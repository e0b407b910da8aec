"""`draw`, and fits with user-supplied `Bags`."""

from dataclasses import dataclass, replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxnb
from jaxnb import Bags
from jaxnb.learners import Learner
from tests import oracle
from tests.core.cases import (
    CFG,
    FOREST,
    N_MEMBERS,
    OTHER_KEY,
    SINGLE_MEMBER,
    TWO_FAMILIES,
    WEIGHT,
    X,
    Y,
    make_cases,
)
from tests.support import KEY, assert_close, fit_and_score, slow


@dataclass(frozen=True)
class Spy(Learner):
    """Each member records its `weight`, in the caller's row order, and its `columns`."""

    resamples: bool = False

    def fit(self, key, shared, data, y, weight, columns):
        return jnp.zeros(len(Y)).at[data.rows.source].add(weight), columns


@pytest.mark.parametrize(
    ("bootstrap", "resamples"),
    [
        ("stratified", False),
        ("plain", True),
        *(pytest.param(b, False, marks=slow) for b in ("plain", "balanced", "poisson", "none")),
    ],
)
def test_draw_matches_weights_and_columns_passed_to_learner(bootstrap, resamples):
    cfg = jaxnb.Config((jaxnb.Family(Spy(resamples), bootstrap, jaxnb.Subspace(0.5), N_MEMBERS),))
    bags = jaxnb.draw(KEY, X, Y, cfg, sample_weight=WEIGHT)
    weights, columns = jaxnb.fit(KEY, X, Y, cfg, sample_weight=WEIGHT).model.ensembles[0].members
    np.testing.assert_allclose(bags.rows * WEIGHT / WEIGHT[WEIGHT > 0].mean(), weights, 1e-5)
    np.testing.assert_array_equal(bags.columns, columns, strict=True)
    assert not bags.rows[:, WEIGHT == 0].any()


def test_draw_counts_are_integers_with_fractional_weights():
    """Integer counts let `np.repeat(X, rows.astype(int), axis=0)` reconstruct the bag."""
    rows = jaxnb.draw(KEY, X, Y, jaxnb.pav_gnb(), sample_weight=WEIGHT).rows
    np.testing.assert_array_equal(rows, rows.round())


@pytest.mark.parametrize(
    "cfg",
    make_cases(
        {"pav_gnb": CFG, "two families": TWO_FAMILIES, "forest": FOREST},
        {
            "rf_nb": jaxnb.rf_nb(n_members=N_MEMBERS),
            "naive_bayes": SINGLE_MEMBER,
            "screen": jaxnb.pav_gnb(n_members=N_MEMBERS, screen=2),
            "calibrated": replace(CFG, calibration="oob"),
            "tree": jaxnb.decision_tree(),
            "bnbdt": jaxnb.bnbdt(n_members=12),
            "blend": jaxnb.blend(),
            "additive": jaxnb.additive(n_members=2),
        },
    ),
)
@slow
def test_fit_with_drawn_bags_matches_default_fit(cfg):
    kwargs = {"sample_weight": WEIGHT}
    bags = jaxnb.draw(KEY, X, Y, cfg, **kwargs)
    assert isinstance(bags, Bags) == (len(cfg.families) == 1)
    tolerance = 1e-3 if cfg.calibration else 1e-5  # Newton's method stops at a tolerance.
    expected = fit_and_score(X, Y, cfg, **kwargs)
    assert_close(fit_and_score(X, Y, cfg, bags=bags, **kwargs), expected, tolerance)
    other_bags = jaxnb.draw(OTHER_KEY, X, Y, cfg, **kwargs)
    if cfg.families[0].n_members > 1:
        assert np.abs(fit_and_score(X, Y, cfg, bags=other_bags, **kwargs) - expected).max() > 0.01


@pytest.mark.parametrize("field", Bags._fields)
def test_omitted_bags_field_is_drawn_from_key(field):
    default_bags, other = (jaxnb.draw(key, X, Y, CFG) for key in (KEY, OTHER_KEY))
    kwargs = {field: getattr(other, field)}
    expected = fit_and_score(X, Y, CFG, bags=default_bags._replace(**kwargs))
    assert_close(fit_and_score(X, Y, CFG, bags=Bags(**kwargs)), expected)


def test_fractional_and_traced_bags_match_oracle(rng):
    bags = Bags(rng.exponential(size=(N_MEMBERS, 90)), rng.random((N_MEMBERS, 4)) < 0.7)
    expected = softmax(oracle.compute_member_scores(X, Y, *bags, X, ddof=1), axis=2)

    def compute_member_posteriors(bags):
        return jaxnb.member_posteriors(jaxnb.fit(KEY, X, Y, jaxnb.pav_gnb(), bags=bags), X)

    assert_close(compute_member_posteriors(bags), expected)
    traced = jax.jit(compute_member_posteriors)
    assert_close(traced(bags), expected)
    bags.rows[0, 0] = -1  # A traced value cannot raise, so the result must be NaN.
    assert np.isnan(traced(bags)[0]).all()


def test_draw_under_jit_matches_eager():
    actual = jax.jit(lambda key, y: jaxnb.draw(key, X, y, CFG))(KEY, Y)
    chex.assert_trees_all_equal(actual, jaxnb.draw(KEY, X, Y, CFG))


def test_oob_posterior_uses_supplied_bags(rng):
    rows = rng.exponential(size=(N_MEMBERS, 90)) * (rng.random((N_MEMBERS, 90)) < 0.7)
    bags, is_out_of_bag = Bags(rows, rng.random((N_MEMBERS, 4)) < 0.7), (rows == 0)[..., None]
    members = softmax(oracle.compute_member_scores(X, Y, *bags, X, ddof=1), axis=2)
    with np.errstate(invalid="ignore"):
        expected = (members * is_out_of_bag).sum(0) / is_out_of_bag.sum(0)
    assert np.isnan(expected).any()
    assert_close(jaxnb.oob_posterior(KEY, X, Y, CFG, bags=bags), expected)
    with_drawn_bags = jaxnb.oob_posterior(OTHER_KEY, X, Y, CFG, bags=jaxnb.draw(KEY, X, Y, CFG))
    assert_close(with_drawn_bags, jaxnb.oob_posterior(KEY, X, Y, CFG))


@pytest.mark.parametrize(
    ("bags", "error", "message"),
    [
        (
            Bags(np.ones((N_MEMBERS, 89))),
            ValueError,
            r"bags.rows has the shape \(5, 89\).* 90 rows",
        ),
        (Bags(np.ones(90)), ValueError, r"bags.rows has the shape \(90,\)"),
        (Bags(np.ones((0, 90))), ValueError, r"bags.rows has the shape \(0, 90\)"),
        (
            Bags(columns=np.ones((N_MEMBERS, 3))),
            ValueError,
            r"bags.columns has the shape .* 4 columns",
        ),
        (
            Bags(np.ones((N_MEMBERS, 90)), np.ones((2, 4))),
            ValueError,
            "bags.columns .* the same members",
        ),
        (Bags(1 - 2 * np.eye(N_MEMBERS, 90, 3)), ValueError, r"bags.rows\[0, 3\] is -1"),
        (Bags(np.full((N_MEMBERS, 90), np.nan)), ValueError, r"bags.rows\[0, 0\] is nan"),
        (Bags(np.full((N_MEMBERS, 90), np.inf)), ValueError, r"bags.rows\[0, 0\] is inf"),
        (np.ones((N_MEMBERS, 90)), TypeError, "bags must be a jaxnb.Bags"),
        ((Bags(), Bags()), TypeError, "bags must be a jaxnb.Bags"),
    ],
)
def test_invalid_bags_raise_descriptive_error(bags, error, message):
    for function in (jaxnb.fit, jaxnb.oob_posterior):
        with pytest.raises(error, match=message):
            function(KEY, X, Y, CFG, bags=bags)


def test_variance_is_accurate_for_bag_far_from_class_mean():
    shifted = X + 2000 * Y[:, None]
    bags = Bags(rows=(Y[:, None] == np.arange(3)).reshape(1, -1))
    params = jaxnb.fit(
        KEY, shifted.repeat(3, 0), np.tile(np.arange(3), 90), SINGLE_MEMBER, bags=bags
    )
    expected = [shifted[k == Y].var(0) for k in range(3)]
    np.testing.assert_allclose(jaxnb.members(params).variance[0], expected, rtol=2e-3)


def test_empty_bag_gives_class_prior():
    params = jaxnb.fit(KEY, X, Y, SINGLE_MEMBER, bags=Bags(rows=np.zeros((1, 90))))
    assert_close(jaxnb.posterior(params, X), np.tile(np.bincount(Y) / 90, (90, 1)))


def test_row_with_duplicate_in_bag_is_not_out_of_bag():
    rows = np.ones((N_MEMBERS, 180))
    rows[:, :2] = rows[:, 90] = 0  # Exclude both copies of row 0, and one copy of row 1.
    actual = jaxnb.oob_posterior(KEY, np.tile(X, (2, 1)), np.tile(Y, 2), CFG, bags=Bags(rows=rows))
    assert np.flatnonzero(~np.isnan(actual[:, 0])).tolist() == [0, 90]


def test_bags_incompatible_with_calibration_are_rejected():
    calibrated = replace(CFG, calibration="oob")
    with pytest.raises(ValueError, match="must have out-of-bag rows"):
        jaxnb.fit(KEY, X, Y, calibrated, bags=Bags(rows=np.full((N_MEMBERS, 90), 0.5)))
    with pytest.raises(ValueError, match="must use a bootstrap"):
        one_column = Bags(columns=np.eye(X.shape[1])[:1])
        jaxnb.fit(KEY, X, Y, replace(SINGLE_MEMBER, calibration="oob"), bags=one_column)
    table, labels, counts = [["a"], ["b"], ["c"]] * 2, [0, 0, 0, 1, 1, 1], [20, 5, 9, 3, 14, 6]
    with pytest.raises(ValueError, match="table of counts"):
        jaxnb.draw(KEY, table, labels, jaxnb.pav_gnb(calibration="oob"), sample_weight=counts)
