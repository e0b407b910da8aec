"""A streamed fit matches `fit` on the concatenated batches."""

import itertools
from dataclasses import dataclass
from functools import cache, reduce

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import jaxnb
from jaxnb import stream
from jaxnb.learners.naive_bayes.discrete import Poisson
from tests.support import (
    KEY,
    TOY_POSTERIOR,
    TOY_QUERY,
    TOY_X,
    TOY_Y,
    fit_and_score,
    get_draw_counts,
    make_blobs,
    mark_slow_after,
    slow,
)

POISSON, NAIVE_BAYES = jaxnb.pav_gnb(n_members=10, bootstrap="poisson"), jaxnb.naive_bayes()
X, Y = make_blobs(120)


def split_batches(batch_size, *arrays):
    return [[a[i : i + batch_size] for a in arrays] for i in range(0, len(arrays[1]), batch_size)]


def assert_stream_matches_fit(X, y, cfg, batch_size, query=None, atol=1e-5, **weights):
    batches = split_batches(batch_size, X, y, *weights.values())
    expected = fit_and_score(X, y, cfg, query, **weights)
    models = fit_buffered_and_unbuffered(batches, cfg)
    for params in models:
        actual = jaxnb.posterior(params, X if query is None else query)
        np.testing.assert_allclose(actual, expected, atol=atol)
    return models


def fit_buffered_and_unbuffered(batches, cfg):
    """Return the models of `fit_stream`, which buffers small batches, and of `stream.consume`."""
    unbuffered = stream.finish(stream.consume(stream.start(KEY, cfg), batches))
    return jaxnb.fit_stream(KEY, batches, cfg), unbuffered


def assert_states_equal(a, b):
    assert a.schema == b.schema
    jax.tree.map(np.testing.assert_array_equal, a.tally, b.tally)


def make_mixed_table():
    """Return rows sorted by class, so that early batches lack classes, levels and whole columns."""
    rng, y = np.random.default_rng(0), np.sort(Y)
    table = pd.DataFrame(X[np.argsort(Y, stable=True)]).add_prefix("x")
    table["kind"] = np.array(list("zyxw"))[y + rng.integers(2, size=120)]
    table["many"] = pd.Categorical([f"level {n}" for n in np.arange(120) // 6])
    table["flag"] = np.where(y == 0, 0.3, rng.choice([0.3, 0.7], 120))
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(9 + 4 * y), "D")
    table = table.mask(rng.random(table.shape) < 0.1)
    table.loc[:14, ["x0", "kind"]] = None
    return table, np.array(["low", "medium", "high"])[y]


@pytest.mark.optimized
@pytest.mark.parametrize("batch_size", mark_slow_after([7, 1, 1000]))
def test_posterior_is_independent_of_batch_size(batch_size):
    assert_stream_matches_fit(*make_blobs(1100), POISSON, batch_size)


@pytest.mark.parametrize("cfg", [NAIVE_BAYES, POISSON], ids=["single", "poisson"])
@slow
def test_classes_levels_and_values_in_later_batches_match_fit(cfg):
    table, y = make_mixed_table()
    for params in assert_stream_matches_fit(table, y, cfg, 13, atol=5e-5):
        assert params.schema == jaxnb.fit(KEY, table, y, cfg).schema


@slow
def test_batches_with_mixed_formats_and_column_orders_match_fit():
    table, y = make_mixed_table()
    table = table.astype({"many": object})
    converters = [
        lambda part: part.astype(object).where(part.notna(), None).to_dict("records"),
        lambda part: pl.from_pandas(part.iloc[:, ::-1]),
        lambda part: part.iloc[:, ::-1],
    ]
    batches = [
        (convert(t), y)
        for convert, (t, y) in zip(itertools.cycle(converters), split_batches(13, table, y))
    ]
    actual = jaxnb.posterior(jaxnb.fit_stream(KEY, batches, NAIVE_BAYES), table)
    np.testing.assert_allclose(actual, fit_and_score(table, y, NAIVE_BAYES), atol=5e-5)


def test_nominal_codes_may_change_from_numeric_to_text():
    cfg, y = jaxnb.naive_bayes(likelihood={"code": "nominal"}), [0, 1, 0, 1, 1, 0]
    codes = [1, 2, 1, "2", "x", "1"]
    params = jaxnb.fit_stream(KEY, split_batches(3, [{"code": code} for code in codes], y), cfg)
    text = [{"code": str(code)} for code in codes]
    np.testing.assert_allclose(
        jaxnb.posterior(params, text), fit_and_score(text, y, cfg), atol=1e-6
    )
    with pytest.raises(
        ValueError, match=r"Batch 1, .*'code' has 1, which matches several levels: '01', '1'"
    ):
        jaxnb.fit_stream(
            KEY, split_batches(2, [{"code": c} for c in (1, 2, "1", "01")], y[:4]), cfg
        )


@pytest.mark.parametrize(
    "values",
    [
        ["n/a", "?", "10", "20", "80", "NA", "90", "85"],
        ["25/01/2024", "", "01/02/2024", "03/02/2024", "01/03/2024", "?", "02/03/2024", "5/3/2024"],
        pd.Categorical(list("aacadfff"), list("fedcba"), ordered=True),
    ],
    ids=["missing markers", "dates", "ordered"],
)
def test_value_parsing_across_batches_matches_fit(values):
    table, y = pd.DataFrame({"x": values}), np.arange(8) // 4
    for params in assert_stream_matches_fit(table, y, NAIVE_BAYES, 2):
        assert params.schema == jaxnb.fit(KEY, table, y, NAIVE_BAYES).schema


def test_inconsistent_date_order_is_rejected():
    with pytest.raises(ValueError, match="order dmy in one batch and mdy in another"):
        jaxnb.fit_stream(
            KEY, split_batches(1, [["25/01/2024"], ["01/25/2024"]], [0, 1]), NAIVE_BAYES
        )


@slow
def test_sample_weights_and_screening_match_fit(rng):
    weight = rng.choice([0, 1, 3], 120) * np.repeat([1e6, 0, 5e6], 40)
    assert_stream_matches_fit(X, Y, POISSON, 40, sample_weight=weight)
    assert_stream_matches_fit(X, Y, jaxnb.rf_nb(n_members=10, screen=3, pooling="mean"), 40)


@pytest.mark.parametrize("cfg", mark_slow_after({"single": NAIVE_BAYES, "poisson": POISSON}))
def test_sparse_counts_match_fit(cfg, rng):
    counts = sparse.csr_array(rng.poisson(0.5 + 0.3 * (Y[:, None] == np.arange(9) % 3)) * 1.0)
    order = np.argsort(Y, stable=True)
    assert_stream_matches_fit(counts[order], Y[order], cfg, 40)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_extreme_scales_and_offsets_keep_the_posterior(batch_size):
    for scale, offset in [(1e-7, 0), (1e20, 0), (1e200, 0), (1, 1.7e9)]:
        batches = split_batches(batch_size, TOY_X * scale + offset, TOY_Y)
        for params in fit_buffered_and_unbuffered(batches, NAIVE_BAYES):
            actual = jaxnb.posterior(params, TOY_QUERY * scale + offset)[0, 1]
            assert actual == pytest.approx(TOY_POSTERIOR, abs=1e-5)


@slow
def test_outliers_constant_columns_and_singleton_class_match_fit():
    table, y = X.copy(), np.r_[Y[:-1] % 2, 2]
    table[0, 0], table[:, 1], table[y == 0, 2] = 1e9, 0.1, 0.3
    table[:, 3] = np.where(np.arange(120) % 40 == 1, 0.7, 0.3)
    expected = jaxnb.members(jaxnb.fit(KEY, table, y, POISSON)).variance
    for batch_size in (1, 7):
        for params in assert_stream_matches_fit(table, y, POISSON, batch_size, atol=2e-4):
            np.testing.assert_allclose(jaxnb.members(params).variance, expected, rtol=1e-3)


@slow
@pytest.mark.optimized
def test_long_batch_moments_match_float64_oracle(rng):
    y = rng.integers(2, size=70_000)
    table = rng.normal(1e6 + y[:, None], [1, 30], (70_000, 2))
    actual = jaxnb.members(jaxnb.fit_stream(KEY, [(table, y)], POISSON))
    for member, draws in enumerate(get_draw_counts(KEY, y, POISSON)):
        rows = np.repeat(table[y == 1], draws[y == 1].astype(int), axis=0)
        np.testing.assert_allclose(actual.mean[member, 1], rows.mean(0), rtol=0, atol=1e-4)
        np.testing.assert_allclose(actual.variance[member, 1], rows.var(0, ddof=1), rtol=1e-5)


def test_stratified_bootstrap_is_replaced_by_poisson():
    params = jaxnb.fit_stream(KEY, split_batches(40, X, Y), jaxnb.pav_gnb(n_members=10))
    assert "poisson bootstrap" in repr(params)
    np.testing.assert_allclose(jaxnb.posterior(params, X), fit_and_score(X, Y, POISSON), atol=1e-5)


def test_empty_batch_leaves_state_unchanged():
    state = stream.update(stream.start(KEY, POISSON), X[:0], Y[:0])
    state = stream.update(state, X[:40], Y[:40])
    for batch in [(X[:0], Y[:0]), ([], []), (pd.DataFrame(), []), (X, Y, np.zeros(120))]:
        updated = stream.update(state, *batch)
        assert_states_equal(updated, state)
        assert updated.next_row == 40


def test_class_counts_do_not_overflow_int32(tmp_path):
    state = stream.consume(stream.start(KEY, NAIVE_BAYES), split_batches(40, X, Y))
    original_members = jaxnb.members(stream.finish(state))
    for _ in range(26):
        state = stream.merge(state, state)
    state = stream.update(state, X[:1], Y[:1])
    counts = np.bincount(Y) * 2**26 + np.bincount(Y[:1], minlength=3)
    assert state.n_rows == counts.sum() > 2**32
    jaxnb.save(tmp_path / "model", stream.finish(state))
    params = jaxnb.load(tmp_path / "model")
    assert params.model.class_size.tolist() == counts.tolist()
    assert f"{counts.sum():,} rows" in repr(params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-5), jaxnb.members(params), original_members
    )


def test_bootstrap_supports_row_indices_beyond_int32():
    state = stream.update(stream.start(KEY, POISSON, first_row=2**31 - 20), X[:40], Y[:40])
    states = [
        stream.update(stream.start(KEY, POISSON, first_row=2**31 - 20 + i), *batch)
        for i, batch in zip((0, 20), split_batches(20, X[:40], Y[:40]), strict=True)
    ]
    np.testing.assert_array_equal(
        stream.merge(*states).tally.class_weight, state.tally.class_weight
    )
    assert state.tally.class_weight[:-1].sum(1).mean() == pytest.approx(40, abs=6)


@cache
def make_partial_states():
    table, y = make_mixed_table()
    states = [
        stream.update(stream.start(KEY, POISSON, first_row=13 * index), *batch)
        for index, batch in enumerate(split_batches(13, table, y))
    ]
    return states, table, fit_and_score(table, y, POISSON)


@slow
@given(st.data())
def test_merge_is_independent_of_order(data):
    states, table, expected = make_partial_states()
    states = data.draw(st.permutations([*states, stream.start(KEY, POISSON)]))
    while len(states) > 1:
        i = data.draw(st.integers(0, len(states) - 2))
        states[i : i + 2] = [stream.merge(states[i], states[i + 1])]
    assert (states[0].next_row, states[0].n_batches) == (120, 10)
    np.testing.assert_allclose(
        jaxnb.posterior(stream.finish(states[0]), table), expected, atol=5e-5
    )


def test_incompatible_streams_cannot_be_merged():
    with pytest.raises(ValueError, match="a and b differ in key"):
        stream.merge(stream.start(KEY), stream.start(jax.random.key(1)))
    states = [
        stream.update(stream.start(KEY, NAIVE_BAYES), [{"a": value}], [0]) for value in (1.5, "x")
    ]
    with pytest.raises(ValueError, match="'a' is gaussian in one batch and nominal \\('x'\\) in"):
        reduce(stream.merge, states)


@slow
def test_resumed_stream_equals_uninterrupted_stream(tmp_path):
    batches, empty = split_batches(13, *make_mixed_table()), stream.start(KEY, POISSON)
    for stop in (0, 4):
        jaxnb.save(tmp_path / "state", stream.consume(empty, batches[:stop]))
        state = jaxnb.load(tmp_path / "state")
        assert_states_equal(
            stream.consume(state, batches[state.n_batches :]), stream.consume(empty, batches)
        )


VALID_TABLE = pd.DataFrame({"size": X[:40, 0], "ok": ["yes", "no"] * 20})
LABELS = np.array(["a", "b", "c"])[Y[:40]]
INVALID_BATCHES = {
    "infinity .* in row 7, column 'size'": (VALID_TABLE.replace(X[7, 0], np.inf), LABELS),
    "'size' must contain numbers, but contains 'big'": (VALID_TABLE.assign(size="big"), LABELS),
    "same labels in a different order": (VALID_TABLE[::-1], pd.Series(LABELS)),
    "'size' must contain numbers": (VALID_TABLE.assign(size=pd.Timestamp("2024-01-01")), LABELS),
    "'YES', 'yes', which differ only in case": (VALID_TABLE.assign(ok="YES"), LABELS),
    "is missing the columns 'ok'": (VALID_TABLE[["size"]], LABELS),
    "columns 'id', which are not in earlier batches": (VALID_TABLE.assign(id=1), LABELS),
    "y has 39 values": (VALID_TABLE, LABELS[1:]),
    "missing label in row 0": (VALID_TABLE, [None, *LABELS[1:]]),
    "labels 'A', 'a', which differ only in case": (VALID_TABLE, ["A"] * 40),
    "mixes labels of several types": (VALID_TABLE, Y[:40]),
    "negative weight": (VALID_TABLE, LABELS, -np.ones(40)),
    "not a tuple or list of length 2 or 3": VALID_TABLE,
}


@pytest.mark.parametrize("message", INVALID_BATCHES)
def test_batch_error_identifies_batch_and_holds_resumable_state(message):
    valid_batches = [(VALID_TABLE, LABELS)] * 3
    with pytest.raises(
        stream.BatchError, match=f"Batch 2, after 80 rows: .*{message}"
    ) as error_info:
        stream.consume(
            stream.start(KEY, NAIVE_BAYES), [*valid_batches[:2], INVALID_BATCHES[message]]
        )
    for state, n_batches in ((error_info.value.state, 3), (error_info.value.skipped, 4)):
        resumed = stream.consume(state, valid_batches[2:])
        assert_states_equal(resumed, stream.consume(stream.start(KEY, NAIVE_BAYES), valid_batches))
        assert resumed.n_batches == n_batches


@pytest.mark.parametrize("message", INVALID_BATCHES)
def test_batch_error_state_includes_buffered_batches(message):
    with pytest.raises(
        stream.BatchError, match=f"Batch 2, after 80 rows: .*{message}"
    ) as error_info:
        jaxnb.fit_stream(
            KEY,
            [*split_batches(40, VALID_TABLE, LABELS) * 2, INVALID_BATCHES[message]],
            NAIVE_BAYES,
        )
    concatenated = pd.concat([VALID_TABLE, VALID_TABLE]), np.tile(LABELS, 2)
    for state, n_batches in ((error_info.value.state, 2), (error_info.value.skipped, 3)):
        assert_states_equal(state, stream.update(stream.start(KEY, NAIVE_BAYES), *concatenated))
        assert state.n_batches == n_batches


def test_iterator_may_reuse_its_buffer():
    def generate_batches(buffer):
        for buffer[:], labels in split_batches(40, X, Y):
            yield buffer, labels

    actual = jaxnb.posterior(
        jaxnb.fit_stream(KEY, generate_batches(np.empty((40, 4))), NAIVE_BAYES), X
    )
    np.testing.assert_allclose(actual, fit_and_score(X, Y, NAIVE_BAYES), atol=1e-5)


def test_iterator_error_preserves_state():
    def generate_batches():
        yield X[:40], Y[:40]
        raise OSError("Simulated read failure.")

    with pytest.raises(OSError, match="stopped at batch 1") as error_info:
        jaxnb.fit_stream(KEY, generate_batches(), NAIVE_BAYES)
    assert error_info.value.state.n_rows == 40


def test_n_classes_applies_to_all_batches():
    order, cfg = np.argsort(Y, stable=True), jaxnb.naive_bayes(n_classes=3)
    assert jaxnb.fit_stream(
        KEY, split_batches(40, X[order], Y[order] + 1), cfg
    ).classes.tolist() == [1, 2, 3]
    assert jaxnb.fit_stream(KEY, split_batches(40, X, Y % 2), cfg).classes.tolist() == [0, 1, 2]


def test_inconsistent_column_type_empty_stream_and_single_class_are_rejected():
    with pytest.raises(
        ValueError, match=r"Column 0 was inferred as nominal .* now inferred as number"
    ):
        jaxnb.fit_stream(
            KEY, split_batches(40, [[f"{age:02}"] for age in range(80)], Y[:80]), NAIVE_BAYES
        )
    with pytest.raises(ValueError, match="no rows"):
        jaxnb.fit_stream(KEY, [])
    with pytest.raises(ValueError, match="only one class") as error_info:
        jaxnb.fit_stream(KEY, [(X[:40], np.zeros(40))], NAIVE_BAYES)
    assert error_info.value.state.n_rows == 40


@dataclass(frozen=True)
class NonStreamablePoisson(Poisson):
    def prepare(self, block):
        return block.values.max(0)


@pytest.mark.parametrize(
    "cfg",
    [
        jaxnb.bnbdt(),
        jaxnb.blend(),
        jaxnb.random_forest(),
        jaxnb.pav_gnb(calibration="oob"),
        jaxnb.pav_gnb(likelihood={0: "kde"}),
        jaxnb.pav_gnb(likelihood=NonStreamablePoisson()),
    ],
)
def test_unsupported_config_is_rejected_before_reading_batches(cfg):
    batches = iter(split_batches(40, X, Y))
    with pytest.raises(ValueError, match="cannot be streamed"):
        jaxnb.fit_stream(KEY, batches, cfg)
    assert len(list(batches)) == 3
