"""Time every public function against its fastest peer. Linux only.

"Ratio" is the peer's time divided by jaxnb's warm time. "Products" is the time of naive Bayes's two
matrix products alone, divided by jaxnb's warm time.
"""

import argparse
import re
import warnings
from statistics import geometric_mean

from cases import GROUPS, Case
from timing import (
    format_milliseconds,
    measure_peak_memory,
    print_header,
    print_row,
    time_jaxnb,
    time_peer,
    time_products,
)


def time_case(case: Case) -> float | None:
    """Print the table row of `case`. Return its speedup over the peer, if it has one."""
    timing, peak_bytes = measure_peak_memory(lambda: time_jaxnb(case.jaxnb_job, budget_seconds=0.6))
    row = [case.name, *map(format_milliseconds, timing), f"{peak_bytes / 1e6:,.0f} MB", "", "", ""]
    if case.matmul_shape:
        row[6] = f"{time_products(*case.matmul_shape) / timing.warm:.0%}"
    ratio = None
    if case.peer:
        peer_seconds = case.peer_scale * time_peer(case.peer)
        ratio = peer_seconds / timing.warm
        row[4] = "≈ " * (case.peer_scale != 1) + format_milliseconds(peer_seconds)
        row[5] = f"{ratio:.3g}×"
    print_row(row)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument(
        "--only", default="", help="a regular expression that selects cases by name"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    warnings.simplefilter("ignore")
    for group in arguments.groups or GROUPS:
        print(f"\n{group}: ", end="")
        print_header("Case", "First call", "Warm", "Memory", "Peer", "Ratio", "Products")
        cases = (case for case in GROUPS[group]() if re.search(arguments.only, case.name))
        mean = geometric_mean([ratio for ratio in map(time_case, cases) if ratio] or [1])
        print_row(["Geometric mean", *[""] * 4, f"{mean:.3g}×", ""])


if __name__ == "__main__":
    main()
