"""Matplotlib helpers for axes, ticks and legends with escaped, non-overlapping labels."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from jaxnb.evaluate.reasons import MAX_VALUE_LENGTH, truncate_text
from jaxnb.tables.values import are_times

MAX_LABEL_LENGTH = 40
MAX_BARS = 15
# A constrained layout sets the final axis length at draw time, and may use the remainder for
# labels.
USABLE_AXIS_FRACTION = 0.8
LINE_HEIGHT = 1.25  # The height of a text line, as a multiple of the font size.
MIN_LABEL_GAP = 0.08  # The minimum distance between two labels, in inches.
TICK_STEPS = (1, 2, 5, 10)
DATE_UNITS = ("Y", "M", "D", "m", "s", "ms")
# As in SHAP's plots, red raises the output and blue lowers it.
POSITIVE_COLOR, NEGATIVE_COLOR, DIVERGING_COLORS = "tab:red", "tab:blue", "RdBu_r"
NEUTRAL_COLOR = "0.3"
NUMERIC_OUTPUT_NAMES = {"target units": "prediction", "log mean": "log prediction"}


def get_or_create_axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def list_class_colors(n_classes: int) -> list[str]:
    """Blue and red for two classes, so that red is the second; otherwise the default cycle."""
    return (
        [NEGATIVE_COLOR, POSITIVE_COLOR] if n_classes == 2 else [f"C{k}" for k in range(n_classes)]
    )


def format_label(value: Any, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Truncate user-supplied text, and escape it so that it is not parsed as mathtext."""
    return escape_mathtext(truncate_text(value, max_length))


def escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def add_legend(ax: Axes, handles: Sequence[Any]) -> None:
    """Add a legend with the label of each of the `handles`.

    The labels are set afterwards, because Matplotlib omits a label that starts with an underscore.
    """
    texts = ax.legend(handles, [""] * len(handles), ncols=-(-len(handles) // 12)).get_texts()
    for entry, handle in zip(texts, handles, strict=True):
        entry.set_text(handle.get_label())


def set_ticks(axis: Axis, positions: Any, labels: Sequence[str]) -> None:
    """Set the ticks of `axis`. Labels that would overlap are rotated, then reduced in size.

    The axis limits must already be set.
    """
    axis.set_ticks(positions, labels)
    if len(labels) < 2:
        return
    ax, is_horizontal = axis.axes, axis is axis.axes.xaxis
    length = USABLE_AXIS_FRACTION * (ax.bbox.width if is_horizontal else ax.bbox.height)
    transform = axis.get_transform().transform
    gaps = np.diff(transform(np.asarray(positions, float)))
    gaps *= length / np.ptp(transform(axis.get_view_interval()))
    texts = axis.get_ticklabels()
    if is_horizontal:
        widths = np.array([label.get_window_extent().width for label in texts])
        if (gaps >= (widths[1:] + widths[:-1]) / 2 + MIN_LABEL_GAP * ax.figure.dpi).all():
            return
        plt.setp(texts, rotation=45, ha="right", rotation_mode="anchor")
        gaps *= np.sin(np.pi / 4)
    max_font_size = 72 * gaps.min() / ax.figure.dpi / LINE_HEIGHT
    plt.setp(texts, fontsize=min(float(texts[0].get_fontsize()), max_font_size))


def format_level_labels(levels: Any) -> list[str]:
    return [format_label(level, MAX_VALUE_LENGTH) for level in levels]


def to_axis_coordinates(values: Any) -> np.ndarray:
    """Convert numbers or dates to float data coordinates."""
    values = np.asarray(values)
    return dates.date2num(values) if are_times(values) else values.astype(float)


def choose_ticks(values: Any) -> tuple[np.ndarray, list[str]]:
    """Return round tick positions within the range of the numbers or dates, and their labels."""
    coordinates, is_date = to_axis_coordinates(values), are_times(np.asarray(values))
    ticks = np.unique(coordinates)
    if len(ticks) > 2:
        low, high = ticks[[0, -1]]
        if is_date:
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)
            ticks = np.asarray(locator.tick_values(*dates.num2date([low, high])))
        else:
            is_integer = bool((ticks == ticks.round()).all())
            numeric_locator = MaxNLocator(7, steps=TICK_STEPS, integer=is_integer)
            ticks = np.asarray(numeric_locator.tick_values(low, high))
        ticks = ticks[(low <= ticks) & (ticks <= high)]
    if not is_date:
        return ticks, format_tick_labels(ticks)
    return ticks, format_tick_labels(to_dates(ticks))


def to_dates(coordinates: np.ndarray) -> np.ndarray:
    """Invert `to_axis_coordinates` for dates."""
    timestamps = dates.num2date(coordinates, "UTC")
    return np.array([timestamp.replace(tzinfo=None) for timestamp in timestamps], "datetime64[ms]")


def format_tick_labels(ticks: np.ndarray) -> list[str]:
    """Format numbers or dates with the lowest precision that keeps them distinct."""
    if are_times(ticks):
        exact_units = (
            unit for unit in DATE_UNITS[:2] if (ticks.astype(f"M8[{unit}]") == ticks).all()
        )
        distinct_units = (
            unit for unit in DATE_UNITS[2:] if len(set(ticks.astype(f"M8[{unit}]"))) == len(ticks)
        )
        unit = next(exact_units, None) or next(distinct_units, "us")
        return [str(timestamp).replace("T", " ") for timestamp in ticks.astype(f"M8[{unit}]")]
    values = np.asarray(ticks, float)
    step = np.diff(values).min() if len(values) > 1 else np.abs(values).sum() or 1
    decimals = 1 - int(np.floor(np.log10(step or 1)))
    # No thousands separator below 1e4, since the values may be years.
    format_spec = ",.12g" if (np.abs(values) >= 1e4).any() else ".12g"
    # Adding 0 turns -0 into 0.
    return [format(round(value, max(decimals, 0)) + 0, format_spec) for value in values.tolist()]
