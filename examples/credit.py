"""From a raw credit file to a points table, adverse-action reasons, SQL and a stability report.

python examples/credit.py                                          # simulated applicants
python examples/credit.py past.csv status next.csv --drop id       # your own files
"""

import argparse
import math
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from csv_files import exit_on_input_error, parse_with_csv_options, read_labeled_table, read_table
from service import Service

import jaxnb
from jaxnb import plot
from jaxnb.inspection.points import PointsTable

KEY = jax.random.key(0)
MAX_TOTAL_BINS, N_REASONS = 30, 3
BREAK_EVEN_ODDS = 5  # One default costs the margin of five repaid loans.
NEVER_DELINQUENT = -9  # The simulated credit bureau's code in `months_since_late`.


def simulate_applicants(n_rows: int, seed: int, mean_risk: float = 0.0) -> pd.DataFrame:
    """Simulate applicants whose columns reflect a latent risk. About one in eight defaults."""
    rng = np.random.default_rng(seed)
    risk = rng.normal(mean_risk, 1, n_rows)
    utilization = 1 / (1 + np.exp(0.5 - 0.8 * risk - rng.normal(size=n_rows)))
    income = np.exp(rng.normal(10.7 - 0.2 * risk, 0.5)).round(-2)
    was_late, months = risk + rng.normal(size=n_rows) > 0.8, rng.integers(1, 60, n_rows)
    has_income = rng.random(n_rows) > 0.08
    home = rng.choice(["rent", "mortgage", "own", "other"], n_rows, p=[0.45, 0.35, 0.15, 0.05])
    log_odds = 2.5 * utilization + was_late * (1.6 - months / 45) + 0.5 * (home == "rent") - 4
    log_odds += np.where(has_income, 0.7 * (10.7 - np.log(income)), 0.8)
    return pd.DataFrame(
        {
            "id": [f"A{seed}-{row:05}" for row in range(n_rows)],
            "utilization": utilization.round(3),
            "income": np.where(has_income, income, np.nan),
            "months_since_late": np.where(was_late, months, NEVER_DELINQUENT),
            "home": home,
            "channel": rng.choice(["branch", "web", "broker"], n_rows),
            "status": np.where(rng.logistic(size=n_rows) < log_odds, "default", "repaid"),
        }
    )


def mark_defaults(status: pd.Series, default_label: str | None) -> pd.Series:
    """Return True for a default, so that it is the second class. It defaults to the rarer label."""
    labels = status.map(lambda label: str(label).strip()).where(status.notna())
    names = list(labels.value_counts(dropna=False).index)
    if len(names) != 2 or labels.hasnans or default_label not in (None, *names):
        raise ValueError(
            f"Column {status.name!r} has the labels {names[:6]}. It needs two labels, no missing "
            "value, and the label that --default names."
        )
    print(f"A default is {status.name} = {default_label or names[1]!r}.")
    return labels == (default_label or names[1])


def find_special_values(X: pd.DataFrame, codes: list[float]) -> dict[str, list[float]]:
    """Map each column that contains any of `codes` to those codes."""
    numbers = X.apply(pd.to_numeric, errors="coerce")
    if absent := [code for code in codes if not (numbers == code).any(axis=None)]:
        raise ValueError(f"--special has {absent}, but no column has them as plain numbers.")
    found = {name: [code for code in codes if (numbers[name] == code).any()] for name in X}
    return {name: values for name, values in found.items() if values}


def build_scorecard(
    X: pd.DataFrame, is_default: pd.Series, special_codes: list[float], output_directory: Path
) -> tuple[jaxnb.Params, PointsTable]:
    special_values = find_special_values(X, special_codes)
    cfg = jaxnb.additive(max_total_bins=MAX_TOTAL_BINS, special_values=special_values)
    cv_result = jaxnb.cross_validate(KEY, X, is_default, cfg, folds=5)
    print(f"Cross-validated AUC: {cv_result.auc.mean():.3f}\n")

    params = jaxnb.fit(KEY, X, is_default, cfg)
    points = jaxnb.make_points_table(params, X, is_default)
    print(points)
    records = pd.DataFrame(points.records()).drop(columns="cells")
    records.to_csv(output_directory / "points.csv", index=False)

    figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
    plot.reliability(cv_result.posterior, is_default, ax=axes[0, 0])
    for ax, term in zip(axes.flat[1:], points.information_values, strict=False):
        plot.effect(params, term, ax=ax)
    figure.savefig(output_directory / "figures.png", dpi=90)
    return params, points


def export_model(params: jaxnb.Params, output_directory: Path) -> None:
    metadata = {"max_risk": 1 / (1 + BREAK_EVEN_ODDS)}
    jaxnb.save(output_directory / "model.safetensors", params, metadata=metadata)
    jaxnb.onnx.export(output_directory / "model.onnx", params, metadata=metadata)
    query = jaxnb.sql.export(params, "applicants", dialect="sqlite")
    (output_directory / "model.sql").write_text(query, "utf-8")


def decide_applications(
    params: jaxnb.Params, points: PointsTable, table: pd.DataFrame
) -> pd.DataFrame:
    """Return each row's score and decision, and the terms that most raise a declined row's risk."""
    cutoff = points.base_score + points.pdo * math.log2(BREAK_EVEN_ODDS / points.base_odds)
    scores = points.score(table)
    reasons: list[list[str]] = [[] for _ in scores]
    for reason in jaxnb.explain(params, table).reasons(N_REASONS, supporting_only=True):
        if scores[reason["row"]] < cutoff:
            reasons[reason["row"]].append(str(reason["column"]))
    decisions = {
        "score": scores,
        "decision": np.where(scores < cutoff, "decline", "approve"),
        "reasons": ["; ".join(columns) for columns in reasons],
    }
    return pd.DataFrame(decisions, table.index)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build, apply and monitor a credit scorecard.")
    parser.add_argument("past", nargs="?", help="a training CSV file with the target column")
    parser.add_argument("target", nargs="?", default="status", help="the target column")
    parser.add_argument("next", nargs="?", help="a CSV file of applications to score")
    parser.add_argument("--default", help="the label of a default (default: the rarer label)")
    parser.add_argument("--special", nargs="+", type=float, default=[], help="codes such as -9")
    arguments = parse_with_csv_options(parser)
    if arguments.past and not arguments.next:
        parser.error("pass the training file, its target column and the file to score")

    # Use a new directory, so that no existing file is overwritten.
    output_directory = Path(tempfile.mkdtemp(prefix="credit-"))
    if is_simulated := not arguments.past:
        arguments.past, arguments.next = (
            output_directory / "past.csv",
            output_directory / "next.csv",
        )
        arguments.drop, arguments.special = ["id"], [NEVER_DELINQUENT]
        simulate_applicants(10_000, seed=1).to_csv(arguments.past, index=False)
        riskier_applicants = simulate_applicants(2000, seed=2, mean_risk=0.8)
        riskier_applicants.drop(columns="status").to_csv(arguments.next, index=False)
    with exit_on_input_error():
        X, status = read_labeled_table(arguments.past, arguments)
        is_default = mark_defaults(status, arguments.default)
        params, points = build_scorecard(X, is_default, arguments.special, output_directory)
        export_model(params, output_directory)

        # Read strings, so that values are written back unchanged. The model's schema parses them.
        table = read_table(arguments.next, arguments, dtype=str)
        decisions = decide_applications(params, points, table)
        pd.concat([table, decisions], axis=1).to_csv(output_directory / "scored.csv", index=False)
        print(f"\n{decisions.head(8).to_string()}\n\n{jaxnb.drift(params, table)}")
    if is_simulated:
        request = {"utilization": 0.95, "months_since_late": 2, "home": "rent"}
        response = Service(output_directory / "model.onnx").score_request(request)
        print(f"\nThe service answers {response}")
    print(f"\nThe points table, figures, SQL, model and scored file are in {output_directory}")


if __name__ == "__main__":
    main()
