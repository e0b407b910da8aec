"""Plot the effect of one column as curves, and that of two columns as a heat map."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import CenteredNorm

from jaxnb.backend.progress import show_progress
from jaxnb.evaluate.decomposition import NUMERIC_SCALES
from jaxnb.evaluate.reasons import MAX_VALUE_LENGTH, find_class, truncate_text
from jaxnb.evaluate.row_values import format_value
from jaxnb.inspection.effects import (
    Effect,
    EffectAxis,
    convert_to_column_type,
    resolve_effect_columns,
)
from jaxnb.inspection.model_structure import is_additive
from jaxnb.inspection.partial_dependence import compute_partial_dependence
from jaxnb.inspection.scorecard import get_additive_effect
from jaxnb.model.params import Params, ParamsLike, read_params
from jaxnb.plot.axes import (
    DIVERGING_COLORS,
    MAX_BARS,
    NEUTRAL_COLOR,
    NUMERIC_OUTPUT_NAMES,
    add_legend,
    choose_ticks,
    format_label,
    format_level_labels,
    format_tick_labels,
    get_or_create_axes,
    set_ticks,
    to_axis_coordinates,
    to_dates,
)
from jaxnb.plot.value_range import (
    ValueScale,
    choose_nonlinear_ticks,
    choose_scale,
    find_displayed_bins,
    truncate_outer_bins,
)
from jaxnb.tables.profile import FLOAT32_MAX
from jaxnb.tables.values import are_times

ERROR_BAR_Z_SCORE = 2  # The half-width of an error band or bar, in standard errors.
HISTOGRAM_HEIGHT = 0.12  # The histogram height, as a fraction of the axes height.
MISSING_ENTRY_GAP = 0.18  # The gap before the missing-value entry, relative to the value range.
MAX_MARKERS = 12
MAX_TICKS = 8
MAX_UNTRUNCATED_LEVELS = 25  # The hours of a day, and the missing value.
MAX_DOT_DIAMETER = 8  # The unit is typographic points.


class CurveLayout(NamedTuple):
    """The entries of an effect that form a curve, and those that are drawn as single points."""

    scale: ValueScale
    curve_entries: slice
    x: np.ndarray  # The curve's points or bin edges, in data coordinates.
    discrete_entries: slice  # Levels, special values and missing values.
    discrete_positions: np.ndarray  # These and `spacing` are transformed by `scale`.
    spacing: float
    ticks: np.ndarray  # The curve's ticks.
    labels: list[str]  # The labels of `ticks`, or of the levels.


@show_progress
def effect(
    params: ParamsLike,
    column: Any,
    X: Any = None,
    *,
    label: Hashable = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot how the model's output depends on one column, or on a pair of columns.

    With `X`, this is partial dependence: the mean posterior of the rows of `X` with the column set
    to each grid value. Without `X`, it is the term of an additive model, in log odds, with two
    standard errors. Gray bars, or dots for a pair, show the distribution of the rows. For a
    numeric target or an offset, both are on the scale of the link, without the offset.

    A numeric axis omits the outermost rows, and is nonlinear if the column is very skewed.

    Args:
        params: A fitted model.
        column: A column name or index, a pair of them, or a scorecard `term` such as "a × b".
        X: The rows to average over, such as the training rows.
        label: The class to plot. By default the second class of a binary model. With more classes,
            curves show all of them, and a heat map shows the one with the largest range.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import jax, jaxnb, matplotlib.pyplot as plt
        >>> X, y = [[0, 7], [1, 7], [4, 7], [5, 7]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> ax = effect(params, 0, X)
        >>> print(ax.get_ylabel(), ax.lines[0].get_ydata().round(2))
        mean P(1) [0. 0. 1. 1.]
        >>> plt.close(ax.figure)
    """
    params = read_params(params)
    columns = resolve_effect_columns(params.schema, column)
    if X is None and is_additive(params.model):
        deciles = get_training_deciles(params, columns[0])
        return draw_effect(get_additive_effect(params, columns), label, ax, deciles)
    if X is None:
        raise ValueError(
            "effect requires X for a non-additive model. Pass X, such as the training rows."
        )
    return draw_effect(compute_partial_dependence(params, columns, X), label, ax)


def get_training_deciles(params: Params, column: int) -> np.ndarray:
    """The deciles of a numeric `column`, which locate the rows in a wide bin; empty if unknown."""
    edges = np.zeros(0)
    if params.distributions is not None:
        edges = np.asarray(params.distributions.columns.edges, float)[column]
    return convert_to_column_type(params.schema, column, edges[edges < FLOAT32_MAX])


def draw_effect(
    result: Effect, label: Hashable = None, ax: Axes | None = None, deciles: Any = ()
) -> Axes:
    if label is not None:
        class_indices = [find_class(result.classes, label)]
    else:
        class_indices = [1] if len(result.classes) == 2 else list(range(len(result.classes)))
    ax, result = get_or_create_axes(ax), keep_most_frequent_levels(result)
    if len(result.positions) == 1:
        draw_curves(ax, result, class_indices, deciles)
    else:
        draw_heat_map(ax, result, max(class_indices, key=lambda k: np.ptp(result.values[..., k])))
    return ax


def is_term(result: Effect) -> bool:
    """Whether `result` is a term of an additive model, as opposed to partial dependence."""
    return result.errors is not None


def keep_most_frequent_levels(result: Effect) -> Effect:
    """Keep the `MAX_BARS` most frequent levels of each long axis, in their original order."""
    axes = list(result.positions)
    for axis, effect_axis in enumerate(axes):
        if effect_axis.kind != "levels" or effect_axis.n_present <= MAX_UNTRUNCATED_LEVELS:
            continue
        counts = np.moveaxis(result.counts, axis, 0)
        counts = counts.reshape(len(counts), -1).sum(1)
        retained = np.sort(np.argsort(-counts[: effect_axis.n_present], stable=True)[:MAX_BARS])
        name = f"{truncate_text(effect_axis.name, MAX_VALUE_LENGTH)} (commonest levels)"
        levels = tuple(effect_axis.at[i] for i in retained)
        axes[axis] = effect_axis._replace(name=name, at=levels)
        retained = np.r_[retained, effect_axis.n_present : len(counts)].astype(int)
        result = result._replace(
            values=result.values.take(retained, axis),
            counts=result.counts.take(retained, axis),
            errors=None if result.errors is None else result.errors.take(retained, axis),
        )
    return result._replace(positions=tuple(axes))


def draw_curves(ax: Axes, result: Effect, class_indices: list[int], deciles: np.ndarray) -> None:
    (effect_axis,) = result.positions
    if effect_axis.kind == "levels" or not effect_axis.n_present:
        layout = build_level_layout(effect_axis)
    else:
        layout = build_numeric_layout(effect_axis, result.counts, deciles)
    if layout.scale.width:
        ax.set_xscale("function", functions=(layout.scale.transform, layout.scale.invert))
    x, curve, discrete = layout.x, layout.curve_entries, layout.discrete_entries
    handles = []
    for curve_index, k in enumerate(class_indices):
        style: dict[str, Any] = {"color": f"C{k}", "label": format_label(result.classes[k])}
        if len(class_indices) == 1:
            style["color"] = NEUTRAL_COLOR
        values = result.values[:, k]
        half_width = None if result.errors is None else ERROR_BAR_Z_SCORE * result.errors[:, k]
        if len(x):
            draw_curve(
                ax, x, values[curve], None if half_width is None else half_width[curve], style
            )
        if len(layout.discrete_positions):
            shift = 0.4 * layout.spacing * ((curve_index + 0.5) / len(class_indices) - 0.5)
            error_bars = None if half_width is None else half_width[discrete]
            points = layout.scale.invert(layout.discrete_positions + shift), values[discrete]
            ax.errorbar(*points, error_bars, fmt="o", color=style["color"])
            ax.lines[-1].set_label(style["label"])
        handles.append(ax.lines[-1])
    if is_term(result):
        ax.axhline(0, color="0.6", linewidth=0.8, zorder=1)
    draw_histogram(ax, result.counts, layout)
    if len(layout.discrete_positions):
        right = layout.scale.invert(layout.discrete_positions[-1] + layout.spacing / 2)
        ax.set_xlim(None if len(x) else -0.5, right)
    ticks = np.r_[layout.ticks, layout.scale.invert(layout.discrete_positions)]
    set_ticks(ax.xaxis, ticks, layout.labels + format_level_labels(effect_axis.extra_labels))
    ax.set_xlabel(format_column_label(effect_axis, layout))
    ax.set_ylabel(format_output_label(result, class_indices))
    if len(class_indices) > 1:
        add_legend(ax, handles)


def build_level_layout(effect_axis: EffectAxis) -> CurveLayout:
    positions = np.arange(effect_axis.n_present + len(effect_axis.extra_labels), dtype=float)
    labels, empty = format_level_labels(effect_axis.at[: effect_axis.n_present]), np.zeros(0)
    return CurveLayout(ValueScale(), slice(0), empty, slice(None), positions, 1, empty, labels)


def build_numeric_layout(
    effect_axis: EffectAxis, counts: np.ndarray, deciles: np.ndarray
) -> CurveLayout:
    x, entries = to_axis_coordinates(effect_axis.at), slice(0, effect_axis.n_present)
    reference_values, is_date = x, are_times(np.asarray(effect_axis.at))
    if effect_axis.kind == "edges":
        entries = find_displayed_bins(counts[entries])
        x, deciles = x[entries.start : entries.stop + 1], to_axis_coordinates(deciles)
        reference_values = np.union1d(x[1:-1], deciles[(x[0] < deciles) & (deciles < x[-1])])
    scale = ValueScale() if is_date else choose_scale(reference_values)
    if effect_axis.kind == "edges":
        x = truncate_outer_bins(x, reference_values, scale)
    if scale.width:
        ticks, labels = choose_nonlinear_ticks(x, scale)
    else:
        ticks, labels = choose_ticks(to_dates(x) if is_date else x)
    positions = scale.transform(x)
    spacing = MISSING_ENTRY_GAP * (np.ptp(positions) or 1)
    discrete_positions = positions[-1] + spacing * (1 + np.arange(len(effect_axis.extra_labels)))
    discrete = slice(effect_axis.n_present, None)
    return CurveLayout(scale, entries, x, discrete, discrete_positions, spacing, ticks, labels)


def draw_curve(
    ax: Axes,
    x: np.ndarray,
    values: np.ndarray,
    half_width: np.ndarray | None,
    style: dict[str, Any],
) -> None:
    """Draw a step function if `x` contains the bin edges of `values`, and otherwise a line."""
    marker = "o" if len(x) == len(values) <= MAX_MARKERS else None
    if len(x) > len(values):
        x, values = x.repeat(2)[1:-1], values.repeat(2)
        half_width = None if half_width is None else half_width.repeat(2)
    ax.plot(x, values, marker=marker, **style)
    if half_width is not None:
        band = values - half_width, values + half_width
        ax.fill_between(x, *band, color=style["color"], alpha=0.2, linewidth=0)


def draw_histogram(ax: Axes, counts: np.ndarray, layout: CurveLayout) -> None:
    """Draw a histogram below the curves. The area of a bar is proportional to its row count."""
    positions, curve_counts = layout.scale.transform(layout.x), counts[layout.curve_entries]
    width, n_discrete = 0.4 * layout.spacing, len(layout.discrete_positions)
    if len(positions) == len(curve_counts) > MAX_MARKERS:
        positions = np.r_[positions[0], (positions[:-1] + positions[1:]) / 2, positions[-1]]
    if has_edges := len(positions) > len(curve_counts):
        centers, widths = (positions[:-1] + positions[1:]) / 2, np.diff(positions)
    else:
        centers, widths = positions, np.full(len(positions), np.diff(positions).min(initial=width))
    centers = np.r_[centers, layout.discrete_positions]
    widths = np.r_[widths, np.full(n_discrete, width)]
    height = np.r_[curve_counts, counts[layout.discrete_entries]] / widths.clip(1e-3 * width)
    # A frequent value has a very narrow, tall bar that would dominate the scale, so it is clipped.
    sets_scale = (widths >= 0.05 * width) | (not has_edges)
    max_height = height.max(where=sets_scale, initial=0) or height.max() or 1
    left, right = (layout.scale.invert(centers + sign * widths / 2) for sign in (-1, 1))
    low, high = ax.get_ylim()
    ax.bar(
        left,
        0.9 * HISTOGRAM_HEIGHT * np.minimum(height / max_height, 1),
        right - left,
        align="edge",
        color="0.8",
        transform=ax.get_xaxis_transform(),
    )
    ticks = [tick for tick in ax.get_yticks() if low <= tick <= high]
    bottom = low - (high - low) * HISTOGRAM_HEIGHT / (1 - HISTOGRAM_HEIGHT)
    ax.set(yticks=ticks, ylim=(bottom, high))


def draw_heat_map(ax: Axes, result: Effect, class_index: int) -> None:
    """Draw a heat map with cells of equal size, so that narrow bins remain visible.

    Red is above 0 for a term, and above the mean for partial dependence. The area of a dot is
    proportional to the row count. A dot is hollow where the value is within `ERROR_BAR_Z_SCORE`
    standard errors of 0.
    """
    counts, values, errors = result.counts, result.values, result.errors
    plotted = values[..., class_index]
    center = 0 if is_term(result) else np.average(plotted, weights=counts if counts.any() else None)
    image = ax.imshow(
        plotted.T, DIVERGING_COLORS, CenteredNorm(center), origin="lower", aspect="auto"
    )
    ax.figure.colorbar(image, ax=ax, label=format_output_label(result, [class_index]))
    x, y = np.nonzero(counts)
    # `cell_size` is in typographic points, at 72 per inch.
    cell_size = 72 * np.divide(ax.bbox.size, counts.shape).min() / ax.figure.dpi
    area = min(cell_size / 2, MAX_DOT_DIAMETER) ** 2 * counts[x, y] / counts.max()
    half_width = 0 * values if errors is None else ERROR_BAR_Z_SCORE * errors
    is_significant = (np.abs(values) >= half_width)[x, y, class_index]
    face_colors = np.where(is_significant, "0.15", "white")
    edge_colors = np.where(is_significant, "white", "0.4").tolist()
    ax.scatter(x, y, area, facecolors=face_colors, edgecolors=edge_colors, linewidths=0.4)
    for effect_axis, axis in zip(result.positions, (ax.xaxis, ax.yaxis), strict=True):
        label_heat_map_axis(axis, effect_axis)


def label_heat_map_axis(axis: Axis, effect_axis: EffectAxis) -> None:
    if effect_axis.kind == "levels":
        positions = np.arange(len(effect_axis.at), dtype=float)
        labels = format_level_labels(effect_axis.at)
    else:
        step = -(-len(effect_axis.at) // MAX_TICKS) or 1
        positions = np.arange(0, len(effect_axis.at), step) - 0.5 * (effect_axis.kind == "edges")
        if effect_axis.extra_labels:  # Drop ticks that would overlap the first extra label.
            positions = positions[: max(np.sum(positions <= effect_axis.n_present - step), 1)]
        labels = format_tick_labels(np.asarray(effect_axis.at)[::step][: len(positions)])
    if extra_labels := format_level_labels(effect_axis.extra_labels):
        positions = np.r_[positions, effect_axis.n_present + np.arange(len(extra_labels))]
        labels = labels + extra_labels
        draw_separator = axis.axes.axvline if axis is axis.axes.xaxis else axis.axes.axhline
        draw_separator(effect_axis.n_present - 0.5, color="white", linewidth=3)
    set_ticks(axis, positions, labels)
    axis.set_label_text(format_label(effect_axis.name))


def format_column_label(effect_axis: EffectAxis, layout: CurveLayout) -> str:
    """The column name, with notes on a nonlinear scale and on a range that is mostly omitted."""
    notes = ["nonlinear scale"] if layout.scale.width else []
    bounds = np.asarray(effect_axis.at)[[0, -1]] if len(layout.x) else np.zeros(0)
    displayed = layout.x[[0, -1]] if len(layout.x) else bounds
    is_far = np.abs(to_axis_coordinates(bounds) - displayed) > np.diff(displayed)
    values = (bounds.astype("datetime64[D]") if are_times(bounds) else bounds).tolist()
    notes += [f"{('down', 'up')[i]} to {format_value(values[i])}" for i in np.flatnonzero(is_far)]
    return format_label(effect_axis.name) + (f" ({', '.join(notes)})" if notes else "")


def format_output_label(result: Effect, class_indices: list[int]) -> str:
    if result.scale in NUMERIC_SCALES:
        quantity = NUMERIC_OUTPUT_NAMES[result.scale]
        return f"change in {quantity}" if is_term(result) else f"mean {quantity}"
    class_name = "class"
    if len(class_indices) == 1:
        class_name = format_label(result.classes[class_indices[0]], MAX_VALUE_LENGTH)
    if result.scale == "probability":
        return f"mean P({class_name})"
    return f"log odds of {class_name}"
