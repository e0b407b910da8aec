"""Run the paper's largest case (100,000 rows, 1,000 columns, 10 classes) within 10 s and 2 GB.

The paper reports 783 s, in R on 8 cores. Each run here recompiles, fits all rows and predicts them.
Memory is the peak resident set size of the process, including the data and the imports. The limits
are jaxnb's targets for two idle cores. Linux and macOS only.
"""

import resource
import sys
import time
from collections.abc import Sequence

import jax
import numpy as np
from common.claims import Claim, report_verdicts
from common.command import make_parser, show_progress
from common.estimates import Estimate, estimate_mean
from common.figures import open_figure
from simulations import TOLERANCE

import jaxnb

N_ROWS, N_COLUMNS, N_CLASSES, N_RUNS = 100_000, 1000, 10, 3
PUBLISHED_SECONDS, MAX_SECONDS, MAX_GIGABYTES = 783, 10, 2
PUBLISHED_ACCURACY = 0.46


def get_peak_gigabytes() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser(__doc__).parse_args(argv)
    X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), N_ROWS, N_COLUMNS, N_CLASSES, "high")
    cfg = jaxnb.pav_gnb(feature_fraction=0.25)
    runs = []
    for key in show_progress(list(jax.random.split(jax.random.key(1), N_RUNS)), "Runs"):
        jax.clear_caches()
        start = time.perf_counter()
        predicted = jaxnb.predict(jaxnb.fit(key, X, y, cfg), X)
        runs.append([time.perf_counter() - start, np.mean(predicted == y)])
    seconds, accuracy = map(estimate_mean, np.transpose(runs))
    memory = Estimate(get_peak_gigabytes(), 0)

    print(f"Published: {PUBLISHED_SECONDS} s. Here: {', '.join(f'{s:.1f}' for s, _ in runs)} s.")
    with open_figure(arguments.output, "largest_case", panel_size=(5, 2)) as (ax,):
        bars = ax.barh(["jaxnb, here", "R, published"], [seconds.value, PUBLISHED_SECONDS])
        ax.bar_label(bars, fmt="%.3g s", padding=3)
        ax.set(xlabel="seconds to fit and predict", xmargin=0.15)
    return report_verdicts(
        [
            Claim("Seconds, with compiling", MAX_SECONDS, seconds, at_most=True, tolerance=0),
            Claim("Peak gigabytes", MAX_GIGABYTES, memory, at_most=True, tolerance=0),
            Claim("Accuracy on the same rows", PUBLISHED_ACCURACY, accuracy, tolerance=TOLERANCE),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
