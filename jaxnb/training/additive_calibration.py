"""Platt scaling of a two-class additive model, applied to its terms so that it stays additive."""

from dataclasses import replace

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.backend.namespace import is_numpy_backend, xp
from jaxnb.core.calibration import (
    KNEES,
    build_objective,
    minimize_differentiably,
    minimize_objective,
)
from jaxnb.core.ensemble import Model
from jaxnb.core.learner import Tabulated, supports_protocol
from jaxnb.learners.additive.tabulation import rescale_member


def has_additive_logits(model: Model) -> bool:
    """Whether the logits of `model`, before any calibrator, are a sum of term scores."""
    family, *other_families = model.families
    is_mean = family.pooling == "log" or model.n_members == 1
    return not other_families and supports_protocol(family.learner, Tabulated) and is_mean


def fit_platt_scaling(
    log_posteriors: Float[Array, "rows 1 2"],
    y: Int[Array, " rows"],
    weight: Float[Array, " rows"],
    is_scored: Bool[Array, " rows"],
    class_size: Float[Array, " 2"],
    is_unstable: Bool[Array, " 2"],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the intercept and the positive slope of the calibrated logit.

    The arguments are those of `fit_calibrator`, whose objective gets the logit as its only feature.
    The result is the identity if a class has no valid rows.
    """
    log_posteriors = log_posteriors.transpose(1, 2, 0)
    objective = build_objective(log_posteriors, y, weight, is_scored, class_size, is_unstable)
    finite = xp.nan_to_num(log_posteriors, neginf=0)
    logits = finite - (objective.label[None] * finite).sum(1, keepdims=True)
    objective = objective._replace(features=xp.pad(logits, [(0, len(KNEES) - 1), (0, 0), (0, 0)]))
    minimize = minimize_objective if is_numpy_backend() else minimize_differentiably
    calibrator = minimize(objective, 1)
    is_fitted = ~objective.is_excluded.any()
    intercept, slope = calibrator.bias[1] - calibrator.bias[0], calibrator.weight[0, 0]
    return xp.where(is_fitted, intercept, 0), xp.where(is_fitted, slope, 1)


def rescale_terms(model: Model, intercept: AnyArray, slope: AnyArray) -> Model:
    """Return the additive `model` whose logit is `intercept` + `slope` · its uncalibrated logit."""
    (ensemble,) = model.ensembles
    to_array = get_namespace(ensemble, intercept, slope).asarray
    members = rescale_member(*jax.tree.map(to_array, (ensemble.members, intercept, slope)))
    return Model((replace(ensemble, members=members),), model.class_size)
