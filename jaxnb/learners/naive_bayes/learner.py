"""Naive Bayes on weighted rows.

The columns are assumed to be independent given the class k, so up to a constant per row

    log P(k | x) = log prior_k + Σ_j w_j · log p_jk(x_j)

where w_j is the member's weight for column j, usually 0 or 1. Missing values are omitted from the
sum. Columns with the same likelihood form a block, and every likelihood has the linear form

    log p_jk(x) = slope_jk · features(x) + offset_jk

For example, the features of a Gaussian are x and x², and those of a nominal column are one-hot. The
learner therefore has three steps:

1. `count` sums each class's weighted features, the sufficient statistics, by a matrix product.
2. `estimate` converts the sums to smoothed parameters, in closed form.
3. `log_scores` multiplies the features of new rows by the slopes, in a second matrix product.

`fit_member` in `core.ensemble` calls `count` and `estimate` directly, and bypasses
`NaiveBayes.fit` unless a subclass overrides it.

Each product covers all members: on JAX under `vmap`, and on NumPy by broadcasting over a leading
member axis, which is why all axes are negative. `likelihood` implements the products, and
`gaussian`, `discrete` and `kde` implement the built-in likelihoods.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

import jax
from jaxtyping import Array, Bool, Float, Int, Key, Shaped

from jaxnb.backend.arrays import (
    AnyArray,
    compute_safe_log,
    divide_safely,
    fill_missing,
    matmul,
)
from jaxnb.backend.namespace import xp
from jaxnb.core.data import Block, Data, concatenate_in_column_order
from jaxnb.core.learner import Learner
from jaxnb.core.settings import Setting, read_non_negative_number
from jaxnb.learners.naive_bayes.discrete import Bernoulli, Complement, Multinomial, Nominal, Poisson
from jaxnb.learners.naive_bayes.gaussian import Gaussian, Normal, Reference, replace_centers
from jaxnb.learners.naive_bayes.kde import N_KNOTS, KernelDensity
from jaxnb.learners.naive_bayes.likelihood import (
    BlockValues,
    Density,
    Likelihood,
    Sums,
    compute_column_log_likelihood,
    compute_log_likelihood,
    sum_features,
)
from jaxnb.learners.naive_bayes.summation import center_coefficients, sum_log_likelihood

DISCRETE_LIKELIHOODS: dict[str, Callable[[Setting], Likelihood]] = {
    "nominal": Nominal,
    "bernoulli": Bernoulli,
    "poisson": Poisson,
    "multinomial": Multinomial,
    "complement": Complement,
}
MIN_LOG_SCORE = -1e32  # An outlier may overflow in every class, and -inf - -inf is NaN.
# The number of floats per member, class and column, including those derived in scoring. A nominal
# column has one per level.
FLOATS_PER_COLUMN: dict[Hashable, int] = {
    "gaussian": 5,
    "kde": N_KNOTS,
    "poisson": 4,
    "multinomial": 1,
    "complement": 1,
}


# The result of each block's `Likelihood.prepare`. A custom likelihood may return any pytree.
BlockStates: TypeAlias = tuple[Any, ...]


class Statistics(NamedTuple):
    """The sufficient statistics of one bag."""

    class_weight: Float[AnyArray, " classes"]
    blocks: tuple[Sums, ...]


class Member(NamedTuple):
    prior: Float[AnyArray, " classes"]
    columns: Float[AnyArray, " columns"]  # The weight of each column's log density.
    blocks: tuple[Any, ...]  # The parameters of each block's likelihood.


@dataclass(frozen=True)
class NaiveBayes(Learner[BlockStates, Member]):
    """A member whose log score is its log prior plus a log density for each of its columns.

    Attributes:
        ddof: The delta degrees of freedom: a class's variance has the divisor n - `ddof`.
        alpha: The additive smoothing of the discrete likelihoods.
        prior: The class priors, in the order of the sorted labels. By default, the class
            proportions of the member's rows; or uniform, if all likelihoods are "complement".
        variance_prior: The pseudo-count of rows with the pooled variance added to each class.
    """

    ddof: int = 0
    alpha: Setting = 1.0
    prior: tuple[Setting, ...] | AnyArray | None = None
    variance_prior: Setting = 0.0

    data_fields: ClassVar = ("alpha", "prior", "variance_prior")
    supports_numpy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.set_fields(
            alpha=read_non_negative_number("alpha", self.alpha),
            variance_prior=read_non_negative_number("variance_prior", self.variance_prior),
        )

    @property
    def broadcasts(self) -> bool:
        return True

    @property
    def given_prior(self) -> tuple[Setting, ...] | AnyArray | None:
        return self.prior

    @property
    def accepts_column_weights(self) -> bool:
        return True

    def likelihood(self, block: Block) -> Likelihood:
        match block.likelihood:
            case "gaussian":
                return Gaussian(self.ddof, self.variance_prior)
            case "kde":
                return KernelDensity()
            case str(name):
                return DISCRETE_LIKELIHOODS[name](self.alpha)
        return cast(Likelihood, block.likelihood)

    def prepare(
        self,
        data: Data,
        y: Int[AnyArray, " rows"],
        weight: Float[AnyArray, " rows"],
        n_classes: int,
    ) -> BlockStates:
        return tuple(
            self.likelihood(b).prepare(BlockValues.from_block(data, b)) for b in data.blocks
        )

    def fit(
        self,
        key: Key[Array, ""],
        shared: BlockStates,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Shaped[Array, " columns"],
    ) -> Member:
        statistics = self.count(shared, data, divide_safely(weight, data.rows.weight))
        return self.estimate(shared, data, statistics, columns)

    def count(
        self, shared: BlockStates, data: Data, draws: Shaped[AnyArray, " rows"]
    ) -> Statistics:
        """The sufficient statistics of a bag that contains row i `draws[i]` times."""
        sums = tuple(
            sum_features(
                partial(self.likelihood(block).features, state),
                BlockValues.from_block(data, block),
                draws,
            )
            for block, state in zip(data.blocks, shared, strict=True)
        )
        # Without missing values, each column's weight sums are the class weights, which saves a
        # pass.
        if data.complete:
            return Statistics(sums[0].weight[..., 0], sums)

        def sum_class_weight(label: Array, class_draws: Array, sample_weight: Array) -> AnyArray:
            return matmul(class_draws.astype(sample_weight.dtype), sample_weight)

        return Statistics(data.rows.sum_by_class(sum_class_weight, draws, data.rows.weight), sums)

    def merge(self, a: Any, b: Any) -> Any:
        """Add the statistics of two sets of rows that were counted with the same `shared`."""
        return jax.tree.map(operator.add, a, b)

    def estimate(
        self,
        shared: BlockStates,
        data: Data,
        statistics: Statistics,
        columns: Shaped[Array, " columns"],
    ) -> Member:
        """Estimate a member's parameters. `columns` is a mask or non-negative weights."""
        class_weight, dtype = statistics.class_weight, statistics.class_weight.dtype
        column_weights = columns.astype(dtype)
        # A Poisson bootstrap of few rows may be empty.
        is_empty = class_weight.sum(-1, keepdims=True) == 0
        class_weight = xp.where(is_empty, data.rows.class_size.astype(dtype), class_weight)
        class_fractions = class_weight / class_weight.sum(-1, keepdims=True)
        blocks = []
        for block, state, sums in zip(data.blocks, shared, statistics.blocks, strict=True):
            likelihood = self.likelihood(block)
            smooth_missing = partial(smooth_with_missing_values, likelihood, class_weight > 0)
            smooth = likelihood.smooth if data.complete else smooth_missing
            parameters = smooth(state, sums, columns[..., block.index].astype(bool))
            # An empty bag's means would equal the centers, which are training values.
            if isinstance(parameters, Normal):
                parameters = Normal._make(xp.where(is_empty[..., None], 0, a) for a in parameters)
            blocks.append(parameters)
        user_prior = self.prior
        if user_prior is None and all(block.likelihood == "complement" for block in data.blocks):
            user_prior = (1.0,) * class_weight.shape[-1]  # Complement naive Bayes has no prior.
        prior = (
            class_fractions if user_prior is None else restrict_prior(user_prior, class_fractions)
        )
        # A traced setting cannot raise an error, so an invalid one makes the prior NaN.
        is_valid = (xp.isfinite(column_weights) & (column_weights >= 0)).all(-1, keepdims=True)
        is_valid &= (self.alpha >= 0) & (self.variance_prior >= 0)
        prior = xp.where(is_valid, prior, xp.nan)
        return Member(prior, xp.where(is_empty, 0, column_weights), tuple(blocks))

    def column_scores(
        self, shared: BlockStates, data: Data, statistics: Statistics
    ) -> Float[AnyArray, " columns"]:
        """Each column's univariate class separation in a bag, for screening."""
        per_block = zip(data.blocks, shared, statistics.blocks, strict=True)
        return concatenate_in_column_order(
            data.blocks, [self.likelihood(b).column_scores(c, s) for b, c, s in per_block]
        )

    def finish(self, shared: BlockStates, members: Member) -> tuple[BlockStates, Member]:
        references, blocks = list(shared), list(members.blocks)
        for index, reference in enumerate(shared):
            if isinstance(reference, Reference) and reference.variance_floor is not None:
                finished = replace_centers(reference, blocks[index], members.prior)
                references[index], blocks[index] = finished
        return tuple(references), members._replace(blocks=tuple(blocks))

    def compute_densities(
        self, shared: BlockStates, member: Member, blocks: tuple[Block, ...]
    ) -> tuple[Density, ...]:
        """Each block's log densities in linear form, without the column weights."""
        return tuple(
            self.likelihood(block).linear(state, parameters)
            for block, state, parameters in zip(blocks, shared, member.blocks, strict=True)
        )

    def coefficients(
        self, shared: BlockStates, member: Member, blocks: tuple[Block, ...]
    ) -> tuple[Density, ...]:
        """The log densities times the column weights, up to terms common to all classes."""
        densities = self.compute_densities(shared, member, blocks)
        return tuple(
            apply_column_weights(
                center_coefficients(block, density, member.prior), member.columns[..., block.index]
            )
            for block, density in zip(blocks, densities, strict=True)
        )

    def log_scores(
        self, shared: BlockStates, member: Member, data: Data
    ) -> Float[Array, "rows classes"]:
        densities = self.coefficients(shared, member, data.blocks)
        sums = []
        for block, state, density in zip(data.blocks, shared, densities, strict=True):
            features = partial(self.likelihood(block).features, state)
            inputs = BlockValues.from_block(data, block)
            sums.append(sum_log_likelihood(block, features, inputs, density, member.prior))
        return add_log_prior(reduce(operator.add, sums), member.prior).mT

    def cell_evidence(
        self, shared: BlockStates, member: Member, data: Data
    ) -> Float[Array, "classes rows columns"]:
        """Each value's additive contribution to `log_scores`."""
        densities = self.coefficients(shared, member, data.blocks)
        terms = self.score_blocks(compute_column_log_likelihood, shared, densities, data)
        return xp.fmax(concatenate_in_column_order(data.blocks, terms), MIN_LOG_SCORE)

    def log_joint(
        self,
        shared: BlockStates,
        member: Member,
        data: Data,
        log_unit: Float[Array, " columns"],
    ) -> Float[Array, "rows classes"]:
        """log P(x, k): `log_scores` plus the terms that are common to all classes."""
        pairs = zip(data.blocks, self.compute_densities(shared, member, data.blocks), strict=True)
        densities = [
            apply_column_weights(density, member.columns[..., b.index]) for b, density in pairs
        ]
        block_sums = self.score_blocks(compute_log_likelihood, shared, densities, data)
        evidence = reduce(operator.add, block_sums)
        total = add_log_prior(evidence, member.prior).mT
        for block, state, parameters in zip(data.blocks, shared, member.blocks, strict=True):
            x, index = BlockValues.from_block(data, block).values, block.index
            base = self.likelihood(block).log_base(
                state, parameters, fill_missing(x, 1), log_unit[index]
            )
            weighted_base = apply_weights(base, member.columns[..., None, index])
            total += weighted_base.sum(-1, keepdims=True, where=~xp.isnan(x))
        return total

    def score_blocks(
        self,
        score: Callable[..., Array],
        shared: BlockStates,
        densities: Sequence[Density],
        data: Data,
    ) -> list[Array]:
        return [
            score(
                partial(self.likelihood(block).features, state),
                BlockValues.from_block(data, block),
                density,
            )
            for block, state, density in zip(data.blocks, shared, densities, strict=True)
        ]

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        per_column = (b.depth or FLOATS_PER_COLUMN.get(b.likelihood, 2) for b in blocks)
        return n_members * sum(len(b.columns) * n for b, n in zip(blocks, per_column, strict=True))

    def convert(
        self, members: Member, blocks: tuple[Block, ...], scale: Array, shift: Array
    ) -> Member | None:
        if any(b.likelihood == "kde" or has_custom_prepare(b.likelihood) for b in blocks):
            return None
        converted = list(members.blocks)
        for index, block in enumerate(blocks):
            if block.likelihood == "gaussian":
                mean, variance = converted[index]
                a, b = scale[None, None, block.index], shift[None, None, block.index]
                converted[index] = Normal(a * mean + b, a * a * variance)
        return members._replace(blocks=tuple(converted))

    def can_share(self, shared: BlockStates, members: Member) -> bool:
        return all(
            normal.is_variance_above_rounding_error(reference.center[None])
            for reference, normal in zip(shared, members.blocks, strict=True)
            if isinstance(reference, Reference)
        )


def has_custom_prepare(likelihood: Any) -> bool:
    """Whether `likelihood` is user-defined, with features that depend on the training rows."""
    return not isinstance(likelihood, str) and type(likelihood).prepare is not Likelihood.prepare


def add_log_prior(
    evidence: Float[AnyArray, "*members classes rows"], prior: Float[AnyArray, "*members classes"]
) -> Float[Array, "*members classes rows"]:
    return xp.fmax(evidence, MIN_LOG_SCORE) + compute_safe_log(prior)[..., None]


def restrict_prior(
    prior: tuple[Setting, ...] | AnyArray, class_fractions: Float[Array, " classes"]
) -> Float[Array, " classes"]:
    """Renormalize `prior` over the classes in the bag; use `class_fractions` if its sum is 0."""
    restricted = xp.where(class_fractions > 0, xp.asarray(prior, class_fractions.dtype), 0)
    total = restricted.sum(-1, keepdims=True)
    return xp.where(total > 0, divide_safely(restricted, total), class_fractions)


def smooth_with_missing_values(
    likelihood: Likelihood,
    in_bag: Bool[Array, " classes"],
    shared: Any,
    sums: Sums,
    columns: Bool[Array, " columns"],
) -> Any:
    """`likelihood.smooth` for data with missing values.

    A class in which a column is always missing gets that column's distribution over all classes.
    """
    unobserved, merged = sums.weight == 0, likelihood.merge_classes(shared, sums)
    # A class outside the bag must not contribute to a pooled variance.
    needs_fallback = unobserved & in_bag[..., None]
    filled = Sums(
        xp.where(needs_fallback, merged.weight, sums.weight),
        xp.where(needs_fallback, merged.draws, sums.draws),
        xp.where(needs_fallback[..., None, :], merged.features, sums.features),
    )
    n_observed = (~unobserved).sum(-2, keepdims=True)
    can_differ = (n_observed > 1) | ~needs_fallback.any(-2, keepdims=True)
    is_source = ~unobserved | ((n_observed == 0) & (xp.arange(in_bag.shape[-1]) == 0)[:, None])

    def copy_observed_class(values: Array) -> Array:
        """If only one class is observed, copy its parameters, so that rounding adds no evidence."""
        class_axis, inner_axes = in_bag.ndim - 1, tuple(range(in_bag.ndim, values.ndim - 1))
        source = xp.where(xp.expand_dims(is_source, inner_axes), values, 0)
        copied = source.sum(class_axis, keepdims=True)
        return xp.where(xp.expand_dims(can_differ, inner_axes), values, copied)

    return jax.tree.map(copy_observed_class, likelihood.smooth(shared, filled, columns))


def apply_column_weights(density: Density, weights: Float[AnyArray, " columns"]) -> Density:
    slope = apply_weights(density.slope, weights[..., None, None, :])
    if density.offset is None:
        return Density(slope)
    return Density(slope, apply_weights(density.offset, weights[..., None, :]))


def apply_weights(values: AnyArray, weights: AnyArray) -> Array:
    """`values` · `weights`. At a weight of 0, a non-finite value gives 0 and a finite gradient."""
    weights = weights.astype(values.dtype)
    return xp.where((weights != 0) | xp.isfinite(values), values, 0) * weights
