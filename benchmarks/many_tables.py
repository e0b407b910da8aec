"""Track memory and memory mappings while one process compiles for many tables. Linux only."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from timing import print_header, print_row, read_resident_bytes

import jaxnb
from jaxnb.backend import executable_cache


def make_table(table_index: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Simulate a table whose column count and level count are unique to `table_index`."""
    rng = np.random.default_rng(table_index)
    y = rng.integers(2, size=300)
    numeric_values = rng.normal(size=(300, 2 + table_index % 15)) + y[:, None]
    levels = rng.permutation(300) % (2 + table_index // 3)
    return pd.DataFrame(numeric_values).assign(kind=pd.Categorical(levels)), y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=150)
    parser.add_argument("--preset", choices=["blend", "naive_bayes"], default="blend")
    parser.add_argument("--limit", type=int, default=executable_cache.MAX_CACHED_EXECUTABLES)
    arguments = parser.parse_args()
    executable_cache.MAX_CACHED_EXECUTABLES = arguments.limit
    n_tables, cfg, start = arguments.tables, getattr(jaxnb, arguments.preset)(), time.perf_counter()
    print_header("Tables", "Mappings", "Memory", "Time")
    for table_index in range(1, n_tables + 1):
        X, y = make_table(table_index)
        with jaxnb.runtime.force("loops"):
            jaxnb.posterior(jaxnb.fit(jax.random.key(0), X, y, cfg), X)
        if table_index % max(n_tables // 15, 1) == 0:
            mapping_count = len(Path("/proc/self/maps").read_text().splitlines())
            memory, elapsed = read_resident_bytes("VmRSS") / 1e9, time.perf_counter() - start
            print_row(
                [str(table_index), f"{mapping_count:,}", f"{memory:.2f} GB", f"{elapsed:.0f} s"]
            )


if __name__ == "__main__":
    main()
