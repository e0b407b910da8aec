"""The additive learner: binning, the solver and statistical accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

import jaxnb
from jaxnb.backend.double_float import from_double_float, to_double_float
from jaxnb.backend.one_hot import OneHotMatrix
from jaxnb.learners.additive import grid, losses, numeric_bins, solver
from jaxnb.learners.additive.controls import Controls
from jaxnb.learners.additive.monotone import fit_isotonic_regression
from jaxnb.learners.additive.terms import Coefficients, Design
from jaxnb.training.arguments import read_examples
from jaxnb.training.encoding import encode_examples
from tests.support import KEY, assert_probabilities, fit_and_score, make_blobs, slow

ADDITIVE = jaxnb.additive()
CONFIGS = {"additive": ADDITIVE, "blend": jaxnb.blend(), "trees": jaxnb.blend(trees=True)}
parametrize_configs = pytest.mark.parametrize("cfg", CONFIGS.values(), ids=CONFIGS)


def compute_bins(values):
    bins = numeric_bins.bin_numeric_columns(
        to_double_float(values[None]), np.ones((1, len(values)), bool)
    )
    edges = bins.edges[0]
    return from_double_float(edges[np.isfinite(edges[:, 0])]), bins.rows[0]


@given(st.integers(0, 2**32), st.integers(1, 3000), st.integers(0, 3), st.floats(0, 0.9))
def test_bin_counts_match_edges_and_frequent_values_get_separate_bins(
    seed, n_rows, decimals, zero_fraction
):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(n_rows) < zero_fraction, 0, rng.standard_t(2, n_rows).round(decimals))
    edges, count = compute_bins(np.r_[x, np.nan])
    bin_index = np.searchsorted(edges, x)
    np.testing.assert_array_equal(
        np.bincount(bin_index, minlength=numeric_bins.BINS_PER_COLUMN), count
    )
    assert count[: len(edges) + 1].all() and not count[-1]
    assert n_rows < 6 or count[: len(edges) + 1].min() >= numeric_bins.MIN_BIN_ROWS
    values, frequencies = np.unique(x, return_counts=True)
    for value in values[frequencies > 2 + 2 * n_rows / numeric_bins.N_QUANTILE_BINS]:
        others = x[(bin_index == np.searchsorted(edges, value)) & (x != value)]
        # Other values share the bin of `value` only if they have fewer than MIN_BIN_ROWS rows.
        assert max((others < value).sum(), (others > value).sum()) < numeric_bins.MIN_BIN_ROWS


def test_tail_bins_contain_three_to_five_rows(rng):
    edges, count = compute_bins(rng.lognormal(size=20_000))
    assert 3 <= count[0] <= 5 and 3 <= count[len(edges)] <= 5


def test_fit_isotonic_matches_sklearn(rng):
    scores, weight = rng.normal(size=30) + np.arange(30) / 10, rng.lognormal(0, 3, 30)
    actual = jax.jit(fit_isotonic_regression)(scores, weight)
    np.testing.assert_allclose(actual, isotonic_regression(scores, sample_weight=weight), atol=1e-5)


@slow
@pytest.mark.parametrize("n_classes", [2, 3])
def test_solver_matches_ridge_logistic_regression(n_classes, rng):
    X, y = make_blobs(200, 2, n_classes)
    table = pd.DataFrame(X).assign(kind=rng.choice(list("abc"), 200))
    (data,), _ = encode_examples(read_examples(table, y, ADDITIVE), exact=True)
    shared = grid.fit_grid(data, Controls())
    bin_indices, k = np.asarray(shared.assign_bins(data)).T, 1 if n_classes == 2 else n_classes
    (basis, contrasts), interaction_bins = shared.bases, shared.interaction_bins[bin_indices]
    interaction = np.einsum(
        "ra,rb->rab", contrasts[0][interaction_bins[0]], contrasts[2][interaction_bins[2]]
    )
    smooth = [basis[j][bin_indices[j] % numeric_bins.BINS_PER_COLUMN] for j in range(2)]
    features = np.c_[
        np.eye(len(shared.interaction_bins))[bin_indices].sum(0),
        *smooth,
        interaction.reshape(len(interaction), -1),
    ]
    label, weight = data.rows.label, data.rows.weight
    oracle = LogisticRegression(C=0.3, tol=1e-9, max_iter=5000).fit(features, label, weight)

    @jax.jit
    def solve_design(bases, bins, interaction_bins, pairs):
        design = Design(bases, OneHotMatrix(bins, shared.bin_count), interaction_bins, pairs, 1)
        loss = losses.LogLoss(jax.nn.one_hot(label, n_classes)[:, -k:], weight[:, None])
        shapes = (
            (len(shared.interaction_bins), k),
            (2, basis.shape[2], k),
            (1, *interaction.shape[1:], k),
        )
        zeros = Coefficients(*map(jnp.zeros, shapes))
        precision = jax.tree.map(lambda a: a[..., :1] + 1 / 0.3, zeros)

        def run_iteration(_, point):
            hessian = loss.compute_derivatives(point.logits)[1]
            sums = design.columns.sum_by_bin(hessian), design.sum_by_interaction(hessian, 2)
            posterior = solver.build_laplace_approximation(design, precision, *sums)
            return solver.run_conjugate_gradients(
                loss, design, posterior, jnp.ones(shapes[0][0], bool), point
            )

        start = solver.Iterate(zeros, jnp.zeros(k), jnp.zeros((len(label), k)))
        return loss.compute_probabilities(jax.lax.fori_loop(0, 30, run_iteration, start).logits)

    actual = solve_design(
        shared.bases, bin_indices, interaction_bins.astype(np.uint8), np.array([[0, 2]])
    )
    np.testing.assert_allclose(actual, oracle.predict_proba(features)[:, -k:], atol=2e-3)


@slow
def test_recovers_nonlinear_linear_and_interaction_terms(rng):
    X = rng.normal(size=(12_000, 8))
    true_probability = expit(np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + np.sign(X[:, 2] * X[:, 5]))
    training = X[:8000], (rng.random(12_000) < true_probability)[:8000]
    params, reference = jaxnb.fit(KEY, *training, ADDITIVE), HistGradientBoostingClassifier()
    posteriors = jaxnb.posterior(params, X[8000:]), reference.fit(*training).predict_proba(X[8000:])
    actual_error, reference_error = (
        np.abs(posterior[:, 1] - true_probability[8000:]).mean() for posterior in posteriors
    )
    assert actual_error < reference_error
    assert jaxnb.scorecard(params)[1]["term"] == "2 × 5"


@slow
def test_duplicated_columns_are_not_double_counted(rng):
    y = rng.integers(2, size=3000)
    x = rng.normal(size=(3000, 2)) + y[:, None]
    actual = fit_and_score(x[:, [0, 0, 0, 0, 0, 0, 0, 1]], y, ADDITIVE)[:, 1]
    assert np.abs(actual - expit(x.sum(1) - 1)).mean() < 0.025


@slow
@parametrize_configs
def test_detects_class_in_top_quantile(cfg, rng):
    X = rng.lognormal(size=(60_000, 5))
    y = X[:, 3] > np.quantile(X[:, 3], 0.999)
    actual = fit_and_score(X[:20_000], y[:20_000], cfg, X[20_000:])[:, 1]
    assert average_precision_score(y[20_000:], actual) > 0.9


@slow
@parametrize_configs
@pytest.mark.parametrize("kind", ["numeric", "category"])
@pytest.mark.parametrize("n_train", [500, 2000])
def test_informative_missingness_matches_random_forest_auc(cfg, kind, n_train, rng):
    y, X = rng.random(6000) < 0.3, rng.normal(size=(6000, 5))
    X[:, 0] = np.where(rng.random(6000) < np.where(y, 0.9, 0.05), np.nan, X[:, 0].round())
    table = pd.DataFrame(X).astype({0: "category"} if kind == "category" else {})
    actual = fit_and_score(table[:n_train], y[:n_train], cfg, table[n_train:])[:, 1]
    forest = RandomForestClassifier(random_state=0).fit(X[:n_train], y[:n_train])
    expected = forest.predict_proba(X[n_train:])[:, 1]
    assert roc_auc_score(y[n_train:], actual) > roc_auc_score(y[n_train:], expected) - 0.01
    assert log_loss(y[n_train:], actual) < log_loss(y[n_train:], expected)


@slow
@parametrize_configs
@pytest.mark.parametrize("shape", [(100, 300), (100, 40), (5000, 20)], ids=str)
def test_noise_features_are_not_overfitted(cfg, shape, rng):
    (n_rows, n_columns), y = shape, np.arange(shape[0] + 1000) % 2
    for X in rng.normal(size=(3, len(y), n_columns)):
        assert log_loss(y[n_rows:], fit_and_score(X[:n_rows], y[:n_rows], cfg, X[n_rows:])) < 0.72


@slow
def test_monotone_constraint_holds_for_every_row(rng):
    X = pd.DataFrame(rng.normal(size=(3000, 4)), columns=list("abcd")).mask(lambda x: x > 2.2)
    a, b, c, _ = X.fillna(0).to_numpy().T
    y = rng.random(3000) < expit(a + np.sin(4 * a) + 2 * a * c + b + c)
    cfg = jaxnb.additive(monotone={"a": +1, "b": -1})  # The data contradict the sign of "b".
    unconstrained, constrained = (jaxnb.fit(KEY, X, y, config) for config in (ADDITIVE, cfg))

    def compute_increments(params, column):
        rows = X[:200].loc[np.arange(200).repeat(300)]
        rows = rows.assign(**{column: np.tile(np.linspace(-5, 5, 300), 200)})
        return np.diff(jaxnb.posterior(params, rows)[:, 1].reshape(200, 300))

    assert compute_increments(unconstrained, "a").min() < -0.01
    assert compute_increments(constrained, "a").min() > -2e-7  # Tolerate softmax rounding.
    assert compute_increments(constrained, "b").max() < 2e-7
    assert compute_increments(constrained, "a").sum(1).mean() > 0.3
    assert jaxnb.posterior(constrained, X)[:, 1].mean() == pytest.approx(y.mean(), abs=0.005)


def test_invalid_settings_raise_descriptive_error():
    X, y = pd.DataFrame({"age": [1, 2, 3], "town": list("abc")}), [0, 1, 1]
    for monotone, labels, message in [
        ({"town": 1}, y, "'town', whose categories have no order"),
        ({"aeg": 1}, y, "no column 'aeg'"),
        ({"age": 1, 0: -1}, y, r"both \+1 and -1"),
        ({"age": 1}, [0, 1, 2], "two classes, but y has 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxnb.fit(KEY, X, labels, jaxnb.additive(monotone=monotone))
    with pytest.raises(ValueError, match=r"monotone\['age'\] is 2"):
        jaxnb.additive(monotone={"age": 2})
    with pytest.raises(TypeError, match=r"pairs is 0\.5"):
        jaxnb.additive(pairs=0.5)
    assert hash(jaxnb.additive(monotone={"a": 1})) == hash(jaxnb.additive(monotone={"a": 1}))


@slow
def test_prior_shifts_logits_and_sample_weights_apply():
    X, y = make_blobs(300, 3)
    baseline, proportions = fit_and_score(X, y, ADDITIVE), (np.bincount(y) + 0.1) / 300.3
    expected = baseline * np.array([0.8, 0.1, 0.1]) / proportions
    actual = fit_and_score(X, y, jaxnb.additive(prior=[0.8, 0.1, 0.1]))
    np.testing.assert_allclose(actual, expected / expected.sum(1, keepdims=True), atol=1e-4)
    weight = np.where(y == 0, 5, 1)
    weighted = fit_and_score(X, y, ADDITIVE, sample_weight=weight)
    np.testing.assert_allclose(weight @ weighted, np.bincount(y, weight), rtol=0.01)


@slow
def test_grouped_validation_does_not_leak_labels(rng):
    subject, y = np.arange(400) // 4, np.arange(400) // 4 % 2
    X = pd.DataFrame({"subject": pd.Categorical(subject), "x": rng.normal(size=400)})

    def compute_accuracy(posterior):
        assert_probabilities(posterior)
        return np.mean(posterior.argmax(1) == y)

    assert compute_accuracy(jaxnb.oob_posterior(KEY, X, y, ADDITIVE)) > 0.9
    assert compute_accuracy(jaxnb.oob_posterior(KEY, X, y, ADDITIVE, groups=subject)) < 0.62
    validation = jaxnb.cross_validate(KEY, X, y, ADDITIVE, 4, groups=subject)
    assert compute_accuracy(validation.posterior) < 0.62


@slow
def test_duplicate_and_grouped_rows_are_not_overfitted(rng):
    X = rng.normal(size=(3600, 8))
    y = rng.random(3600) < expit(X[:, 0] + X[:, 1] / 2 - 2)
    subject, positive_rows = np.arange(600).repeat(5), np.flatnonzero(y[:1500])
    oversampled = np.r_[np.arange(1500), np.resize(positive_rows, 1500 - 2 * len(positive_rows))]

    def compute_excess_loss(rows, jitter=0, weight=None, **groups):
        """Test log loss minus that of logistic regression, which is the true model."""
        training = X[rows] + jitter * rng.normal(size=(len(rows), 8)), y[rows]
        reference = LogisticRegression().fit(*training).predict_proba(X[1500:])
        posterior = fit_and_score(*training, ADDITIVE, X[1500:], **groups)
        losses = [log_loss(y[1500:], p, sample_weight=weight) for p in (posterior, reference)]
        return losses[0] - losses[1]

    assert compute_excess_loss(np.tile(np.arange(1500), 2)) < 0.02
    assert compute_excess_loss(subject, jitter=0.1, groups=subject) < 0.03
    assert compute_excess_loss(oversampled, weight=np.where(y[1500:], 1 / y.mean() - 1, 1)) < 0.05


@slow
def test_large_uncorrelated_groups_barely_change_posterior(rng):
    X, site = rng.normal(size=(3000, 8)), np.arange(3000) % 6
    y = rng.random(3000) < expit(X[:, 0] + X[:, 1] / 4 + site / 3 - 1)
    grouped, baseline = (fit_and_score(X, y, ADDITIVE, groups=groups) for groups in (site, None))
    assert np.abs(grouped - baseline).mean() < 0.02


@slow
def test_frequency_weights_recover_true_probabilities():
    records = [(a, b, label) for a in "wxyz" for b in "uvw" for label in (0, 1)]
    table = pd.DataFrame(records, columns=["a", "b", "y"])
    y, true_probability = table.pop("y"), expit(np.arange(24) // 6 / 2 - np.arange(24) // 2 % 3 / 4)
    count = (1000 * np.where(y, true_probability, 1 - true_probability)).round()
    actual = fit_and_score(table, y, ADDITIVE, sample_weight=count)[:, 1]
    np.testing.assert_allclose(actual, true_probability, atol=0.02)


@slow
def test_high_cardinality_multiclass_fit_is_accurate(rng):
    town = rng.integers(3000, size=24_000)
    y = np.where(rng.random(24_000) < 0.8, town % 12, rng.integers(12, size=24_000))
    X = pd.DataFrame({"town": pd.Categorical(town), "x": rng.normal(size=24_000)})
    actual = fit_and_score(X[:20_000], y[:20_000], ADDITIVE, X[20_000:])
    assert np.mean(actual.argmax(1) == y[20_000:]) > 0.75  # The Bayes accuracy is 0.817.


@slow
def test_tiny_constant_and_all_missing_columns_give_valid_posterior():
    X = np.array([[-1, 0, np.nan], [-2, 0, np.nan], [1, 0, np.nan], [2, 0, np.nan]])
    y = [1, 1, 2, 2]
    assert jaxnb.predict(jaxnb.fit(KEY, X, y, ADDITIVE), X).tolist() == y
    np.testing.assert_allclose(fit_and_score(0 * X, y, ADDITIVE, 1e30 * X), 0.5, atol=1e-4)
    assert_probabilities(fit_and_score([["a"], ["b"]], [0, 1], ADDITIVE))


@slow
def test_jit_and_mesh_match_default_fit(rng):
    X, y = make_blobs(200, 3)
    X[:, 2] = (y + rng.integers(2, size=200)).astype(float)
    X[rng.random(X.shape) < 0.1] = np.nan
    cfg = jaxnb.additive(likelihood={2: "nominal"}, n_classes=3, n_levels=4)
    expected = fit_and_score(X, y, cfg)
    traced = jax.jit(lambda X, y: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X))(X, y)
    np.testing.assert_allclose(traced, expected, atol=2e-3)
    mesh = Mesh(np.array(jax.devices()), ("all",))
    np.testing.assert_allclose(fit_and_score(X, y, cfg, mesh=mesh), expected, atol=2e-3)


@slow
def test_chunked_accumulation_is_accurate_on_large_table(rng):
    X = rng.normal(size=(150_000, 2))
    true_probability = expit(X[:, 0] * X[:, 1] + X[:, 0])
    actual = fit_and_score(X, rng.random(len(X)) < true_probability, ADDITIVE)[:, 1]
    assert np.abs(actual - true_probability).mean() < 0.015
