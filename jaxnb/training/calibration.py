"""Select and weight the rows that a calibrator is fitted on, and attach it to a model."""

from dataclasses import replace

import numpy as np

from jaxnb.backend.arrays import (
    AnyArray,
    divide_safely,
    get_float_dtype,
    get_namespace,
    is_traced,
    pad_rows,
    round_up_row_count,
    segment_sum,
)
from jaxnb.backend.compilation import compile_function
from jaxnb.core.calibration import MAX_BIAS_CLASSES, fit_calibrator
from jaxnb.core.ensemble import Model
from jaxnb.model.params import Params
from jaxnb.training.additive_calibration import (
    fit_platt_scaling,
    has_additive_logits,
    rescale_terms,
)
from jaxnb.training.arguments import Examples
from jaxnb.training.distributions import drop_training_scores, rescale_training_scores
from jaxnb.training.weights import truncate_weights

# A calibrator has a few dozen parameters, so a subsample of this size suffices to fit it.
MIN_SUBSAMPLE_ROWS, MIN_SUBSAMPLE_CLASS_ROWS = 16_000, 1000
MAX_LOGITS = 2**22  # Limit on rows × classes if there are more than `MAX_BIAS_CLASSES` classes.
MIN_CALIBRATION_CLASS_ROWS = 5  # Out-of-bag estimates are unstable for classes with fewer rows.


def subsample_calibration_rows(examples: Examples) -> tuple[np.ndarray | slice, Examples]:
    """Take a stratified systematic sample of a large table. Return its indices and its examples.

    The sample is reweighted to preserve the class proportions.
    """
    y, weight, n_classes = examples.y, examples.weight, len(examples.schema.labels)
    exceeds_max_logits = n_classes > MAX_BIAS_CLASSES and n_classes * len(y) > 2 * MAX_LOGITS
    if is_traced(y, weight) or (len(y) < 2 * MIN_SUBSAMPLE_ROWS and not exceeds_max_logits):
        return slice(None), examples
    weighted_rows = np.flatnonzero(weight)
    n_rows, class_size = len(weighted_rows), np.bincount(y[weighted_rows])
    sorted_rows = weighted_rows[np.argsort(y[weighted_rows], stable=True)]
    rank = np.arange(n_rows)
    if exceeds_max_logits:
        stride = np.full(len(class_size), max(n_classes * n_rows // MAX_LOGITS, 1))
    else:
        max_class_stride = class_size // MIN_SUBSAMPLE_CLASS_ROWS
        stride = np.maximum(np.minimum(n_rows // MIN_SUBSAMPLE_ROWS, max_class_stride), 1)
        rank -= np.repeat(np.cumsum(class_size) - class_size, class_size)
    rows = np.sort(sorted_rows[rank % stride[y[sorted_rows]] == 0])
    weight = weight[rows] * stride[y[rows]].astype(weight.dtype)
    return rows, examples._replace(matrix=examples.matrix[rows], y=y[rows], weight=weight)


def attach_calibrator(
    params: Params, log_posteriors: AnyArray, examples: Examples, is_scored: AnyArray | None = None
) -> Params:
    """Fit a calibrator to held-out `log_posteriors`, and return `params` with it.

    A two-class additive model gets rescaled terms instead, so that it keeps its scorecard.
    For out-of-bag `log_posteriors`, `is_scored` marks the rows that every family has scored.
    """
    y, class_size = examples.y, params.model.class_size
    weight = compute_calibration_weights(params.model, examples)
    is_small_class = (class_size > 0) & (class_size < MIN_CALIBRATION_CLASS_ROWS)
    is_unstable = is_small_class & (is_scored is not None)
    is_scored = np.ones(len(y), bool) if is_scored is None else is_scored
    per_row = log_posteriors, y, weight.astype(log_posteriors.dtype), is_scored
    padded = (pad_rows(array, round_up_row_count(len(y))) for array in per_row)
    if len(class_size) == 2 and has_additive_logits(params.model):
        scaling = compile_function(fit_platt_scaling, len(y))(*padded, class_size, is_unstable)
        params = rescale_training_scores(params, *scaling)
        return replace(params, model=rescale_terms(params.model, *scaling))
    calibrator = compile_function(fit_calibrator, len(y))(*padded, class_size, is_unstable)
    return replace(drop_training_scores(params), model=params.model._replace(calibrator=calibrator))


def compute_calibration_weights(model: Model, examples: Examples) -> AnyArray:
    """Truncate the sample weights, and scale them to sum to Kish's effective sample size."""
    y = examples.y
    weight = truncate_weights(examples.weight, y, len(model.class_size))
    # Without reweighting, the calibrator would replace a fixed prior by the class frequencies.
    if (prior := get_fixed_prior(model)) is not None:
        xp = get_namespace(y, weight, prior)
        weight = weight * divide_safely(xp.asarray(prior), segment_sum(weight, y, len(prior)))[y]
    weight = weight / weight.max()
    return weight * (weight.sum() / (weight**2).sum())


def get_fixed_prior(model: Model) -> AnyArray | None:
    """Return the class prior that `prior` or a balanced bootstrap imposes, or None if neither."""
    ensemble, n_classes = model.ensembles[0], len(model.class_size)
    if ensemble.family.learner.given_prior is not None:
        priors = ensemble.family.learner.get_member_priors(ensemble.members)
        return get_namespace(ensemble).asarray(priors).mean(0)
    if ensemble.family.rows == "balanced":
        return np.full(n_classes, 1 / n_classes, get_float_dtype())
    return None
