"""Reproduce the paper's parallel efficiency, T₁ / (c · T_c), on the available cores. Linux only.

Each time is measured in a process restricted to c cores: once with one device and jaxnb's thread
pool, and once with the members sharded over c devices. Times are warm, for a fit and a prediction
of the same rows. The check passes if the posterior does not depend on the number of cores.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from common.claims import Claim, report_verdicts
from common.command import make_parser
from common.estimates import Estimate
from common.figures import open_figure
from common.tables import print_table

import jaxnb

PUBLISHED_SECONDS = {1: 15.20, 2: 8.03, 4: 5.04, 8: 4.47, 16: 5.55}
# The paper's row count, and a row count at which per-call overhead is small.
ROW_COUNTS = (5000, 100_000)
PARALLEL_MODES = ("threads", "devices")


def time_and_save(path: str, n_rows: int) -> None:
    key, cfg = jax.random.key(0), jaxnb.pav_gnb(feature_fraction=0.25)
    X, y, _ = jaxnb.datasets.simulate(key, n_rows)
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.5:
        start = time.perf_counter()
        posterior = np.asarray(jaxnb.posterior(jaxnb.fit(key, X, y, cfg), X))
        times.append(time.perf_counter() - start)
    np.savez(path, seconds=min(times), posterior=posterior)


def run_on_cores(n_cores: int, mode: str, n_rows: int) -> dict[str, np.ndarray]:
    cores = sorted(os.sched_getaffinity(0))[:n_cores]
    device_settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(n_cores if mode == "devices" else 1),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory) / "result.npz")
        script = f"import os; os.sched_setaffinity(0, {cores}); "
        script += f"import cores; cores.time_and_save({path!r}, {n_rows})"
        subprocess.run(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parent,
            env=os.environ | device_settings,
            check=True,
        )
        with np.load(path) as result:
            return dict(result)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__).parse_args(argv)
    available_core_count = len(os.sched_getaffinity(0))
    core_counts = [n_cores for n_cores in PUBLISHED_SECONDS if n_cores <= available_core_count]
    seconds = {"R, published": [PUBLISHED_SECONDS[n_cores] for n_cores in core_counts]}
    differences = [0.0]
    for n_rows in ROW_COUNTS:
        single_core_run = run_on_cores(1, PARALLEL_MODES[0], n_rows)
        for mode in PARALLEL_MODES:
            runs = [
                single_core_run,
                *(run_on_cores(n_cores, mode, n_rows) for n_cores in core_counts[1:]),
            ]
            seconds[f"{n_rows:,} rows, {mode}"] = [float(run["seconds"]) for run in runs]
            differences += [
                np.abs(run["posterior"] - single_core_run["posterior"]).max() for run in runs
            ]

    efficiency = {name: t[0] / (np.array(core_counts) * t) for name, t in seconds.items()}
    rows = [
        [name, *(f"{t:.3g} s, {e:.2f}" for t, e in zip(times, efficiency[name], strict=True))]
        for name, times in seconds.items()
    ]
    print_table("Time and efficiency", ["Cores", *map(str, core_counts)], rows)
    with open_figure(arguments.output, "cores", panel_size=(5, 3)) as (ax,):
        for name, values in efficiency.items():
            ax.plot(core_counts, values, marker="o", label=name)
        ax.set(xlabel="cores", ylabel="efficiency", xticks=core_counts, ylim=(0, 1.1))
        ax.legend()
    max_difference = Estimate(float(max(differences)), 0)
    return report_verdicts(
        [Claim("Largest change of a posterior", 0, max_difference, tolerance=1e-5)]
    )


if __name__ == "__main__":
    sys.exit(main())
