"""The cases that `speed.py` times. Each group is lazy, to limit the number of tables in memory."""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import jax
import numpy as np
import pandas as pd
import peers
import polars as pl
from lightgbm import LGBMClassifier
from peers import FEATURE_FRACTION, make_bagging
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.model_selection import cross_validate
from sklearn.naive_bayes import CategoricalNB, GaussianNB, MultinomialNB
from sklearn.tree import DecisionTreeClassifier, export_text

import jaxnb
import jaxnb.onnx
from jaxnb.sklearn import BaggedNBClassifier, BlendClassifier, BNBDTClassifier

KEY, PAV_GNB = jax.random.key(0), jaxnb.pav_gnb(feature_fraction=FEATURE_FRACTION)
# If X has more values than this, the peer fits 10 members and its time is extrapolated.
MAX_PEER_VALUES = 3 * 10**7


class Case(NamedTuple):
    name: str
    jaxnb_job: Callable[[], Any]
    peer: Callable[[int], Any] | None = None  # The peer job's argument is `n_jobs`.
    peer_scale: float = 1.0  # Extrapolates the peer's time to the full member count.
    # `matmul_shape` is (n_rows, n_columns, n_classes, n_members).
    matmul_shape: tuple[int, int, int, int] | None = None


def simulate_float64(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    X, y, _ = jaxnb.datasets.simulate(KEY, *shape)
    return X.astype(np.float64), y


def format_shape(n_rows: int, n_columns: int, n_classes: int) -> str:
    return f"{n_rows:,} × {n_columns:,}, {n_classes} classes"


def make_jaxnb_job(X: Any, y: Any, cfg: jaxnb.Config, query: Any = None) -> Callable[[], Any]:
    return lambda: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X if query is None else query)


def make_estimator_job(
    model: Callable[[int], Any], X: Any, y: Any, query: Any = None
) -> Callable[..., Any]:
    return lambda n_jobs=1: model(n_jobs).fit(X, y).predict_proba(X if query is None else query)


def make_pav_gnb_case(shape: tuple[int, int, int], n_members: int = 100) -> Case:
    X, y = simulate_float64(*shape)
    n_peer_members = 10 if X.size > MAX_PEER_VALUES or len(y) * shape[2] > 10**6 else n_members
    cfg = jaxnb.pav_gnb(n_members=n_members, feature_fraction=FEATURE_FRACTION)
    name = format_shape(*shape) + f", {n_members:,} members" * (n_members != 100)
    peer = make_estimator_job(partial(make_bagging, n_members=n_peer_members), X, y)
    peer_scale = n_members / n_peer_members
    return Case(name, make_jaxnb_job(X, y, cfg), peer, peer_scale, (*shape, n_members))


def generate_typical_shape_cases() -> Iterator[Case]:
    shapes = [(768, 8, 2), (1000, 50, 3), (5000, 100, 3), (100_000, 100, 3), (20_000, 1000, 10)]
    return map(make_pav_gnb_case, shapes)


def generate_extreme_shape_cases() -> Iterator[Case]:
    shapes = [(150, 4, 3), (2000, 2, 2), (500, 5000, 2), (1000, 20_000, 2), (9000, 16, 26)]
    shapes += [(700, 2000, 10), (10_000, 20, 200), (30_000, 30, 5), (250_000, 6, 2)]
    yield from map(make_pav_gnb_case, shapes)
    yield from (make_pav_gnb_case((5000, 100, 3), n_members) for n_members in (10, 1000))
    yield from map(make_pav_gnb_case, [(1_000_000, 100, 3), (10_000_000, 4, 2)])


def generate_jit_cases() -> Iterator[Case]:
    """Compile fit and scoring as one executable, with X and y traced. JAX stores X as float32."""
    shapes = [(768, 8, 2), (5000, 100, 3), (100_000, 100, 3), (20_000, 1000, 10), (250_000, 6, 2)]
    for shape in shapes:
        X, y = simulate_float64(*shape)
        cfg = jaxnb.pav_gnb(feature_fraction=FEATURE_FRACTION, n_classes=shape[2])
        fit_and_score = jax.jit(
            lambda key, X, y, cfg=cfg: jaxnb.posterior(jaxnb.fit(key, X, y, cfg), X)
        )
        jaxnb_job = partial(fit_and_score, KEY, *jax.device_put((X, y)))
        yield Case(format_shape(*shape), jaxnb_job, make_estimator_job(make_bagging, X, y))


def generate_single_member_cases() -> Iterator[Case]:
    for shape in [(150, 4, 3), (10_000, 2, 2), (10_000, 20, 3), (100_000, 100, 3), (10**6, 10, 2)]:
        X, y = simulate_float64(*shape)
        peer = make_estimator_job(lambda _: GaussianNB(), X, y)
        yield Case(format_shape(*shape), make_jaxnb_job(X, y, jaxnb.naive_bayes()), peer)

    X, y = simulate_float64(10_000, 20, 3)
    counts, naive_bayes = np.abs(X).astype(int), jaxnb.naive_bayes
    X_sparse, y_sparse = make_token_counts(20_000, 100_000, 2)
    inputs = {
        "10,000 × 20 objects": (X.astype(object), y, naive_bayes(), GaussianNB),
        "10,000 × 20 counts": (counts, y, naive_bayes(likelihood="multinomial"), MultinomialNB),
        "10,000 × 20 categories": (counts, y, naive_bayes(likelihood="nominal"), CategoricalNB),
        "sparse, 20,000 × 100,000": (X_sparse, y_sparse, naive_bayes(), MultinomialNB),
    }
    for name, (table, labels, cfg, peer_class) in inputs.items():
        peer = make_estimator_job(lambda _, make=peer_class: make(), table, labels)
        yield Case(name, make_jaxnb_job(table, labels, cfg), peer)
    params, fitted = jaxnb.fit(KEY, X, y, naive_bayes()), GaussianNB().fit(X, y)
    jaxnb_job = partial(jaxnb.posterior, params, X[:1])
    yield Case("scoring one row", jaxnb_job, lambda _: fitted.predict_proba(X[:1]))


def generate_interface_cases() -> Iterator[Case]:
    for shape in [(500, 50), (5000, 50), (50_000, 50), (500, 5000)]:
        X, y = simulate_float64(*shape, 3)
        size = "{:,} × {:,}".format(*shape)
        frame, peer = pd.DataFrame(X).add_prefix("x"), make_estimator_job(make_bagging, X, y)
        for kind, table in {"pandas": frame, "Polars": pl.from_pandas(frame)}.items():
            yield Case(f"{kind}, {size}", make_jaxnb_job(table, y, PAV_GNB), peer)
        jaxnb_job = make_estimator_job(
            lambda _: BaggedNBClassifier(feature_fraction=FEATURE_FRACTION), frame, y
        )
        yield Case(f"BaggedNBClassifier, {size}", jaxnb_job, peer)


def make_mixed_table(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Simulate ten numeric columns and ten text columns of 2 to 11 levels, with 5% missing."""
    X, y = simulate_float64(n_rows, 20, 2)
    table = pd.DataFrame(X).add_prefix("x")
    for n_levels, name in enumerate(table.columns[10:], start=2):
        table[name] = np.array(list("abcdefghijk"))[pd.qcut(table[name], n_levels, labels=False)]
    return table.mask(np.random.default_rng(0).random(X.shape) < 0.05), np.array(["no", "yes"])[y]


def generate_table_and_text_cases() -> Iterator[Case]:
    cfg = jaxnb.pav_gnb()
    for n_rows in (50_000, 5000):
        X, y = make_mixed_table(n_rows)
        for kind, table in {"pandas": X, "Polars": pl.from_pandas(X)}.items():
            peer = make_estimator_job(peers.make_bagging_pipeline, X, y)
            yield Case(f"mixed, {kind}, {n_rows:,} × 20", make_jaxnb_job(table, y, cfg), peer)
    params, pipeline, row = jaxnb.fit(KEY, X, y), peers.make_bagging_pipeline(1).fit(X, y), X[:1]
    rows = {"pandas": row, "Polars": pl.from_pandas(row), "a dict": row.to_dict("records")}
    for kind, query in rows.items():
        jaxnb_job = partial(jaxnb.posterior, params, query)
        yield Case(f"one row of it, {kind}", jaxnb_job, lambda _: pipeline.predict_proba(row))
    for n_classes in (2, 20):
        X, y = make_token_counts(20_000, 100_000, n_classes)
        model = partial(make_bagging, model=MultinomialNB(), max_features=0.5)
        name = f"sparse, {format_shape(*X.shape, n_classes)}"
        yield Case(name, make_jaxnb_job(X, y, cfg), make_estimator_job(model, X, y))


def make_token_counts(
    n_documents: int, vocabulary_size: int, n_classes: int
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Simulate documents of 150 tokens, drawn by Zipf's law with a small offset per class."""
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n_documents)
    document = np.repeat(np.arange(n_documents), 150)
    rank = (vocabulary_size ** rng.random(len(document))).astype(int)
    token = (rank + y[document]) % vocabulary_size
    shape = n_documents, vocabulary_size
    return sparse.csr_matrix((np.ones(len(token)), (document, token)), shape), y


def generate_function_cases() -> Iterator[Case]:
    for n_rows in (300, 3000, 30_000):
        with tempfile.TemporaryDirectory() as output_directory:
            X, y = simulate_float64(n_rows, 20, 3)
            for name, job_pair in make_function_jobs(X, y, Path(output_directory)).items():
                yield Case(f"{name}, {n_rows:,} × 20", *job_pair)


def make_function_jobs(
    X: np.ndarray, y: np.ndarray, output_directory: Path
) -> dict[str, tuple[Any, Any]]:
    """Map the name of each public function to its jaxnb job and its peer job, if any."""
    params, fitted = jaxnb.fit(KEY, X, y, PAV_GNB), make_bagging(1).fit(X, y)
    calibrated_cfg = jaxnb.pav_gnb(feature_fraction=FEATURE_FRACTION, calibration="oob")
    batches, small_batches = (
        list(zip(np.array_split(X, n), np.array_split(y, n), strict=True))
        for n in (3, len(y) // 100)
    )
    chunked = [da.from_array(array, len(y) // 3) for array in (X, y)]
    scoring = ["accuracy", "f1_weighted", "neg_log_loss"]

    def bind_training_data(
        function: Callable[..., Any], cfg: jaxnb.Config = PAV_GNB
    ) -> Callable[[], Any]:
        return partial(function, KEY, X, y, cfg)

    def bind_query(function: Callable[..., Any]) -> Callable[[], Any]:
        return partial(function, params, X)

    def bind_peer_method(name: str) -> Callable[[int], Any]:
        return lambda n_jobs: getattr(fitted.set_params(n_jobs=n_jobs), name)(X)

    def fit_peer_with_oob(n_jobs: int, fraction: float = FEATURE_FRACTION) -> Any:
        return make_bagging(n_jobs, oob_score=True, max_features=fraction).fit(X, y)

    def save_and_load() -> Any:
        jaxnb.save(output_directory / "model", params)
        return jaxnb.load(output_directory / "model")

    def pickle_and_load(_: int) -> Any:
        (output_directory / "pickle").write_bytes(pickle.dumps(fitted))
        return pickle.loads((output_directory / "pickle").read_bytes())

    return {
        "fit": (bind_training_data(jaxnb.fit), lambda n_jobs: make_bagging(n_jobs).fit(X, y)),
        "posterior": (bind_query(jaxnb.posterior), bind_peer_method("predict_proba")),
        "log_posterior": (bind_query(jaxnb.log_posterior), bind_peer_method("predict_log_proba")),
        "predict": (bind_query(jaxnb.predict), bind_peer_method("predict")),
        "member_posteriors": (
            bind_query(jaxnb.member_posteriors),
            lambda _: peers.compute_member_posteriors(fitted, X),
        ),
        "uncertainty": (
            bind_query(jaxnb.uncertainty),
            lambda _: peers.compute_member_posteriors(fitted, X).std(0),
        ),
        "explain": (bind_query(jaxnb.explain), None),
        "explain, sampled, 10 rows": (partial(jaxnb.explain, params, X[:10], background=X), None),
        "drift": (bind_query(jaxnb.drift), None),
        "scorecard": (partial(jaxnb.scorecard, jaxnb.fit(KEY, X, y, jaxnb.additive())), None),
        "onnx.export": (partial(jaxnb.onnx.export, output_directory / "model.onnx", params), None),
        "importance": (
            partial(jaxnb.importance, KEY, params, X, y, n_swaps=min(len(y), 2000)),
            lambda n_jobs: permutation_importance(
                fitted.set_params(n_jobs=1), X[:2000], y[:2000], n_repeats=1, n_jobs=n_jobs
            ),
        ),
        "oob_posterior": (bind_training_data(jaxnb.oob_posterior), fit_peer_with_oob),
        "oob_curve": (bind_training_data(jaxnb.oob_curve), None),
        "tune": (
            partial(bind_training_data(jaxnb.tune), fractions=[0.25, 0.5]),
            lambda n_jobs: [fit_peer_with_oob(n_jobs, fraction) for fraction in (0.25, 0.5)],
        ),
        "cross_validate": (
            bind_training_data(jaxnb.cross_validate),
            lambda n_jobs: cross_validate(
                make_bagging(1), X, y, cv=10, scoring=scoring, n_jobs=n_jobs
            ),
        ),
        "calibrated fit": (
            bind_training_data(jaxnb.fit, calibrated_cfg),
            lambda n_jobs: CalibratedClassifierCV(make_bagging(1), n_jobs=n_jobs).fit(X, y),
        ),
        "calibrate": (
            partial(jaxnb.calibrate, params, X, y),
            lambda _: CalibratedClassifierCV(FrozenEstimator(fitted), cv=2).fit(X, y),
        ),
        "fit_stream": (
            partial(jaxnb.fit_stream, KEY, batches, PAV_GNB),
            lambda n_jobs: make_bagging(n_jobs).fit(X, y),
        ),
        "fit_stream of one member": (
            partial(jaxnb.fit_stream, KEY, batches, jaxnb.naive_bayes()),
            lambda _: peers.fit_in_batches(batches, np.unique(y)),
        ),
        "fit_stream of one member, in batches of 100": (
            partial(jaxnb.fit_stream, KEY, small_batches, jaxnb.naive_bayes()),
            lambda _: peers.fit_in_batches(small_batches, np.unique(y)),
        ),
        "dask.fit": (partial(jaxnb.dask.fit, KEY, *chunked, PAV_GNB), None),
        "dask.posterior": (lambda: jaxnb.dask.posterior(params, chunked[0]).compute(), None),
        "dropped_share": (bind_training_data(jaxnb.dropped_share, jaxnb.bnbdt()), None),
        "members and summary": (lambda: (jaxnb.members(params), jaxnb.summary(params)), None),
        "save and load": (save_and_load, pickle_and_load),
    }


@cache
def make_train_and_query(
    n_rows: int, n_columns: int, n_classes: int, rounded: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `n_rows` training rows, their labels, and `n_rows` query rows."""
    X, y = make_classification(
        2 * n_rows, n_columns, n_informative=n_columns // 2, n_classes=n_classes, random_state=0
    )
    X = np.round(2.5 * X / X.std(0)) if rounded else X
    return X[:n_rows], y[:n_rows], X[n_rows:]


def generate_voting_preset_cases() -> Iterator[Case]:
    X, y = simulate_float64(5000, 100, 3)
    for preset, options in {
        jaxnb.rf_nb: {"max_features": 0.5, "bootstrap": False},
        jaxnb.rfb_nb: {"max_features": 0.5},
        jaxnb.bagged_nb: {"max_features": 1.0},
    }.items():
        peer = make_estimator_job(partial(make_bagging, **options), X, y)
        name = f"{preset.__name__}, {format_shape(5000, 100, 3)}"
        yield Case(name, make_jaxnb_job(X, y, preset()), peer)


def generate_tree_cases() -> Iterator[Case]:
    peer_classes = {
        jaxnb.bnbdt: peers.FilteredTrees,
        jaxnb.bagged_dt: BaggingClassifier,
        jaxnb.random_forest: RandomForestClassifier,
    }
    # Large tables use fewer members. A forest uses four times as many, as its trees are cheaper.
    shapes = {(700, 8, 2): 100, (5000, 20, 3): 24, (2000, 200, 2): 8, (20_000, 16, 26, True): 8}
    for shape, n_members in (shapes | {(50_000, 20, 2): 4}).items():
        X, y, query = make_train_and_query(*shape)
        table = format_shape(*shape[:3]) + ", few values" * (len(shape) > 3)
        for preset, peer_class in peer_classes.items():
            size = min(n_members * (4 if preset is jaxnb.random_forest else 1), 100)
            make_peer = partial(peer_class, n_estimators=size)
            peer = make_estimator_job(
                lambda n_jobs, make=make_peer: make(n_jobs=n_jobs), X, y, query
            )
            jaxnb_job = make_jaxnb_job(X, y, preset(n_members=size), query)
            yield Case(f"{preset.__name__}, {table}, {size} members", jaxnb_job, peer)

    for shape in [(150, 8, 3), (5000, 20, 3)]:
        X, y, query = make_train_and_query(*shape)
        peer = make_estimator_job(lambda _: DecisionTreeClassifier(), X, y, query)
        jaxnb_job = make_jaxnb_job(X, y, jaxnb.decision_tree(), query)
        yield Case(f"decision_tree, {format_shape(*shape)}", jaxnb_job, peer)
    tree = jaxnb.fit(KEY, X, y, jaxnb.decision_tree())
    peer_tree = DecisionTreeClassifier().fit(X, y)
    yield Case(
        "tree_text of it",
        partial(jaxnb.tree_text, tree),
        lambda _: export_text(peer_tree, max_depth=99),
    )
    forest = jaxnb.fit(KEY, X, y, jaxnb.random_forest())
    fitted = RandomForestClassifier(n_jobs=-1).fit(X, y)
    for rows in (query[:1], query[:1000], np.tile(query, (10, 1))):
        yield Case(
            f"a forest's posterior of {len(rows):,} × 20",
            partial(jaxnb.posterior, forest, rows),
            lambda n_jobs, rows=rows: fitted.set_params(n_jobs=n_jobs).predict_proba(rows),
        )
    X, y, query = make_train_and_query(700, 8, 2)
    jaxnb_job = make_estimator_job(lambda _: BNBDTClassifier(), X, y, query)
    peer = make_estimator_job(partial(peers.FilteredTrees, 100), X, y, query)
    yield Case("BNBDTClassifier, 700 × 8", jaxnb_job, peer)


def generate_blend_cases() -> Iterator[Case]:
    """Compare with LightGBM, the fastest peer. The query has 25% of the training row count."""
    for shape in [(500, 10, 2), (5000, 20, 3), (50_000, 20, 3)]:
        X, y, query = make_train_and_query(*shape)
        query = query[: len(y) // 4]
        peer = make_estimator_job(
            lambda n_jobs: LGBMClassifier(verbose=-1, n_jobs=n_jobs), X, y, query
        )
        jaxnb_job = make_estimator_job(lambda _: BlendClassifier(), X, y, query)
        yield Case(f"BlendClassifier, {format_shape(*shape)}", jaxnb_job, peer)


GROUPS = {
    "usual_shapes": generate_typical_shape_cases,
    "other_shapes": generate_extreme_shape_cases,
    "under_jit": generate_jit_cases,
    "one_member": generate_single_member_cases,
    "voting_presets": generate_voting_preset_cases,
    "interfaces": generate_interface_cases,
    "tables_and_text": generate_table_and_text_cases,
    "functions": generate_function_cases,
    "trees": generate_tree_cases,
    "blend": generate_blend_cases,
}
