"""`drift` compares a new table with the training profile that a model stores."""

import pickle

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxnb
from jaxnb import stream
from jaxnb.tables import profile
from tests.support import KEY, ROOT, make_blobs, mark_slow_after, slow

NAIVE_BAYES = jaxnb.naive_bayes()
NAN = np.nan
TRAIN = pd.DataFrame(
    {
        "age": [20, 30, None, 50],
        "<plan>": ["a", "b", "a", None],
        "joined": pd.to_datetime(["2020-01-01", "2020-06-01", "2021-01-01", "2022-03-05"]),
    }
)
QUERY = pd.DataFrame(
    {
        "id": range(5),
        "joined": ["2020-01-01", "2022-03-06", "n/a", None, "2021-01-01"],
        "<plan>": [" A", "<c>", "d", "d", ""],
        "age": [19.9, 20, 50, np.inf, 51],
    }
)
LABELS = [0, 0, 1, 1]
X, Y = make_blobs()
X[::9, 1] = NAN


def assert_profile_matches(params, values):
    result = jaxnb.drift(params, values)
    values = values.toarray() if scipy.sparse.issparse(values) else values
    np.testing.assert_allclose(result.training_missing, np.isnan(values).mean(0), atol=1e-7)
    np.testing.assert_allclose(result.training_low, np.nanmin(values, 0), rtol=1e-7)
    np.testing.assert_allclose(result.training_high, np.nanmax(values, 0), rtol=1e-7)
    assert result.change.max() < 1e-7


def test_drift_reports_missing_unseen_and_out_of_range_fractions(tmp_path):
    params = jaxnb.fit(KEY, TRAIN, LABELS, NAIVE_BAYES)
    jaxnb.save(tmp_path / "model", params)
    for model in (params, jaxnb.load(tmp_path / "model"), pickle.loads(pickle.dumps(params))):
        result = jaxnb.drift(model, QUERY)
        assert result.columns == tuple(TRAIN)
        np.testing.assert_allclose(result.missing, [0, 0.2, 0.4])
        np.testing.assert_allclose(result.training_missing, [0.25, 0.25, 0])
        np.testing.assert_allclose(result.unseen, [NAN, 0.6, NAN])
        np.testing.assert_allclose(result.out_of_range, [0.6, NAN, 0.2])
        assert result.new_levels == ((), ("d", "<c>"), ())
    assert pd.DataFrame(result.records()).set_index("column")["change"].idxmax() == "age"
    assert "2020-01-01 to 2022-03-05" in repr(result)
    assert "&lt;plan&gt;" in result._repr_html_()
    assert "<c>" not in result._repr_html_()
    with pytest.raises(ValueError, match="no rows"):
        jaxnb.drift(params, QUERY[:0])


def test_legacy_model_without_profile_reports_nan_training_statistics():
    params = jaxnb.load(ROOT / "tests/saved_models/v2/many_levels.safetensors")
    result = jaxnb.drift(params, [{"town": "new", "x": None}, {"town": "town 3", "x": 1e9}])
    np.testing.assert_allclose([result.unseen, result.missing], [[0.5, NAN], [0, 0.5]])
    assert np.isnan([result.training_missing, result.out_of_range]).all()
    assert "Refit the model" in repr(result)
    assert jaxnb.concatenate([params, params]).profile is None


def test_profile_ignores_zero_weight_rows_and_does_not_recompile(compilations):
    weight = np.arange(90) % 4
    assert_profile_matches(jaxnb.fit(KEY, X, Y, NAIVE_BAYES, sample_weight=weight), X[weight > 0])
    compilations.clear()
    assert_profile_matches(jaxnb.fit(KEY, 3 * X, Y, NAIVE_BAYES), 3 * X)
    assert not compilations


def test_concatenated_profile_covers_all_training_rows():
    models = [
        jaxnb.fit(KEY, X[rows], Y[rows], NAIVE_BAYES) for rows in (slice(70), slice(70, None))
    ]
    assert_profile_matches(jaxnb.take(jaxnb.concatenate(models), [1]), X)


def test_stream_profile_covers_all_batches():
    assert_profile_matches(
        jaxnb.fit_stream(KEY, [(X[:50], Y[:50]), (X[50:], Y[50:])], NAIVE_BAYES), X
    )


@slow
def test_stream_profile_matches_fit_except_for_count_ranges():
    table, cfg = TRAIN.assign(n=[0, 1, None, 3]), jaxnb.naive_bayes(likelihood={"n": "poisson"})
    state = stream.consume(stream.start(KEY, cfg), [(table[:2], [0, 0]), (table[2:], [1, 1])])
    streamed = jaxnb.drift(stream.finish(state), table)
    fitted = jaxnb.drift(jaxnb.fit(KEY, table, LABELS, cfg), table)
    np.testing.assert_array_equal(streamed.training_missing, fitted.training_missing)
    np.testing.assert_array_equal(streamed.training_high, [*fitted.training_high[:3], NAN])
    assert fitted.training_high[3] == 3


@slow
def test_traced_fit_has_the_same_profile():
    weight = np.arange(90) % 4.0
    expected = jaxnb.fit(KEY, X, Y, NAIVE_BAYES, sample_weight=weight)
    for result in (
        jax.jit(lambda X: jaxnb.fit(KEY, X, Y, NAIVE_BAYES, sample_weight=weight))(X),
        jax.jit(lambda w: jaxnb.fit(KEY, X, Y, NAIVE_BAYES, sample_weight=w))(weight),
        jax.jit(lambda params: params)(expected),
    ):
        chex.assert_trees_all_close(result.profile, expected.profile)
        assert_profile_matches(result, X[weight > 0])


@slow
def test_sparse_profile_includes_implicit_zeros():
    values = np.where(np.abs(X) < 0.5, 0, np.abs(X)) + np.array([0, 0, 1, 0])
    cfg = jaxnb.naive_bayes(likelihood="gaussian")
    params = jaxnb.fit(KEY, scipy.sparse.csr_array(values), Y, cfg)
    assert_profile_matches(params, scipy.sparse.csr_array(values))
    query = np.array([[0, NAN, 0, -1], [99, 0, 2, 0]])
    for table in (query, scipy.sparse.csr_array(query)):
        np.testing.assert_array_equal(jaxnb.drift(params, table).out_of_range, [0.5, 0, 0.5, 0.5])


def test_all_missing_column_has_no_range_and_float32_values_stay_in_range():
    values = np.c_[X[:, :2], np.where(Y, 0.1, 0.3), np.full(90, NAN)]
    result = jaxnb.drift(
        jaxnb.fit(KEY, values, Y, NAIVE_BAYES), np.nan_to_num(values).astype(np.float32)
    )
    np.testing.assert_array_equal(result.out_of_range, [0, 0, 0, NAN])


@pytest.mark.parametrize(
    "convert",
    mark_slow_after([np.asarray, np.asfortranarray, jax.numpy.asarray, scipy.sparse.csr_array]),
)
def test_profile_of_a_long_table_is_exact(convert, rng):
    n_rows = 2 * profile.VALUES_PER_BLOCK // 4 + 7
    values, y = rng.standard_t(3, (n_rows, 4)).astype(np.float32), rng.integers(0, 3, n_rows)
    values[::8, 1] = values[: n_rows // 2, 2] = NAN
    cfg = jaxnb.naive_bayes(likelihood="gaussian")
    for weight in (np.ones(n_rows), rng.integers(0, 3, n_rows)):
        params = jaxnb.fit(KEY, convert(values), y, cfg, sample_weight=weight)
        assert_profile_matches(params, values[weight > 0])
        assert not jaxnb.drift(params, values[weight > 0]).out_of_range.any()
