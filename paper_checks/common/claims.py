"""Comparison of published values with measurements, and the resulting verdicts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from common.estimates import Estimate
from common.tables import print_skipped, print_table


class Expectation(Enum):
    """The expected outcome. Each value is the pair of verdicts within and outside the tolerance."""

    TRUE = ("holds", "FAILED")
    FALSE = ("FAILED to refute", "refuted")
    # A positive control: an effect that the check must detect to show that it has power.
    CONTROL = ("FAILED to differ", "differs, as it must")
    # The published value depends on unknown settings or data, so it is compared but not tested.
    UNKNOWN = ("agrees (not a test)", "differs (not a test)")


SUMMARY_LABELS = {  # Labels of the claim counts in the last line of a passing check.
    Expectation.TRUE: "Claims that hold",
    Expectation.FALSE: "Known to be false, and refuted",
    Expectation.CONTROL: "Controls that work",
    Expectation.UNKNOWN: "Only compared",
}


@dataclass(frozen=True)
class Claim:
    """The hypothesis that `measured` equals `published` or, if `at_most`, does not exceed it.

    Attributes:
        n_comparisons: The number of simultaneous comparisons, for the Bonferroni correction.
        tolerance: Overrides the tolerance that is derived from the standard error.
    """

    text: str
    published: float
    measured: Estimate
    expect: Expectation = Expectation.TRUE
    at_most: bool = False
    n_comparisons: int = 1
    tolerance: float | None = None

    @property
    def effective_tolerance(self) -> float:
        derived = self.measured.compute_tolerance(self.n_comparisons)
        return derived if self.tolerance is None else self.tolerance

    @property
    def verdict(self) -> str:
        difference = self.measured.value - self.published
        if not math.isfinite(difference + self.effective_tolerance):
            return "FAILED to measure"
        if_within, if_outside = self.expect.value
        deviation = difference if self.at_most else abs(difference)
        return if_within if deviation <= self.effective_tolerance else if_outside

    @property
    def has_failed(self) -> bool:
        return self.verdict.startswith("FAILED")

    def format_row(self) -> list[str]:
        published = f"{'≤ ' if self.at_most else ''}{self.published:.4g}"
        tolerance = f"{self.effective_tolerance:.2g}"
        return [self.text, published, str(self.measured), tolerance, self.verdict]


def select_worst_claim(claims: Sequence[Claim]) -> Claim:
    """Return the equality claim with the largest deviation relative to its Bonferroni tolerance."""
    corrected = [replace(claim, n_comparisons=len(claims)) for claim in claims]

    def get_severity(claim: Claim) -> tuple[bool, float]:
        deviation = abs(claim.measured.value - claim.published)
        return claim.has_failed, deviation / claim.effective_tolerance

    return max(corrected, key=get_severity)


def report_verdicts(
    claims: Sequence[Claim], conclusion: str = "", skipped: Sequence[str] = ()
) -> int:
    """Print the verdicts, and `conclusion` if the check passed. Return the exit status."""
    header = ["Claim", "Published", "Measured ± s.e.", "Tolerance", "Verdict"]
    print_table("Verdicts", header, [claim.format_row() for claim in claims])
    print_skipped(skipped)
    if failure_count := sum(claim.has_failed for claim in claims):
        print(f"\nFAILED: {failure_count} of {len(claims)} claims")
        return 1
    counts = Counter(claim.expect for claim in claims)
    if counts[Expectation.UNKNOWN] == len(claims):
        print("\nNOT TESTED: none of these figures could have failed")
        return 1
    summaries = [
        f"{label}: {counts[expectation]}."
        for expectation, label in SUMMARY_LABELS.items()
        if counts[expectation]
    ]
    print("\nPASSED.", *filter(None, [conclusion, *summaries]))
    return 0
