"""Earlier pickles load through `migrate_pickles`, and new pickles use only stable import paths."""

import copy
import io
import json
import pickle
import sys
from pickle import loads

import cloudpickle
import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import jaxnb
from jaxnb.learners import NaiveBayes
from jaxnb.storage import RECORDS, migrate_pickles, restore_record
from jaxnb.storage.legacy_names import LEGACY_TAGS
from tests.saved_models import user_components
from tests.saved_models.write_pickles import compute_posterior
from tests.support import ROOT, slow

PICKLES = ROOT / "tests" / "saved_models" / "pickles_v3"
NAMES = sorted(path.stem for path in PICKLES.glob("*.pickle"))
EXPECTED = json.loads((PICKLES / "posteriors.json").read_text())
ROWS = json.loads((PICKLES / "rows.json").read_text())
FAST_NAMES = "pav_gnb", "user_components"

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def load_legacy(name, suffix="pickle"):
    path = PICKLES / f"{name}.{suffix}"
    with migrate_pickles():
        return loads(path.read_bytes()) if suffix == "pickle" else joblib.load(path)


def copy_with_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("suffix", ["pickle", "joblib"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in FAST_NAMES else slow) for name in EXPECTED]
)
def test_legacy_pickle_keeps_its_posteriors(name, suffix):
    model, expected = load_legacy(name, suffix), EXPECTED[name]
    for candidate in (model, copy_with_pickle(model), copy_with_joblib(model)):
        posterior = compute_posterior(candidate, ROWS[expected["rows"]])
        np.testing.assert_allclose(posterior, expected["posterior"], atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_new_pickle_names_only_stable_paths(name):
    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, attribute):
            paths.add(f"{module}.{attribute}")
            return super().find_class(module, attribute)

    paths = set()
    RecordingUnpickler(io.BytesIO(pickle.dumps(load_legacy(name)))).load()
    estimators = {f"jaxnb.sklearn.{estimator}" for estimator in jaxnb.sklearn.__all__}
    internal_paths = {path for path in paths if path.startswith("jaxnb")} - estimators
    assert internal_paths == {"jaxnb.storage.restore_record"}


def test_legacy_config_equals_a_new_one():
    family = jaxnb.Family(NaiveBayes(ddof=1, alpha=0.5), "stratified", jaxnb.Subspace(0.5), 4)
    expected = jaxnb.Config((family,), likelihood={"visits": "poisson"})
    assert load_legacy("config") == expected
    assert jax.tree.structure(load_legacy("config").families) == jax.tree.structure(
        expected.families
    )
    blend = load_legacy("config_blend")
    assert copy_with_pickle(blend) == blend


def test_legacy_cached_properties_are_dropped():
    assert b"categories_of" in (PICKLES / "pav_gnb.pickle").read_bytes()
    assert tuple(vars(load_legacy("pav_gnb").schema)) == RECORDS["schema"].field_names


@slow
def test_legacy_estimators_resume_partial_fit():
    X, y = pd.DataFrame(ROWS["mixed"]), np.array(["high", "low"] * 18)
    X["joined"] = pd.to_datetime(X["joined"])
    estimator = load_legacy("estimator_partial_fit").partial_fit(X, y)
    assert estimator.stream_.n_rows == 60 + 36
    pending = copy_with_pickle(load_legacy("estimator_pending_labels"))
    assert clone(pending).partial_fit(X, y).classes_.tolist() == ["high", "low"]
    assert pending.partial_fit(X, y).classes_.tolist() == ["high", "low", "mid"]


def test_migrate_pickles_restores_all_state(monkeypatch):
    def get_snapshot():
        modules = {name: m for name, m in sys.modules.items() if name.startswith("jaxnb")}
        classes = {tag: record.cls for tag, record in RECORDS.items()}
        return {name: dict(vars(value)) for name, value in [*modules.items(), *classes.items()]}

    monkeypatch.setitem(LEGACY_TAGS, "jaxnb.removed.module", {"OldFamily": "family"})
    content, before = b"cjaxnb.removed.module\nOldFamily\n.", get_snapshot()
    with pytest.raises(ZeroDivisionError), migrate_pickles():
        with migrate_pickles():
            pass
        assert pickle.loads(content) is jaxnb.Family
        raise ZeroDivisionError
    assert get_snapshot() == before
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(content)


def test_legacy_paths_shadow_no_other_class():
    for module_name, tags in LEGACY_TAGS.items():
        for class_name, tag in tags.items():
            cls = RECORDS[tag].cls
            assert getattr(sys.modules.get(module_name), class_name, cls) is cls


@pytest.mark.parametrize("copy_value", [copy.deepcopy, copy_with_pickle, copy_with_joblib])
@pytest.mark.parametrize(
    "map_leaf",
    [
        lambda leaf: leaf,
        lambda leaf: np.stack([leaf, leaf]),
        lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), np.float32),
        lambda leaf: {"shape": [*np.shape(leaf)]},
        lambda leaf: None,
    ],
    ids=["unchanged", "stacked", "abstract", "dict", "none"],
)
def test_any_leaves_round_trip(map_leaf, copy_value):
    trees = load_legacy("blend"), load_legacy("stream"), jaxnb.pav_gnb().families
    expected = jax.tree.map(map_leaf, trees)
    actual = copy_value(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b)


def test_user_components_use_default_pickling():
    cfg = jaxnb.pav_gnb(pooling=user_components.pool_median)
    assert copy_with_pickle(cfg).families[0].pooling is user_components.pool_median
    cfg = jaxnb.pav_gnb(pooling=lambda posteriors: posteriors.max(0))
    assert loads(cloudpickle.dumps(cfg)).families[0].pooling(np.array([1, 3])) == 3


def test_newer_format_version_raises():
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade jaxnb"):
        restore_record(99, "params", {})
