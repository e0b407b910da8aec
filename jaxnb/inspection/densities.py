"""The class-conditional densities of one column, as estimated by naive Bayes members."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Float

from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import use_backend, vmap_broadcasting
from jaxnb.core.data import Block
from jaxnb.core.ensemble import Ensemble
from jaxnb.evaluate.inspection import check_bayes_members
from jaxnb.learners.naive_bayes.kde import KNOTS, MARGIN
from jaxnb.learners.naive_bayes.learner import NaiveBayes
from jaxnb.learners.naive_bayes.likelihood import Density
from jaxnb.model.description import get_display_name
from jaxnb.model.params import Params
from jaxnb.runtime.backend_selection import select_scoring_backend

N_GRID_POINTS = 400
GRID_HALF_WIDTH = 3.5  # The half-width of the grid around a mean, in standard deviations.


class ClassDensities(NamedTuple):
    points: Any  # An array of values in the original units, or a tuple of level names.
    density: Float[np.ndarray, "classes points"]


@jit()
def compute_member_densities(ensemble: Ensemble, blocks: tuple[Block, ...]) -> tuple[Density, ...]:
    learner = cast(NaiveBayes, ensemble.family.learner)
    compute_densities = partial(learner.compute_densities, ensemble.shared, blocks=blocks)
    return vmap_broadcasting(compute_densities)(ensemble.members)


def compute_class_densities(
    params: Params, column: Hashable, value_range: tuple[float, float] = (-np.inf, np.inf)
) -> ClassDensities:
    """Average each class density over the members that use `column` and were fitted on the class.

    Args:
        value_range: The minimum and maximum of the data. The grid is clipped to this range.
    """
    from scipy import stats  # The import is deferred because `scipy.stats` loads slowly.

    check_bayes_members("densities", params, "Use plot.effect, which works for every model.")
    schema, (ensemble,) = params.schema, params.model.ensembles
    index, members = schema.find_column(column), ensemble.members
    block_index = next(n for n, block in enumerate(schema.blocks) if index in block.columns)
    index_in_block = int(np.searchsorted(schema.blocks[block_index].columns, index))
    estimate = members.blocks[block_index]
    with use_backend(select_scoring_backend(params, n_rows=0)):
        slopes = compute_member_densities(ensemble, schema.blocks)[block_index].slope
    coefficients = np.asarray(slopes)[..., index_in_block]
    uses_column = (np.asarray(members.columns)[:, index] != 0) & np.any(coefficients, (1, 2))
    member_mask = (np.asarray(members.prior) > 0) & uses_column.reshape(-1, 1)
    if not member_mask.any():
        raise ValueError(f"No member uses column {column!r} for scoring. Pass another column.")
    scale, origin = (array[index] for array in params.units.to_affine())

    def get_moment(name: str) -> np.ndarray:
        return np.asarray(getattr(estimate, name), float)[..., index_in_block, None]

    def average_members(density: np.ndarray) -> np.ndarray:
        return np.einsum("tk,tkx->kx", member_mask / np.maximum(member_mask.sum(0), 1), density)

    def make_grid(low: float, high: float) -> np.ndarray:
        """A grid in scaled units, clipped to `value_range` unless that leaves an empty interval."""
        start, stop = np.clip((np.array(value_range) - origin) / scale, low, high)
        start, stop = (start, stop) if start < stop else (low, high)
        return np.linspace(start, stop, N_GRID_POINTS)

    def make_grid_around_means(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        low, high = (
            average_members(mean + z_score * deviation)[member_mask.any(0)]
            for z_score in (-GRID_HALF_WIDTH, GRID_HALF_WIDTH)
        )
        return make_grid(low.min(), high.max())

    match schema.likelihoods[index]:
        case "gaussian":
            mean, deviation = get_moment("mean"), np.sqrt(get_moment("variance"))
            x = make_grid_around_means(mean, deviation)
            density = average_members(stats.norm.pdf(x, mean, deviation)) / scale
            return ClassDensities(x * scale + origin, density)
        case "kde":
            kde_grid = np.array(ensemble.shared[block_index], float)[:, index_in_block]
            center, width, start, knots_per_unit = kde_grid
            knots = center + width * np.sinh((KNOTS - MARGIN) / knots_per_unit + start)
            knot_densities = average_members(np.exp(coefficients)) / np.gradient(knots * scale)
            # The first and the last `MARGIN` knots lie outside the range of the data.
            x = make_grid(knots[MARGIN], knots[-1 - MARGIN])
            x = np.union1d(x, knots[(x[0] < knots) & (knots < x[-1])])
            density = np.array([np.interp(x, knots, curve) for curve in knot_densities])
            return ClassDensities(x * scale + origin, density)
        case "poisson":
            mean = get_moment("mean")
            x = np.unique(make_grid_around_means(mean, np.sqrt(mean) + 0.5).clip(0).round())
            return ClassDensities(x, average_members(stats.poisson.pmf(x, mean)))
        case "nominal":
            levels = schema.categories_by_column[index].values
            return ClassDensities(levels, average_members(np.exp(coefficients[..., : len(levels)])))
        case "bernoulli":
            probabilities = stats.logistic.cdf(coefficients * [-1, 1])
            return ClassDensities((0, 1), average_members(probabilities))
        case "multinomial":
            return ClassDensities(("token probability",), average_members(np.exp(coefficients)))
        case "complement":
            # The coefficient is the negative log frequency of the token in all other classes.
            frequencies = average_members(np.exp(-coefficients))
            return ClassDensities(("frequency in the other classes",), frequencies)
        case likelihood:
            raise ValueError(
                f"Column {column!r} has the custom likelihood {get_display_name(likelihood)}, "
                "which densities cannot plot. Use plot.effect instead."
            )
