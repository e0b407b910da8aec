"""Estimate the prior variances by MacKay's fixed-point update for the marginal likelihood.

For coefficients that share a prior, variance = Σ coefficient² / Σ degrees of freedom, where a
coefficient's effective degrees of freedom are 1 - posterior variance / prior variance (MacKay,
"Bayesian interpolation", 1992). The priors are hierarchical: a column's variance is shrunk toward
the variance of its kind over all columns, and the kind's variance toward a default.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, segment_sum
from jaxnb.backend.namespace import xp
from jaxnb.learners.additive.bases import N_LINEAR_BASES
from jaxnb.learners.additive.grid import Grid
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN
from jaxnb.learners.additive.solver import LaplaceApproximation
from jaxnb.learners.additive.terms import Coefficients, Design

# The kinds of a column's coefficients: of a linear or cosine basis function, of a numeric bin, of a
# nominal level, and of a numeric column's missing or special value.
LINEAR, COSINE, BIN, LEVEL, MISSING = range(5)
DEFAULT_VARIANCES = np.array(
    [0.1, 0.05, 0.01, 0.1, 0.3]
)  # The default prior variance of each kind.
REFERENCE_COLUMN_COUNT = 20  # With more columns, the defaults scale as 1 / n_columns.
# The weight of an interaction's initial variance in its update, in degrees of freedom.
INTERACTION_PRIOR_DEGREES_OF_FREEDOM = 3.0


class Variances(NamedTuple):
    per_column: Float[Array, "kinds columns"]
    per_kind: Float[Array, "kinds 1"]
    per_interaction: Float[Array, " pairs"]
    initial_interaction_variance: Float[Array, " pairs"]


class PriorGroups(NamedTuple):
    """Each coefficient's index into the flattened `Variances.per_column`."""

    bin: Int[AnyArray, " bins"]
    basis: Int[AnyArray, "numeric bases"]

    @staticmethod
    def from_grid(grid: Grid, n_bases: int) -> "PriorGroups":
        bins, index = grid.bins, np.arange(grid.bin_count)
        numeric_kind = np.where(index % BINS_PER_COLUMN >= grid.first_special_bin, MISSING, BIN)
        is_numeric = index < len(bins.numeric) * BINS_PER_COLUMN
        kind = np.where(is_numeric, numeric_kind, LEVEL).astype(np.int32)
        basis_kind = np.where(np.arange(n_bases) < N_LINEAR_BASES, LINEAR, COSINE).astype(np.int32)
        return PriorGroups(
            kind * len(bins.first) + grid.bin_columns,
            basis_kind[None] * len(bins.first) + xp.asarray(bins.numeric)[:, None],
        )

    def compute_precision(self, variances: Variances) -> Coefficients:
        flat = 1 / variances.per_column.ravel()
        interaction_precision = 1 / variances.per_interaction[:, None, None, None]
        return Coefficients(
            flat[self.bin][:, None], flat[self.basis][..., None], interaction_precision
        )

    def sum_by_group(
        self, per_bin: Array, per_basis: Array, template: Array
    ) -> Float[Array, "kinds columns"]:
        values = xp.concatenate([per_bin.sum(1), per_basis.sum(2).ravel()])
        groups = xp.concatenate([self.bin, self.basis.ravel()])
        return segment_sum(values, groups, template.size).reshape(template.shape)


def make_default_variances(n_columns: int, n_pairs: int, dtype: np.dtype) -> Variances:
    scale = min(1, REFERENCE_COLUMN_COUNT / n_columns)
    default = xp.asarray(DEFAULT_VARIANCES[:, None] * scale, dtype)
    return Variances(xp.tile(default, (1, n_columns)), default, *xp.ones((2, n_pairs), dtype))


def compute_degrees_of_freedom(
    design: Design,
    posterior: LaplaceApproximation,
    squared_residuals: Array,
    hessian: Array,
    row_count: Array,
    dispersion: Coefficients,
) -> Coefficients:
    """Each coefficient's effective degrees of freedom, multiplied by its dispersion.

    With the prior precision λ, the Hessian h and the term's dispersion φ:

        bin:               S / (λ + h · (1 - 1 / n)) · (1 - min(leverage, 1))
        basis function d:  φ · max(1 - λ · Σ_dd, 0)
        interaction:       φ · h / (h + λ)

    For a bin, S is `squared_residuals`, h is `hessian` and n is `row_count`, all summed by bin.
    S ≈ φ · h already includes the dispersion, so `dispersion.bin` is not read. Σ is the posterior
    covariance of a column's basis coefficients. The leverage of the basis functions in a numeric
    bin is h · λ / (h + λ) times the posterior variance of their sum; it is 0 in a nominal bin.

    With the other terms held fixed, a term's degrees of freedom include those that it shares with
    other terms. The dispersion, a ratio of squared residuals to Hessian, corrects for that overlap.
    """
    precision = posterior.prior_precision
    # Each row's contribution to its bin's Hessian is excluded, so that a level with one row neither
    # raises nor lowers the variance.
    per_bin = squared_residuals / (precision.bin + hessian * (1 - 1 / xp.maximum(row_count, 1)))
    basis_leverage = (
        design.slice_numeric_bins(posterior.hessian * posterior.shrinkage)
        * posterior.compute_basis_variance()
    )
    per_bin = design.add_to_numeric_bins(
        per_bin, -design.slice_numeric_bins(per_bin) * xp.minimum(basis_leverage, 1)
    )
    basis_variance = xp.diagonal(posterior.covariance, axis1=2, axis2=3).swapaxes(1, 2)
    interaction_hessian = posterior.interaction_hessian
    per_interaction = interaction_hessian / (interaction_hessian + precision.interaction)
    per_basis = xp.maximum(1 - precision.basis * basis_variance, 0)
    return Coefficients(
        per_bin, per_basis * dispersion.basis, per_interaction * dispersion.interaction
    )


def update_variances(
    old: Variances, groups: PriorGroups, terms: Coefficients, degrees_of_freedom: Coefficients
) -> Variances:
    """One MacKay update of the hierarchical prior.

    For the coefficients that share a variance, let S be their sum of squares and D their total
    degrees of freedom. For each kind and column j, and for each interaction:

        per_kind        = (Σ_j w_j · S_j + default) / (Σ_j w_j · D_j + 1)
        per_column_j    = (S_j + per_kind) / (D_j + 1)
        per_interaction = (S + D₀ · initial variance) / (D + D₀)

    where w_j = old.per_kind / old.per_column_j, and D₀ is INTERACTION_PRIOR_DEGREES_OF_FREEDOM. In
    the first two equations, the parent variance in the hierarchy counts as one degree of freedom.
    """
    squares = groups.sum_by_group(terms.bin**2, terms.basis**2, old.per_column)
    column_degrees_of_freedom = groups.sum_by_group(
        degrees_of_freedom.bin, degrees_of_freedom.basis, old.per_column
    )
    default = make_default_variances(squares.shape[1], 0, squares.dtype).per_kind
    # Columns are weighted by precision, so that one large variance does not inflate `per_kind`.
    weight = divide_safely(old.per_kind, old.per_column)
    kind_squares = (weight * squares).sum(1, keepdims=True) + default
    per_kind = kind_squares / ((weight * column_degrees_of_freedom).sum(1, keepdims=True) + 1)
    per_column = (squares + per_kind) / (column_degrees_of_freedom + 1)

    initial = old.initial_interaction_variance
    interaction_squares = (terms.interaction**2).sum((1, 2, 3))
    interaction_squares += INTERACTION_PRIOR_DEGREES_OF_FREEDOM * initial
    interaction_degrees_of_freedom = (
        degrees_of_freedom.interaction.sum((1, 2, 3)) + INTERACTION_PRIOR_DEGREES_OF_FREEDOM
    )
    return Variances(
        per_column, per_kind, interaction_squares / interaction_degrees_of_freedom, initial
    )
