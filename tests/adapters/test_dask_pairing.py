"""A Dask fit keeps rows aligned with their labels and weights after a shuffle, or raises."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import jaxnb
from tests.support import KEY, fit_and_score, make_blobs, slow

NAIVE_BAYES, BAGGED = jaxnb.naive_bayes(), jaxnb.pav_gnb(n_members=10, bootstrap="poisson")
X, Y = make_blobs(200)
FEATURE_NAMES = ["x0", "x1", "x2", "x3"]
PERMUTATION = np.random.default_rng(0).permutation(200)
TABLE = pd.DataFrame(X, columns=FEATURE_NAMES).assign(y=Y, w=PERMUTATION % 3, id=PERMUTATION)
FRAME = dd.from_pandas(TABLE, npartitions=4)
ERROR_MESSAGE = "pass that frame and the column's name"
SHUFFLES = {
    "join": lambda: FRAME.drop(columns="y").merge(FRAME[["id", "y"]], on="id"),
    "shuffle": lambda: FRAME.shuffle("id", ignore_index=True),
    "tied index": lambda: FRAME.assign(tie=FRAME["id"] // 10).set_index("tie"),
    "filtered sort": lambda: FRAME[FRAME["id"] >= 0].sort_values("w"),
}
SEPARATIONS = {
    "values": lambda frame: (frame[FEATURE_NAMES].values, frame.y.values),
    "persisted": lambda frame: (frame[FEATURE_NAMES].persist(), frame.y.persist()),
    "persisted values": lambda frame: (
        frame[FEATURE_NAMES].values.persist(),
        frame.y.values.persist(),
    ),
    "values of persisted": lambda frame: (
        frame[FEATURE_NAMES].persist().values,
        frame.y.persist().values,
    ),
    "persisted with lengths": lambda frame: tuple(
        collection.to_dask_array(lengths=True).persist()
        for collection in (frame[FEATURE_NAMES], frame.y)
    ),
    "only X persisted": lambda frame: (frame[FEATURE_NAMES].persist(), frame.y),
    "y in memory": lambda frame: (frame[FEATURE_NAMES], Y),
    "persisted X, y in memory": lambda frame: (frame[FEATURE_NAMES].persist(), Y),
}


def assert_matches_in_memory_fit(X, y, rows=TABLE, cfg=NAIVE_BAYES, **keywords):
    params = jaxnb.dask.fit(KEY, X, y, cfg, **keywords)
    weight = rows["w"] if keywords else None
    expected = fit_and_score(rows[FEATURE_NAMES], rows["y"], cfg, sample_weight=weight)
    np.testing.assert_allclose(jaxnb.posterior(params, rows[FEATURE_NAMES]), expected, atol=1e-5)
    return params


@pytest.mark.parametrize("shuffle_frame", SHUFFLES.values(), ids=SHUFFLES)
@pytest.mark.parametrize("separate", SEPARATIONS.values(), ids=SEPARATIONS)
def test_features_and_labels_from_separate_shuffles_are_rejected(shuffle_frame, separate):
    with pytest.raises(ValueError, match=ERROR_MESSAGE):
        jaxnb.dask.fit(KEY, *separate(shuffle_frame()), NAIVE_BAYES)


@pytest.mark.parametrize("shuffle_frame", SHUFFLES.values(), ids=SHUFFLES)
@slow
def test_single_shuffled_frame_matches_in_memory_fit_and_predict(shuffle_frame):
    frame = shuffle_frame()
    assert_matches_in_memory_fit(frame[[*FEATURE_NAMES, "y", "w"]], "y", sample_weight="w")
    assert_matches_in_memory_fit(frame[FEATURE_NAMES], frame.y, sample_weight=frame.w)
    persisted, values = frame.persist(), frame[[*FEATURE_NAMES, "y"]].values
    assert_matches_in_memory_fit(persisted[FEATURE_NAMES].values, persisted.y.values)
    assert_matches_in_memory_fit(values[:, :4], values[:, 4])
    params = assert_matches_in_memory_fit(frame[[*FEATURE_NAMES, "y"]], "y")
    assert params.schema.names == tuple(FEATURE_NAMES)
    scored = frame.assign(predicted=jaxnb.dask.predict(params, frame[FEATURE_NAMES]))[
        ["id", "predicted"]
    ].compute()
    expected = jaxnb.predict(params, TABLE.sort_values("id"))
    np.testing.assert_array_equal(scored.sort_values("id")["predicted"], expected)


@slow
def test_shuffles_are_detected_on_a_distributed_cluster(tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster, Client(cluster):
        for frame in (SHUFFLES["join"](), SHUFFLES["shuffle"]()):
            for separate in SEPARATIONS.values():
                with pytest.raises(ValueError, match=ERROR_MESSAGE):
                    jaxnb.dask.fit(KEY, *separate(frame), NAIVE_BAYES)
            assert_matches_in_memory_fit(frame[[*FEATURE_NAMES, "y"]], "y")
            assert_matches_in_memory_fit(frame[FEATURE_NAMES], frame.y)


def test_separate_labels_are_accepted_when_row_order_is_deterministic():
    filtered, by_id = FRAME[FRAME["id"] > 20], FRAME.set_index("id")
    rows = TABLE[TABLE["id"] > 20]
    assert_matches_in_memory_fit(filtered[FEATURE_NAMES].persist(), filtered.y.persist(), rows)
    assert_matches_in_memory_fit(filtered[FEATURE_NAMES].values, filtered.y.values, rows)
    assert_matches_in_memory_fit(filtered[FEATURE_NAMES], rows["y"].reset_index(drop=True), rows)
    assert_matches_in_memory_fit(filtered[FEATURE_NAMES].reset_index(drop=True), filtered.y, rows)
    assert_matches_in_memory_fit(FRAME[FEATURE_NAMES].fillna(0).persist(), Y)
    assert_matches_in_memory_fit(by_id[FEATURE_NAMES].persist(), by_id.y.persist())
    assert_matches_in_memory_fit(by_id[FEATURE_NAMES], TABLE.set_index("id")["y"].sort_index())
    assert_matches_in_memory_fit(
        *(da.from_array(collection, 50)[PERMUTATION].persist() for collection in (X, Y))
    )


def test_mismatched_index_order_is_rejected():
    shuffled = TABLE.iloc[PERMUTATION]
    resorted = dd.from_pandas(shuffled[FEATURE_NAMES], npartitions=4)  # Dask sorts the index.
    for y in (shuffled["y"], Y[PERMUTATION]):
        with pytest.raises(ValueError, match=ERROR_MESSAGE):
            jaxnb.dask.fit(KEY, resorted, y, NAIVE_BAYES)
    assert_matches_in_memory_fit(resorted, dd.from_pandas(shuffled["y"], npartitions=4))
    with pytest.raises(ValueError, match="X and sample_weight differ in a partition's index"):
        weight = dd.from_pandas(shuffled["w"], npartitions=4, sort=False)
        jaxnb.dask.fit(KEY, FRAME[FEATURE_NAMES], FRAME.y, NAIVE_BAYES, sample_weight=weight)
    with pytest.raises(ValueError, match=ERROR_MESSAGE):
        jaxnb.dask.fit(KEY, FRAME.set_index("id")[FEATURE_NAMES], Y, NAIVE_BAYES)


@pytest.mark.parametrize("size", ["2kB", "7kB"])
def test_repartitioning_by_byte_size_preserves_row_alignment(size):
    frame = FRAME.repartition(partition_size=size)
    assert_matches_in_memory_fit(frame[FEATURE_NAMES], frame.y, cfg=BAGGED)
    assert_matches_in_memory_fit(frame[FEATURE_NAMES], Y, cfg=BAGGED)
    params = assert_matches_in_memory_fit(
        frame.drop(columns="id"), "y", cfg=BAGGED, sample_weight="w"
    )
    scored = frame.assign(predicted=jaxnb.dask.predict(params, frame[FEATURE_NAMES])).compute()
    np.testing.assert_array_equal(scored["predicted"], jaxnb.predict(params, TABLE))


def test_unknown_label_column_is_rejected():
    for table in (FRAME, FRAME.values):
        with pytest.raises(ValueError, match="y is 'label', but X has no such column"):
            jaxnb.dask.fit(KEY, table, "label")
