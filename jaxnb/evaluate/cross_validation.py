"""K-fold cross-validation. Each fold is a vector of row weights over one shared matrix."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxnb.backend.arrays import AnyArray, Matrix, is_sparse
from jaxnb.backend.progress import show_progress
from jaxnb.backend.threads import can_run_concurrently, run_jobs
from jaxnb.core import ensemble
from jaxnb.core.config import Config
from jaxnb.core.settings import check_concrete, make_numpy_generator, read_integer, read_key
from jaxnb.evaluate.display import TextTable, format_row, truncate_rows
from jaxnb.evaluate.folds import Split, make_stratified_splits, read_splits
from jaxnb.evaluate.metrics import (
    Metrics,
    RegressionMetrics,
    compute_auc,
    compute_metrics,
    compute_ranking_scores,
    compute_regression_metrics,
)
from jaxnb.evaluate.row_values import format_value
from jaxnb.model.description import format_count
from jaxnb.model.outputs import convert_scores, convert_to_log_posterior
from jaxnb.presets import read_config
from jaxnb.runtime.scoring import score_matrix, score_outputs
from jaxnb.tables.conversion import check_finite
from jaxnb.tables.inference import MIN_LEVEL_ROWS, are_booleans
from jaxnb.tables.targets import NumericTarget
from jaxnb.tables.values import format_values
from jaxnb.training.arguments import Examples, count_observations, read_examples
from jaxnb.training.calendar import mask_uncovered_cycles
from jaxnb.training.observations import resolve_observations
from jaxnb.training.pipeline import fit_examples

# Folds of a table up to this size are padded to the full table, to reuse the executable of `fit`.
SMALL_TABLE_MAX_ROWS = 4096
MAX_PARALLEL_MATRIX_SIZE = 50_000_000  # Each concurrent fold stores an encoded matrix copy.


class CrossValidation(NamedTuple):
    """The metrics of each fold, ordered by repeat, and the held-out prediction of each row.

    With several repeats, including those of a repeated splitter, `posterior` and `fold` have a
    leading axis of repeats. They are NaN and -1 for a row that no fold tests. A row that several
    folds test has the result of the last one.

    Attributes:
        accuracy: [folds]. The fraction of rows that are classified correctly.
        f1_weighted: [folds]. The mean of the per-class F1 scores, weighted by class size.
        log_loss: [folds]. The mean cross-entropy. The loss of a row is capped at 34.5.
        brier: [folds]. The squared error of the posterior, summed over the classes.
        posterior: [rows, classes], from the model that was not fitted on the row.
        fold: [rows]. The fold that tested the row.
        classes: The labels of the posterior's columns.
        auc: [folds]. The one-vs-rest ROC AUC, averaged over the classes in the fold; NaN if the
            fold has only one class. Rows whose probability rounds to 0 or 1 are ranked by their log
            odds.
    """

    accuracy: Float[np.ndarray, " folds"]
    f1_weighted: Float[np.ndarray, " folds"]
    log_loss: Float[np.ndarray, " folds"]
    brier: Float[np.ndarray, " folds"]
    posterior: Float[np.ndarray, "*repeats rows classes"]
    fold: Int[np.ndarray, "*repeats rows"]
    classes: np.ndarray
    auc: Float[np.ndarray, " folds"]

    def __repr__(self) -> str:
        return build_folds_table(self).to_text()

    def _repr_html_(self) -> str:
        return build_folds_table(self).to_html()


class RegressionCrossValidation(NamedTuple):
    """The counterpart of `CrossValidation` for a numeric target.

    Attributes:
        rmse: [folds]. The root mean squared error.
        mae: [folds]. The mean absolute error.
        r2: [folds]. R², against the fold's own mean; NaN if the fold's target is constant.
        deviance: [folds]. The mean Poisson or gamma deviance, or the mean squared error.
        prediction: [rows]. The mean, from the model that was not fitted on the row.
        fold: [rows]. The fold that tested the row.
        loss: The loss that defines `deviance`.
    """

    rmse: Float[np.ndarray, " folds"]
    mae: Float[np.ndarray, " folds"]
    r2: Float[np.ndarray, " folds"]
    deviance: Float[np.ndarray, " folds"]
    prediction: Float[np.ndarray, "*repeats rows"]
    fold: Int[np.ndarray, "*repeats rows"]
    loss: str

    def __repr__(self) -> str:
        return build_folds_table(self).to_text()

    def _repr_html_(self) -> str:
        return build_folds_table(self).to_html()


def format_regression_row(name: object, numbers: Iterable[float]) -> list[str]:
    """Format `numbers` by significant digits, as a target may have any magnitude."""
    return [str(name), *(format_value(float(number)) for number in numbers)]


def build_folds_table(result: CrossValidation | RegressionCrossValidation) -> TextTable:
    names: tuple[str, ...]
    format_scores = format_row if isinstance(result, CrossValidation) else format_regression_row
    if isinstance(result, CrossValidation):
        names, target = (*Metrics._fields, "auc"), f"the classes {format_values(result.classes)}"
    else:
        names, target = RegressionMetrics._fields, f"the loss {result.loss!r}"
    scores = np.array([getattr(result, name) for name in names])
    valid_scores = [score[~np.isnan(score)] for score in scores]
    rows = [
        *truncate_rows(scores.shape[1], lambda fold: format_scores(fold, scores[:, fold])),
        format_scores("mean", (score.mean() if len(score) else np.nan for score in valid_scores)),
        format_scores(
            "sd", (score.std(ddof=1) if len(score) > 1 else np.nan for score in valid_scores)
        ),
    ]
    title = (
        f"Cross-validation of {format_count(result.fold.shape[-1], 'row')} in "
        f"{format_count(scores.shape[1], 'fold')}, with {target}"
    )
    return TextTable(title, ("fold", *names), rows)


@show_progress
def cross_validate(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    folds: Any = 10,
    repeats: int = 1,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    offset: Any = None,
) -> Any:
    """Cross-validate `cfg`: for each fold, fit on the other folds and score the held-out rows.

    The model of a fold equals `fit(key, ...)` on its training rows alone. The same `key` gives the
    same folds for every `cfg`.

    Args:
        key: The PRNG key for the fold assignment and for all random sampling.
        X: The training table, in any format that `fit` accepts.
        y: One label per row, or one number for `additive(loss=...)`.
        cfg: The model configuration; by default `pav_gnb()`.
        folds: The number of stratified folds, a scikit-learn splitter, or a list of (train, test)
            pairs of row indices.
        repeats: The number of times to repeat the random fold assignment.
        sample_weight: Row weights, used for fitting and for the metrics.
        groups: The group of each row. The rows of a group share a fold and are sampled together.
        offset: Each row's offset, as in `fit`.

    Returns:
        A `CrossValidation` with `accuracy`, `f1_weighted`, `log_loss`, `brier` and `auc` per fold,
        the held-out `posterior` and the `fold` per row, and the `classes`. It prints as a table.
        For a numeric target, a `RegressionCrossValidation` with `rmse`, `mae`, `r2` and `deviance`
        per fold, and the held-out `prediction` and the `fold` per row.

    Examples:
        >>> import jax, jaxnb
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), 100, 4, overlap="none")
        >>> print(jaxnb.cross_validate(jax.random.key(1), X, y, folds=5).accuracy)
        [1. 1. 1. 1. 1.]
    """
    key, cfg = read_key(key), read_config(cfg)
    check_concrete("cross_validate", key, X, y, sample_weight, groups, offset)
    examples = read_examples(X, y, cfg, sample_weight, groups, offset=offset)
    check_finite(examples.matrix, examples.schema)
    repeats = read_integer("repeats", repeats, minimum=1)
    if isinstance(folds, Number):
        n_folds = read_integer("folds", folds, minimum=2)
        examples, splits = make_repeated_splits(key, examples, n_folds, repeats)
    elif repeats != 1:
        raise ValueError(
            f"repeats is {repeats}, but folds are given explicitly. Include every repeat in folds, "
            "or pass an integer as folds."
        )
    elif hasattr(folds, "get_n_splits") and not isinstance(folds, type):
        splits = read_splits(folds.split(X, y, groups), examples)
        repeats = getattr(folds, "n_repeats", 1)
    else:
        splits = read_splits(folds, examples)
    return collect_results(examples, splits, evaluate_folds(key, examples, cfg, splits), repeats)


class FoldResult(NamedTuple):
    outputs: Float[np.ndarray, "test_rows outputs"]  # The posterior, or a numeric target's mean.
    auc: float = np.nan


def make_repeated_splits(
    key: Key[Array, ""], examples: Examples, n_folds: int, repeats: int
) -> tuple[Examples, list[Split]]:
    """Return `repeats` sets of stratified splits, and the examples whose rows they index."""
    generator = make_numpy_generator(key)
    observations = resolve_observations(examples)
    splits = [
        split
        for _ in range(repeats)
        for split in make_stratified_splits(generator, observations, n_folds)
    ]
    # Unless frequency weights were expanded into rows, each fit detects its duplicate rows itself.
    is_expanded = len(observations.y) > len(examples.y)
    return observations if is_expanded else examples, splits


def evaluate_folds(
    key: Key[Array, ""], examples: Examples, cfg: Config, splits: Sequence[Split]
) -> list[FoldResult]:
    """Evaluate every split, in parallel threads if the matrix is small enough."""
    # All folds are padded to the same row count, so they share one executable.
    max_train_rows = max(len(split.train) for split in splits)
    max_rows = max(min(len(examples.y), SMALL_TABLE_MAX_ROWS), max_train_rows)
    drops_rare_levels = any(family.learner.uses_missing for family in cfg.families)
    frequencies = None
    if drops_rare_levels:
        frequencies = count_observations(examples.y, examples.weight, examples.unit)
    job = partial(evaluate_fold, key, examples, cfg, max_rows, drops_rare_levels, frequencies)
    is_parallel = examples.matrix.size <= MAX_PARALLEL_MATRIX_SIZE and can_run_concurrently()
    return run_jobs(job, splits, parallel=is_parallel, unit="fold")


def evaluate_fold(
    key: Key[Array, ""],
    examples: Examples,
    cfg: Config,
    max_rows: int,
    drops_rare_levels: bool,
    frequencies: np.ndarray | None,
    split: Split,
) -> FoldResult:
    """Fit on `split.train` and score `split.test`. `frequencies` are the frequency weights."""
    train_rows = split.train
    examples = examples._replace(
        matrix=mask_uncovered_cycles(examples.matrix, examples.schema, train_rows)
    )
    if frequencies is not None:
        train_rows = np.repeat(train_rows, frequencies[train_rows])
    masked = mask_unseen_levels(examples, train_rows, drops_rare_levels)
    weight = examples.weight
    multiplicity = np.bincount(split.train, minlength=len(examples.y)).astype(weight.dtype)
    training = examples._replace(
        matrix=masked if drops_rare_levels else examples.matrix, weight=weight * multiplicity
    )
    params = fit_examples(key, training, cfg, max_rows=max_rows).params
    test_matrix = masked[split.test]
    offset = None if examples.offset is None else examples.offset[split.test]
    scores = score_outputs(params, test_matrix)
    posterior = np.asarray(convert_scores(params.schema, scores, offset))
    if params.schema.is_numeric_target:
        return FoldResult(posterior)
    # Pooling in log space compiles another executable, so it runs only if a probability is 0.
    log_posterior: AnyArray
    if posterior.all():
        log_posterior = np.log(posterior, dtype=float)
    elif offset is None:
        log_posterior = score_matrix(ensemble.compute_log_posterior, params, test_matrix)
    else:
        log_posterior = convert_to_log_posterior(params.schema, scores, offset)
    ranking = compute_ranking_scores(posterior, log_posterior)
    return FoldResult(posterior, compute_auc(ranking, examples.y[split.test], weight[split.test]))


def mask_unseen_levels(
    examples: Examples, train_rows: np.ndarray, drops_rare_levels: bool
) -> Matrix:
    """Return `examples.matrix` with NaN for the levels that are unseen in a fit on `train_rows`."""
    # Only naive Bayes accepts a sparse matrix, and it handles unseen levels itself.
    nominal = () if is_sparse(examples.matrix) else examples.schema.categories
    unordered = [categories for categories in nominal if not categories.ordered]
    if not unordered:
        return examples.matrix
    masked = np.array(examples.matrix)
    for categories in unordered:
        values = masked[:, categories.column]
        codes, row_counts = np.unique(values[train_rows], return_counts=True)
        if drops_rare_levels and not are_booleans(list(categories.non_missing_levels)):
            codes = codes[(row_counts >= MIN_LEVEL_ROWS) | (codes == categories.missing_code)]
        values[~np.isin(values, codes)] = np.nan
    return masked


def collect_results(
    examples: Examples, splits: Sequence[Split], results: Sequence[FoldResult], repeats: int
) -> CrossValidation | RegressionCrossValidation:
    """Compute the metrics of each fold, and scatter its outputs to the rows of `X`."""
    source = np.arange(len(examples.y)) if examples.source is None else examples.source
    schema, fold = examples.schema, np.full((repeats, source[-1] + 1), -1)
    outputs = np.full((*fold.shape, schema.n_outputs), np.nan, results[0].outputs.dtype)
    metrics = []
    for split_index, ((_, test), result) in enumerate(zip(splits, results, strict=True)):
        repeat, fold_index = divmod(split_index, len(splits) // repeats)
        outputs[repeat, source[test]] = result.outputs
        fold[repeat, source[test]] = fold_index
        metrics.append(compute_fold_metrics(examples, test, result.outputs))
    outputs, fold = (outputs, fold) if repeats > 1 else (outputs[0], fold[0])
    if isinstance(schema.target, NumericTarget):
        fields = [*np.array(metrics).T, outputs[..., 0], fold, schema.target.loss]
        return RegressionCrossValidation._make(fields)
    auc = np.array([result.auc for result in results])
    return CrossValidation._make([*np.array(metrics).T, outputs, fold, schema.output_names, auc])


def compute_fold_metrics(
    examples: Examples, rows: np.ndarray, outputs: np.ndarray
) -> Metrics | RegressionMetrics:
    target, weight = examples.schema.target, examples.weight[rows]
    if isinstance(target, NumericTarget) and examples.target is not None:
        return compute_regression_metrics(target.loss, outputs[:, 0], examples.target[rows], weight)
    return compute_metrics(outputs, examples.y[rows], weight)
