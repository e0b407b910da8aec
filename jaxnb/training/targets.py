"""Prepare a numeric target and an offset for a fit: winsorize, center and downcast them."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from jaxnb.backend.arrays import AnyArray, get_float_dtype, get_namespace
from jaxnb.core.data import Rows
from jaxnb.tables.targets import MAX_MAGNITUDE, NumericTarget
from jaxnb.training.arguments import Examples

# The limit on the number of outliers. A larger number of extreme rows may be a subpopulation.
MAX_OUTLIERS = 3
MIN_INLIERS = 10  # The number of smaller, nonzero magnitudes that an outlier is compared with.
MIN_OUTLIER_RATIO = 3  # The minimum ratio of an outlier to the largest inlier.


def attach_target(rows: Rows, examples: Examples) -> Rows:
    """Add the numeric target and the offset of `examples`, if any, to the layout `rows`."""
    y, offset, target = examples.target, examples.offset, examples.schema.target
    xp, is_retained = get_namespace(y, offset, examples.weight, rows), examples.weight != 0

    def arrange_values(values: AnyArray | None) -> AnyArray | None:
        if values is None:
            return None
        clipped = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return xp.asarray(clipped, get_float_dtype())[rows.source]

    if y is not None and isinstance(target, NumericTarget):
        if target.link == "identity":
            y, offset = y - target.origin - (0 if offset is None else offset[:, 0]), None
            y = winsorize_deviations(xp.asarray(y), is_retained)
        else:
            y = winsorize_positive_values(xp.asarray(y), offset, is_retained)
    return replace(rows, target=arrange_values(y), offset=arrange_values(offset))


def winsorize_deviations(y: AnyArray, is_retained: AnyArray) -> Float[AnyArray, " rows"]:
    """Clip the outliers of `y` to the largest deviation of an inlier from the median."""
    xp = get_namespace(y)
    median = xp.sort(xp.where(is_retained, y, np.inf))[is_retained.sum(dtype=np.int32) // 2]
    y = xp.where(is_retained, y, median)
    cap = find_outlier_cap(xp.abs(y - median), is_retained)
    return y.clip(median - cap, median + cap)


def winsorize_positive_values(
    y: AnyArray, offset: AnyArray | None, is_retained: AnyArray
) -> Float[AnyArray, " rows"]:
    """Clip the values that are outliers both in absolute terms and relative to exp(`offset`)."""
    xp = get_namespace(y)
    cap = find_outlier_cap(y, is_retained)
    if offset is not None:
        log_exposure = xp.where(is_retained, offset[:, 0], -np.inf)
        exposure = xp.maximum(xp.exp(log_exposure - log_exposure.max()), 1 / MAX_MAGNITUDE)
        rate = xp.minimum(y, MAX_MAGNITUDE) / exposure
        cap = xp.maximum(cap, exposure * find_outlier_cap(rate, is_retained))
    return xp.where(is_retained, xp.minimum(y, cap), 0)


def find_outlier_cap(
    magnitude: Float[AnyArray, " rows"], is_retained: Bool[AnyArray, " rows"]
) -> Float[AnyArray, ""]:
    """Return the largest inlier if there are outliers, and otherwise infinity.

    An outlier exceeds the Euclidean norm of all inliers, and MIN_OUTLIER_RATIO times the largest.
    """
    xp = get_namespace(magnitude, is_retained)
    descending = xp.sort(xp.where(is_retained, magnitude, 0))[::-1]
    cap = xp.asarray(np.inf, descending.dtype)
    for count in range(1, min(MAX_OUTLIERS, len(descending) - MIN_INLIERS) + 1):
        outlier, inliers = descending[count - 1], descending[count:]
        has_inliers = inliers[MIN_INLIERS - 1] > 0
        relative_norm = xp.sqrt(((inliers / xp.where(inliers[0] > 0, inliers[0], 1)) ** 2).sum())
        is_outlier = outlier / xp.maximum(relative_norm, MIN_OUTLIER_RATIO) > inliers[0]
        cap = xp.where(has_inliers & is_outlier, inliers[0], cap)
    return cap
