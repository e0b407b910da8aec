"""No linear combination of the arrays in a saved or exported blend recovers a training row."""

from dataclasses import replace

import jax
import numpy as np
import onnx
import pytest
from scipy.spatial import KDTree

import jaxnb
import jaxnb.onnx
from jaxnb.learners import Mixture, NaiveBayes
from jaxnb.runtime.blocks import encode_batch
from tests.support import KEY, make_single_member_config, slow

pytestmark = slow

BLEND = jaxnb.blend()
MIXTURES = jaxnb.Config(BLEND.families[2:])
TOLERANCE = 1e-3  # The match tolerance in standard deviations. Rounding errors are below 1e-5.


def make_table(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 6))
    logit = 1.2 * X[:, 0] - 0.8 * X[:, 1] + np.sin(2 * X[:, 2])
    return X, (rng.logistic(size=n_rows) < logit).astype(int)


def save_and_load(params, directory):
    jaxnb.save(directory / "model", params)
    return jaxnb.load(directory / "model")


def embed_table(params, X):
    embedding = params.model.ensembles[-1].shared
    embedding = embedding[1] if type(embedding) is tuple else embedding  # Unwrap `Filtered`.
    return np.asarray(embedding(encode_batch(params, X, range(len(X)), len(X))), float)


def get_centers(params):
    """The distinct centers of all mixture members, in the coordinates of `embed_table`."""
    members = jax.device_get(params.model.ensembles[-1].members)
    centers = (members.centers + members.view.mean[:, None])[members.counts.any(1)]
    return drop_duplicates(centers.astype(float))


def drop_duplicates(points):
    return np.delete(points, KDTree(points).query_pairs(1e-4, output_type="ndarray")[:, 1], 0)


def count_recovered_rows(centers, rows, max_size=6):
    """Count the rows that equal a center, or (n + 1) * one center - n * another."""
    tree, recovered = KDTree(rows), set()
    for size in range(max_size):
        candidates = (size + 1) * centers[:, None] - size * centers[None]
        distance, index = tree.query(
            candidates.reshape(-1, rows.shape[1]), distance_upper_bound=TOLERANCE
        )
        recovered.update(index[np.isfinite(distance)])
    return len(recovered)


def assert_underdetermined(params, X):
    """Assert that no row is recovered, and that there is at most one component per three rows."""
    rows, centers = drop_duplicates(embed_table(params, X)), get_centers(params)
    assert count_recovered_rows(centers, rows) == 0
    assert 0 < len(centers) <= len(rows) // 3


@pytest.fixture(scope="module")
def saved_blend(tmp_path_factory):
    X, y = make_table(1000)
    return save_and_load(jaxnb.fit(KEY, X, y, BLEND), tmp_path_factory.mktemp("blend")), X


@pytest.fixture(scope="module")
def small_saved_blend(tmp_path_factory):
    X, y = make_table(24)
    return save_and_load(jaxnb.fit(KEY, X, y, BLEND), tmp_path_factory.mktemp("blend")), X


def test_saved_component_differences_reveal_no_row(saved_blend):
    assert_underdetermined(*saved_blend)


def test_exported_component_differences_reveal_no_row(saved_blend, tmp_path):
    params, X = saved_blend
    jaxnb.onnx.export(tmp_path / "model.onnx", params)
    members = jax.device_get(params.model.ensembles[-1].members)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    exported = next(array for array in arrays if array.shape == members.centers.shape)
    centers = (exported + members.view.mean[:, None])[members.counts.any(1)]
    assert count_recovered_rows(drop_duplicates(centers), embed_table(params, X)) == 0


def test_linear_system_of_component_sums_determines_no_row(small_saved_blend):
    params, X = small_saved_blend
    rows, centers = embed_table(params, X), get_centers(params)

    # Find each component's rows, by matching the sums of all subsets of two halves of the table.
    subsets = (np.arange(2**12)[:, None] >> np.arange(12)) & 1
    system = [np.ones(24)]
    for center in centers:
        first, second = (subsets @ (half - center) for half in np.split(rows, 2))
        distance, match = KDTree(-second).query(first, k=2)
        distance[0, match[0] == 0] = np.inf  # Exclude the empty subset.
        index, neighbor = np.unravel_index(distance.argmin(), distance.shape)
        assert distance.min() < TOLERANCE
        system.append(np.r_[subsets[index], subsets[match[index, neighbor]]])
    # A row is determined if its unit vector is in the row space, so that its leverage is 1.
    leverage = np.diag(np.linalg.pinv(system, rcond=1e-8) @ system)
    assert leverage.max() <= 1 / 3 + 1e-6


def test_bag_means_reveal_no_row(tmp_path):
    X, y = make_table(24)
    draws = 1 - np.eye(6, 24)
    draws[0] = 1  # Member 0 differs from each other member by one row.
    cfg = replace(BLEND, calibration=None)
    params = jaxnb.fit(KEY, X, y, cfg, bags=(jaxnb.Bags(draws),) * 3)
    params = save_and_load(params, tmp_path)
    assert_underdetermined(params, X)
    for ensemble in params.model.ensembles[1:]:
        sums = draws.sum(1, keepdims=True) * np.asarray(ensemble.members.view.mean)
        errors = np.abs(sums[0] - sums[1:] - embed_table(params, X)[1:6])
        assert errors.max(1).min() > 0.1


def test_quantile_edges_reveal_no_value(small_saved_blend):
    params, X = small_saved_blend
    for ensemble in params.model.ensembles:
        edges = np.asarray(ensemble.shared.quantiles).sum(-1, dtype=float)
        for column_edges, values in zip(edges.T, np.sort(X, 0).T, strict=True):
            upper = np.searchsorted(values, column_edges[np.isfinite(column_edges)])
            # Each edge is the midpoint of two values. The minimum and the maximum are stored.
            identity = np.eye(24)
            system = np.r_[identity[upper] + identity[upper - 1], identity[[0, -1]]]
            leverage = np.diag(np.linalg.pinv(system, rcond=1e-8) @ system)
            assert leverage[1:-1].max() < 0.9


def test_sum_of_components_reveals_no_duplicated_row(tmp_path):
    X, y = make_table(24)
    X[-1], y[-1] = X[0], y[0]
    params = save_and_load(jaxnb.fit(KEY, X, y, BLEND), tmp_path)
    rows = embed_table(params, X)
    # The components contain each distinct row once. A zero sum of all rows would reveal X[0].
    assert np.abs(rows[:-1].sum(0) + rows[0]).max() > 0.1


@pytest.mark.parametrize("n_copies", [3, 4])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_duplicates_count_as_one_row(n_copies, is_grouped, tmp_path):
    X, y = (array.repeat(n_copies, 0) for array in make_table(120 // n_copies))
    groups = np.arange(120) // n_copies if is_grouped else None
    params = jaxnb.fit(KEY, X, y, MIXTURES, groups=groups)
    assert_underdetermined(save_and_load(params, tmp_path), X)


def test_weighted_fit_reveals_no_row(tmp_path):
    X, y = make_table(120)
    weight = np.random.default_rng(1).lognormal(sigma=2.5, size=120)
    params = jaxnb.fit(KEY, X, y, MIXTURES, sample_weight=weight)
    assert_underdetermined(save_and_load(params, tmp_path), X)


@pytest.mark.parametrize(
    "learner", [Mixture(), jaxnb.Filtered(NaiveBayes(), Mixture())], ids=["mixture", "filtered"]
)
def test_bootstrapped_members_reveal_no_row(learner):
    X, y = make_table(120)
    cfg = jaxnb.Config((jaxnb.Family(learner, "stratified", n_members=10),))
    assert_underdetermined(jaxnb.fit(KEY, X, y, cfg), X)


def test_traced_fit_reveals_no_row():
    X, y = (array.repeat(3, 0) for array in make_table(40))
    cfg = replace(MIXTURES, n_classes=2)
    assert_underdetermined(jax.jit(lambda X, y: jaxnb.fit(KEY, X, y, cfg))(X, y), X)


@pytest.mark.optimized
def test_long_table_fit_reveals_no_row(tmp_path):
    X, y = make_table(3000)
    assert_underdetermined(save_and_load(jaxnb.fit(KEY, X, y, MIXTURES), tmp_path), X)


def test_member_counts_include_only_in_bag_rows():
    X, y = make_table(120)
    counts = jaxnb.fit(KEY, X, y, MIXTURES).model.ensembles[0].members.counts
    expected = jaxnb.draw(KEY, X, y, MIXTURES).rows @ np.eye(2)[y]
    np.testing.assert_array_equal(counts.sum(2), expected)


def test_out_of_bag_scores_ignore_the_labels_of_their_fold():
    X, y = make_table(120)
    in_fold = jaxnb.draw(KEY, X, y, MIXTURES).rows[0] == 0
    original, flipped = (
        jaxnb.oob_posterior(KEY, X, labels, MIXTURES)[in_fold] for labels in (y, y ^ in_fold)
    )
    np.testing.assert_allclose(flipped, original, atol=1e-5)


def test_frequent_rows_get_separate_components():
    X = np.random.default_rng(0).integers(2, size=(120, 2)).astype(float)
    y = (X.sum(1) == 1).astype(int)
    posterior = jaxnb.posterior(jaxnb.fit(KEY, X, y, make_single_member_config(Mixture())), X)
    assert posterior[np.arange(120), y].min() > 0.9
