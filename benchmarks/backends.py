"""Time the NumPy and JAX backends by job size, to set the limits in `backend_selection`."""

from functools import partial

import jax
import numpy as np
from timing import format_milliseconds, print_header, print_row, time_jaxnb
from user_scripts import make_table

import jaxnb
from jaxnb.runtime import force

CASES = [  # The preset, and the numbers of rows, columns and classes.
    (jaxnb.pav_gnb, 1000, 50, 3),
    (jaxnb.pav_gnb, 5000, 100, 3),
    (jaxnb.pav_gnb, 30_000, 100, 3),
    (jaxnb.additive, 1000, 10, 2),
    (jaxnb.additive, 50_000, 40, 2),
    (jaxnb.blend, 800, 20, 3),
    (jaxnb.blend, 10_000, 23, 2),
]


def main() -> None:
    print_header("Job", "NumPy", "JAX, first call", "JAX, warm")
    for preset, n_rows, n_columns, n_classes in CASES:
        X, y = make_table(np.random.default_rng(0), n_rows, n_columns, n_classes, mixed=False)
        cfg = preset()
        fit = partial(jaxnb.fit, jax.random.key(0), X, y, cfg)
        for step, job in {"fit": fit, "posterior": partial(jaxnb.posterior, fit(), X)}.items():
            with force("numpy"):
                seconds = [time_jaxnb(job, budget_seconds=0.3).warm]
            with force("loops"):
                seconds += time_jaxnb(job, budget_seconds=0.3)
            name = f"`{preset.__name__}()` {step}, {n_rows:,} × {n_columns}, {n_classes} classes"
            print_row([name, *map(format_milliseconds, seconds)])


if __name__ == "__main__":
    main()
