"""Subclasses of `Ensemble` that compute the same scores with faster kernels."""

import operator
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxnb.backend.arrays import compute_safe_log
from jaxnb.backend.namespace import is_numpy_backend, lax, vmap_broadcasting, xp
from jaxnb.backend.xla import (
    ZERO,
    Index,
    Scan,
    read_at,
    reduce_rows,
    run_unrolled_loop,
    to_int32,
    write_at,
)
from jaxnb.core.data import STATIC, Block, Data
from jaxnb.core.ensemble import Ensemble, Model
from jaxnb.core.learner import Linear, Scanning, supports_protocol
from jaxnb.core.pooling import (
    AVERAGING_POOLINGS,
    MemberWeights,
    PooledPosterior,
    Scores,
    mark_maximum,
)
from jaxnb.learners.naive_bayes.gaussian import Gaussian
from jaxnb.learners.naive_bayes.learner import MIN_LOG_SCORE, add_log_prior
from jaxnb.learners.naive_bayes.likelihood import MAX_DENSE_LEVELS, BlockValues, Density
from jaxnb.learners.naive_bayes.summation import sum_log_likelihood

COLUMNS_PER_PASS = 3  # Unroll factor, at which the coefficients fill the CPU registers.
# All members process a chunk of columns while it is cached. Shorter sums also have less rounding
# error.
CHUNK_COLUMNS = 1024
# The member axis for level look-ups, so that one level's values are contiguous.
TRAILING_MEMBER_AXIS = 3


def attach_kernels(model: Model, blocks: tuple[Block, ...], use_loops: bool) -> Model:
    """Replace each ensemble of `model` by its optimized subclass.

    `use_loops` enables the Gaussian loop kernel, which runs on one CPU device and has no gradient.
    """

    def optimize_ensemble(fitted: Ensemble) -> Ensemble:
        if isinstance(fitted, ScannedEnsemble):
            return fitted
        fields = fitted.family, fitted.shared, fitted.members, fitted.masks
        if supports_protocol(fitted.family.learner, Linear):
            return LinearEnsemble(*fields, derive_terms(fitted, blocks, use_loops))
        return ScannedEnsemble(*fields)

    return model._replace(ensembles=tuple(map(optimize_ensemble, model.ensembles)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScannedEnsemble(Ensemble):
    """An ensemble that scores its members sequentially if the learner supports `Scanning`."""

    def build_scan(self, data: Data) -> Scan | None:
        if is_numpy_backend() or not supports_protocol(self.family.learner, Scanning):
            return None
        return cast(Scanning, self.family.learner).scan(self.shared, self.members, data)

    def compute_scores(self, data: Data) -> Scores:
        if scan := self.build_scan(data):
            return scan.stack_scores()
        learner = self.family.learner
        if learner.is_costly:  # One member's intermediate arrays fill the cache.
            return lax.map(
                lambda member: learner.log_scores(self.shared, member, data).T, self.members
            )
        return super().compute_scores(data)

    def compute_pooled_posterior(
        self, data: Data, member_mask: MemberWeights = None
    ) -> PooledPosterior:
        """Accumulate the pooled posterior, with only one member's scores in memory at a time."""
        pooling = self.family.pooling
        if pooling not in AVERAGING_POOLINGS or not (scan := self.build_scan(data)):
            return super().compute_pooled_posterior(data, member_mask)

        def add_member(
            total: PooledPosterior,
            member: Index,
            scores: PooledPosterior,
            member_mask: MemberWeights,
        ) -> PooledPosterior:
            shifted_scores = scores - reduce_rows(jnp.maximum, scores)
            unnormalized = (
                jnp.exp(shifted_scores) if pooling == "mean" else mark_maximum(shifted_scores)
            )
            term = unnormalized * (1 / reduce_rows(jnp.add, unnormalized))
            if member_mask is not None:
                term = jnp.where(read_at(member_mask, member)[None], term, 0)
            return total + term

        total = scan.fold_members(add_member, scan.shape[1:], member_mask)
        return total / (
            scan.shape[0] if member_mask is None else member_mask.sum(0, total.dtype)[None]
        )


class Quadratic(NamedTuple):
    """The Gaussian log-density a · (x - mean)² + b. `a` is 0 for columns that a member omits."""

    mean: Float[Array, "members classes columns"]
    a: Float[Array, "members classes columns"]
    b: Float[Array, "members classes columns"]


Term: TypeAlias = Quadratic | Density


def derive_terms(fitted: Ensemble, blocks: tuple[Block, ...], use_loops: bool) -> tuple[Term, ...]:
    """Compute the coefficients that score each block, for all members."""
    learner: Any = fitted.family.learner
    members, terms = fitted.members, list[Term]()
    densities = vmap_broadcasting(partial(learner.coefficients, fitted.shared, blocks=blocks))(
        members
    )
    for block, parameters, density in zip(blocks, members.blocks, densities, strict=True):
        if use_loops and type(learner.likelihood(block)) is Gaussian:
            a, b = parameters.compute_quadratic()
            weights = members.columns[:, None, block.index].astype(a.dtype)
            # Subtract the typical term, so that sums over many columns stay small and accurate.
            typical_term = b[:1].mean(1, keepdims=True) - 0.5
            terms.append(Quadratic(parameters.mean, weights * a, weights * (b - typical_term)))
        else:
            terms.append(
                density._replace(slope=xp.moveaxis(density.slope, 0, get_member_axis(block)))
            )
    return tuple(terms)


def get_member_axis(block: Block) -> int:
    return TRAILING_MEMBER_AXIS if block.depth > MAX_DENSE_LEVELS else 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearEnsemble(ScannedEnsemble):
    """Linear members whose coefficients are computed once for all rows."""

    terms: tuple[Term, ...]  # One term per block.

    def compute_density_scores(self, data: Data) -> Scores:
        """Sum the log prior and the log-likelihoods of the blocks that have a `Density`."""
        learner: Any = self.family.learner
        sums = []
        for block, shared, term in zip(data.blocks, self.shared, self.terms, strict=True):
            if isinstance(term, Density):
                features = partial(learner.likelihood(block).features, shared)
                score_member = partial(
                    sum_log_likelihood, block, features, BlockValues.from_block(data, block)
                )
                axis = get_member_axis(block)
                axes = axis and (term._replace(slope=axis, offset=0), 0)  # type: ignore[arg-type]
                sums.append(vmap_broadcasting(score_member, axes)(term, self.members.prior))
        return add_log_prior(reduce(operator.add, sums), self.members.prior)

    def compute_scores(self, data: Data) -> Scores:
        if scan := self.build_scan(data):
            return scan.stack_scores()
        return self.compute_density_scores(data)

    def build_scan(self, data: Data) -> Scan | None:
        block_terms = zip(data.blocks, self.terms, strict=True)
        gaussian_terms = [
            (block, term) for block, term in block_terms if isinstance(term, Quadratic)
        ]
        if not gaussian_terms:
            return None
        ((block, quadratic),) = gaussian_terms
        scan = build_gaussian_scan(quadratic, BlockValues.from_block(data, block))
        other_scores = (
            self.compute_density_scores(data)
            if len(data.blocks) > 1
            else compute_safe_log(self.members.prior)[..., None]
        )

        def score_member(arrays: tuple[Any, Array], member: Index) -> Float[Array, "classes rows"]:
            gaussian_scores = jnp.fmax(scan.score(arrays[0], member), MIN_LOG_SCORE)
            return gaussian_scores + read_at(arrays[1], member)

        return scan._replace(score=score_member, arrays=(scan.arrays, other_scores))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GaussianChunk:
    """A chunk of Gaussian columns, scored one member at a time over only that member's columns.

    A matrix product also multiplies the omitted columns, and must first materialize each class's
    features. On a CPU, this loop is several times faster.
    """

    values: Float[Array, "chunk_columns rows"]
    terms: Quadratic
    first_column: Index  # The block column index of `values[0]`.
    start: Index  # The first column to sum. Earlier columns belong to the previous chunk.
    complete: bool = field(metadata=STATIC)

    def sum_terms(self, member: Index) -> Float[Array, "classes rows"]:
        used, n_used = self.find_used_columns(member)

        def add_column(index: Index, total: Array) -> Array:
            column = read_at(used, index)
            x = read_at(self.values, column - self.first_column)[None]
            mean, a, b = (read_at(array, member, None, column)[:, None] for array in self.terms)
            term = a * (x - mean) ** 2 + b
            return total + (term if self.complete else jnp.where(jnp.isnan(x), 0, term))

        zeros = jnp.zeros((self.terms.a.shape[1], self.values.shape[1]), self.values.dtype)
        return run_unrolled_loop(n_used, add_column, zeros, stride=COLUMNS_PER_PASS)[1]

    def find_used_columns(self, member: Index) -> tuple[Int[Array, " chunk_columns"], Index]:
        """Return the indices of the chunk's columns that `member` uses, and their count."""

        def append_used_column(i: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
            used, count = state
            is_used = read_at(self.terms.a, member, 0, self.start + i) != 0
            return write_at(used, count, value=self.start + i), count + to_int32(is_used)

        n_columns = self.first_column + len(self.values) - self.start
        empty = jnp.zeros(len(self.values), jnp.int32), ZERO
        return run_unrolled_loop(n_columns, append_used_column, empty)[1]


def build_gaussian_scan(terms: Quadratic, block_values: BlockValues) -> Scan:
    """Build a scan over the members' Gaussian log-likelihoods, up to a constant per row."""
    (n_rows, n_columns), dtype = block_values.values.shape, block_values.values.dtype
    n_members, n_classes, _ = terms.a.shape
    shape, width = (n_members, n_classes, n_rows), min(n_columns, CHUNK_COLUMNS)

    def make_chunk_scan(index: Index) -> Scan:
        start = index * width
        # The last chunk may overlap the previous one.
        first_column = jnp.minimum(start, n_columns - width)
        x = lax.dynamic_slice_in_dim(block_values.values, first_column, width, axis=1).T
        arrays = GaussianChunk(x, terms, first_column, start, block_values.complete)
        return Scan(GaussianChunk.sum_terms, arrays, shape, dtype)

    if n_columns <= CHUNK_COLUMNS:
        return make_chunk_scan(ZERO)
    total = lax.fori_loop(
        ZERO,
        to_int32(-(-n_columns // CHUNK_COLUMNS)),
        lambda index, total: total + make_chunk_scan(index).stack_scores(),
        jnp.zeros(shape, dtype),
    )
    return Scan(read_at, total, shape, dtype)
