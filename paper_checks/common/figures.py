"""Figures that are saved to files, without a display."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from common.estimates import Estimate

PUBLISHED_STYLE: dict[str, Any] = {"color": "black", "marker": "x", "linestyle": "", "zorder": 3}


@contextmanager
def open_figure(
    output_directory: Path,
    name: str,
    n_panels: int = 1,
    panel_size: tuple[float, float] = (4.2, 3.4),
) -> Iterator[list[Axes]]:
    """Yield `n_panels` axes of `panel_size` inches each, and save them as `name`.png on exit."""
    n_columns = min(n_panels, 4)
    n_rows = -(-n_panels // n_columns)
    figure = Figure(
        figsize=(panel_size[0] * n_columns, panel_size[1] * n_rows), layout="constrained"
    )
    axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]
    yield axes
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize="small")
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{name}.png"
    figure.savefig(path, dpi=90)
    print(f"\nFigure: {path}")


def plot_estimates(ax: Axes, x: Any, estimates: Sequence[Estimate], **style: Any) -> None:
    """Plot `estimates` with error bars of one standard error."""
    values, errors, _ = zip(*estimates, strict=True)
    ax.errorbar(x, values, errors, **{"fmt": "o", "markersize": 4, "capsize": 2, **style})
