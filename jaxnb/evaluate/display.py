"""Render result tables as plain text for terminals and as HTML for notebooks."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxnb.model.markup import render_html

MAX_DISPLAYED_ROWS, ROWS_AT_EACH_END = 20, 5
MAX_TEXT_LENGTH = 40


class TextTable(NamedTuple):
    """A table of unescaped strings, which may come from user data."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    n_text_columns: int = 0  # The number of leading columns that are aligned left.
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        template = "  ".join(
            f"{{:{'<' if index < self.n_text_columns else '>'}{width or ''}}}"
            for index, width in enumerate(widths)
        )
        aligned = (template.format(*line).rstrip() for line in lines)
        return "\n".join([self.title, *aligned, *self.notes])

    def to_html(self) -> str:
        return render_html(title=self.title, header=self.header, rows=self.rows, notes=self.notes)


def format_row(name: object, numbers: Iterable[float]) -> list[str]:
    return [str(name), *(f"{number:.4f}" for number in numbers)]


def truncate_rows(n_rows: int, build_row: Callable[[int], list[str]]) -> list[list[str]]:
    """Build all rows, or only the head and the tail if `n_rows` exceeds `MAX_DISPLAYED_ROWS`."""
    if n_rows <= MAX_DISPLAYED_ROWS:
        return list(map(build_row, range(n_rows)))
    head, tail = range(ROWS_AT_EACH_END), range(n_rows - ROWS_AT_EACH_END, n_rows)
    return [*map(build_row, head), ["..."] * len(build_row(0)), *map(build_row, tail)]


def truncate_end(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 1]}…"
