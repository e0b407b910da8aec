"""Translation rules for the indexing primitives.

XLA clamps an out-of-bounds index whereas ONNX raises an error, so the rules clamp explicitly.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode

from jaxnb.onnx.graph import Graph, Tensor, get_storage_dtype


def add_index_range(graph: Graph, shape: Sequence[Any], axis: int) -> str:
    """Add `arange(shape[axis])` along `axis`, with length 1 on the other axes."""
    indices = graph("Range", graph.add_size(0), graph.add_size(shape[axis]), graph.add_size(1))
    return graph.add_reshape(indices, [size if i == axis else 1 for i, size in enumerate(shape)])


def clamp_index(graph: Graph, index: Any, max_index: Any) -> str:
    return graph("Clip", index, graph.add_size(0), graph.add_size(max_index))


def translate_slice(
    graph: Graph, out: Any, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any
) -> str:
    bounds = start_indices, limit_indices, range(x.ndim), strides or [1] * x.ndim
    return graph("Slice", x, *map(graph.add_sizes, bounds))


def translate_dynamic_slice(graph: Graph, out: Any, x: Tensor, *starts: Tensor, **_: Any) -> str:
    clamped_starts = (
        graph.add_reshape(clamp_index(graph, start, size - slice_size), [1])
        for start, size, slice_size in zip(starts, x.shape, out.shape, strict=True)
    )
    start_vector = graph("Concat", *clamped_starts, axis=0)
    stop_vector = graph("Add", start_vector, graph.add_sizes(out.shape))
    return graph.add_reshape(graph("Slice", x, start_vector, stop_vector), out.shape)


def translate_rev(graph: Graph, out: Any, x: Tensor, *, dimensions: Sequence[int]) -> str:
    minus_ones, stops = [-1] * len(dimensions), [np.iinfo(np.int64).min] * len(dimensions)
    return graph("Slice", x, *map(graph.add_sizes, (minus_ones, stops, dimensions, minus_ones)))


def translate_split(
    graph: Graph, outs: Any, x: Tensor, *, sizes: Sequence[Any], axis: int
) -> list[str]:
    return graph.add_node("Split", (x, graph.add_sizes(sizes)), len(sizes), axis=axis)


def translate_unstack(graph: Graph, outs: Any, x: Tensor, *, axis: int) -> list[str]:
    return [graph("Gather", x, graph.add_size(index), axis=axis) for index in range(len(outs))]


def translate_pad(graph: Graph, out: Any, x: Tensor, value: Tensor, *, padding_config: Any) -> str:
    before, after, interior = zip(*padding_config, strict=True)
    if any(interior):
        raise NotImplementedError("interior padding")
    return graph("Pad", x, graph.add_sizes([*before, *after]), value)


def flatten_index(graph: Graph, index: dict[int, str], shape: Sequence[Any]) -> str:
    """Combine the per-axis indices in `index` into one row-major index over those axes."""
    axes = sorted(index)
    flat_index = index[axes[0]] if axes else graph.add_size(0)
    for axis in axes[1:]:
        offset = graph("Mul", flat_index, graph.add_size(shape[axis]))
        flat_index = graph("Add", offset, index[axis])
    return flat_index


def merge_indexed_axes(
    graph: Graph, x: Tensor, indexed_axes: list[int], other_axes: list[int], other_sizes: list[Any]
) -> str:
    """Merge `indexed_axes` into one leading axis, and slice `other_axes` to `other_sizes`."""
    name = x.name
    if other_sizes != [x.shape[axis] for axis in other_axes]:
        bounds = [0] * len(other_axes), other_sizes, other_axes
        name = graph("Slice", name, *map(graph.add_sizes, bounds))
    merged_size = math.prod(x.shape[axis] for axis in indexed_axes)
    transposed = graph.add_transpose(name, indexed_axes + other_axes)
    return graph.add_reshape(transposed, [merged_size, *other_sizes])


def translate_gather(
    graph: Graph,
    out: Any,
    x: Tensor,
    indices: Tensor,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[Any],
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> str:
    """Emit one ONNX Gather, by flattening the indexed axes into one axis with a linear index."""
    dims, batch_shape = dimension_numbers, indices.shape[:-1]
    if 0 in out.shape:
        return graph.add_expand(np.zeros((), get_storage_dtype(out.dtype)), out.shape)
    sliced_axes = [axis for axis in dims.start_index_map if slice_sizes[axis] != x.shape[axis]]
    window_axes = sorted(axis for axis in sliced_axes if slice_sizes[axis] != 1)
    shape = [*batch_shape, *(slice_sizes[axis] for axis in window_axes)]

    batching_axes = zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    index = {
        operand_axis: add_index_range(graph, shape, axis) for operand_axis, axis in batching_axes
    }
    bounds_checks = []
    for component, axis in enumerate(dims.start_index_map):
        requested = graph("Gather", indices, graph.add_size(component), axis=len(batch_shape))
        start = clamp_index(graph, requested, x.shape[axis] - slice_sizes[axis])
        bounds_checks.append(graph("Equal", requested, start))
        if axis in sliced_axes:
            index[axis] = graph.add_reshape(start, [*batch_shape, *[1] * len(window_axes)])
    for output_axis, axis in enumerate(window_axes, len(batch_shape)):
        index[axis] = graph("Add", index[axis], add_index_range(graph, shape, output_axis))
    indexed_axes = sorted(index)
    unindexed_axes = [axis for axis in range(x.ndim) if axis not in index]
    flat_index = flatten_index(graph, index, x.shape)

    unindexed_sizes = [slice_sizes[axis] for axis in unindexed_axes]
    source = merge_indexed_axes(graph, x, indexed_axes, unindexed_axes, unindexed_sizes)
    dropped_axes = *dims.collapsed_slice_dims, *dims.operand_batching_dims
    retained_axes = [axis for axis in range(x.ndim) if axis not in dropped_axes]
    offset_axes = sorted(retained_axes, key=lambda axis: axis not in window_axes)
    result = graph(
        "Gather", source, flat_index if sliced_axes else graph.add_expand(flat_index, shape)
    )
    result = graph.add_reshape(result, [*batch_shape, *(slice_sizes[axis] for axis in offset_axes)])
    if mode == GatherScatterMode.FILL_OR_DROP and bounds_checks:
        is_in_bounds = graph.add_reshape(
            reduce(partial(graph, "And"), bounds_checks), [*batch_shape, *[1] * len(offset_axes)]
        )
        result = graph.add_where(is_in_bounds, result, np.array(fill_value, out.dtype), out.dtype)
    output_axes = [axis for axis in range(len(out.shape)) if axis not in dims.offset_dims]
    output_axes += [dims.offset_dims[retained_axes.index(axis)] for axis in offset_axes]
    return graph.add_transpose(result, np.argsort(output_axes))


def translate_scatter(
    reduction: str,
    graph: Graph,
    out: Any,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    **_: Any,
) -> str:
    """Emit ScatterElements. Gathering the flat indices of `x` gives the update destinations."""
    dims = dimension_numbers
    dropped_axes = *dims.inserted_window_dims, *dims.operand_batching_dims
    window = iter(updates.shape[axis] for axis in dims.update_window_dims)
    size, index_dtype = math.prod(x.shape), np.dtype(np.int64)
    destinations = translate_gather(
        graph,
        replace(updates, dtype=index_dtype),
        Tensor(graph.add_reshape(add_index_range(graph, [size], 0), x.shape), x.shape, index_dtype),
        indices,
        dimension_numbers=GatherDimensionNumbers(*dims),
        slice_sizes=[1 if axis in dropped_axes else next(window) for axis in range(x.ndim)],
        mode=mode if mode == GatherScatterMode.CLIP else GatherScatterMode.FILL_OR_DROP,
        fill_value=-1,  # Updates that are out of bounds go to an extra last element.
    )
    target = graph(
        "Concat", graph.add_reshape(x, [size]), np.zeros(1, get_storage_dtype(x.dtype)), axis=0
    )
    flat = (
        graph.add_reshape(array, [math.prod(updates.shape)]) for array in (destinations, updates)
    )
    result = graph("ScatterElements", target, *flat, reduction=reduction)
    result = graph("Slice", result, graph.add_sizes([0]), graph.add_sizes([size]))
    return graph.add_reshape(result, x.shape)
