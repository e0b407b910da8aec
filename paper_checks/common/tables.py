"""Markdown tables, with columns aligned for terminal output."""

from collections.abc import Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)


def print_skipped(names: Sequence[str]) -> None:
    """List the skipped datasets, so that the results are not read as covering all of them."""
    if names:
        print(f"\nSkipped sets ({len(names)}): {', '.join(names)}")
