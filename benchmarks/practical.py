"""Compare log loss, AUC and time on 17 business tables with the peers at default settings.

Log loss and time are geometric means of the ratios to CatBoost's. Run this on an idle machine.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from configs import ABLATIONS, CONFIGS
from practical_tables import (
    MAX_SAMPLED_ROWS,
    PEERS,
    Result,
    make_splits,
    read_manifest,
    read_table,
    run_peer,
)
from real_sets import add_data_option
from sklearn.metrics import log_loss, roc_auc_score
from timing import print_header, print_row, time_call

import jaxnb

KEY = jax.random.key(0)


def run_config(X: pd.DataFrame, y: np.ndarray, cfg: jaxnb.Config) -> Result:
    """Evaluate `cfg` on all splits, then time a warm call on the first split."""

    def fit_and_score(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return jaxnb.posterior(jaxnb.fit(KEY, X.iloc[train], y[train], cfg), X.iloc[test])

    posteriors = [fit_and_score(*split) for split in make_splits(y)]
    return Result(np.concatenate(posteriors), time_call(lambda: fit_and_score(*make_splits(y)[0])))


def compute_scores(result: Result, y: np.ndarray) -> dict[str, float]:
    labels = np.concatenate([y[test] for _, test in make_splits(y)])
    posterior = result.posterior / result.posterior.sum(1, keepdims=True, dtype=float)
    auc_scores = posterior[:, 1] if y.max() == 1 else posterior
    auc = roc_auc_score(labels, auc_scores, multi_class="ovr")
    return {"log_loss": log_loss(labels, posterior), "auc": auc, "seconds": result.seconds}


def print_summary(scores: pd.DataFrame) -> None:
    loss, auc, time = (scores[name].unstack(sort=False) for name in scores)
    header = "Tables", "Log loss", "Worst table", "AUC", "Seconds", "Speed", "additive()'s speed"
    print_header("Model", *header)
    for model in loss:
        log_ratio = np.log(loss[model] / loss["CatBoost"]).dropna()
        mean = f"{np.expm1(log_ratio.mean()):+.1%} ± {100 * log_ratio.sem():.1f}"
        worst = f"{np.expm1(log_ratio.max()):+.0%}, {log_ratio.idxmax()}"
        times = time[model], time["CatBoost"] / time[model], time[model] / time["additive()"]
        mean_seconds, *speedups = (np.exp(np.log(values).mean()) for values in times)
        quality = str(len(log_ratio)), mean, worst, f"{auc[model].mean():.3f}"
        speedup_columns = [f"{speedup:.3g}×" for speedup in speedups]
        print_row([model, *quality, f"{mean_seconds:.3g}", *speedup_columns])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    default_cache = Path(__file__).parent / "output" / "peers"
    parser.add_argument(
        "--cache",
        type=Path,
        default=default_cache,
        help="the cache directory for the peers' results",
    )
    parser.add_argument("--whole", action="store_true", help="use all rows of the larger tables")
    parser.add_argument(
        "--skip", nargs="*", default=[], help="tables, models, or model:table pairs to exclude"
    )
    parser.add_argument("--ablate", action="store_true", help="also run the blend's ablations")
    arguments = parser.parse_args()
    configs = CONFIGS | ABLATIONS if arguments.ablate else CONFIGS
    data_directory = arguments.data / "practical"
    max_rows = None if arguments.whole else MAX_SAMPLED_ROWS
    arguments.cache.mkdir(parents=True, exist_ok=True)
    scores = {}
    for table, n_rows in read_manifest(data_directory)["rows"].items():
        X, y = read_table(data_directory, table, max_rows)
        for model in [*configs, *PEERS] if max_rows or n_rows > MAX_SAMPLED_ROWS else []:
            if {table, model, f"{model}:{table}"} & set(arguments.skip):
                continue
            if model in configs:
                result = run_config(X, y, configs[model])
            else:
                result = run_peer(X, y, model, arguments.cache / f"{table}-{max_rows}-{model}.npz")
            scores[table, model] = compute_scores(result, y)
            print(table, model, *(f"{s:.4f}" for s in scores[table, model].values()), flush=True)
    print_summary(pd.DataFrame.from_dict(scores, orient="index"))


if __name__ == "__main__":
    main()
