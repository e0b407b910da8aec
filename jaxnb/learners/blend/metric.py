"""The kernel of `Mixture`, and the fit of its scale for each coordinate.

The kernel is exp(-‖scale · (x - center)‖). The scales maximize the leave-one-out likelihood of a
kernel classifier, similarly to neighborhood components analysis (Goldberger et al., 2004).
"""

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import divide_safely
from jaxnb.backend.contraction import einsum
from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.learners.blend.clustering import (
    MASKED_DISTANCE,
    Clusters,
    compute_squared_distances,
    count_classes,
)
from jaxnb.learners.blend.embedding import Points

# This offset to a squared distance keeps the gradient finite where two rows coincide.
DISTANCE_EPSILON = 0.1
INITIAL_SCALE_NORM = 8.0  # The initial Euclidean norm of the scales.
# Adam's step sizes for each column's log scale and for their mean.
COLUMN_STEP, COMMON_STEP = 0.4, 0.24
ADAM_BETA1, ADAM_BETA2 = 0.6, 0.8  # The decay rates of Adam's moment estimates.
# This offset to a probability bounds the loss of a row with no neighbor of its class.
PROBABILITY_FLOOR = 0.05
SMALL_BAG_ROWS = 1500  # A bag with fewer rows uses the small batch size.
SMALL_BATCH_SIZE, BATCH_SIZE = 128, 256
N_SCALE_FACTORS = 4  # The candidate factors on the scales are 0.75, 1.5, 3 and 6.


def compute_distance(squares: Array) -> Array:
    """The smoothed Euclidean distance, from the squared distance."""
    return xp.sqrt(xp.maximum(squares, 0) + DISTANCE_EPSILON)


def compute_kernel(squares: Float[Array, "rows centers"]) -> tuple[Array, Float[Array, "rows 1"]]:
    """exp(-distance) relative to the nearest center's value, and the distance to that center."""
    nearest = compute_distance(squares.min(1, keepdims=True))
    return xp.exp(nearest - compute_distance(squares)), nearest


def fit_scales(
    points: Points,
    column: Int[Array, " coordinates"],
    allowed: Bool[Array, " coordinates"],
    n_steps: int,
) -> Float[Array, " coordinates"]:
    """Run `n_steps` of Adam on the log scales. The coordinates of a column share one scale."""
    dtype, n_rows = points.z.dtype, points.count_rows()
    same_column = (column[:, None] == column[None]).astype(dtype)
    varies = allowed & (points.z != points.z[:1]).any(0, where=points.weight[:, None] > 0)
    # Each varying coordinate has the weight 1 / (the number of coordinates of its column).
    coordinate_weight = varies.astype(dtype) / same_column.sum(1)
    n_columns = xp.maximum(coordinate_weight.sum(), 1)

    def average_over_columns(values: Array) -> Array:
        return (coordinate_weight * values).sum() / n_columns

    def take_batch(start: Array, size_factor: int) -> Points:
        """Batch `start` of the rows, cyclically. Its size does not depend on padding."""
        capacity = SMALL_BATCH_SIZE if len(points.y) < SMALL_BAG_ROWS else BATCH_SIZE
        index = xp.arange(min(size_factor * capacity, len(points.y)), dtype=xp.int32)
        size = size_factor * xp.where(n_rows < SMALL_BAG_ROWS, SMALL_BATCH_SIZE, BATCH_SIZE)
        rows = (start * size + index) % xp.maximum(n_rows, 1)
        batch = jax.tree.map(lambda array: array[rows], points)
        return batch._replace(weight=xp.where(index < xp.minimum(size, n_rows), batch.weight, 0))

    def compute_loss_gradient(log_scale: Array, step: Array) -> Array:
        """The gradient of the mean of -log(P(a query's class | neighbors) + PROBABILITY_FLOOR)."""
        queries, neighbors = take_batch(step, 1), take_batch(step + 1, 2)

        scale, is_used = xp.where(varies, xp.exp(log_scale), 0), neighbors.weight > 0
        squares = compute_squared_distances(queries.z, neighbors.z, scale, is_used)
        is_same_group = queries.group[:, None] == neighbors.group[None]
        squares = xp.where(is_same_group, MASKED_DISTANCE, squares)
        kernel = compute_kernel(squares)[0] * neighbors.weight[None]
        is_same = (queries.y[:, None] == neighbors.y[None]).astype(dtype)
        total = kernel.sum(1, keepdims=True)
        probability = divide_safely((kernel * is_same).sum(1, keepdims=True), total)
        normalizer = total * (probability + PROBABILITY_FLOOR) * queries.weight.sum()
        query_weight = divide_safely(queries.weight[:, None], normalizer)
        distance_gradient = query_weight * kernel * (is_same - probability)
        squares_gradient = distance_gradient / (2 * compute_distance(squares))
        # ∂ squares[r, c] / ∂ log_scale = 2 · scale² · (query_r - neighbor_c)², expanded.
        cross_terms = queries.z * einsum("rc,cd->rd", squares_gradient, neighbors.z)
        differences = (
            einsum("r,rd->d", squares_gradient.sum(1), queries.z**2)
            + einsum("c,cd->d", squares_gradient.sum(0), neighbors.z**2)
            - 2 * cross_terms.sum(0)
        )
        return 2 * scale**2 * differences

    def take_adam_step(
        step: Array, state: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        log_scale, first_moment, second_moment = state
        gradient = einsum("de,e->d", same_column, compute_loss_gradient(log_scale, step))
        common = average_over_columns(gradient)
        shrinkage = (log_scale - average_over_columns(log_scale)) / (n_rows + 1).astype(dtype)
        gradients = xp.append(gradient - common + shrinkage, common)
        first_moment = ADAM_BETA1 * first_moment + (1 - ADAM_BETA1) * gradients
        second_moment = ADAM_BETA2 * second_moment + (1 - ADAM_BETA2) * gradients**2
        # Each column's second moment is averaged with the mean over the columns, so that a column
        # with a consistent gradient takes larger steps than a noisy one.
        per_column = (second_moment[:-1] + average_over_columns(second_moment[:-1])) / 2
        pooled_moment = xp.append(per_column, second_moment[-1])
        step_count = xp.asarray(step + 1, dtype)
        unbiased_first = first_moment / (1 - ADAM_BETA1**step_count)
        update = unbiased_first / xp.sqrt(pooled_moment / (1 - ADAM_BETA2**step_count) + 1e-10)
        log_scale = log_scale - COLUMN_STEP * update[:-1] - COMMON_STEP * update[-1]
        return log_scale, first_moment, second_moment

    start = xp.full(len(column), xp.log(INITIAL_SCALE_NORM / xp.sqrt(n_columns)))
    zeros = xp.zeros(len(column) + 1, dtype)
    log_scale, _, _ = lax.fori_loop(
        xp.int32(0), xp.int32(n_steps), take_adam_step, (start, zeros, zeros)
    )
    return xp.where(varies, xp.exp(log_scale), 0)


def tune_bandwidth(
    scale: Float[Array, " coordinates"],
    points: Points,
    clusters: Clusters,
    n_classes: int,
) -> tuple[Float[Array, " coordinates"], Float[Array, ""]]:
    """Multiply `scale` by the candidate factor with the lowest leave-one-out Brier score.

    The centers are denser than the batches on which `scale` was fitted, so a narrower kernel may be
    better. Also returns the mean distance from a row to its nearest center, in the new scale.
    """
    z, y, weight, group, _ = (array[:BATCH_SIZE] for array in points)
    seeds, scale = clusters.seeds, 0.75 * scale
    counts = count_classes(clusters.assignment, points.y, points.weight, (n_classes, len(seeds.y)))
    squares = compute_squared_distances(z, seeds.z, scale, seeds.weight > 0)
    cluster_indices = xp.arange(len(seeds.y), dtype=xp.int32)
    is_assigned = clusters.assignment[:BATCH_SIZE, None] == cluster_indices[None]
    is_excluded = (is_assigned | (group[:, None] == seeds.group[None])) & ~clusters.is_frequent[
        None
    ]
    kernel, nearest = compute_kernel(xp.where(is_excluded, MASKED_DISTANCE, squares))
    label = nn.one_hot(y, len(counts), dtype=z.dtype)

    def compute_brier_score(kernel: Array, _: None) -> tuple[Array, Array]:
        votes = einsum("rc,kc->rk", kernel, counts)
        error = divide_safely(votes, votes.sum(1, keepdims=True)) - label
        # Squaring the kernel doubles the scale.
        return kernel * kernel, (weight * (error**2).sum(1)).sum()

    _, losses = lax.scan(compute_brier_score, kernel, length=N_SCALE_FACTORS)
    factor = 2 ** losses.argmin().astype(z.dtype)
    return factor * scale, factor * divide_safely((weight * nearest[:, 0]).sum(), weight.sum())
