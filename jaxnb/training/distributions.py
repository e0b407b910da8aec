"""Record the distributions of the training rows with which `drift` compares new rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnb.backend.arrays import AnyArray, Matrix, get_namespace, is_sparse, is_traced
from jaxnb.backend.compilation import is_transformed
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.rng import mix_bits
from jaxnb.core.ensemble import compute_log_posterior
from jaxnb.core.learner import Linear, Tabulated, runs_on_numpy, supports_protocol
from jaxnb.model.outputs import compute_mean_logits, convert_scores, needs_logits
from jaxnb.model.params import Params
from jaxnb.runtime.scoring import score_matrix
from jaxnb.tables.histograms import Distributions, Histograms, ScoreDistribution, fit_histograms
from jaxnb.tables.profile import FLOAT32_MAX
from jaxnb.tables.vectors import find_retained_rows
from jaxnb.training.arguments import Examples

# Sampling limits the cost to a few percent of the fit, which is shortest for naive Bayes.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, NAIVE_BAYES_STRIDE = 2**11, 2**14, 64


def attach_distributions(params: Params, examples: Examples) -> Params:
    """Return `params` with the histograms of a sample of the rows of positive weight.

    A traced fit gets unknown histograms of the same shapes, because XLA sorts slowly.
    """
    if is_sparse(examples.matrix):
        return params
    schema, families = params.schema, params.model.families
    is_naive_bayes = all(supports_protocol(family.learner, Linear) for family in families)
    if is_traced(examples.matrix, examples.weight):
        columns, sample = Histograms.make_unknown(schema.n_columns), None
    else:
        stride = NAIVE_BAYES_STRIDE if is_naive_bayes else 1
        n_rows = int(np.count_nonzero(examples.weight))
        max_rows = min(max(n_rows // stride, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
        sample = sample_rows(examples.matrix, np.asarray(examples.weight), max_rows)
        columns = fit_histograms(sample, list(schema.categories_by_column))
    return replace(
        params, distributions=Distributions(columns, describe_training_scores(params, sample))
    )


def sample_rows(matrix: Matrix, weight: np.ndarray, max_rows: int) -> np.ndarray:
    """Draw one row from each of `max_rows` consecutive ranges of the rows of positive weight."""
    rows: Any = find_retained_rows(weight)
    if (n_rows := len(weight if rows is None else rows)) > max_rows:
        bounds = np.arange(max_rows + 1) * n_rows // max_rows
        # Without jitter, a column whose period divides the stride would appear constant.
        ranks = bounds[:-1] + mix_bits(np.arange(max_rows, dtype=np.uint32)) % np.diff(bounds)
        rows = ranks if rows is None else rows[ranks]
    with jax.ensure_compile_time_eval():  # A device array must stay concrete under `jit`.
        return np.asarray(matrix if rows is None else matrix[rows])


def describe_training_scores(params: Params, sample: np.ndarray | None) -> ScoreDistribution | None:
    """Score `sample` if `params` is an additive model, and otherwise return None.

    Scoring another model would compile or take as long as its fit. Trees and the blend also give
    their training rows more extreme scores than new rows.
    """
    family, *other_families = params.model.families
    is_tabulated = supports_protocol(family.learner, Tabulated) and runs_on_numpy(family.learner)
    if other_families or not is_tabulated or callable(family.pooling):
        return None
    if sample is None or is_transformed():
        n_logits = params.schema.n_logits
        return ScoreDistribution(Histograms.make_unknown(n_logits), np.zeros(n_logits, np.float32))
    with use_backend("numpy"):
        return describe_scores(params, sample)


def describe_scores(params: Params, matrix: Matrix) -> ScoreDistribution:
    scores, mean = compute_scores(params, matrix)
    return ScoreDistribution(fit_histograms(scores), mean)


def compute_scores(params: Params, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores [rows, logits] that are binned, and the mean predictions [logits].

    The scores are on the link's scale, because probabilities near 1 are equal in float32. Neither
    result includes an offset.
    """
    schema = params.schema
    if needs_logits(schema):
        scores = np.asarray(score_matrix(compute_mean_logits, params, matrix))
        outputs = np.asarray(convert_scores(schema, scores, None))
    else:
        scores = np.asarray(score_matrix(compute_log_posterior, params, matrix))
        outputs = np.exp(scores)
    mean = outputs[:, -schema.n_logits :].mean(0, dtype=float).astype(np.float32)
    return np.diff(scores) if schema.n_outputs == 2 else scores, mean


def drop_training_scores(params: Params) -> Params:
    """Remove the distribution of the training scores, before a change to the model's outputs."""
    if params.distributions is None:
        return params
    return replace(params, distributions=params.distributions._replace(scores=None))


def rescale_training_scores(params: Params, intercept: AnyArray, slope: AnyArray) -> Params:
    """Map the stored training logits to `intercept` + `slope` · logit, for a positive `slope`.

    Their histogram stays exact, but it does not determine the new mean prediction.
    """
    if params.distributions is None or params.distributions.scores is None:
        return params
    edges, counts = params.distributions.scores.histograms
    xp = get_namespace(edges, intercept, slope)
    is_used = edges < FLOAT32_MAX
    rescaled = (intercept + slope * xp.where(is_used, edges, 0)).astype(edges.dtype)
    scores = ScoreDistribution(Histograms(xp.where(is_used, rescaled, edges), counts), None)
    return replace(params, distributions=params.distributions._replace(scores=scores))


def join_distributions(distributions: Sequence[Any]) -> Distributions | None:
    """Return the column histograms of fits on the same rows, or None if they differ."""
    if any(item is None for item in distributions) or is_traced(distributions):
        return None
    first, *others = (item.columns for item in distributions)
    is_equal = all(all(map(np.array_equal, first, other)) for other in others)
    return Distributions(first) if is_equal else None
