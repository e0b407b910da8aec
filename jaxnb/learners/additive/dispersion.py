"""Design effects: how unequal weights and grouped rows inflate the variance of a residual sum.

For groups of m rows the factor is 1 + (m - 1) · ρ_x · ρ_r (Moulton, 1986), where ρ_x and ρ_r are
the intraclass correlations of a term's columns and of the residuals. Each term has its own factor.
"""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, segment_sum
from jaxnb.backend.namespace import lax, xp


class Clusters(NamedTuple):
    """The groups of the in-bag rows."""

    group: Int[Array, " rows"]
    # The number of other in-bag rows in each row's group, m - 1; 0 for an out-of-bag row.
    sibling_count: Float[Array, "rows 1"]
    # Each column's intraclass correlation, ρ_x.
    column_correlation: Float[Array, " columns"]


class Dispersion(NamedTuple):
    """The variance of a residual sum over its Hessian: `independent` + ρ_x · `clustered`."""

    independent: Float[AnyArray, ""]
    clustered: Float[AnyArray, ""]
    # The intraclass correlation of the residuals, ρ_r.
    residual_correlation: Float[AnyArray, ""]
    # Each column's intraclass correlation, ρ_x.
    column_correlation: Float[AnyArray, " columns"]

    @property
    def per_column(self) -> Float[AnyArray, " columns"]:
        return self.independent + self.column_correlation * self.clustered

    def compute_interaction_dispersion(
        self, pairs: Int[Array, "*pairs 2"]
    ) -> Float[AnyArray, "*pairs"]:
        """Each interaction's dispersion, with ρ_x equal to the product of its columns' ρ_x.

        An interaction is constant within a group only if both of its columns are.
        """
        return self.independent + self.column_correlation[pairs].prod(-1) * self.clustered


def build_clusters(
    group: AnyArray, interaction_bins: Int[Array, "columns rows"], is_in_bag: Float[Array, "rows 1"]
) -> Clusters:
    """Build `Clusters`, estimating each column's ρ_x as 1 - within-group / total variance."""
    group = xp.where(is_in_bag[:, 0] > 0, group, 0)
    size = segment_sum(is_in_bag[:, 0], group, len(group))
    n_rows, n_groups = size.sum(), (size > 0).sum(dtype=size.dtype)

    def compute_correlation(bins: Array) -> AnyArray:
        x = is_in_bag[:, 0] * bins.astype(size.dtype)
        within = x - divide_safely(segment_sum(x, group, len(group)), size)[group]
        squares = (is_in_bag.T * xp.stack([within, x - x.sum() / n_rows]) ** 2).sum(1)
        variances = squares / xp.maximum(xp.stack([n_rows - n_groups, n_rows - 1]), 1)
        return xp.maximum(1 - divide_safely(variances[0], variances[1]), 0)

    sibling_count = is_in_bag * (size[group][:, None] - 1)
    return Clusters(group, sibling_count, lax.map(compute_correlation, interaction_bins))


def estimate_dispersion(
    clusters: Clusters | None,
    residual: Float[Array, "rows logits"],
    hessian: Float[Array, "rows logits"],
    n_columns: int,
) -> Dispersion:
    independent = divide_safely((residual**2).sum(), hessian.sum()).clip(1e-6)
    if clusters is None:
        zero = xp.zeros((), residual.dtype)
        return Dispersion(independent, zero, zero, xp.zeros(n_columns, residual.dtype))
    group_sums = segment_sum(residual, clusters.group, len(residual))
    cross_products = xp.maximum((group_sums**2).sum() - (residual**2).sum(), 0)
    correlation = divide_safely(cross_products, (clusters.sibling_count * residual**2).sum())
    clustered = divide_safely(cross_products, hessian.sum())
    return Dispersion(independent, clustered, correlation, clusters.column_correlation)


def compute_design_effects(
    dispersion: Dispersion,
    sums: Float[Array, "bins values"],
    sibling_sums: Float[Array, "bins values"],
    column: Int[Array, " bins"],
) -> Float[AnyArray, "bins values"]:
    """Moulton's factor for each bin.

    `sums` is a histogram of any per-row value, and `sibling_sums` that of (m - 1) times the value.
    """
    correlation = dispersion.residual_correlation * dispersion.column_correlation[column]
    return 1 + correlation[:, None] * divide_safely(sibling_sums, sums)
