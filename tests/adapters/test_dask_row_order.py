"""Labels and weights that are passed separately from a Dask X match its rows, or are rejected."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import jaxnb
from tests.support import KEY, make_blobs, mark_slow_after, slow

NAIVE_BAYES = jaxnb.naive_bayes()
X, Y = make_blobs(200)
FEATURE_NAMES = ["x0", "x1", "x2", "x3"]
PERMUTATION = np.random.default_rng(0).permutation(200)
MASK = PERMUTATION > 20
TABLE = pd.DataFrame(X, columns=FEATURE_NAMES).assign(y=Y, id=PERMUTATION)
# `presorted` ascends from each of four partitions to the next, and descends within them.
TABLE["presorted"] = np.arange(200).reshape(4, 50)[:, ::-1].ravel()
LOOKUP = pd.DataFrame({"id": np.arange(200)})
ARRAY = da.from_array(X, (50, 2))
ERROR_MESSAGE = "may not be aligned with the rows of X"


def reverse_rows(partition):
    return partition[::-1]


def assert_class_means(X, y, expected_X, expected_y):
    means = jaxnb.members(jaxnb.dask.fit(KEY, X, y, NAIVE_BAYES)).mean[0]
    expected = pd.DataFrame(np.asarray(expected_X)).groupby(np.asarray(expected_y)).mean()
    np.testing.assert_allclose(means, expected, atol=1e-5)


FRAME_REORDERINGS = {
    "sample": lambda frame: frame.sample(frac=1, random_state=0),
    "sample and reset": lambda frame: frame.sample(frac=1, random_state=0).reset_index(drop=True),
    "sort_values": lambda frame: frame.sort_values("presorted"),
    "sort_values and reset": lambda frame: frame.sort_values("presorted", ignore_index=True),
    "set_index": lambda frame: frame.set_index("presorted"),
    "merge": lambda frame: dd.merge(LOOKUP, frame, on="id"),
    "map_partitions": lambda frame: frame.map_partitions(reverse_rows),
    "map_partitions and reset": lambda frame: frame.map_partitions(
        lambda partition: partition[::-1].reset_index(drop=True)
    ),
    "random_split": lambda frame: frame.random_split([1.0, 0.0], random_state=0, shuffle=True)[0],
    "from_delayed": lambda frame: dd.from_delayed(
        [dask.delayed(reverse_rows)(partition) for partition in frame.to_delayed()],
        meta=frame._meta,
    ),
}
CONVERSIONS = {
    "frame": lambda frame: frame,
    "persisted": lambda frame: frame.persist(),
    "values": lambda frame: frame.values,
    "array": lambda frame: frame.to_dask_array(lengths=True) * 1,
}


@pytest.mark.parametrize("n_partitions", [1, 4])
@pytest.mark.parametrize("reorder", mark_slow_after(FRAME_REORDERINGS))
def test_reordered_frame_rejects_external_labels(reorder, n_partitions):
    frame = dd.from_pandas(TABLE, npartitions=n_partitions)
    reordered = reorder(frame)
    for convert in CONVERSIONS.values():
        features = convert(reordered[FEATURE_NAMES])
        for y in (Y, TABLE["y"], frame["y"], da.from_array(Y, 200 // n_partitions)):
            with pytest.raises(ValueError, match="pass that frame and the column's name"):
                jaxnb.dask.fit(KEY, features, y, NAIVE_BAYES)
    with pytest.raises(ValueError, match=f"sample_weight {ERROR_MESSAGE}"):
        jaxnb.dask.fit(
            KEY, reordered[[*FEATURE_NAMES, "y"]], "y", NAIVE_BAYES, sample_weight=PERMUTATION
        )
    assert_class_means(reordered[FEATURE_NAMES], reordered["y"], X, Y)
    assert_class_means(reordered[[*FEATURE_NAMES, "y"]], "y", X, Y)


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_index_sort_of_from_pandas_is_detected(convert):
    shuffled = TABLE.iloc[PERMUTATION]
    frame = dd.from_pandas(shuffled, npartitions=4)
    with pytest.raises(ValueError, match=ERROR_MESSAGE):
        jaxnb.dask.fit(KEY, convert(frame[FEATURE_NAMES]), shuffled["y"].to_numpy(), NAIVE_BAYES)
    assert_class_means(convert(frame[FEATURE_NAMES]), convert(frame["y"]), X, Y)


ARRAY_REORDERINGS = {
    "negative step": lambda array: array[::-1],
    "permutation": lambda array: array[PERMUTATION],
    "chunk permutation": lambda array: array[np.roll(np.arange(200), 50)],
    "blocks": lambda array: array.blocks[::-1],
    "map_blocks": lambda array: array.map_blocks(reverse_rows),
    "persisted map_blocks": lambda array: array.map_blocks(reverse_rows).persist(),
    "centered": lambda array: array[::-1] - array.mean(0) + array.mean(0),
    "one column": lambda array: da.concatenate([array[:, :1], array[::-1, 1:]], axis=1),
    "frame": lambda array: dd.from_dask_array(array[::-1]),
}


@pytest.mark.parametrize("reorder", ARRAY_REORDERINGS.values(), ids=ARRAY_REORDERINGS)
def test_reordered_array_is_rejected(reorder):
    for y in (Y, da.from_array(Y, 50)):
        with pytest.raises(ValueError, match=ERROR_MESSAGE):
            jaxnb.dask.fit(KEY, reorder(ARRAY), y, NAIVE_BAYES)


def test_columns_of_one_reordered_array_are_paired():
    joined = da.from_array(np.c_[X, Y], (50, 5))[PERMUTATION].map_blocks(reverse_rows)
    assert_class_means(joined[:, :4], joined[:, 4], X, Y)


ARRAY_OPERATIONS = {
    "standardize": lambda array: ((array - array.mean(0)) / array.std(0)).astype(np.float32),
    "normalize rows": lambda array: array / abs(array).sum(1)[:, None],
    "ufuncs": lambda array: da.nan_to_num(da.where(array > 0, da.exp(array), 0).clip(0, 3)),
    "select columns": lambda array: array[:, [3, 0, 2, 1]],
    "concatenate": lambda array: da.concatenate([array[:70], array[70:]]),
    "stack": lambda array: da.stack([array[:, j] for j in range(4)], axis=1),
    "matmul": lambda array: array @ np.triu(np.ones((4, 4))),
    "reshape": lambda array: array[:, 0].reshape(-1, 1),
    "rechunk": lambda array: array.rechunk((33, 3)),
    "persist": lambda array: (array + 1).persist(),
    "frame": lambda array: dd.from_dask_array(array),
    "from_delayed": lambda array: da.from_delayed(dask.delayed(np.copy)(X), X.shape, float),
}


@pytest.mark.parametrize("n_rows", [50, 200])
@pytest.mark.parametrize("transform", ARRAY_OPERATIONS.values(), ids=ARRAY_OPERATIONS)
def test_order_preserving_array_operations_are_accepted(transform, n_rows):
    transformed = transform(ARRAY.rechunk((n_rows, 2)))
    assert_class_means(transformed, Y, transformed.compute(), Y)


def test_masked_arrays_are_accepted():
    for mask in (MASK, da.from_array(MASK, 50)):
        assert_class_means(ARRAY[mask], Y[MASK], X[MASK], Y[MASK])


FRAME_OPERATIONS = {
    "elementwise": lambda frame: frame.fillna(0).assign(x0=frame["x1"].abs() * 2).astype("float32"),
    "standardize": lambda frame: (frame - frame.mean()) / frame.std(),
    "filter": lambda frame: frame[frame["x0"] < 99].dropna().query("x1 < 99"),
    "repartition": lambda frame: frame.repartition(npartitions=2).repartition(npartitions=5),
    "concat": lambda frame: dd.concat([frame.partitions[:2], frame.partitions[2:]]),
    "reset_index": lambda frame: frame.reset_index(drop=True).rename(columns=str.upper),
    "optimize": lambda frame: (frame + 1).fillna(0).optimize(),
}


@pytest.mark.parametrize("transform", mark_slow_after(FRAME_OPERATIONS))
def test_order_preserving_frame_operations_are_accepted(transform, tmp_path):
    frame = dd.from_pandas(TABLE[FEATURE_NAMES], npartitions=4)
    frame.to_parquet(tmp_path, write_index=False)
    for source in (frame.clear_divisions(), dd.read_parquet(tmp_path)):
        transformed = transform(source)
        for features in (transformed, transformed.values):
            assert_class_means(features, Y, transformed.compute(), Y)


@slow
def test_file_sources_are_accepted(tmp_path):
    frame = dd.from_pandas(TABLE[FEATURE_NAMES], npartitions=4)
    frame.to_parquet(tmp_path / "parquet", write_index=False)
    frame.to_csv(tmp_path / "*.csv", index=False)
    for source in (dd.read_parquet(tmp_path / "parquet"), dd.read_csv(tmp_path / "*.csv")):
        for convert in CONVERSIONS.values():
            assert_class_means(convert(source), Y, X, Y)
        assert_class_means(source[FEATURE_NAMES].fillna(0).persist(), Y, X, Y)
        for reorder in (FRAME_REORDERINGS["sample"], FRAME_REORDERINGS["map_partitions"]):
            for convert in CONVERSIONS.values():
                with pytest.raises(ValueError, match=ERROR_MESSAGE):
                    jaxnb.dask.fit(
                        KEY, convert(reorder(source).fillna(0).abs() + 1), Y, NAIVE_BAYES
                    )
