"""Base classes for learners that delegate to other learners."""

from dataclasses import replace
from typing import Any, NamedTuple

from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray
from jaxnb.core.learner import Learner


class Capabilities(NamedTuple):
    """The capability flags of a learner. `Learner` documents each flag."""

    vectorised: bool
    differentiable: bool
    is_costly: bool
    is_long_to_compile: bool
    compares: bool
    resamples: bool
    uses_missing: bool
    estimates_uncertainty: bool
    cross_fits: bool


def merge_capabilities(learners: tuple[Learner, ...]) -> Capabilities:
    """Merge flags: each has its `Learner` default only if all `learners` have that default."""
    flags = []
    for name in Capabilities._fields:
        merge = all if getattr(Learner, name) else any
        flags.append(merge(getattr(learner, name) for learner in learners))
    return Capabilities._make(flags)


class Wrapper(Learner):
    """A learner that wraps the learners in its `data_fields`, and merges their capabilities.

    The last wrapped learner makes the predictions.
    """

    @property
    def wrapped(self) -> tuple[Learner, ...]:
        return tuple(getattr(self, name) for name in self.data_fields)

    @property
    def given_prior(self) -> Any:
        return self.wrapped[-1].given_prior

    def get_member_priors(self, members: Any) -> Float[AnyArray, "members classes"]:
        return self.wrapped[-1].get_member_priors(members)


class FilterWrapper(Wrapper):
    """A wrapper that only filters the training rows of `learner`, which makes the predictions."""

    learner: Learner


def get_predictor(learner: Learner) -> Learner:
    """Return the innermost learner, unwrapping any `FilterWrapper`."""
    return get_predictor(learner.learner) if isinstance(learner, FilterWrapper) else learner


def replace_predictor(learner: Learner, predictor: Learner) -> Learner:
    """Return `learner` with its innermost learner replaced by `predictor`."""
    if not isinstance(learner, FilterWrapper):
        return predictor
    return replace(learner, learner=replace_predictor(learner.learner, predictor))  # type: ignore[type-var]


def forward_flag(name: str) -> property:
    return property(lambda wrapper: getattr(merge_capabilities(wrapper.wrapped), name))


for flag in Capabilities._fields:
    setattr(Wrapper, flag, forward_flag(flag))
