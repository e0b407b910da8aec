"""Bar charts of permutation importance and of the contributions to one prediction."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxnb.backend.progress import show_progress
from jaxnb.evaluate.reasons import (
    MAX_VALUE_LENGTH,
    Explanation,
    format_top_contributions,
    summarize_attribution,
)
from jaxnb.inspection.explanations import get_column_names
from jaxnb.model.params import ParamsLike, read_params
from jaxnb.plot.axes import (
    MAX_BARS,
    NEGATIVE_COLOR,
    NEUTRAL_COLOR,
    NUMERIC_OUTPUT_NAMES,
    POSITIVE_COLOR,
    TICK_STEPS,
    escape_mathtext,
    format_label,
    get_or_create_axes,
    set_ticks,
)


@show_progress
def importance(
    params: ParamsLike, values: Any, *, names: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the largest permutation importances that `jaxnb.importance` returned for `params`.

    Args:
        params: The fitted model, which provides the column names.
        values: One importance per column.
        names: Column names for a model that has none, such as a vectorizer's vocabulary.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import jax, jaxnb, matplotlib.pyplot as plt
        >>> X, y = [[0, 7], [1, 7], [4, 7], [5, 7]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> ax = importance(params, [0.25, 0.5])
        >>> print(*(bar.get_width() for bar in ax.patches))
        0.5 0.25
        >>> plt.close(ax.figure)
    """
    params = read_params(params)
    names, values = get_column_names(params.schema.input_schema, names), np.asarray(values)
    if values.shape != (len(names),):
        raise ValueError(
            f"values has shape {values.shape}, but the model has {len(names):,} columns. Pass the "
            "result of jaxnb.importance."
        )
    top_columns = np.argsort(-values)[:MAX_BARS]
    labels = [format_label(names[j]) for j in top_columns]
    ax = draw_bars(get_or_create_axes(ax), labels, values[top_columns], NEUTRAL_COLOR)
    measure = "mean deviance" if params.schema.is_numeric_target else "Brier score"
    ax.set_xlabel(f"rise in {measure} when shuffled")
    return ax


@show_progress
def explanation(
    why: Explanation, row: int = 0, *, label: Hashable = None, ax: Axes | None = None
) -> Axes:
    """Plot the contributions to one row's probability of a class, with the row's input values.

    Red bars raise the probability, or the prediction of a numeric target, and blue bars lower it.

    Args:
        why: The result of `jaxnb.explain`.
        row: The index of the row in `why`.
        label: The class to explain. By default the second class of a binary model, and otherwise
            the predicted class of the row.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import jax, jaxnb, matplotlib.pyplot as plt
        >>> X, y = [[0, 7], [1, 7], [4, 7], [5, 7]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> ax = explanation(jaxnb.explain(params, [[2.4, 7]]))
        >>> ax.get_title()
        'P(1) from 0.500 to 0.168'
        >>> plt.close(ax.figure)
    """
    n_rows = len(why.baseline)
    if not isinstance(row, int | np.integer) or not -n_rows <= row < n_rows:
        raise ValueError(f"row is {row!r}. Pass a row index from 0 to {n_rows - 1}.")
    summary = summarize_attribution(why, row, label)
    entries = format_top_contributions(why, row, summary, MAX_BARS)
    labels = [escape_mathtext(name) for name, _ in entries]
    colors = [POSITIVE_COLOR if value >= 0 else NEGATIVE_COLOR for _, value in entries]
    ax = draw_bars(get_or_create_axes(ax), labels, [value for _, value in entries], colors)
    class_name = format_label(summary.label, MAX_VALUE_LENGTH)
    quantity = f"P({class_name})" if why.scale == "probability" else f"log odds of {class_name}"
    ax.set_xlabel(f"change in {NUMERIC_OUTPUT_NAMES.get(why.scale, quantity)}")
    ax.set_title(escape_mathtext(summary.title), fontsize="medium")
    return ax


def draw_bars(ax: Axes, labels: Sequence[str], values: Any, colors: Any) -> Axes:
    ax.barh(range(len(labels)), values, color=colors)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_ylim(len(labels) - 0.3, -0.7)
    set_ticks(ax.yaxis, range(len(labels)), labels)
    # Limit the tick count, because the bar labels reduce the width of the axes.
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=TICK_STEPS))
    return ax
