"""A config's errors name the parameter that was passed, and its members are distinct."""

import numpy as np
import pytest

import jaxnb
from jaxnb import Config, Family, Subspace, Tree
from tests.support import KEY, get_draw_counts, make_blobs

FAMILIES = (Family(Tree()),)
INVALID_CALLS = {
    "rows is 'x'. Pass one of": lambda: Family(Tree(), rows="x"),
    "bootstrap is 'x'. Pass one of": lambda: jaxnb.additive(bootstrap="x"),
    "learner is 'tree'. Pass an instance": lambda: Family("tree"),
    "learner is <class": lambda: Family(Tree),
    "learner is Config": lambda: Family(jaxnb.pav_gnb()),
    "columns is 0.5. Pass a Subspace": lambda: Family(Tree(), columns=0.5),
    "fraction is 2": lambda: Subspace(2),
    "feature_fraction is 2": lambda: jaxnb.pav_gnb(feature_fraction=2),
    "feature_fraction is 3": lambda: jaxnb.random_forest(feature_fraction=3),
    "screen is 0": lambda: Subspace(screen=0),
    "labels is 3": lambda: Config(FAMILIES, labels=3),
    "likelihood is .'kde', 'kde'": lambda: Config(FAMILIES, ("kde", "kde")),
    "calibration is array": lambda: Config(FAMILIES, calibration=np.ones(2)),
    "'max_depth' is not a keyword.* are pairs, monotone, ": lambda: jaxnb.additive(max_depth=3),
    "'max_depth' is not a keyword.* are trees, ": lambda: jaxnb.blend(max_depth=3),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_error_names_invalid_parameter(message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        INVALID_CALLS[message]()


@pytest.mark.parametrize("groups", [None, np.arange(90) // 3], ids=["rows", "groups"])
def test_folds_are_reassigned_every_six_members(groups):
    _, y = make_blobs()
    draws = get_draw_counts(KEY, y, jaxnb.additive(n_members=12), groups=groups)
    assert len(np.unique(draws, axis=0)) == 12
    assert (draws.reshape(2, 6, 90).sum(1) == 5).all()
    prefix = get_draw_counts(KEY, y, jaxnb.additive(n_members=8), groups=groups)
    np.testing.assert_array_equal(prefix, draws[:8])
