"""The `Explanation` result, and the top contributions of each row as records and as text."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxnb.core.settings import read_integer
from jaxnb.evaluate.decomposition import NUMERIC_SCALES, Scale
from jaxnb.evaluate.row_values import format_value, to_python_value
from jaxnb.model.description import format_count
from jaxnb.tables.values import format_values

MAX_PRINTED_ROWS, MAX_PRINTED_TERMS = 5, 5
MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 28, 20


class Explanation(NamedTuple):
    """Each row's posterior, as a baseline plus a contribution from each term.

    Attributes:
        baseline: [rows, classes]. The base value, to which the contributions are added.
        contributions: [rows, terms, classes].
        columns: Each term's name. A term over two columns has a tuple of their names.
        classes: The labels.
        scale: In "probability", `baseline + contributions.sum(1)` is the posterior. In "log odds",
            its softmax is. A numeric target has the one class "target", and the sum is its mean in
            "target units", or the logarithm of its mean in "log mean".
        terms: The one or two column indices of each term.
        values: `values[row, column_index]` is the input value, or None if it is missing.
    """

    baseline: Float[np.ndarray, "rows classes"]
    contributions: Float[np.ndarray, "rows terms classes"]
    columns: tuple[Hashable, ...]
    classes: np.ndarray
    scale: Scale
    terms: tuple[tuple[int, ...], ...]
    values: Any

    @property
    def posterior(self) -> Float[np.ndarray, "rows classes"]:
        """The posterior that the baseline and the contributions sum to, [rows, classes]."""
        if self.scale in NUMERIC_SCALES:
            raise ValueError("posterior needs classes, but the target is numeric. Use prediction.")
        return convert_to_output(self.baseline + self.contributions.sum(1), self.scale)

    @property
    def prediction(self) -> np.ndarray:
        """The mean of a numeric target, or else the most probable label, [rows]."""
        outputs = convert_to_output(self.baseline + self.contributions.sum(1), self.scale)
        return outputs[:, 0] if self.scale in NUMERIC_SCALES else self.classes[outputs.argmax(1)]

    def reasons(
        self, n: int = 3, *, label: Hashable = None, supporting_only: bool = False
    ) -> list[dict[str, Any]]:
        """Return the largest absolute contributions of each row, as records of Python values.

        Args:
            n: The maximum number of records per row. Terms that contribute 0 are omitted.
            label: The class to explain. By default the second class of a binary model, and
                otherwise the predicted class of each row.
            supporting_only: Whether to omit the contributions that make `label` less probable, as
                an adverse-action notice requires. A row may then have fewer than `n` records.

        Returns:
            One dict per contribution, with `row` (from 0), `rank` (from 1), `label`, `column`,
            `value` and `contribution`. For an interaction, `value` is a tuple of two values.

        Examples:
            >>> import jax, jaxnb
            >>> X, y = [[0, 7], [1, 7], [4, 7], [5, 7]], [0, 0, 1, 1]
            >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
            >>> (reason,) = jaxnb.explain(params, [[2.4, 7]]).reasons()
            >>> reason["column"], reason["value"], round(reason["contribution"], 3)
            (0, 2.4, -0.332)
        """
        n, records = read_integer("n", n, minimum=1), []
        for row in range(len(self.baseline)):
            summary = summarize_attribution(self, row, label)
            for rank, term in enumerate(summary.find_top_terms(n, supporting_only), start=1):
                values = tuple(self.values[row, column] for column in self.terms[term])
                records.append(
                    {
                        "row": row,
                        "rank": rank,
                        "label": summary.label,
                        "column": self.columns[term],
                        "value": values[0] if len(values) == 1 else values,
                        "contribution": float(summary.contributions[term]),
                    }
                )
        return records

    def __repr__(self) -> str:
        n_rows = len(self.baseline)
        lines = [f"Explanation of {format_count(n_rows, 'row')}, in {self.scale}"]
        number_format = "+11.5g" if self.scale == "target units" else "+7.3f"
        for row in range(min(n_rows, MAX_PRINTED_ROWS)):
            summary = summarize_attribution(self, row, None)
            lines.append(f"row {row}: {summary.title}")
            for name, contribution in format_top_contributions(
                self, row, summary, MAX_PRINTED_TERMS
            ):
                lines.append(f"  {contribution:{number_format}}  {name}")
        if n_rows > MAX_PRINTED_ROWS:
            lines.append(f"and {n_rows - MAX_PRINTED_ROWS:,} more; .reasons() has them all")
        return "\n".join(lines)


class AttributionSummary(NamedTuple):
    """The contributions to one row's probability of the class `label`, or to its mean."""

    label: Hashable
    baseline_output: float
    output: float
    contributions: Float[np.ndarray, " terms"]
    scale: Scale  # The unit of `contributions`.

    @property
    def title(self) -> str:
        if self.scale in NUMERIC_SCALES:
            start, end = format_value(self.baseline_output), format_value(self.output)
            return f"prediction from {start} to {end}"
        label = truncate_text(self.label, MAX_VALUE_LENGTH)
        return f"P({label}) from {self.baseline_output:.3f} to {self.output:.3f}"

    def find_top_terms(self, n: int, supporting_only: bool = False) -> np.ndarray:
        terms = np.flatnonzero(self.contributions > 0 if supporting_only else self.contributions)
        return terms[np.argsort(-np.abs(self.contributions[terms]), stable=True)[:n]]


def summarize_attribution(
    explanation: Explanation, row: int, label: Hashable
) -> AttributionSummary:
    baseline = np.asarray(explanation.baseline[row])
    contributions = np.asarray(explanation.contributions[row])
    baseline_posterior, posterior = convert_to_output(
        np.stack([baseline, baseline + contributions.sum(0)]), explanation.scale
    )
    if label is not None:
        class_index = find_class(explanation.classes, label)
    else:
        class_index = 1 if len(posterior) == 2 else int(posterior.argmax())
    class_contributions = contributions[:, class_index]
    if explanation.scale == "log odds":
        # Only differences between logits are meaningful. A binary difference is the log odds.
        class_contributions = class_contributions - np.delete(
            contributions, class_index, axis=1
        ).mean(1)
    outputs = np.array([baseline_posterior[class_index], posterior[class_index]], float)
    if explanation.scale == "probability":
        outputs = np.abs(outputs)  # Rounding can make a probability of 0 slightly negative.
    label = to_python_value(explanation.classes[class_index])
    return AttributionSummary(label, outputs[0], outputs[1], class_contributions, explanation.scale)


def format_top_contributions(
    explanation: Explanation, row: int, summary: AttributionSummary, n: int
) -> list[tuple[str, float]]:
    """Return (text, contribution) for the `n` largest terms, and for the sum of the remainder."""
    top_terms, lines = summary.find_top_terms(n), []
    for term in top_terms:
        columns, name = explanation.terms[term], explanation.columns[term]
        names: Any = [name] if len(columns) == 1 else name
        term_name = " × ".join(
            truncate_text(part, MAX_NAME_LENGTH // len(columns) + 2) for part in names
        )
        values = ", ".join(
            truncate_text(explanation.values[row, column], MAX_VALUE_LENGTH) for column in columns
        )
        lines.append((f"{term_name} = {values}", float(summary.contributions[term])))
    remainder = np.delete(summary.contributions, top_terms)
    if n_others := np.count_nonzero(remainder):
        lines.append((format_count(int(n_others), "other"), float(remainder.sum())))
    return lines


def convert_to_output(total: np.ndarray, scale: Scale) -> np.ndarray:
    """Convert `total` [rows, classes] to probabilities, or to the mean of a numeric target."""
    if scale != "log odds":
        return np.exp(total) if scale == "log mean" else total
    odds = np.exp(total - total.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def find_class(classes: Sequence[Hashable] | np.ndarray, label: Hashable) -> int:
    if label not in list(classes):
        raise ValueError(f"label is {label!r}. Pass one of {format_values(classes)}.")
    return list(classes).index(label)


def truncate_text(value: Any, max_length: int) -> str:
    """Format `value` and truncate it in the middle, since long names often differ at the end."""
    text, tail_length = format_value(value), max_length // 3
    if len(text) <= max_length:
        return text
    # The tail starts at a nearby word boundary, so that "12 more" does not become "2 more".
    _, space, word_start = text[:-tail_length][-tail_length:].rpartition(" ")
    tail_length += len(word_start) if space else 0
    return f"{text[: max_length - tail_length - 1]}…{text[-tail_length:]}"
