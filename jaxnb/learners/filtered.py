"""Noise filtering: a learner is fitted only on the rows that another one classifies correctly."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.compilation import compile_function
from jaxnb.backend.namespace import xp
from jaxnb.backend.xla import Scan
from jaxnb.core.data import Block, Data
from jaxnb.core.learner import (
    Learner,
    Linear,
    Scanning,
    map_members,
    runs_on_numpy,
    supports_protocol,
)
from jaxnb.core.wrapper import FilterWrapper
from jaxnb.learners.sequential import Sequential

TIE_TOLERANCE = 1e-4  # Log scores within this difference are tied, so rounding removes no row.
MIN_RETAINED_FRACTION = 0.1  # A class with a lower fraction of retained rows is not filtered.


@dataclass(frozen=True)
class Filtered(Sequential[tuple[Any, Any], Any], FilterWrapper):
    """Fit `filter` on a member's bag, then `learner` on the rows that it classifies correctly.

    Only `learner` predicts. A row whose class ties for the highest score is retained. A class that
    would lose nearly all its rows is retained entirely, because the filter does not model it well.

    Attributes:
        filter: The learner that classifies the bag's rows, such as `NaiveBayes()`.
        learner: The learner that is fitted on the retained rows, such as `Tree()`.

    Examples:
        >>> import jax, jaxnb
        >>> from jaxnb.learners import NaiveBayes
        >>> learner = jaxnb.Filtered(NaiveBayes(), jaxnb.Tree())
        >>> cfg = jaxnb.Config((jaxnb.Family(learner, rows="none", n_members=1),))
        >>> X, y = [[0], [1], [2], [3], [7], [8], [9], [1.5]], list("aaaabbbb")
        >>> print(jaxnb.tree_text(jaxnb.fit(jax.random.key(0), X, y, cfg)))
        x[0] <= 5: a (4)
        x[0] > 5: b (3)
    """

    filter: Learner
    learner: Learner

    data_fields: ClassVar = ("filter", "learner")

    @property
    def broadcasts(self) -> bool:
        return self.learner.broadcasts

    @property
    def supports_numpy(self) -> bool:
        is_linear_filter = runs_on_numpy(self.filter) and supports_protocol(self.filter, Linear)
        return is_linear_filter and runs_on_numpy(self.learner) and self.broadcasts

    def __post_init__(self) -> None:
        for argument, value in (("filter", self.filter), ("learner", self.learner)):
            if isinstance(value, type) or not hasattr(value, "log_scores"):
                raise TypeError(
                    f"{argument} is {value!r}. Pass a learner, such as NaiveBayes() or Tree()."
                )

    def for_table(self, schema: Any, n_rows: int) -> Learner:
        parts = (part.for_table(schema, n_rows) for part in (self.filter, self.learner))
        return replace(self, **dict(zip(self.data_fields, parts, strict=True)))

    def prepare(
        self,
        data: Data,
        y: Int[AnyArray, " rows"],
        weight: Float[AnyArray, " rows"],
        n_classes: int,
    ) -> tuple[Any, Any]:
        # The filter may remove any subset of rows, so `learner` must treat all rows as one group.
        single_group = replace(data, rows=replace(data.rows, group=0 * data.rows.group))
        arguments = y, weight, n_classes
        return self.filter.prepare(data, *arguments), self.learner.prepare(single_group, *arguments)

    def fit(
        self,
        key: Key[Array, ""],
        shared: tuple[Any, Any],
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> Any:
        retained = filter_weights(self.filter, key, shared[0], data, y, weight, columns)
        return self.learner.fit(key, shared[1], data, y, retained, columns)

    def finish(self, shared: tuple[Any, Any], members: Any) -> tuple[tuple[None, Any], Any]:
        learner_shared, members = self.learner.finish(shared[1], members)
        return (None, learner_shared), members

    def filter_bags(
        self, keys: Array, shared: Any, data: Data, weights: AnyArray, columns: AnyArray
    ) -> tuple[Learner, Any, AnyArray]:
        filter_all = compile_function(filter_member_weights, len(data.values))
        retained = filter_all(self.filter, keys, shared[0], data, weights, columns)
        if filter_again := getattr(self.learner, "filter_bags", None):
            return filter_again(keys, shared[1], data, retained, columns)
        return self.learner, shared[1], retained

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        return self.filter.estimate_size(blocks, 1) + self.learner.estimate_size(blocks, n_members)

    def convert(self, members: Any, blocks: tuple[Block, ...], scale: Array, shift: Array) -> Any:
        return self.learner.convert(members, blocks, scale, shift)

    def log_scores(self, shared: Any, member: Any, data: Data) -> Float[Array, "rows classes"]:
        return self.learner.log_scores(shared[1], member, data)

    def scan(self, shared: Any, members: Any, data: Data) -> Scan | None:
        inner: Any = self.learner
        return inner.scan(shared[1], members, data) if supports_protocol(inner, Scanning) else None


def filter_member_weights(
    classifier: Learner, keys: Array, shared: Any, data: Data, weights: Array, columns: Array
) -> Float[Array, "members rows"]:
    """Apply `filter_weights` to several members, which share the filter's matrix products."""

    def filter_bag(key: Array, weight: Array, bag_columns: Array) -> Array:
        return filter_weights(classifier, key, shared, data, data.rows.label, weight, bag_columns)

    return map_members(classifier, filter_bag)(keys, weights, columns)


def filter_weights(
    classifier: Learner,
    key: Key[Array, ""],
    shared: Any,
    data: Data,
    y: Int[AnyArray, " rows"],
    weight: Float[Array, " rows"],
    columns: Bool[Array, " columns"],
) -> Float[Array, " rows"]:
    """Fit `classifier` on the bag, and return `weight` with 0 for the rows it misclassifies."""
    member = classifier.fit(key, shared, data, cast(Array, y), weight, columns)
    n_classes = len(data.rows.class_size)
    unlabeled = Data(data.values, data.blocks, data.complete, exact=data.exact)

    def find_errors(values: Array, exact: Array | None, label: Array) -> Bool[Array, " chunk"]:
        scores = classifier.log_scores(
            shared, member, replace(unlabeled, values=values, exact=exact)
        ).mT
        is_true_class = xp.arange(n_classes, dtype=label.dtype)[:, None] == label[None]
        return xp.where(is_true_class, scores, -xp.inf).max(-2) < scores.max(-2) - TIE_TOLERANCE

    def count_rows(mask: Array) -> Float[Array, " classes"]:
        return data.rows.sum_by_class(lambda _, counts: counts.sum(-1), mask.astype(weight.dtype))

    is_misclassified = data.rows.map_chunks(find_errors, data.values, data.exact, y)
    n_retained, n_drawn = count_rows((weight > 0) & ~is_misclassified), count_rows(weight > 0)
    # An outlier can distort its class's density so much that all its other rows are misclassified.
    is_filterable = (n_retained > 1) & (n_retained >= MIN_RETAINED_FRACTION * n_drawn)
    return xp.where(is_misclassified & is_filterable[..., y], 0, weight)
