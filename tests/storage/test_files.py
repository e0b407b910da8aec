"""Saving, loading and pickling."""

import datetime as dt
import json
import os
import pickle
import re
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import jaxnb
from jaxnb.storage.container import compute_checksum
from jaxnb.storage.records import VERSION
from tests.support import KEY, ROOT, TOY_X, TOY_Y, slow

SAVED_MODELS = ROOT / "tests" / "saved_models"
NAIVE_BAYES = jaxnb.naive_bayes()


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    jaxnb.save(path, jaxnb.fit(KEY, TOY_X, TOY_Y, NAIVE_BAYES))
    return path


def write_container(path, structure=b"null", version=str(VERSION)):
    metadata = {"format": "jaxnb", "version": version, "checksum": compute_checksum(structure, {})}
    save_file({"structure": np.frombuffer(structure, np.uint8)}, path, metadata)


@pytest.mark.parametrize("name", ["v1-likelihoods", "v1-bnbdt", "v1-blend"])
def test_version_1_model_loads_and_round_trips(name, tmp_path):
    model = SAVED_MODELS / f"{name}.safetensors"
    rows = json.loads((SAVED_MODELS / "rows.json").read_text())
    params = jaxnb.load(model)
    expected = json.loads(model.with_suffix(".json").read_text())
    np.testing.assert_allclose(jaxnb.posterior(params, rows), expected, atol=1e-5)
    jaxnb.save(tmp_path / "resaved", params)
    for copy in (jaxnb.load(tmp_path / "resaved"), pickle.loads(pickle.dumps(params))):
        assert jax.tree.structure(copy) == jax.tree.structure(params)
        assert jaxnb.summary(copy) == jaxnb.summary(params)
        np.testing.assert_array_equal(jaxnb.posterior(copy, rows), jaxnb.posterior(params, rows))


def test_version_1_stream_loads_with_expected_posteriors():
    params = jaxnb.stream.finish(jaxnb.load(SAVED_MODELS / "v1-stream.safetensors"))
    rows, expected = (
        json.loads((SAVED_MODELS / f"{n}.json").read_text()) for n in ("rows", "v1-stream")
    )
    np.testing.assert_allclose(jaxnb.posterior(params, rows), expected, atol=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([2**62, 3]),
        np.array(["né", '"}']),
        np.array([b"\xff", b"a"]),
        np.array([dt.date(2020, 1, 1), dt.date(2021, 1, 1)]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[s]"),
    ],
)
def test_labels_and_column_names_round_trip_with_their_dtype(labels, path):
    table = pd.DataFrame({7: TOY_X[:, 0] + 1.7e9})
    jaxnb.save(path, jaxnb.fit(KEY, table, labels[TOY_Y], NAIVE_BAYES))
    predicted = jaxnb.predict(jaxnb.load(path), table)
    assert predicted.dtype == labels.dtype
    np.testing.assert_array_equal(predicted, labels[TOY_Y])


DATES_ACROSS_DST = pd.DatetimeIndex(["2024-03-30", "2024-04-02", "2024-04-05"])
RARE_SCALARS = {
    "cut": pd.cut([20.0, 60.0], [0, 40, 80]),
    "intervals of dates": pd.IntervalIndex.from_breaks(
        DATES_ACROSS_DST.tz_localize("Europe/Paris")
    ),
    "periods": pd.period_range("2024-01", periods=2, freq="Q"),
    "timestamps": pd.to_datetime([1, 2], unit="ns"),
    "a repeated hour": pd.date_range("2024-10-27 00:30Z", periods=2, freq="h").tz_convert("CET"),
    "an offset": pd.to_datetime(
        ["2024-01-01T00:00:00.000000001+05:30", "2024-01-02T00:00+05:30"], format="ISO8601"
    ),
    "pandas timedeltas": pd.to_timedelta([-1, 5], unit="ns"),
    "timedeltas": pd.Index([dt.timedelta(-1, 2, 3), dt.timedelta(4)], dtype=object),
    "times": pd.Index([dt.time(9, 30), dt.time(17, 0, 0, 1)]),
    "surrogates": pd.Index(["a\udcff", "é"], dtype=object),
}


@pytest.mark.parametrize("values", RARE_SCALARS.values(), ids=RARE_SCALARS)
def test_intervals_periods_and_times_round_trip_as_labels_and_names(values, path):
    table = pd.DataFrame(np.hstack([TOY_X, -TOY_X]), columns=values)
    params = jaxnb.fit(KEY, table, pd.Series(values.take(TOY_Y), dtype=values.dtype), NAIVE_BAYES)
    jaxnb.save(path, params)
    loaded = jaxnb.load(path)
    assert loaded.schema == params.schema
    assert list(map(str, loaded.schema.names)) == list(map(str, values))
    assert list(jaxnb.predict(loaded, table.iloc[:, ::-1])) == list(values.take(TOY_Y))


def test_only_files_with_pandas_types_require_pandas(path, monkeypatch):
    binned = path.with_name("binned")
    jaxnb.save(binned, jaxnb.fit(KEY, TOY_X, RARE_SCALARS["cut"].take(TOY_Y), NAIVE_BAYES))
    monkeypatch.setitem(sys.modules, "pandas", None)
    jaxnb.save(path, jaxnb.load(path))
    with pytest.raises(ModuleNotFoundError, match=r"binned' require the .* zone\. Install pandas"):
        jaxnb.load(binned)


@slow
def test_large_non_ascii_vocabulary_round_trips_with_small_header(path):
    letters = str.maketrans("0123456789", "абвгдежзик")
    table = pd.DataFrame({"name": [f"{i:055}".translate(letters) for i in range(300_000)]})
    cfg = jaxnb.naive_bayes(likelihood="nominal")
    jaxnb.save(path, jaxnb.fit(KEY, table, np.arange(300_000) % 2, cfg))
    # The first 8 bytes store the header length.
    assert int.from_bytes(path.read_bytes()[:8], "little") < 10_000
    assert jaxnb.predict(jaxnb.load(path), table[-4:]).tolist() == [0, 1, 0, 1]


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        jaxnb.save(path, jaxnb.fit(KEY, 2 * TOY_X, TOY_Y, NAIVE_BAYES))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_save_preserves_permissions_and_symlinks(path):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    jaxnb.save(link, jaxnb.fit(KEY, TOY_X, TOY_Y + 5, NAIVE_BAYES))
    assert jaxnb.load(path).classes.tolist() == [5, 6]
    assert path.stat().st_mode & 0o777 == 0o600


def test_custom_pooling_function_cannot_be_saved(path):
    def pool_max(posteriors):
        return posteriors.max(0)

    with pytest.raises(ValueError, match=r"pooling is pool_max\. The file format cannot serialize"):
        jaxnb.save(path, jaxnb.fit(KEY, TOY_X, TOY_Y, jaxnb.naive_bayes(pooling=pool_max)))


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda p: p.write_bytes(b""), "is corrupt or not a jaxnb model"),
        (lambda p: p.write_bytes(p.read_bytes()[:-3]), "is corrupt"),
        (lambda p: p.write_bytes(p.read_bytes()[:-3] + b"bad"), "is corrupt: checksum mismatch"),
        (lambda p: p.write_bytes(p.read_bytes().replace(b"[0,1]", b"[1,0]")), "is corrupt"),
        (lambda p: p.write_bytes(pickle.dumps(TOY_X)), "is corrupt or not a jaxnb model"),
        (lambda p: save_file({"weight": TOY_X}, p), "is not a jaxnb model"),
        (lambda p: write_container(p, version="99"), "has format version 99.*Upgrade jaxnb"),
        (
            lambda p: write_container(p, structure=b'{"builtins.print": {}}'),
            "is corrupt: it contains no model",
        ),
    ],
)
def test_invalid_file_error_includes_path(corrupt_file, message, path):
    corrupt_file(path)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}' {message}"):
        jaxnb.load(path)


def test_missing_file_or_directory_error_includes_path(path):
    missing_path = path.parent / "nowhere" / "model"
    with pytest.raises(FileNotFoundError, match="nowhere/model"):
        jaxnb.load(missing_path)
    with pytest.raises(FileNotFoundError, match="nowhere/model"):
        jaxnb.save(missing_path, jaxnb.load(path))


def test_metadata_round_trips_and_is_checksummed(path):
    params = jaxnb.load(path)
    assert (
        jaxnb.load_metadata(path)
        == jaxnb.load_metadata(SAVED_MODELS / "v1-bnbdt.safetensors")
        == {}
    )
    metadata = {
        "threshold": np.float32(0.25),
        "note": "für Q3",
        "costs": {"tensor": (1, None, True)},
    }
    jaxnb.save(path, params, metadata=metadata | {"curve": np.arange(2)})
    expected = metadata | {"costs": {"tensor": [1, None, True]}, "curve": [0, 1]}
    assert jaxnb.load_metadata(path) == expected
    assert jax.tree.structure(jaxnb.load(path)) == jax.tree.structure(params)
    path.write_bytes(path.read_bytes().replace(b"0.25", b"0.75"))
    with pytest.raises(ValueError, match="checksum mismatch"):
        jaxnb.load_metadata(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("note", "metadata is a str. Pass a dict"),
        ({"costs": {0: 1}}, r"metadata\['costs'\] has the key 0"),
        ({"days": [dt.date(2024, 1, 1)]}, r"metadata\['days'\]\[0\] is a date"),
        ({"threshold": np.inf}, r"metadata\['threshold'\] is inf"),
    ],
)
def test_non_serializable_metadata_is_rejected(metadata, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxnb.save(path, jaxnb.load(path), metadata=metadata)


def test_fitted_estimator_is_accepted_as_params(path):
    estimator = jaxnb.sklearn.BaggedNBClassifier(n_members=2)
    with pytest.raises(ValueError, match=r"BaggedNBClassifier has no fitted.*Call its fit"):
        jaxnb.save(path, estimator)
    jaxnb.save(path, estimator.fit(TOY_X, TOY_Y))
    assert repr(jaxnb.load(path)) == repr(estimator.params_)
    assert jaxnb.concatenate([estimator, jaxnb.take(estimator, [0])]).model.n_members == 3
    assert jaxnb.drift(estimator, TOY_X + 2).out_of_range.tolist() == [0.5]


def test_params_html_escapes_labels():
    html = jaxnb.fit(KEY, TOY_X, np.array(["<b>", "a&b"])[TOY_Y], NAIVE_BAYES)._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html
