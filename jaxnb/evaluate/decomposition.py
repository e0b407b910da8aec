"""Additive feature attribution: a posterior as a baseline plus one contribution per term."""

from typing import Literal, NamedTuple, TypeAlias

from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray, divide_safely, get_namespace

Scale: TypeAlias = Literal["probability", "log odds", "target units", "log mean"]
NUMERIC_SCALES = ("target units", "log mean")


class Decomposition(NamedTuple):
    """`baseline + contributions.sum(1)` is the posterior, or on any other `scale` the logits."""

    baseline: Float[AnyArray, "rows classes"]
    contributions: Float[AnyArray, "rows terms classes"]
    scale: Scale = "probability"
    # The one or two column indices of each term. None means one term per column.
    terms: tuple[tuple[int, ...], ...] | None = None


def enforce_additivity(
    baseline: Float[AnyArray, "#rows classes"],
    contributions: Float[AnyArray, "rows columns classes"],
    posterior: Float[AnyArray, "rows classes"],
) -> tuple[AnyArray, AnyArray]:
    """Return a baseline and contributions that sum to `posterior`.

    The residual is distributed over the columns in proportion to their absolute contributions. For
    a row whose contributions are all 0, the baseline is set to the posterior.
    """
    xp = get_namespace(baseline, contributions, posterior)
    magnitude = xp.abs(contributions).sum(2, keepdims=True)
    residual = posterior - baseline - contributions.sum(1)
    adjusted = (
        contributions
        + divide_safely(magnitude, magnitude.sum(1, keepdims=True)) * residual[:, None]
    )
    return xp.where(magnitude.any(1), baseline, posterior), adjusted
