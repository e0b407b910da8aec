"""Each likelihood against scikit-learn, SciPy or the oracle; sparse input; screening."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import softmax
from sklearn.feature_selection import SelectKBest
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline

import jaxnb
from jaxnb.learners import Density, Likelihood
from tests.support import KEY, fit_and_score, slow


def make_count_data(rng, n_rows=200, n_columns=12):
    y = rng.integers(3, size=n_rows)
    return 1.0 * rng.poisson(rng.uniform(0.2, 1.2, (3, n_columns))[y]), y


@pytest.mark.parametrize(
    ("likelihood", "reference_class"),
    [
        ("nominal", CategoricalNB),
        ("bernoulli", BernoulliNB),
        ("multinomial", MultinomialNB),
        ("complement", ComplementNB),
    ],
)
def test_discrete_likelihoods_match_sklearn(likelihood, reference_class, rng):
    X, y = make_count_data(rng)
    X = np.minimum(X, 2)  # CategoricalNB counts the codes that never occur as levels too.
    weight = rng.uniform(0.5, 2, len(y))
    expected = reference_class(alpha=0.5).fit(X, y, weight / weight.mean()).predict_proba(X)
    cfg = jaxnb.naive_bayes(likelihood=likelihood, alpha=0.5)
    np.testing.assert_allclose(fit_and_score(X, y, cfg, sample_weight=weight), expected, atol=1e-5)


@slow
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_streamed_and_saved_complement_matches_sklearn(convert, rng, tmp_path):
    X, y = make_count_data(rng)
    y[:100] = 0  # ComplementNB ignores the class priors.
    X, cfg = convert(X), jaxnb.naive_bayes(likelihood="complement")
    expected = ComplementNB().fit(X, y).predict_proba(X)
    batches = [(X[i : i + 50], y[i : i + 50]) for i in range(0, 200, 50)]
    for params in (jaxnb.fit(KEY, X, y, cfg), jaxnb.fit_stream(KEY, batches, cfg)):
        jaxnb.save(tmp_path / "model", params)
        for model in (params, jaxnb.load(tmp_path / "model")):
            np.testing.assert_allclose(jaxnb.posterior(model, X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="modelled as counts"):
        jaxnb.fit(KEY, -X, y, cfg)


@slow
def test_complement_uses_prior_when_explicit_or_with_other_likelihoods(rng):
    X, y = make_count_data(rng)
    y[:100] = 0
    token_scores = ComplementNB().fit(X, y).predict_joint_log_proba(X)
    prior = np.array([0.2, 0.3, 0.5])
    actual = fit_and_score(X, y, jaxnb.naive_bayes(likelihood="complement", prior=prior))
    np.testing.assert_allclose(actual, softmax(token_scores + np.log(prior), axis=1), atol=1e-5)
    age = rng.normal(y)[:, None]
    expected = softmax(token_scores + GaussianNB().fit(age, y).predict_joint_log_proba(age), axis=1)
    cfg = jaxnb.naive_bayes(likelihood=dict.fromkeys(range(12), "complement"))
    for table in (np.c_[X, age], sparse.csr_array(np.c_[X, age])):
        np.testing.assert_allclose(fit_and_score(table, y, cfg), expected, atol=1e-5)


@slow
def test_traced_nominal_columns_match_eager(rng):
    X, y = make_count_data(rng)
    cfg = jaxnb.pav_gnb(n_members=5, likelihood="nominal", n_levels=10)
    traced = jax.jit(lambda X: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X + 1))(X)
    np.testing.assert_allclose(traced, fit_and_score(X, y, cfg, X + 1), atol=1e-5)


@slow
def test_high_cardinality_nominal_avoids_dense_one_hot(rng):
    level = rng.permutation(np.arange(60_000) % 10_000)
    y = (rng.random(60_000) < 0.2 + 0.6 * (level % 2)).astype(int)
    X, cfg = level[:, None], jaxnb.naive_bayes(likelihood="nominal")
    expected = CategoricalNB().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(fit_and_score(X, y, cfg), expected, atol=1e-5)
    lowered = jax.jit(lambda key: jaxnb.posterior(jaxnb.fit(key, X, y, cfg), X)).lower(KEY)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 1000 * 10_000


def make_bimodal_data(rng, n_rows):
    y = np.arange(n_rows) % 2
    return (rng.normal(size=n_rows) + 2.5 * y * rng.choice([-1, 1], n_rows))[:, None], y


KDE = jaxnb.naive_bayes(likelihood="kde")


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e20, 0), (1, 1.7e9)])
@slow
def test_kde_is_invariant_to_scale_offset_and_constant_columns(scale, offset, rng):
    X, y = make_bimodal_data(rng, 1000)
    transformed = fit_and_score(np.c_[X, np.ones(1000)] * scale + offset, y, KDE)
    np.testing.assert_allclose(transformed, fit_and_score(X, y, KDE), atol=1e-3)


def test_kde_is_robust_to_outliers(rng):
    X, y = make_bimodal_data(rng, 1000)
    with_outliers = np.r_[X, [[1e9], [-1e12]]]
    actual = fit_and_score(with_outliers, [*y, 0, 1], KDE, X)
    assert np.abs(actual - fit_and_score(X, y, KDE)).mean() < 0.03


@slow
def test_kde_model_size_is_independent_of_row_count(rng):
    small, large = (jaxnb.fit(KEY, *make_bimodal_data(rng, n), KDE) for n in (1000, 20_000))
    assert jax.tree.map(np.shape, jax.tree.leaves(small)) == jax.tree.map(
        np.shape, jax.tree.leaves(large)
    )


@dataclass(frozen=True)
class Exponential(Likelihood):
    def features(self, shared, x, label):
        return x[:, None]

    def smooth(self, shared, sums, columns):
        rate = sums.weight / sums.features[:, 0]
        return Density(-rate[:, None], jnp.log(rate))


def test_custom_likelihood_matches_scipy(rng):
    y = np.arange(200) % 2
    X = rng.exponential(1 + y)[:, None]
    X[:9] = np.nan
    densities = [stats.expon.logpdf(X[:, 0], scale=np.nanmean(X[y == k])) for k in (0, 1)]
    actual = fit_and_score(X, y, jaxnb.naive_bayes(likelihood=Exponential()))
    np.testing.assert_allclose(actual, softmax(np.nan_to_num(densities), axis=0).T, atol=1e-5)


@pytest.mark.parametrize(
    "cfg",
    [
        jaxnb.pav_gnb(n_members=9, likelihood="multinomial", screen=8),
        jaxnb.pav_gnb(n_members=9, likelihood="complement", screen=8),
        jaxnb.rfb_nb(n_members=9, likelihood="bernoulli", pooling="log"),
        jaxnb.rf_nb(n_members=9, likelihood="poisson", pooling="mean", prior=[0.2, 0.3, 0.5]),
    ],
)
@slow
def test_sparse_input_matches_dense_input(cfg, rng):
    X, y = make_count_data(rng)
    X[rng.random(X.shape) < 0.05] = np.nan
    weight = rng.integers(3, size=len(y))
    dense = jaxnb.fit(KEY, X, y, cfg, sample_weight=weight)
    from_sparse = jaxnb.fit(KEY, sparse.coo_matrix(X), y, cfg, sample_weight=weight)
    expected = jaxnb.posterior(dense, X)
    for params, query in [
        (from_sparse, sparse.csc_array(X)),
        (from_sparse, X),
        (dense, sparse.csr_array(X)),
    ]:
        np.testing.assert_allclose(jaxnb.posterior(params, query), expected, atol=1e-5)


@slow
@pytest.mark.optimized
def test_sparse_input_defaults_to_multinomial_without_densifying(rng):
    # A dense copy of X would need 200 GB.
    X = sparse.random_array((100_000, 500_000), density=1e-5, format="csr", rng=rng)
    y = rng.integers(2, size=100_000)
    expected = MultinomialNB().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(fit_and_score(X, y, jaxnb.naive_bayes()), expected, atol=1e-4)


def test_duplicate_sparse_entries_are_summed_without_mutating_input():
    X = sparse.csr_array((np.float32([1, 1, 1]), [0, 0, 1], [0, 2, 3]), shape=(2, 2))
    cfg = jaxnb.naive_bayes(likelihood="bernoulli")
    np.testing.assert_allclose(fit_and_score(X, [0, 1], cfg)[0], [0.8, 0.2], atol=1e-6)
    assert X.data.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("value", "likelihood", "message"),
    [
        (-1, "multinomial", "column 1 is modelled as counts, but row 1 contains -1"),
        (np.inf, None, "infinity .* in row 1, column 1"),
    ],
)
def test_invalid_sparse_values_are_rejected(value, likelihood, message):
    X = sparse.csr_array([[1, 0], [0, value]])
    with pytest.raises(ValueError, match=message):
        jaxnb.fit(KEY, X, [0, 1], jaxnb.pav_gnb(likelihood=likelihood))


@slow
@pytest.mark.optimized
def test_screening_wide_data_matches_select_k_best(rng):
    def make_wide_data(n_rows):
        X, y = rng.standard_normal((n_rows, 20_000), np.float32), np.arange(n_rows) % 2
        X[:, :30] += 0.8 * y[:, None]
        return X, y

    (X, y), (X_test, y_test) = make_wide_data(100), make_wide_data(1000)
    reference = make_pipeline(SelectKBest(k=50), GaussianNB()).fit(X, y)
    params = jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(screen=50))
    assert (jaxnb.members(params).columns.sum(1) == 25).all()
    assert np.mean(jaxnb.predict(params, X_test) == y_test) > reference.score(X_test, y_test) - 0.03


def test_screening_ranks_columns_by_signal_not_cardinality(rng):
    y = np.arange(1000) % 2
    X = np.c_[
        rng.normal(size=1000),
        rng.normal(size=1000) * (1 + y),  # Only the variance depends on y.
        rng.integers(200, size=1000),
        rng.integers(3, size=1000) + (rng.random(1000) < 0.3 * y),
        np.ones(1000),
    ]
    cfg = jaxnb.pav_gnb(screen=2, feature_fraction=1, likelihood={2: "nominal", 3: "nominal"})
    selection_frequency = jaxnb.members(jaxnb.fit(KEY, X, y, cfg)).columns.mean(0)
    np.testing.assert_allclose(selection_frequency, [0, 1, 0, 1, 0], atol=0.1)
