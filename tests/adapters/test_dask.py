"""Dask frames and arrays, on worker processes that these tests start on loopback."""

import os
import signal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import jaxnb
from tests.support import KEY, fit_and_score, make_blobs, slow

CFG = jaxnb.pav_gnb(n_members=10, bootstrap="poisson")
X, Y = make_blobs(200)
TABLE = pd.DataFrame(X).add_prefix("x").assign(label=np.array(["a", "b", "c"])[Y])
TABLE = TABLE.assign(kind=np.array(list("wxyz"))[Y + (X[:, 0] > 0)])
TABLE = TABLE.sort_values("label", ignore_index=True)


def kill_worker_once(partition, marker_path):
    """Kill the first worker that receives a partition starting at row 120 or later."""
    if partition.index[0] >= 120 and not marker_path.exists():
        marker_path.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return partition


@slow
def test_cluster_fit_matches_in_memory_fit_after_worker_failure(tmp_path):
    frame, marker_path = dd.from_pandas(TABLE, npartitions=10), tmp_path / "killed"
    features = frame.drop(columns="label")
    expected = fit_and_score(TABLE.drop(columns="label"), TABLE["label"], CFG)
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path,
    )
    with cluster, Client(cluster) as client:
        worker_pids = set(client.run(os.getpid).values())
        crashing_features = features.map_partitions(
            kill_worker_once, marker_path, meta=features._meta
        )
        params = jaxnb.dask.fit(KEY, crashing_features, frame["label"], CFG)
        assert int(marker_path.read_text()) in worker_pids - {os.getpid()}
        actual = jaxnb.dask.posterior(params, frame).compute()
        with pytest.raises(ValueError, match=r"Batch 9, after 180 rows: .*infinity"):
            infinite_features = features.assign(
                x1=features["x1"].mask(features["x1"] == TABLE["x1"][199], np.inf)
            )
            jaxnb.dask.fit(KEY, infinite_features, frame["label"], CFG)
    assert (list(actual), list(actual.index)) == (["a", "b", "c"], list(TABLE.index))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_arrays_with_mismatched_chunks_match_weighted_in_memory_fit(rng):
    weight = rng.choice([0.0, 1.0, 4.0], 200)
    array = da.from_array(X, ((60, 0, 60, 60, 20), 2))
    params = jaxnb.dask.fit(KEY, array, da.from_array(Y, 33), CFG, sample_weight=weight)
    expected = fit_and_score(X, Y, CFG, sample_weight=weight)
    np.testing.assert_allclose(jaxnb.dask.posterior(params, array).compute(), expected, atol=1e-5)
    np.testing.assert_array_equal(jaxnb.dask.predict(params, array).compute(), expected.argmax(1))


def test_filtered_frame_with_empty_partitions_matches_in_memory_fit():
    frame = dd.from_pandas(TABLE, npartitions=5).query("index < 40 or index > 90")
    rows = frame.compute()
    features = frame.iloc[:, :4].to_dask_array()
    params = jaxnb.dask.fit(KEY, features, frame["label"].to_dask_array(), CFG)
    expected = fit_and_score(rows.iloc[:, :4], rows["label"], CFG)
    np.testing.assert_allclose(
        jaxnb.dask.posterior(params, features).compute(), expected, atol=1e-5
    )
    labels = jaxnb.dask.predict(params, frame.iloc[:, :4]).compute()
    assert labels.tolist() == params.classes[expected.argmax(1)].tolist()


@slow
def test_rows_stay_aligned_with_labels_after_parquet_read_and_join(tmp_path):
    table = pd.DataFrame(X).add_prefix("x").assign(y=Y, id=np.arange(200))
    names, single_member_cfg = list(table)[:4], jaxnb.naive_bayes()
    dd.from_pandas(table, npartitions=10).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)  # Dask merges partitions if only one column is read.
    params = jaxnb.dask.fit(KEY, frame[names], frame["y"], CFG)
    np.testing.assert_allclose(jaxnb.posterior(params, table), fit_and_score(X, Y, CFG), atol=1e-5)

    joined = frame.drop(columns="y").merge(frame[["id", "y"]], on="id")  # A merge reorders rows.
    params = jaxnb.dask.fit(KEY, joined[names], joined["y"], single_member_cfg)
    expected = fit_and_score(X, Y, single_member_cfg)
    scored = joined.assign(predicted=jaxnb.dask.predict(params, joined)).compute().sort_values("id")
    np.testing.assert_allclose(jaxnb.posterior(params, table), expected, atol=1e-5)
    np.testing.assert_array_equal(scored["predicted"], expected.argmax(1))


def test_invalid_dask_arguments_raise():
    frame = dd.from_pandas(TABLE, npartitions=5)
    with pytest.raises(ValueError, match="y has 2 partitions, but X has 5"):
        jaxnb.dask.fit(KEY, frame, frame["label"].repartition(npartitions=2))
    with pytest.raises(ValueError, match="y has 199 values, but X has 200 rows"):
        jaxnb.dask.fit(KEY, frame, Y[1:])
    with pytest.raises(ValueError, match="missing label"):
        jaxnb.dask.fit(KEY, frame.iloc[:, :4], [np.nan, *TABLE["label"][1:]], CFG)
    with pytest.raises(TypeError, match="Pass a Dask frame or array"):
        jaxnb.dask.fit(KEY, X, Y)
    with pytest.raises(ValueError, match="cannot be streamed"):
        jaxnb.dask.fit(KEY, frame, Y, jaxnb.blend())
