"""A likelihood is inferred for each sparse column, and sparse tables are never densified."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

import jaxnb
from jaxnb.stream.reading import Description, read_batch
from jaxnb.tables.conversion import read_matrix
from jaxnb.tables.sources import open_table
from jaxnb.training.arguments import read_examples

N_ROWS, RNG = 200, np.random.default_rng(0)
Y = np.arange(N_ROWS) % 2
ONE_HOT = np.eye(10)[RNG.integers(10, size=N_ROWS)]
TEMPERATURE = RNG.normal(37 + 2 * Y, 0.5)


def make_token_counts(length):
    """Draw Zipf-distributed counts of 300 tokens. The most frequent occur in nearly every row."""
    proportions = 1 / np.arange(1, 301)
    return RNG.multinomial(RNG.poisson(length, N_ROWS), proportions / proportions.sum())


SHORT_DOCUMENTS, LONG_DOCUMENTS = make_token_counts(15), make_token_counts(400)
TF_IDF = TfidfTransformer().fit_transform(SHORT_DOCUMENTS).toarray()
CAPITAL_GAIN = np.where(np.arange(N_ROWS) % 5 < 2, np.geomspace(300, 30_000, N_ROWS), 0)


def read_training_table(X, **options):
    return read_examples(X, Y[: X.shape[0]], jaxnb.naive_bayes(**options))


def infer_likelihoods(*columns, **options):
    return read_training_table(
        sparse.csr_array(np.column_stack(columns)), **options
    ).schema.likelihoods


def make_sparse_frame(counts):
    return pd.DataFrame(counts).add_prefix("w").astype(pd.SparseDtype(counts.dtype, 0))


@pytest.mark.parametrize(
    "counts",
    [
        SHORT_DOCUMENTS,
        LONG_DOCUMENTS,
        TF_IDF,
        TF_IDF[:2],
        TfidfTransformer(norm="l1").fit_transform(LONG_DOCUMENTS).toarray(),
        np.eye(2)[(np.arange(N_ROWS) < 20).astype(int)],
        np.array([[2, 1, 0, 0], [2, 0, 1, 0], [1, 0, 0, 1], [1, 0, 0, 0]]),
        RNG.integers(5, size=(6, 100)),
    ],
    ids=range(8),
)
def test_frequent_tokens_are_inferred_as_multinomial(counts):
    assert (counts != 0).mean(0).max() > 0.5
    assert set(infer_likelihoods(counts)) == {"multinomial"}


@pytest.mark.parametrize(
    "other_columns", [ONE_HOT, SHORT_DOCUMENTS, TF_IDF], ids=["one-hot", "counts", "tf-idf"]
)
@pytest.mark.parametrize(
    "column",
    [
        TEMPERATURE,
        TEMPERATURE.round(),
        TEMPERATURE - 38,
        -1.0 * (np.arange(N_ROWS) == 3),
        CAPITAL_GAIN,
        CAPITAL_GAIN.round(),
    ],
    ids=["degrees", "integer", "centered", "one negative", "mostly zero", "mostly zero integer"],
)
def test_measurement_column_is_inferred_as_gaussian(column, other_columns):
    other_likelihood = "bernoulli" if other_columns is ONE_HOT else "multinomial"
    assert (
        infer_likelihoods(column, other_columns)
        == ("gaussian",) + (other_likelihood,) * other_columns.shape[1]
    )


def test_small_values_with_one_hot_columns_are_inferred_as_gaussian():
    rating, fraction = RNG.integers(1, 4, N_ROWS), RNG.random(N_ROWS)
    assert infer_likelihoods(rating, fraction, ONE_HOT)[:3] == ("gaussian", "gaussian", "bernoulli")


def test_underdispersed_integers_are_inferred_as_gaussian(rng):
    child_count, temperature = rng.poisson(0.6, 2000), rng.normal(38, 1, 2000).round()
    steps = rng.integers([1, 4, 10], [6, 12, 20], (2000, 3))
    X = sparse.csr_array(np.c_[child_count, temperature, steps, np.eye(30)[np.arange(2000) % 30]])
    schema = read_examples(X, np.arange(2000) % 2, jaxnb.naive_bayes()).schema
    assert schema.likelihoods == ("gaussian",) * 5 + ("bernoulli",) * 30


def test_scaled_counts_and_bursty_token_are_inferred_as_multinomial():
    burst = 500 * (np.arange(N_ROWS) == 3)
    assert (
        set(infer_likelihoods(SHORT_DOCUMENTS, burst))
        == set(infer_likelihoods(100 * SHORT_DOCUMENTS[:, 10:]))
        == {"multinomial"}
    )


def test_single_count_column_is_never_multinomial():
    assert infer_likelihoods(Y) == ("bernoulli",)
    assert infer_likelihoods(Y * 2) == ("gaussian",)
    assert infer_likelihoods(Y * 100, TEMPERATURE) == ("gaussian", "gaussian")
    assert infer_likelihoods(Y * 2, Y * 3, likelihood={1: "poisson"}) == ("gaussian", "poisson")


def test_binary_frame_columns_are_inferred_as_bernoulli():
    table = pd.DataFrame({"heat": TEMPERATURE, "smokes": np.where(Y, "yes", "no")})
    dummies = pd.get_dummies(table, sparse=True, drop_first=True)
    assert read_training_table(dummies).schema.likelihoods == ("gaussian", "bernoulli")
    assert set(read_training_table(make_sparse_frame(ONE_HOT)).schema.likelihoods) == {"bernoulli"}


def test_declared_likelihood_overrides_inference():
    assert set(infer_likelihoods(TEMPERATURE, ONE_HOT, likelihood="poisson")) == {"poisson"}
    X = sparse.csr_array(np.c_[Y - 1, TEMPERATURE, ONE_HOT])
    examples = read_training_table(X, likelihood={0: "nominal", 1: "kde"})
    assert examples.schema.likelihoods[:3] == ("nominal", "kde", "bernoulli")
    np.testing.assert_array_equal(examples.matrix.toarray(), np.c_[Y, TEMPERATURE, ONE_HOT])


def test_frame_of_counts_stays_sparse_and_keeps_column_names():
    table = make_sparse_frame(SHORT_DOCUMENTS)
    examples = read_training_table(table)
    assert examples.schema.names == tuple(table)
    assert set(examples.schema.likelihoods) == {"multinomial"}
    assert examples.matrix.dtype == np.float32
    reversed_columns = read_matrix(open_table(table.iloc[:, ::-1]), examples.schema)
    for matrix in (examples.matrix, reversed_columns):
        assert matrix.nnz == np.count_nonzero(SHORT_DOCUMENTS)
        np.testing.assert_array_equal(matrix.toarray(), SHORT_DOCUMENTS)


def test_frame_with_sparse_and_dense_columns_is_read_as_sparse():
    table, with_missing = make_sparse_frame(SHORT_DOCUMENTS), np.where(Y, np.nan, 2.0)
    table.insert(0, "plan", np.array(["a", "b", None])[np.arange(N_ROWS) % 3])
    table.insert(2, "day", pd.Timestamp("2024-01-01") + pd.to_timedelta(Y, "s"))
    table["gaps"], table["sevens"] = (
        pd.arrays.SparseArray(values, fill_value=fill)
        for values, fill in ((with_missing, np.nan), (7 * Y, 7))
    )
    examples = read_training_table(table)
    assert examples.schema.likelihoods[:4] == ("nominal", "multinomial", "gaussian", "multinomial")
    assert examples.matrix.has_canonical_format
    plan = np.array([0, 1, np.nan])[np.arange(N_ROWS) % 3]
    expected = np.c_[
        plan, SHORT_DOCUMENTS[:, 0], 1_704_067_200 + Y, SHORT_DOCUMENTS[:, 1:], with_missing, 7 * Y
    ]
    np.testing.assert_array_equal(examples.matrix.toarray(), expected)
    assert examples.matrix.nnz == np.count_nonzero(expected)


def test_stream_keeps_likelihoods_of_first_batch():
    cfg, X = jaxnb.naive_bayes(), np.c_[TEMPERATURE, ONE_HOT]
    schema = read_batch(cfg, None, sparse.csr_array(X), Y, None).examples.schema
    description = Description(schema, (), np.full(11, N_ROWS))
    batch = read_batch(cfg, description, sparse.csr_array(X[:, ::-1]), Y, None)
    assert batch.examples.schema == schema


def test_negative_count_in_query_is_rejected():
    schema = read_training_table(
        sparse.csr_array(np.c_[TEMPERATURE, SHORT_DOCUMENTS[:, :10]])
    ).schema
    with pytest.raises(ValueError, match="column 2 is modelled as counts, but row 0 contains -1"):
        read_matrix(open_table(sparse.csr_array(-np.eye(11)[[0]] - np.eye(11)[[2]])), schema)
