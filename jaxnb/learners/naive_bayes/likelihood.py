"""The `Likelihood` protocol, and the matrix products that fit and evaluate a likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import jax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxnb.backend.arrays import (
    AnyArray,
    compute_observed_mask,
    divide_safely,
    fill_missing,
    get_namespace,
    matmul,
)
from jaxnb.backend.contraction import compute_inner_products
from jaxnb.backend.indexing import gather_by_column, scatter_rows
from jaxnb.backend.namespace import vmap_broadcasting, xp
from jaxnb.backend.xla import IS_XLA_0_12_OR_LATER, prevent_fusion
from jaxnb.core.data import STATIC, Block, Data, Rows

MAX_DENSE_LEVELS = 64  # With more levels, a gather is faster than a matrix product.

FeatureMap: TypeAlias = Callable[[AnyArray, AnyArray], "AnyArray | OneHot"]


class Sums(NamedTuple):
    """A member's sufficient statistics for one block. Missing values contribute nothing.

    Attributes:
        weight: [classes, columns]. The total weight of the rows with an observed value.
        draws: [classes, columns]. The number of draws of those rows, without sample weights.
        features: [classes, depth, columns]. The weighted sums of the values' features.
    """

    weight: Float[AnyArray, "classes columns"]
    draws: Float[AnyArray, "classes columns"]
    features: Float[AnyArray, "classes depth columns"]


class Density(NamedTuple):
    """A value's log density in each class: `slope` times its features, plus `offset`.

    Attributes:
        slope: [classes, depth, columns].
        offset: [classes, columns], or None for 0.
        mean: [classes, columns], or None. `jaxnb.members` reports it; scoring ignores it.
        variance: [classes, columns], or None. `jaxnb.members` reports it; scoring ignores it.
    """

    slope: Float[AnyArray, "classes depth columns"]
    offset: Float[AnyArray, "classes columns"] | None = None
    mean: Float[AnyArray, "classes columns"] | None = None
    variance: Float[AnyArray, "classes columns"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneHot:
    """One-hot features of length `depth`, stored as indices. `index` must be class-independent."""

    index: Int[AnyArray, "rows columns"]
    depth: int = field(metadata=STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockValues:
    """The values of one block of columns."""

    values: Float[AnyArray, "rows columns"]
    rows: Rows
    depth: int = field(metadata=STATIC)
    complete: bool = field(metadata=STATIC)

    @classmethod
    def from_block(cls, data: Data, block: Block) -> "BlockValues":
        values = data.values
        if not block.spans_all_columns:
            values = get_namespace(data).take(values, block.columns, axis=1, mode="clip")
        return cls(values, data.rows, block.depth, data.complete)

    def sample_each_class(self) -> Float[AnyArray, "sample classes columns"]:
        indices = self.rows.sample_each_class()
        return get_namespace(self).take(self.values, indices, axis=0, mode="clip")


class Likelihood(Protocol):
    """A log density that is linear in a few features of a value.

    Fitting is then one matrix product of the members' row weights with the features, and scoring is
    one of the features with the members' coefficients. The learner handles missing values and each
    member's column selection. Write a likelihood as a frozen dataclass that inherits from this
    class, and define `features` and `smooth`.
    """

    def prepare(self, cells: BlockValues) -> Any:
        """Compute the state that all members share, once, from all training rows.

        Args:
            cells: The columns that have this likelihood. `cells.values` is [rows, columns].

        Returns:
            Any pytree, which the other methods receive as `shared`.
        """
        return ()

    def features(
        self, shared: Any, x: Float[AnyArray, "rows columns"], label: Int[AnyArray, ""]
    ) -> Float[AnyArray, "rows depth columns"] | OneHot:
        """Compute the features of each value, for the class `label`.

        Args:
            shared: The result of `prepare`.
            x: The values, [rows, columns].
            label: The class index.

        Returns:
            [rows, depth, columns], for `depth` features per value.
        """
        ...

    def smooth(self, shared: Any, sums: Sums, columns: Bool[Array, " columns"]) -> Any:
        """Estimate one member's parameters. The result must be finite even if `sums` are 0.

        Each array has the classes on its first axis and the columns on its last.

        Args:
            shared: The result of `prepare`.
            sums: The `Sums` of the member's rows.
            columns: [columns]. A mask of the columns that the member uses.

        Returns:
            A `Density`, or any pytree that `linear` converts to a `Density`.
        """
        ...

    def linear(self, shared: Any, parameters: Any) -> Density:
        """Convert `parameters` to a `Density`. Override it if `smooth` returns another type.

        Args:
            shared: The result of `prepare`.
            parameters: The result of `smooth`.

        Returns:
            The `Density` of those parameters.
        """
        return parameters

    def log_base(self, shared: Any, parameters: Any, x: AnyArray, log_unit: Array) -> Array:
        """The part of each log density that is common to all classes, which `linear` omits.

        Args:
            shared: The result of `prepare`.
            parameters: The result of `smooth`.
            x: The values, [rows, columns].
            log_unit: [columns]. The logarithm of one unit of `x`, in the column's original units.

        Returns:
            The common terms, [rows, columns]. Only `jaxnb.log_joint` requires them.
        """
        return xp.zeros_like(x)

    def merge_classes(self, shared: Any, sums: Sums) -> Sums:
        """Set each class's sums to the total over all classes.

        Override this method if the features depend on the class.

        Args:
            shared: The result of `prepare`.
            sums: The `Sums` of each class.

        Returns:
            `Sums` of the same shapes.
        """
        return Sums._make(
            xp.broadcast_to(part.sum(class_axis, keepdims=True), part.shape)
            for part, class_axis in zip(sums, (-2, -2, -3), strict=True)
        )

    def column_scores(self, shared: Any, sums: Sums) -> Float[Array, " columns"]:
        """For `screen`: the log likelihood ratio of one density per class to a common density."""

        def compute_fitted_log_likelihood(training_sums: Sums) -> Array:
            parameters = self.smooth(shared, training_sums, xp.ones(sums.weight.shape[-1], bool))
            coefficients, offset, *_ = self.linear(shared, parameters)
            constant = 0.0 if offset is None else offset * sums.weight
            return ((coefficients * sums.features).sum(-2) + constant).sum(-2)

        return compute_fitted_log_likelihood(sums) - compute_fitted_log_likelihood(
            self.merge_classes(shared, sums)
        )


def compute_observed_features(
    features: FeatureMap, x: Float[AnyArray, "rows columns"], label: AnyArray, complete: bool
) -> Float[AnyArray, "rows depth columns"] | OneHot:
    """The features of `x`, with 0 for a missing value."""

    def mask_features(x: AnyArray, label: AnyArray) -> AnyArray | OneHot:
        xp, encoded = get_namespace(x, label), features(fill_missing(x, 1, complete), label)
        if isinstance(encoded, OneHot):
            return OneHot(xp.where(xp.isnan(x), encoded.depth, encoded.index), encoded.depth)
        return encoded if complete else xp.where(xp.isnan(x)[:, None], 0, encoded)

    # XLA does not vectorize this loop if it is fused with the reshape before a matrix product.
    return prevent_fusion(mask_features)(x, label)


def flatten_trailing_axes(terms: AnyArray) -> AnyArray:
    """Merge the last two axes."""
    return terms.reshape(*terms.shape[:-2], math.prod(terms.shape[-2:]))


def sum_features(
    features: FeatureMap, inputs: BlockValues, draws: Shaped[AnyArray, " rows"]
) -> Sums:
    """Each class's weighted feature sums. Under `vmap`, one matrix product covers all members."""
    rows, xp = inputs.rows, get_namespace(inputs, draws)

    def sum_class_rows(
        label: AnyArray, class_draws: AnyArray, x: AnyArray, sample_weight: AnyArray
    ) -> tuple[AnyArray, AnyArray, AnyArray | None]:
        weight = class_draws.astype(x.dtype) * sample_weight

        def sum_weighted_rows(terms: AnyArray) -> AnyArray:
            sums = matmul(weight, terms.reshape(len(terms), math.prod(terms.shape[1:])))
            return sums.reshape(weight.shape[:-1] + terms.shape[1:])

        observed = compute_observed_mask(x, inputs.complete)
        encoded = compute_observed_features(features, x, label, inputs.complete)
        count_terms = observed, divide_safely(1.0, sample_weight)[:, None] * observed
        # Only XLA before 0.12 is fast at a product with a single column.
        if inputs.complete and not IS_XLA_0_12_OR_LATER:
            total, n_drawn = map(sum_weighted_rows, count_terms)
        else:
            total, n_drawn = xp.moveaxis(sum_weighted_rows(xp.stack(count_terms, axis=1)), -2, 0)
        return total, n_drawn, None if isinstance(encoded, OneHot) else sum_weighted_rows(encoded)

    weight, n_drawn, sums = rows.sum_by_class(sum_class_rows, draws, inputs.values, rows.weight)
    if sums is None:
        sums = sum_one_hot_features(features, inputs, rows.apply_sample_weight(draws))
    shape = *weight.shape[:-1], inputs.values.shape[1]
    return Sums(xp.broadcast_to(weight, shape), xp.broadcast_to(n_drawn, shape), sums)


def sum_one_hot_features(
    features: FeatureMap, inputs: BlockValues, weight: Float[AnyArray, " rows"]
) -> Float[Array, "classes depth columns"]:
    rows, n_columns = inputs.rows, inputs.values.shape[1]
    encoded = cast(
        OneHot, compute_observed_features(features, inputs.values, xp.int32(0), inputs.complete)
    )
    index = rows.label[:, None], encoded.index, xp.arange(n_columns, dtype=xp.int32)[None]
    return scatter_rows(weight, index, (len(rows.class_size), encoded.depth, n_columns))


def compute_log_likelihood(
    features: FeatureMap, inputs: BlockValues, density: Density
) -> Float[Array, "classes rows"]:
    """The sum over a block's columns. Under `vmap`, one matrix product covers all members."""

    def sum_columns(coefficients: Array, encoded: Array | OneHot) -> Array:
        if isinstance(encoded, OneHot):
            return gather_coefficients(coefficients, encoded).sum(-1)
        return compute_inner_products(*map(flatten_trailing_axes, (coefficients, encoded)))

    total = map_classes(sum_columns, features, inputs, density.slope)
    if density.offset is None:
        return total
    if inputs.complete:
        return total + density.offset.sum(-1, keepdims=True)
    observed = compute_observed_mask(inputs.values, complete=False)
    return total + compute_inner_products(density.offset, observed)


def compute_column_log_likelihood(
    features: FeatureMap, inputs: BlockValues, density: Density
) -> Float[Array, "classes rows columns"]:
    """Each column's term in the sum that `compute_log_likelihood` returns."""

    def compute_terms(coefficients: Array, encoded: Array | OneHot) -> Array:
        if isinstance(encoded, OneHot):
            return gather_coefficients(coefficients, encoded)
        return (coefficients[..., None, :, :] * encoded).sum(-2)

    terms = map_classes(compute_terms, features, inputs, density.slope)
    if density.offset is None:
        return terms
    observed = compute_observed_mask(inputs.values, inputs.complete)
    return terms + density.offset[..., None, :] * observed[None]


def map_classes(
    function: Callable[..., Array],
    features: FeatureMap,
    inputs: BlockValues,
    coefficients: AnyArray,
) -> Array:
    """Stack `function(a class's coefficients, the features for that class)` over the classes."""

    def apply_to_class(label: Array, class_coefficients: AnyArray) -> Array:
        return function(
            class_coefficients,
            compute_observed_features(features, inputs.values, label, inputs.complete),
        )

    labels = xp.arange(coefficients.shape[-3], dtype=xp.int32)
    return vmap_broadcasting(apply_to_class)(labels, coefficients)


def gather_coefficients(
    coefficients: Float[Array, "depth columns"], encoded: OneHot
) -> Float[Array, "rows columns"]:
    return gather_by_column(coefficients, encoded.index)
