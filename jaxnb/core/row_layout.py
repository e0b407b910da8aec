"""The memory layout of the training rows: sorted by class, and padded to whole tiles."""

import numpy as np
from jax import lax

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced
from jaxnb.core.data import Rows


def sort_rows(
    y: AnyArray,
    weight: AnyArray,
    n_classes: int,
    capacity: int,
    multiple: int = 1,
    keep_zero_weight: bool = False,
) -> Rows:
    """Sort the rows by class, and pad each class to whole tiles. All shapes are static.

    Args:
        y: [rows]. The class indices.
        weight: [rows]. The sample weights.
        n_classes: The number of classes.
        capacity: An upper bound on the number of retained rows.
        multiple: The number of rows per tile.
        keep_zero_weight: Whether to retain rows of weight 0, as the gradient with respect to
            `weight` requires.
    """
    xp, has_weight = get_namespace(y, weight), weight != 0
    n_tiles = capacity // multiple + n_classes * (multiple > 1)

    key_dtype = np.min_scalar_type(2 * n_classes)  # NumPy uses radix sort for small integer types.
    # Class k has the sort key 2k, and its retained rows of weight 0 have 2k + 1.
    zero_weight_key = 2 * y.clip(0, n_classes) + 1 if keep_zero_weight else 2 * n_classes
    sort_key = xp.where(has_weight, 2 * y, zero_weight_key).astype(key_dtype)
    order = argsort_labels(sort_key, 2 * n_classes + 2)
    edges = xp.searchsorted(sort_key, xp.arange(2 * n_classes + 1, dtype=key_dtype), sorter=order)
    start_index, weighted_stop, stop_index = (
        edges.astype(np.int32)[start:stop:2] for start, stop in ((0, -1), (1, None), (2, None))
    )

    tiles_per_class = -(-(stop_index - start_index) // multiple)
    tile_stop = xp.cumsum(tiles_per_class, dtype=np.int32)
    class_start, class_size = (tile_stop - tiles_per_class) * multiple, weighted_stop - start_index
    tiles = xp.arange(n_tiles, dtype=np.int32)
    label = xp.searchsorted(tile_stop[:-1], tiles, side="right").astype(np.int32)

    sorted_index = xp.arange(n_tiles * multiple, dtype=np.int32).reshape(n_tiles, multiple)
    sorted_index = sorted_index + (start_index - class_start)[label][:, None]
    is_real = (sorted_index < stop_index[label][:, None]).ravel()
    source = order.take(sorted_index.ravel() * is_real.astype(np.int32)).astype(np.int32)
    if xp is np and weight.min() == weight.max():  # Fast path: uniform weights need no gathers.
        rank, weight = source, is_real.astype(weight.dtype)
    else:
        mean_weight = weight.sum() / class_size.sum().astype(weight.dtype)
        rank = xp.cumsum(has_weight, dtype=np.int32)[source] - 1
        weight = xp.where(is_real, weight[source] / mean_weight, 0)
    masked_rank = xp.where(weight != 0, rank, -1)
    return Rows(
        source, xp.repeat(label, multiple), weight, masked_rank, rank, class_start, class_size
    )


def argsort_labels(labels: AnyArray, n_labels: int) -> AnyArray:
    """Return the stable argsort of `labels`, which are in `range(n_labels)`.

    XLA sorts one array much faster than key-value pairs, so each label and its row index are packed
    into one int32 if they fit.
    """
    n_rows = len(labels)
    if not is_traced(labels) or n_labels * n_rows >= 2**31:
        return get_namespace(labels).argsort(labels, stable=True)
    packed = lax.iota(np.int32, n_rows) + labels.astype(np.int32) * n_rows
    return lax.sort(packed, is_stable=False) % n_rows
