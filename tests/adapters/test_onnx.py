"""An exported model's output in ONNX Runtime matches `jaxnb.posterior`."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pytest
from jax import lax

import jaxnb
from jaxnb.learners import Learner
from jaxnb.onnx.api import serialize_model
from jaxnb.onnx.graph import ROWS, Graph, Tensor, declare_tensor
from jaxnb.onnx.translation import translate_function
from jaxnb.sklearn import BaggedNBClassifier
from tests.exported import (
    LATEST_MODELS,
    SAVED_MODELS,
    assert_close,
    load_saved_case,
    make_onnx_inputs,
    open_session,
    score_onnx,
    write_case,
)
from tests.support import (
    KEY,
    ROOT,
    TOY_X,
    TOY_Y,
    make_blobs,
    make_single_member_config,
    mark_slow_after,
    slow,
)

NAIVE_BAYES = jaxnb.naive_bayes()
FAST_MODELS = ["calibrated", "blend_trees"]
MODELS = FAST_MODELS + sorted(
    {p.stem for p in LATEST_MODELS.glob("*.safetensors")} - {*FAST_MODELS, "stream"}
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def read_metadata(path):
    entries = open_session(path).get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in entries.items()}


def assert_export_matches_posterior(path, params, table):
    jaxnb.onnx.export(path, params)
    assert_close(score_onnx(path, table), jaxnb.posterior(params, table))


@pytest.mark.parametrize("name", mark_slow_after(MODELS, len(FAST_MODELS)))
def test_exported_model_matches_saved_posteriors_for_any_row_count(name, path):
    params, table, expected = load_saved_case(name)
    jaxnb.onnx.export(path, params)
    onnx.checker.check_model(path, full_check=True)
    session, inputs = open_session(path), make_onnx_inputs(path, table)
    for n_rows in (len(table), 1, 0):
        (actual,) = session.run(None, {name: values[:n_rows] for name, values in inputs.items()})
        assert_close(actual, np.array(expected)[:n_rows])


@pytest.mark.parametrize("name", mark_slow_after(["naive_bayes", "blend_trees", "bnbdt"]))
def test_exported_model_scores_missing_values_and_unseen_levels_without_jax(name, tmp_path):
    write_case(tmp_path, name)
    subprocess.run([sys.executable, ROOT / ".ci" / "serve.py", tmp_path], check=True)


@slow
@pytest.mark.parametrize("pooling", ["mean", "vote", "log", lambda p: p.max(0)])
def test_export_matches_posterior_for_all_likelihoods_and_poolings(pooling, path, rng):
    likelihoods = [
        "gaussian",
        "kde",
        "poisson",
        "multinomial",
        "multinomial",
        "bernoulli",
        "nominal",
    ]
    y = np.arange(300) % 3
    table = pd.DataFrame(rng.poisson(1 + y[:, None] * rng.random(len(likelihoods))), dtype=float)
    table = table.mask(rng.random(table.shape) < 0.1)
    cfg = jaxnb.pav_gnb(n_members=5, pooling=pooling, likelihood=dict(enumerate(likelihoods)))
    assert_export_matches_posterior(path, jaxnb.fit(KEY, table[:60], y[:60], cfg), table)


@slow
@pytest.mark.parametrize("cfg", [NAIVE_BAYES, jaxnb.decision_tree()], ids=["bayes", "tree"])
@pytest.mark.parametrize("x64", [False, True])
def test_export_preserves_values_beyond_float32_precision_and_range(cfg, x64, path):
    X, y = make_blobs(200)
    table = pd.DataFrame(X * [1, 1e-200, 1e200, 1e-3] + [1.7e9, 0, 0, 1e6])
    with jax.enable_x64(x64):
        assert_export_matches_posterior(path, jaxnb.fit(KEY, table[:100], y[:100], cfg), table)


@slow
def test_numeric_only_and_nominal_only_blends_match_after_export(path):
    X, y = make_blobs(160, n_classes=2)
    for table in (pd.DataFrame(X), pd.DataFrame(X > 0)):
        assert_export_matches_posterior(
            path, jaxnb.fit(KEY, table[:90], y[:90], jaxnb.blend()), table
        )


@slow
def test_concatenated_kde_models_match_after_export(path):
    X, y = make_blobs(120)
    cfg = jaxnb.pav_gnb(n_members=3, likelihood="kde")
    models = [jaxnb.fit(KEY, X[rows], y[rows], cfg) for rows in (slice(60), slice(60, None))]
    assert_export_matches_posterior(path, jaxnb.concatenate(models), pd.DataFrame(X))


LEVELS = {
    "text": (["New York", " für alle", "A"], ["  New  York ", "FÜR ALLE", "a", "New York x", " "]),
    "long": (["a b c d e f g h i j", "a b c d e f g h i k", "a"], ["a b c d e f g h i", "a b"]),
    "cases": (["x", "X", "Xy"], ["xy", "XY", "y"]),
    "numbers": ([0, 0.1, 2**40 + 1], [-0.0, float(np.float32(0.1)), 2**40, np.inf]),
    "long codes": ([2**60, 2**60 + 1, 3], [2**60 + 2]),
    "mixed": ([1, "one", 2.5], ["1", "2.5", "2"]),
    "boolean": ([True, False, True], []),
    "dates": (list(pd.date_range("2024-01-01", periods=3).date), ["2024-01-02", "2025-01-01"]),
    "empty": ([None] * 3, ["new"]),
}


@pytest.mark.parametrize("levels", mark_slow_after(LEVELS))
def test_exported_level_encoding_matches_jaxnb(levels, path):
    training_levels, query_levels = levels
    table = pd.DataFrame(
        {"level": pd.Series([*training_levels, *query_levels, None], dtype=object)}
    )
    cfg = jaxnb.naive_bayes(likelihood="nominal")
    assert_export_matches_posterior(path, jaxnb.fit(KEY, table[:3], [0, 1, 2], cfg), table)


def test_export_deduplicates_input_names_and_stores_labels_and_metadata(path):
    names = ["posterior", "posterior_", "", 1, "1", "_0", "größe / cm"]
    table = pd.DataFrame(np.hstack([TOY_X + j for j in range(7)]), columns=names)
    labels = np.array(["2024-01-01", "2025-01-01"], "datetime64[D]")
    estimator = BaggedNBClassifier(n_members=2).fit(table.set_axis(range(7), axis=1), labels[TOY_Y])
    params = estimator.params_
    estimator.params_ = replace(params, schema=replace(params.schema, names=tuple(names)))
    jaxnb.onnx.export(path, estimator, metadata={"threshold": np.float32(0.25)})
    metadata = read_metadata(path)
    assert [c["input"] for c in metadata["columns"]] == [
        *("posterior__", "posterior_", "_", "1", "1_", "_0", "größe / cm")
    ]
    assert metadata["classes"] == ["2024-01-01", "2025-01-01"]
    assert metadata["metadata"] == {"threshold": 0.25}
    assert_close(score_onnx(path, table), jaxnb.posterior(estimator.params_, table))


def test_invalid_row_gives_nan_posterior(path):
    params, table, expected = load_saved_case("sparse")
    table = table.astype(float)
    table.iloc[0, 3], table.iloc[1, 5] = np.inf, -1
    jaxnb.onnx.export(path, params)
    actual = score_onnx(path, table)
    assert np.isnan(actual[:2]).all()
    assert_close(actual[2:], expected[2:])


def test_export_of_training_rows_requires_allow_rows(path, tmp_path):
    old, _, _ = load_saved_case("blend", SAVED_MODELS / "v1")
    jaxnb.save(tmp_path / "resaved", old)
    for params in (old, jaxnb.load(tmp_path / "resaved")):
        with pytest.raises(ValueError, match=r"may contain training rows.*allow_rows=True"):
            jaxnb.onnx.export(path, params)
    assert not path.exists()


@slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_legacy_blend_matches_after_export(version, path):
    params, table, expected = load_saved_case("blend", SAVED_MODELS / version)
    jaxnb.onnx.export(path, params, allow_rows=version == "v1")
    assert_close(score_onnx(path, table), expected)


@slow
def test_concatenated_additive_models_match_after_export(path):
    params, table, expected = load_saved_case("additive")
    jaxnb.onnx.export(path, jaxnb.concatenate([params, params]))
    assert_close(score_onnx(path, table), expected)


@dataclass(frozen=True)
class FourierLearner(Learner):
    def fit(self, key, shared, data, y, weight, columns):
        return weight[:2]

    def log_scores(self, shared, member, data):
        return jnp.fft.fft(data.values).real * member[None]


@slow
def test_unsupported_primitive_is_rejected(path):
    with pytest.raises(ValueError, match=r"cannot be exported.*primitive 'fft'"):
        jaxnb.onnx.export(
            path, jaxnb.fit(KEY, TOY_X, TOY_Y, make_single_member_config(FourierLearner()))
        )


def scale_to_integer(x, dtype=jnp.int32):
    return (3 * x).astype(dtype)


TABLE = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
EDGES = np.array([[-1, -0.5, 0, 0.1, 2, np.inf]] * 4, np.float32)
# Operations that a learner may apply to a [rows, 4] input that contains missing values.
OPERATIONS = {
    "take": lambda x: [
        jnp.take(TABLE, scale_to_integer(x), 1, mode=m) for m in ("clip", "fill", "wrap")
    ],
    "two indices": lambda x: jnp.asarray(TABLE)[scale_to_integer(x), :2, scale_to_integer(-x)],
    "windows": lambda x: jax.vmap(lambda i: lax.dynamic_slice(TABLE, (i, i, -i), (5, 2, 2)))(
        scale_to_integer(x[:, 0])
    ),
    "boolean": lambda x: jnp.take(TABLE > 9, scale_to_integer(x), axis=2),
    "along an axis": lambda x: jnp.take_along_axis(x, scale_to_integer(x[:, :3]), 1),
    "along a table": lambda x: jnp.take_along_axis(
        TABLE[:, :, 0], scale_to_integer(x), 0, mode="clip"
    ),
    "mapped": lambda x: jax.vmap(lambda t, i: t[i], (1, 1))(TABLE, scale_to_integer(x)),
    "unsigned": lambda x: (
        jnp.asarray(TABLE).at[scale_to_integer(x).astype(jnp.uint32)].get(mode="clip")
    ),
    "set": lambda x: x.at[:, np.array([3, 9, 0])].set(x[:, :3]).at[:, 1].add(x[:, 0]),
    "batched scatter": lambda x: jax.vmap(lambda row, i: row.at[i].add(1.0))(
        x, scale_to_integer(x[:, :3])
    ),
    "scatter at two indices": lambda x: (
        jnp.asarray(TABLE).at[scale_to_integer(x), :2, scale_to_integer(-x)].add(1.0)
    ),
    "int32 overflow": lambda x: [
        scale_to_integer(x) * 1_234_567_891,
        scale_to_integer(x) + (2**31 - 1),
        scale_to_integer(x) << 30,
    ],
    "count": lambda x: (x[..., None] > EDGES[None]).sum(2, dtype=jnp.uint8) - jnp.uint8(3),
    "search": lambda x: jax.vmap(jnp.searchsorted, (0, 1))(EDGES, x),
    "division": lambda x: [
        scale_to_integer(x) // 2,
        scale_to_integer(x) % 3,
        scale_to_integer(x) ** 2,
        abs(scale_to_integer(x)),
        x % 0.75,
    ],
    "bits": lambda x: [
        scale_to_integer(x) >> 1,
        scale_to_integer(x) << 3,
        scale_to_integer(x) & 5,
        ~scale_to_integer(x) | 2,
        scale_to_integer(x) ^ 3,
    ],
    "narrow dtypes": lambda x: [
        scale_to_integer(50 * x, jnp.int8),
        scale_to_integer(x, jnp.uint8) >> 1,
        x.astype(bool),
    ],
    "missing": lambda x: [x.clip(-1, 1), jnp.fmax(x, 0), jnp.isfinite(x), jnp.nan_to_num(x)],
    "functions": lambda x: [jnp.expm1(1e-8 * x), jnp.log1p(x * x), jnp.arcsinh(x), jax.nn.relu(x)],
    "reductions": lambda x: [
        scale_to_integer(x).argmax(1),
        scale_to_integer(x).min(1),
        scale_to_integer(x).cumsum(1),
        x.mean(1),
    ],
    "no columns": lambda x: [x[:, :0].sum(1), (x[:, :0] > 0).all(1), (x[:, :0] > 0).any(1)],
    "no terms": lambda x: jnp.asarray(TABLE)[scale_to_integer(x[:, :0].T)].sum(0) + x[:, :0].sum(),
    "shapes": lambda x: [jnp.pad(x, 1), jnp.tile(x, (2, 2)), x[:, ::-2], *jnp.split(x, [1], 1)],
    "loop": lambda x: lax.fori_loop(0, 3, lambda i, s: s + x[:, i], x[:, 3]),
    "map": lambda x: lax.map(lambda weights: x * weights[None], TABLE[:, :, 0]),
    "branch": lambda x: lax.cond((x > 0).any(), jnp.sin, jnp.cos, x),
    "batched while loop": lambda x: jax.vmap(
        lambda a: lax.while_loop(lambda s: s < 9, lambda s: s + 4, a)
    )(scale_to_integer(x[:, 0])),
}


@pytest.mark.parametrize("operation", mark_slow_after(OPERATIONS))
def test_translated_primitive_matches_jax(operation, rng):
    x = rng.normal(size=(9, 4)).astype(np.float32)
    x[2, 1] = np.nan
    builder, shape = Graph(["rows", "x"]), (*jax.export.symbolic_shape(ROWS), 4)
    results = jax.tree.leaves(translate_function(builder, operation, Tensor("x", shape, x.dtype)))
    graph = builder.build_proto(
        [declare_tensor("rows", x.dtype, shape[:1]), declare_tensor("x", x.dtype, shape)],
        [
            declare_tensor(builder("Identity", result), result.dtype, result.shape)
            for result in results
        ],
    )
    actual = open_session(serialize_model(graph, {})).run(None, {"rows": x[:, 0].copy(), "x": x})
    for output, expected in zip(actual, jax.tree.leaves(jax.jit(operation)(x)), strict=True):
        np.testing.assert_allclose(output, expected, rtol=1e-5)
