"""The linear map from coefficients to logits, and its transpose.

The design matrix is never materialized. A product with the matrix is a gather from each term's
table, and a product with its transpose is a histogram over each term's bins.

Subscripts in `einsum`: j is a numeric column, c a bin, d and e basis functions, k a logit, a and b
interaction bins, and r and s contrasts.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jaxtyping import Array, Float, Int, UInt8

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.contraction import einsum
from jaxnb.backend.indexing import get_row
from jaxnb.backend.loop_invariants import hoist_from_loop
from jaxnb.backend.namespace import lax, xp
from jaxnb.backend.one_hot import OneHotMatrix, StackedOneHot
from jaxnb.learners.additive.bases import N_CONTRASTS, Bases
from jaxnb.learners.additive.grid import N_INTERACTION_BINS
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN


class Coefficients(NamedTuple):
    """One value per coefficient and logit: the coefficient, its gradient, its variance, etc."""

    # The bin coefficients, β in the module docstring of `learner`.
    bin: Float[Array, "bins logits"]
    # The basis coefficients, θ.
    basis: Float[Array, "numeric bases logits"]
    # The interaction coefficients, γ.
    interaction: Float[Array, "pairs contrasts contrasts logits"]


@dataclass(frozen=True)
class Design:
    """The implicit design matrix: each row's bin in each term, and the basis functions.

    The methods that take a `pair` also accept several pairs along a first axis.
    """

    bases: Bases
    columns: OneHotMatrix  # Each row's bin in each column.
    interaction_bins: UInt8[Array, "columns rows"]
    pairs: Int[Array, "pairs 2"]  # Each interaction's columns. The first `n_pairs` are in use.
    n_pairs: Int[Array, ""]

    @cached_property
    def interactions(self) -> StackedOneHot:
        return encode_cached_pairs(self.interaction_bins, self.pairs, self.n_pairs)

    def slice_numeric_bins(self, per_bin: Array) -> Float[Array, "numeric column_bins logits"]:
        n_numeric = len(self.bases.smooth)
        return per_bin[: n_numeric * BINS_PER_COLUMN].reshape(
            n_numeric, BINS_PER_COLUMN, per_bin.shape[1]
        )

    def add_to_numeric_bins(self, per_bin: Array, increment: Array) -> Float[Array, "bins logits"]:
        flat = lax.collapse(increment, 0, 2)
        return xp.concatenate([per_bin[: len(flat)] + flat, per_bin[len(flat) :]])

    def compute_bin_scores(self, terms: Coefficients) -> Float[Array, "bins logits"]:
        smooth = einsum("jcd,jdk->jck", self.bases.smooth, terms.basis)
        return self.add_to_numeric_bins(terms.bin, smooth)

    def get_contrasts(self, pair: Int[Array, "*pairs 2"], power: int) -> tuple[Array, Array]:
        contrasts = self.bases.contrasts
        return contrasts[pair[..., 0]] ** power, contrasts[pair[..., 1]] ** power

    def compute_interaction_scores(self, pair: Array, coefficients: Array, power: int = 1) -> Array:
        """Σ_rs coefficients[r, s] · c_r(a) · c_s(b), for each pair (a, b) of interaction bins.

        With `power=2` the contrasts are squared, which maps the variances of independent
        coefficients to the variances of the scores.
        """
        first, second = self.get_contrasts(pair, power)
        partial_sums = einsum("...bs,...rsk->...rbk", second, coefficients)
        return einsum("...ar,...rbk->...abk", first, partial_sums)

    def compute_logits(self, terms: Coefficients) -> Float[Array, "rows logits"]:
        def compute_table(index: Array) -> Array:
            return self.compute_interaction_scores(self.pairs[index], terms.interaction[index])

        total = self.columns.sum_by_row(self.compute_bin_scores(terms))
        return self.interactions.add_by_row(total, compute_table) if len(self.pairs) else total

    def project_histogram(self, pair: Array, sums: Array, power: int) -> Array:
        """Project an interaction's histogram `sums` onto its coefficients.

        Residual sums give the negative gradient; Hessian sums with `power=2` give the Hessian's
        diagonal.
        """
        first, second = self.get_contrasts(pair, power)
        # XLA is ten times slower at a small product if the transpose is fused into it.
        first, second = lax.optimization_barrier((first.mT, second.mT))
        sums = sums.reshape(*sums.shape[:-2], N_INTERACTION_BINS, N_INTERACTION_BINS, -1)
        return einsum("...sb,...rbk->...rsk", second, einsum("...ra,...abk->...rbk", first, sums))

    def sum_by_interaction(self, per_row: Float[Array, "rows logits"], power: int) -> Array:
        def project_sums(index: Array, sums: Array) -> Array:
            return self.project_histogram(self.pairs[index], sums, power)

        shape = len(self.pairs), N_CONTRASTS, N_CONTRASTS, per_row.shape[1]
        zeros = xp.zeros(shape, per_row.dtype)
        if not len(self.pairs):
            return zeros
        return self.interactions.map_histograms(project_sums, per_row, zeros)


def encode_pairs(
    interaction_bins: UInt8[Array, "columns rows"], pairs: AnyArray, n_pairs: Array | int
) -> StackedOneHot:
    """One-hot encode the joint interaction bins of the first `n_pairs` of `pairs`."""

    def compute_joint_bins(index: Array, rows: slice) -> Int[Array, "*pairs rows"]:
        first, second = (
            get_row(interaction_bins[:, rows], xp.asarray(pairs)[index][..., side]).astype(xp.int16)
            for side in (0, 1)
        )
        return (first * N_INTERACTION_BINS + second).astype(xp.int32)

    n_rows = interaction_bins.shape[1]
    return StackedOneHot(compute_joint_bins, n_pairs, N_INTERACTION_BINS**2, n_rows)


@hoist_from_loop  # Only a search changes the pairs, so other rounds reuse the matrices.
def encode_cached_pairs(interaction_bins: Array, pairs: Array, n_pairs: Array) -> StackedOneHot:
    return replace(encode_pairs(interaction_bins, pairs, n_pairs), is_cached=True)
