"""Compare the log loss on later dates with and without the calendar columns of a timestamp.

Usage: python benchmarks/timestamps.py [path of bike-sharing.csv.gz]
"""

import sys
from itertools import product

import jax
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from timing import print_header, print_row

import jaxnb

N_TEST_ROWS = 5000
SEED_COUNTS = {jaxnb.additive: 5, jaxnb.blend: 1}
SHAPES = (500, 800), (2000, 800), (5000, 120), (5000, 600), (5000, 1500)  # Training rows and days.
EFFECTS = {
    "night and weekend": lambda time: 2.0 * (time.hour < 6) + 1.5 * (time.day_of_week >= 5) - 1,
    "none": lambda time: 0,
    "trend": lambda time: 2 * (time - time[0]) / (time[-1] - time[0]) - 1,
}


def simulate_rows(
    effect: str, n_rows: int, n_days: int, seed: int
) -> tuple[pd.DataFrame, pd.Series]:
    """Simulate `n_rows` training rows over `n_days`, then test rows over a third as many days."""
    rng = np.random.default_rng(seed)
    days = np.r_[rng.uniform(0, 1, n_rows), rng.uniform(1, 4 / 3, N_TEST_ROWS)] * n_days
    time = pd.Timestamp("2020-02-10", tz="Europe/Berlin") + pd.to_timedelta(np.sort(days), "D")
    X = pd.DataFrame(rng.normal(size=(len(days), 4)), columns=list("abcd")).assign(time=time)
    logit = X["a"] + np.sin(2 * X["b"]) + np.asarray(EFFECTS[effect](time))
    return X, logit > rng.logistic(size=len(days))


def read_bike_rentals(path: str) -> tuple[pd.DataFrame, pd.Series]:
    """Read the hourly rentals, with one timestamp instead of their calendar columns."""
    table = pd.read_csv(path)
    days = (table["weekday"].diff().fillna(0) % 7).cumsum()
    time = pd.Timestamp("2011-01-01") + pd.to_timedelta(24 * days + table["hr"], "h")
    weather = table[["holiday", "weathersit", "temp", "atemp", "hum", "windspeed"]]
    return weather.assign(time=time), table["class"]


def compute_log_losses(preset, X: pd.DataFrame, y: pd.Series, n_rows: int) -> list[float]:
    """Fit the first `n_rows` with only seconds, with manual columns, and with the default."""
    manual = X.assign(hour=X["time"].dt.hour, weekday=X["time"].dt.day_of_week)
    losses = []
    for table, calendar in ((X, False), (manual, False), (X, True)):
        params = jaxnb.fit(jax.random.key(0), table[:n_rows], y[:n_rows], preset(calendar=calendar))
        posterior = jaxnb.posterior(params, table[n_rows:]).astype(float)
        losses.append(log_loss(y[n_rows:], posterior / posterior.sum(1, keepdims=True)))
    return losses


def print_losses(preset, description: str, losses: list[float]) -> None:
    changes = (f"{losses[2] / loss - 1:+.2%}" for loss in losses[:2])
    print_row([preset.__name__, description, *(f"{loss:.4f}" for loss in losses), *changes])


def main() -> None:
    print_header("Preset", "Table", "Seconds", "Manual", "Default", "To seconds", "To manual")
    for preset, n_seeds in SEED_COUNTS.items():
        for effect, (n_rows, n_days) in product(EFFECTS, SHAPES):
            tables = (simulate_rows(effect, n_rows, n_days, seed) for seed in range(n_seeds))
            losses = np.mean([compute_log_losses(preset, *table, n_rows) for table in tables], 0)
            print_losses(preset, f"{effect}, {n_rows:,} rows in {n_days:,} days", losses)
        for path, fraction in product(sys.argv[1:], (0.6, 0.8)):
            X, y = read_bike_rentals(path)
            losses = compute_log_losses(preset, X, y, int(fraction * len(y)))
            print_losses(preset, f"bike rentals, first {fraction:.0%}", losses)


if __name__ == "__main__":
    main()
