"""Plot the class-conditional distributions of one column."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxnb.backend.progress import show_progress
from jaxnb.inspection.densities import compute_class_densities
from jaxnb.inspection.effects import convert_to_column_type
from jaxnb.inspection.partial_dependence import extract_columns
from jaxnb.model.params import Params, ParamsLike, read_params
from jaxnb.plot.axes import (
    MAX_BARS,
    add_legend,
    choose_ticks,
    format_label,
    format_level_labels,
    get_or_create_axes,
    list_class_colors,
    set_ticks,
)
from jaxnb.tables.profile import find_range_columns
from jaxnb.training.arguments import read_query


@show_progress
def densities(
    params: ParamsLike, column: Hashable, X: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the distribution of a column in each class, as estimated by the naive Bayes members.

    Args:
        params: A model of naive Bayes members.
        column: The column name or index.
        X: Rows whose value range limits the curves; by default the training range is used.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import jax, jaxnb, matplotlib.pyplot as plt
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> ax = densities(params, 0)
        >>> print(len(ax.lines), *ax.get_xlim())
        2 0.0 5.0
        >>> plt.close(ax.figure)
    """
    params = read_params(params)
    colors = list_class_colors(len(params.schema.require_labels("densities")))
    index, class_names = params.schema.find_column(column), list(map(format_label, params.classes))
    points, density = compute_class_densities(params, column, find_value_range(params, index, X))
    ax = get_or_create_axes(ax)
    handles: list[Any] = []
    if isinstance(points, np.ndarray):
        x = convert_to_column_type(params.schema, index, points)
        for name, curve, color in zip(class_names, density, colors, strict=True):
            handles += ax.plot(x, curve, color=color, label=name)
        ax.set(ylabel="density", xlim=x[[0, -1]], ylim=(0, None))
        set_ticks(ax.xaxis, *choose_ticks(x))
    else:
        top_levels = np.sort(np.argsort(-density.max(0))[:MAX_BARS])
        width = 0.8 / len(class_names)
        for k, name in enumerate(class_names):
            x = np.arange(len(top_levels)) + (k + 0.5) * width - 0.4
            handles.append(ax.bar(x, density[k, top_levels], width, color=colors[k], label=name))
        set_ticks(
            ax.xaxis, range(len(top_levels)), format_level_labels(points[i] for i in top_levels)
        )
        ax.set_ylabel("probability")
    ax.set_xlabel(format_label(params.schema.get_name(index)))
    add_legend(ax, handles)
    return ax


def find_value_range(params: Params, column: int, X: Any) -> tuple[float, float]:
    """The minimum and maximum of `column` in `X`, or else in training; infinite if unknown."""
    if X is not None:
        values = extract_columns(read_query(params, X), [column])
    elif params.profile is None:
        values = np.zeros(0)
    else:
        is_column = find_range_columns(params.schema) == column
        values = np.asarray(params.profile.bounds, float)[:, is_column]
    values = values[np.isfinite(values)]
    return (values.min(), values.max()) if values.size else (-np.inf, np.inf)
