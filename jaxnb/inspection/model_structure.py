"""Predicates on the structure of a model, which select the applicable inspection method."""

from typing import Any

from jaxnb.core.ensemble import Model
from jaxnb.core.learner import Tabulated, supports_protocol
from jaxnb.core.settings import check_concrete
from jaxnb.evaluate.inspection import describe_members
from jaxnb.model.params import Params, ParamsLike, read_params
from jaxnb.training.additive_calibration import has_additive_logits


def is_one_family(model: Model, protocol: type) -> bool:
    """Whether `model` has exactly one family, and its learner supports `protocol`."""
    return len(model.ensembles) == 1 and supports_protocol(model.families[0].learner, protocol)


def is_additive(model: Model) -> bool:
    """Whether the logits of `model` are the mean over members of a sum of term scores."""
    return has_additive_logits(model) and model.calibrator is None


def read_additive_params(function: str, model: ParamsLike) -> Params:
    """Return the params of `model`, which must be additive and not traced."""
    params = read_params(model)
    if not is_additive(params.model):
        raise ValueError(
            f"{function} requires an additive model, but {describe_non_additive(params)}"
        )
    check_concrete(function, params)
    return params


def describe_non_additive(params: Params) -> str:
    """Return the cause and the fix for an error message, if `is_additive` is False."""
    fitted, *other_ensembles = params.model.ensembles
    learner: Any = fitted.family.learner
    # Concatenated members store a separate grid each.
    is_concatenated = hasattr(fitted.members, "shared")
    if other_ensembles or not supports_protocol(
        learner.learner if is_concatenated else learner, Tabulated
    ):
        return f"params has {describe_members(params)}. Fit jaxnb.additive()."
    if is_concatenated:
        return (
            "params concatenates several fits, each with different bins. Pass one of those "
            "fits, or fit jaxnb.additive(n_members=...) once."
        )
    if params.model.calibrator is not None:
        return (
            "params is calibrated, so its scores do not sum to its logits. Pass the model "
            "from before calibrate, or fit it with calibration=None."
        )
    return "params does not average its members' logits. Fit it with pooling='log'."
