"""Measure the throughput, memory and numerical error of a streamed fit. Linux only."""

import argparse
import time
from collections.abc import Iterator

import jax
import numpy as np
from timing import read_resident_bytes, time_job

import jaxnb
from jaxnb import stream

KEY, N_CLASSES = jax.random.key(0), 3
POISSON = jaxnb.pav_gnb(bootstrap="poisson")
# The single member weights every row by 1, so its estimates can be checked in float64.
CHECKED_CONFIG = jaxnb.Config(POISSON.families + jaxnb.naive_bayes().families)
OFFSET = 1000.0


def generate_batches(
    n_rows: int, n_columns: int, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches with a large offset and a slow drift, to stress the merging of moments."""
    rng = np.random.default_rng(0)
    for start in range(0, n_rows, batch_size):
        y = rng.integers(N_CLASSES, size=min(batch_size, n_rows - start))
        X = rng.random((len(y), n_columns), np.float32)
        X += (OFFSET + y + start / n_rows).astype(np.float32)[:, None]
        yield X, y


def print_moment_errors(params: jaxnb.Params, sums: np.ndarray) -> None:
    """Compare the single member with `sums`: the float64 counts, sums and sums of squares."""
    model = params.model._replace(ensembles=params.model.ensembles[1:])
    member = jaxnb.members(jaxnb.Params(model, params.units, params.schema))
    mean = sums[1] / sums[0]
    variance = sums[2] / sums[0] - mean**2
    mean_error = np.abs(member.mean[0] - OFFSET - mean).max()
    variance_error = np.abs(member.variance[0] / variance - 1).max()
    print(f"Largest error of a mean {mean_error:.1e}, relative of a variance {variance_error:.1e}")


def print_throughput(stream_rate: float, n_columns: int) -> None:
    """Compare `stream_rate`, in rows per second, with that of an in-memory `fit`."""
    X, y = next(generate_batches(1_000_000, n_columns, 1_000_000))
    print(f"Stream: {stream_rate:,.0f} rows a second")
    for name, cfg in {"stratified": jaxnb.pav_gnb(), "poisson": POISSON}.items():
        rate = len(y) / time_job(lambda cfg=cfg: jaxnb.fit(KEY, X, y, cfg)).warm
        print(f"fit, {name}: {rate:,.0f}; the stream has {stream_rate / rate:.2f} of that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--batch", type=int, default=250_000)
    arguments = parser.parse_args()
    n_rows, n_columns = arguments.rows, arguments.columns

    state, seconds = stream.start(KEY, CHECKED_CONFIG), 0.0
    sums = np.zeros((3, N_CLASSES, n_columns))
    for X, y in generate_batches(n_rows, n_columns, arguments.batch):
        start = time.perf_counter()
        state = stream.update(state, X, y)
        seconds += time.perf_counter() - start
        for k in range(N_CLASSES):
            z = X[y == k].astype(float) - OFFSET
            sums[:, k] += np.broadcast_arrays(len(z), z.sum(0), np.einsum("rc,rc->c", z, z))
    params = stream.finish(state)
    print(f"{n_rows:,} × {n_columns} in batches of {arguments.batch:,}: {seconds:.1f} s in jaxnb")
    print(f"The whole process peaks at {read_resident_bytes('VmHWM') / 1e9:.2f} GB")
    print_moment_errors(params, sums)
    print_throughput(n_rows / seconds, n_columns)


if __name__ == "__main__":
    main()
