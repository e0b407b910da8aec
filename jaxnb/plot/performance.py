"""Plots of model performance: the reliability diagram and the out-of-bag error curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from jaxnb.backend.progress import show_progress
from jaxnb.core.settings import read_integer
from jaxnb.evaluate.out_of_bag import Curve
from jaxnb.plot.axes import add_legend, format_label, get_or_create_axes
from jaxnb.tables.labels import Labels, encode_known_labels, encode_labels


@show_progress
def reliability(
    posterior: Any,
    y: Any,
    *,
    classes: Any = None,
    n_bins: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a reliability diagram: observed frequency against predicted probability, by quantile.

    It shows the second class of a binary model, and otherwise the predicted class. The columns of
    `posterior` are `classes`, by default the sorted labels of `y`. Rows with NaN are excluded.

    Args:
        posterior: [rows, classes], for held-out rows.
        y: One label per row.
        classes: The labels of the posterior's columns.
        n_bins: The maximum number of bins. Equal probabilities are in the same bin.
        label: The curve's name in the legend.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> ax = reliability([[0.9, 0.1], [0.2, 0.8]], ["no", "yes"], n_bins=2)
        >>> ax.get_xlabel()
        'P(yes)'
        >>> plt.close(ax.figure)
    """
    ax, posterior = get_or_create_axes(ax), np.asarray(posterior, float)
    if posterior.ndim != 2:
        raise ValueError(f"posterior has shape {posterior.shape}. Pass a [rows, classes] array.")
    if classes is None:
        labels, codes = encode_labels(y, len(posterior), None, None)
    else:
        labels = Labels(tuple(classes), "O")
        codes = encode_known_labels(y, len(posterior), labels)
    if len(labels) != posterior.shape[1]:
        raise ValueError(
            f"posterior has {posterior.shape[1]} columns for {len(labels)} labels. "
            "Pass classes=params.classes."
        )
    is_scored = ~np.isnan(posterior[:, 0])
    if not is_scored.any():
        raise ValueError(
            "posterior is NaN in every row. Pass the posterior from jaxnb.cross_validate instead."
        )
    posterior, codes = posterior[is_scored], codes[is_scored]
    plotted_class = np.ones(len(codes), int) if len(labels) == 2 else posterior.argmax(1)
    probability = posterior[np.arange(len(codes)), plotted_class]
    edges = np.quantile(probability, np.linspace(0, 1, read_integer("n_bins", n_bins, 1) + 1))
    _, bins = np.unique(np.searchsorted(edges[1:-1], probability), return_inverse=True)
    mean_probability, observed_fraction = (
        np.bincount(bins, values) / np.bincount(bins)
        for values in (probability, plotted_class == codes)
    )

    ax.axline((0, 0), slope=1, color="0.7", linewidth=1, zorder=0)
    ax.plot(
        mean_probability,
        observed_fraction,
        marker="o",
        label=label and format_label(label),
        gid=label and "labelled",
    )
    class_name = format_label(labels.values[1]) if len(labels) == 2 else "predicted class"
    ax.set(
        xlabel=f"P({class_name})",
        ylabel="observed frequency",
        xlim=(-0.02, 1.02),
        ylim=(-0.02, 1.02),
    )
    if label:
        add_legend(ax, [line for line in ax.lines if line.get_gid() == "labelled"])
    return ax


def oob_error(curve: Curve, *, ax: Axes | None = None) -> Axes:
    """Plot the out-of-bag error against the number of members.

    Args:
        curve: The result of `jaxnb.oob_curve`.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> import jax, jaxnb, matplotlib.pyplot as plt
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), 100, 4, overlap="none")
        >>> ax = oob_error(jaxnb.oob_curve(jax.random.key(1), X, y))
        >>> ax.get_ylabel()
        'out-of-bag error'
        >>> plt.close(ax.figure)
    """
    ax = get_or_create_axes(ax)
    ax.semilogx(curve.n_members, 1 - curve.accuracy, marker="o")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set(xlabel="members", ylabel="out-of-bag error")
    return ax
