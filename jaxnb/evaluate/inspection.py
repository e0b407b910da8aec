"""The fitted parameters of naive Bayes members, in the original units of the data."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced
from jaxnb.backend.progress import show_progress
from jaxnb.core.data import concatenate_in_column_order
from jaxnb.learners.naive_bayes.learner import Member
from jaxnb.model.description import describe_learner
from jaxnb.model.params import Params, ParamsLike, read_params


class Members(NamedTuple):
    """Per-member estimates. A member uses `mean` and `variance` only for its `columns`.

    Attributes:
        mean: [members, classes, columns].
        variance: [members, classes, columns].
        columns: [members, columns]. A mask of the columns that each member uses. If any column has
            a weight other than 0 or 1, and the weights are not traced, it contains the weights
            instead.
        prior: [members, classes].
    """

    mean: Float[AnyArray, "members classes columns"]
    variance: Float[AnyArray, "members classes columns"]
    columns: Shaped[AnyArray, "members columns"]
    prior: Float[AnyArray, "members classes"]


@show_progress
def members(params: ParamsLike) -> Members:
    """Return the means, variances, columns and priors of each naive Bayes member.

    The arrays are NumPy float64, unless `params` is traced. Means and variances are NaN for a
    column that is neither Gaussian nor Poisson, and for a class whose prior is 0.

    Args:
        params: A model of naive Bayes members.

    Returns:
        `Members(mean, variance, columns, prior)`, with the members on the first axis.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(jaxnb.members(params).mean[0, :, 0])
        [0.5 4.5]
    """
    params = read_params(params)
    alternative = "Read the raw members from params.model.ensembles, or use tree_text for trees."
    check_bayes_members("members", params, alternative)
    (ensemble,) = params.model.ensembles
    xp = get_namespace(params)
    prior = xp.asarray(ensemble.members.prior, dtype=float)
    blocks = params.schema.blocks

    def gather_moment(moment: str) -> AnyArray:
        moments_by_block = [
            xp.full((*prior.shape, len(block.columns)), np.nan)
            if block_moments is None
            else block_moments
            for block, parameters in zip(blocks, ensemble.members.blocks, strict=True)
            for block_moments in [getattr(parameters, moment, None)]
        ]
        moments = concatenate_in_column_order(blocks, list(map(xp.asarray, moments_by_block)))
        return xp.where(prior[..., None] > 0, moments, np.nan)

    weights = xp.asarray(ensemble.columns, dtype=float)
    is_mask = is_traced(weights) or ((weights == 0) | (weights == 1)).all()
    return Members(
        mean=params.units.decode_mean(gather_moment("mean")),
        variance=params.units.unscale_values(gather_moment("variance"), power=2),
        columns=weights != 0 if is_mask else weights,
        prior=prior,
    )


def has_bayes_members(params: Params) -> bool:
    ensembles = params.model.ensembles
    return len(ensembles) == 1 and isinstance(ensembles[0].members, Member)


def check_bayes_members(function_name: str, params: Params, alternative: str) -> None:
    if not has_bayes_members(params):
        raise ValueError(
            f"{function_name} requires one family of naive Bayes members, but params has "
            f"{describe_members(params)}. {alternative}"
        )


def describe_members(params: Params) -> str:
    learners = (describe_learner(family.learner) for family in params.model.families)
    return f"{' and '.join(learners)} members"
