"""Top-k masks along the last axis."""

import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from jaxnb.backend.arrays import AnyArray, stop_gradient
from jaxnb.backend.namespace import is_numpy_backend, lax, xp

TOP_BIT = np.uint32(1 << 31)


def compute_top_k_mask(scores: Float[AnyArray, "*batch n"], k: int) -> Bool[Array, "*batch n"]:
    """Return a mask of the `k` largest `scores`. Ties are resolved toward the lower index."""
    bits = lax.bitcast_convert_type(stop_gradient(scores).astype(xp.float32), xp.uint32)
    # Map the bits to unsigned integers that have the same order as the floats.
    sort_keys = xp.where(bits >= TOP_BIT, ~bits, bits | TOP_BIT)
    threshold = find_top_k_threshold(sort_keys, k)
    is_above, is_tied = sort_keys > threshold, sort_keys == threshold
    tie_rank = xp.cumsum(is_tied, -1, dtype=xp.int32)
    return is_above | is_tied & (tie_rank <= k - is_above.sum(-1, xp.int32, keepdims=True))


def find_top_k_threshold(values: UInt32[AnyArray, "*batch n"], k: AnyArray | int) -> AnyArray:
    """Return a threshold such that `values >= threshold` selects the `k` largest, plus ties.

    On JAX, `values` is a vector. Its threshold is determined one bit at a time, which is much
    faster on a CPU than XLA's sort.
    """
    if is_numpy_backend():
        return np.sort(values)[..., -min(int(k), values.shape[-1]), None]

    def resolve_bit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        threshold, bit = state
        n_selected = (values >= (threshold | bit)).sum(dtype=xp.int32)
        threshold = xp.where(n_selected >= k, threshold | bit, threshold)
        return threshold, xp.where(n_selected == k, 0, bit >> 1)

    initial_state = xp.uint32(0), xp.where(k < len(values), TOP_BIT, 0)
    return lax.while_loop(lambda state: state[1] > 0, resolve_bit, initial_state)[0]
