"""Plot the decision surface of a model over two numeric columns."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from jaxnb.backend.progress import show_progress
from jaxnb.inspection.effects import convert_to_column_type
from jaxnb.inspection.partial_dependence import compute_mean_scores, extract_columns
from jaxnb.model.outputs import check_no_offset
from jaxnb.model.params import ParamsLike, read_params
from jaxnb.plot.axes import (
    add_legend,
    choose_ticks,
    format_label,
    get_or_create_axes,
    list_class_colors,
    set_ticks,
    to_axis_coordinates,
)
from jaxnb.training.arguments import read_held_out_examples

MAX_SCATTER_POINTS = 2000
# With more than two columns, each grid point is scored once per averaged row, so the grid is
# coarser.
FINE_GRID_SIZE = 200
COARSE_GRID_SIZE = 50
MAX_AVERAGED_ROWS = 32


@show_progress
def decision_surface(
    params: ParamsLike,
    X: Any,
    y: Any,
    columns: Sequence[Hashable] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predicted class over two numeric columns, with a scatter plot of the rows of `X`.

    The posterior is averaged over the values of the other columns in representative rows of `X`. A
    paler color means a lower probability.

    Args:
        params: A fitted model.
        X: The rows to plot. They also determine the axis limits.
        y: One label per row.
        columns: The names or indices of the two columns; by default the first two numeric ones.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import jax, jaxnb, matplotlib.pyplot as plt
        >>> X, y = [[0, 7], [1, 7], [4, 7], [5, 7]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> ax = decision_surface(params, X, y)
        >>> len(ax.images), len(ax.collections)
        (1, 2)
        >>> plt.close(ax.figure)
    """
    params = read_params(params)
    schema = params.schema
    n_classes = len(schema.require_labels("decision_surface"))
    check_no_offset("decision_surface", schema, "Use plot.effect with a pair of columns.")
    numeric = [j for j in range(schema.n_columns) if j not in schema.categories_by_column]
    pair = numeric[:2] if columns is None else [schema.find_column(column) for column in columns]
    if len(pair) != 2 or len(set(pair) & set(numeric)) != 2:
        raise ValueError(f"columns is {columns!r}. Pass two of the model's numeric columns.")
    matrix, codes, *_ = read_held_out_examples(X, y, schema)
    points = extract_columns(matrix, pair)
    if (is_empty := np.isnan(points).all(0)).any():
        name = schema.get_name(pair[is_empty.argmax()])
        raise ValueError(f"Column {name!r} is missing in every row of X. Pass other columns.")
    low, high = np.nanmin(points, 0), np.nanmax(points, 0)
    margin = 0.05 * np.where(high > low, high - low, 1)
    grid_size = FINE_GRID_SIZE if schema.n_columns == 2 else COARSE_GRID_SIZE
    grids = np.linspace(low - margin, high + margin, grid_size).T
    posterior = compute_mean_scores(params, matrix, pair, list(grids), MAX_AVERAGED_ROWS)
    posterior = posterior.swapaxes(0, 1)

    def to_coordinates(axis_index: int, values: np.ndarray) -> np.ndarray:
        return to_axis_coordinates(convert_to_column_type(schema, pair[axis_index], values))

    colors = np.array(list(map(to_rgb, list_class_colors(n_classes))))
    confidence = (posterior.max(2, keepdims=True) - 1 / len(colors)) / (1 - 1 / len(colors))
    image = 1 - (0.1 + 0.35 * confidence) * (1 - colors[posterior.argmax(2)])
    extent: Any = [
        limit
        for axis_index, grid in enumerate(grids)
        for limit in to_coordinates(axis_index, grid[[0, -1]])
    ]
    ax = get_or_create_axes(ax)
    ax.imshow(image, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
    stride = -(-len(codes) // MAX_SCATTER_POINTS)
    is_plotted = (np.arange(len(codes)) % stride == 0) & ~np.isnan(points).any(1)
    handles = []
    for k, label in enumerate(params.classes):
        x_values, y_values = map(to_coordinates, (0, 1), points[is_plotted & (codes == k)].T)
        handles.append(
            ax.scatter(x_values, y_values, s=10, color=colors[k], label=format_label(label))
        )
    for column, grid, axis in zip(pair, grids, (ax.xaxis, ax.yaxis), strict=True):
        set_ticks(axis, *choose_ticks(convert_to_column_type(schema, column, grid)))
        axis.set_label_text(format_label(schema.get_name(column)))
    add_legend(ax, handles)
    return ax
