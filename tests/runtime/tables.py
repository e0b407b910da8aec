"""Synthetic tables of any shape."""

import numpy as np
import pandas as pd


def make_table(seed, n_rows, n_numeric, levels, n_classes, missing=0.0):
    """`levels` has each nominal column's cardinality; `missing` is the fraction of NaNs."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    frame = pd.DataFrame(rng.normal(size=(n_rows, n_numeric)) + 0.3 * y[:, None]).add_prefix("x")
    for index, count in enumerate(levels):
        codes = (rng.integers(count, size=n_rows) + y * rng.integers(2, size=n_rows)) % count
        frame[f"kind {index}"] = pd.Categorical(codes, ordered=index == 2)
    return frame.mask(rng.random(frame.shape) < missing).iloc[:, ::-1], y
