"""The command-line parser and the progress bar of the checks."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

Step = TypeVar("Step")

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_OUTPUT_DIRECTORY = Path("paper_checks/output")


def make_parser(description: str | None, *, data: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    help_text = (
        f"the directory for figures, downloads and caches (default: {DEFAULT_OUTPUT_DIRECTORY})"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=ROOT / DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIR",
        help=help_text,
    )
    if data:
        help_text = "a directory of <name>.csv.gz files (default: fetch the datasets from OpenML)"
        parser.add_argument("--data", type=Path, metavar="DIR", help=help_text)
    return parser


def show_progress(steps: Iterable[Step], title: str) -> Iterable[Step]:
    """Show a progress bar on standard error once the loop has run for two seconds."""
    return tqdm(steps, desc=title, delay=2, mininterval=1, leave=False)
