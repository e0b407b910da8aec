"""Sample weights for fits that estimate their own uncertainty."""

import numpy as np
from jaxtyping import Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, get_namespace, segment_sum

TRUNCATION_STEPS = 12  # The number of fixed-point iterations. Each divides the cap by about √n.


def truncate_weights(
    weight: Float[AnyArray, " rows"], y: Int[AnyArray, " rows"], n_classes: int
) -> Float[AnyArray, " rows"]:
    """Cap each weight at √n times the mean capped weight of its class of n rows.

    This is truncated importance sampling (Ionides, 2008): a few rows of large weight cannot
    dominate the effective sample size, and the bias vanishes as n grows. Each class keeps its
    total weight, so class weights and the weighted base rate are unchanged.
    """
    xp = get_namespace(weight, y)
    if xp is np and weight.max() <= 2 * weight.min(where=weight > 0, initial=np.inf):
        return weight
    root_size = xp.sqrt(segment_sum(xp.sign(weight), y, n_classes))
    total = capped_total = segment_sum(weight, y, n_classes)
    capped = weight
    for _ in range(TRUNCATION_STEPS):
        capped = xp.minimum(weight, divide_safely(capped_total, root_size)[y])
        if xp is np and (capped == weight).all():
            return weight
        capped_total = segment_sum(capped, y, n_classes)
    return capped * divide_safely(total, capped_total)[y]
