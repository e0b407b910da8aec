"""Select NumPy for jobs in which compilation would take longer than it saves.

The selection depends only on a call's arguments, so the same call always gives the same result.
A nested call inherits the backend, and a public function selects JAX if its table is a JAX array.

Each family's size is an estimate of its time on NumPy, as a fraction of the longest time that is
acceptable there. `benchmarks/backends.py` times both backends near these limits.
"""

import math
from collections.abc import Callable, Sequence

import jax

from jaxnb.backend.compilation import is_transformed
from jaxnb.backend.execution import forced_path, is_accelerator_backend, is_default_path
from jaxnb.backend.namespace import Backend, active_backend
from jaxnb.core.config import Family
from jaxnb.core.data import Block
from jaxnb.core.learner import Learner, Linear, runs_on_numpy, supports_protocol
from jaxnb.core.pooling import Pooling
from jaxnb.core.wrapper import get_predictor
from jaxnb.learners.additive.learner import Additive
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.naive_bayes.discrete import SPARSE_LIKELIHOODS
from jaxnb.learners.naive_bayes.kde import N_KNOTS
from jaxnb.learners.naive_bayes.likelihood import MAX_DENSE_LEVELS
from jaxnb.learners.tree.learner import Tree
from jaxnb.model.params import Params
from jaxnb.runtime.padded_trees import can_pad_trees
from jaxnb.tables.schema import Schema

# The additive model and the blend: rows × columns × members × √logits.
MAX_ITERATIVE_SIZE = 2**22
MAX_TREE_SCORING_SIZE = 2**18  # Rows × trees.
CLASSES_PER_TRAVERSAL = 8  # The number of class scores that cost as much as one tree traversal.
# Naive Bayes: the estimated number of elementwise operations, and the cost of each step in them.
MAX_LINEAR_SIZE = 2**27
DRAW_COST, POOLING_COST, FEATURE_COST, PARAMETER_COST, PRODUCT_COST = 10, 5, 3, 20, 1 / 25
VECTOR_COST, TERM_COST, TERM_FEATURE_COST = 20, 2, 1 / 2  # The costs of per-column terms.
FEATURES_PER_COLUMN = {"gaussian": 2, "kde": N_KNOTS}
SPARSE_ROW_FEATURES = 1024  # The number of dense features that cost as much as one sparse row.


def select_fit_backend(
    families: Sequence[Family], schema: Schema, n_rows: int, is_sparse: bool = False
) -> Backend:
    def estimate_size(family: Family, learner: Learner | None = None) -> float:
        learner, n_members = learner or family.learner, family.n_members
        if isinstance(get_predictor(learner), Tree):
            # Only trees in the standard shape can be grown within a fit on NumPy.
            if not can_pad_trees(learner, schema.blocks, schema.n_outputs, n_rows, n_members):
                return math.inf
            return estimate_size(family, learner.filter) if isinstance(learner, Filtered) else 0
        if isinstance(learner, Filtered):  # The filter scores all rows, for all members at once.
            fit_size = sum(estimate_size(family, part) for part in learner.wrapped)
            return fit_size + estimate_linear_scoring_size(schema, n_rows, n_members)
        if isinstance(learner, Additive) and len(families) == n_members == 1:
            # For one logit, SciPy's sparse products are faster than XLA's loops at any size.
            return estimate_iterative_size(schema, n_rows, 1) / 4 if schema.n_logits > 1 else 0
        if not supports_protocol(learner, Linear):
            return estimate_iterative_size(schema, n_rows, n_members)
        row_cost = n_members * DRAW_COST + estimate_product_cost(schema, n_members, is_sparse)
        return (n_rows * row_cost + estimate_parameter_cost(schema, n_members)) / MAX_LINEAR_SIZE

    return select_family_backend(families, schema, estimate_size)


def select_scoring_backend(
    params: Params, n_rows: int, is_sparse: bool = False, n_column_terms: int = 0
) -> Backend:
    """`n_column_terms` is the number of terms computed per member, row and column, if any."""
    schema = params.schema

    def estimate_size(family: Family) -> float:
        learner, n_members = get_predictor(family.learner), family.n_members
        if isinstance(learner, Tree):
            class_factor = max(schema.n_outputs / CLASSES_PER_TRAVERSAL, 1)
            return n_rows * n_members * class_factor / MAX_TREE_SCORING_SIZE
        if not supports_protocol(learner, Linear):
            return estimate_iterative_size(schema, n_rows, n_members)
        size = estimate_linear_scoring_size(schema, n_rows, n_members, is_sparse)
        if n_column_terms:
            size += estimate_column_terms_size(schema, n_rows * n_members * n_column_terms)
        return size

    return select_family_backend(params.model.families, schema, estimate_size)


def select_pooling_backend(how: Pooling, posteriors: object, n_values: int) -> Backend:
    if callable(how) or (isinstance(posteriors, jax.Array) and forced_path.value != "numpy"):
        return "jax"
    return select_backend(lambda: n_values * POOLING_COST / MAX_LINEAR_SIZE)


def select_family_backend(
    families: Sequence[Family], schema: Schema, estimate_size: Callable[[Family], float]
) -> Backend:
    if has_user_code(families, schema):
        return "jax"
    return select_backend(lambda: sum(map(estimate_size, families)))


def select_backend(estimate_size: Callable[[], float]) -> Backend:
    """`estimate_size` returns at most 1 for a small job, and infinity for one that needs JAX."""
    if not is_default_path() or is_transformed():
        return "jax"
    if backend := active_backend.get():
        return backend
    if forced_path.value == "numpy":
        return "numpy" if estimate_size() < math.inf else "jax"
    is_on_one_cpu = jax.local_device_count() == 1 and not is_accelerator_backend()
    return "numpy" if is_on_one_cpu and estimate_size() <= 1 else "jax"


def has_user_code(families: Sequence[Family], schema: Schema) -> bool:
    """Return whether a learner, pooling or likelihood is user-defined, and so may require JAX."""
    if any(not runs_on_numpy(f.learner) or callable(f.pooling) for f in families):
        return True
    return not all(isinstance(block.likelihood, str) for block in schema.blocks)


def estimate_iterative_size(schema: Schema, n_rows: int, n_members: int) -> float:
    n_logits = schema.n_logits
    return n_rows * schema.n_columns * n_members * n_logits**0.5 / MAX_ITERATIVE_SIZE


def estimate_linear_scoring_size(
    schema: Schema, n_rows: int, n_members: int, is_sparse: bool = False
) -> float:
    class_cost = n_members * POOLING_COST + estimate_product_cost(schema, n_members, is_sparse)
    row_cost = schema.n_outputs * class_cost
    return (n_rows * row_cost + estimate_parameter_cost(schema, n_members)) / MAX_LINEAR_SIZE


def estimate_column_terms_size(schema: Schema, n_vectors: int) -> float:
    """The size of computing and reducing `n_vectors` vectors that have one term per column."""
    feature_cost = count_row_features(schema) * TERM_FEATURE_COST
    return n_vectors * (VECTOR_COST + schema.n_columns * TERM_COST + feature_cost) / MAX_LINEAR_SIZE


def estimate_product_cost(schema: Schema, n_members: int, is_sparse: bool) -> float:
    """The cost of computing one row's features, and of multiplying them for all members."""
    return count_row_features(schema, is_sparse) * (FEATURE_COST + n_members * PRODUCT_COST)


def estimate_parameter_cost(schema: Schema, n_members: int) -> float:
    n_features = sum(count_column_features(block) * len(block.columns) for block in schema.blocks)
    return n_members * schema.n_outputs * n_features * PARAMETER_COST


def count_row_features(schema: Schema, is_sparse: bool = False) -> int:
    """Count one row's features. Sparse values and look-ups count as dense ones of equal cost."""
    return sum(
        min(SPARSE_ROW_FEATURES, len(block.columns))
        if is_sparse and block.likelihood in SPARSE_LIKELIHOODS
        else min(count_column_features(block), MAX_DENSE_LEVELS) * len(block.columns)
        for block in schema.blocks
    )


def count_column_features(block: Block) -> int:
    return block.depth or FEATURES_PER_COLUMN.get(str(block.likelihood), 1)
