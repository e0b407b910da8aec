"""Text descriptions of a fitted model: a summary table, and the decision rules of a tree."""

from collections.abc import Sequence

import numpy as np

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.progress import show_progress
from jaxnb.core.settings import read_integer
from jaxnb.evaluate.inspection import Members, has_bayes_members, members
from jaxnb.inspection.tree_rules import extract_tree, format_tree, get_tree_stacks
from jaxnb.learners.tree.nodes import Nodes
from jaxnb.model.description import format_count, get_kind_name, uses_likelihoods
from jaxnb.model.params import Params, ParamsLike, read_params

MAX_LISTED_COLUMNS = 50
MAX_LISTED_CLASSES = 6


@show_progress
def summary(params: ParamsLike) -> str:
    """Extend `repr(params)` with the classes, and the usage and estimates of each column.

    Args:
        params: A fitted model.

    Returns:
        A multi-line string.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(jaxnb.summary(params).splitlines()[0])
        jaxnb model, fitted on 4 rows
    """
    params = read_params(params)
    schema, trees = params.schema, get_tree_stacks(params)
    estimates = members(params) if has_bayes_members(params) else None
    sections = [repr(params)]
    if not schema.is_numeric_target:
        sections.append(format_class_table(params, estimates))
    if params.grouping is not None:
        row_count, group_count = (round(float(count)) for count in params.grouping)
        sections.append(
            f"Dependent rows: {row_count:,} rows are copies or repeated records of an entity, and "
            f"were fitted as {format_count(group_count, 'group')}. Pass groups= to override this."
        )
    if trees:
        sections.append(format_leaf_counts(trees))
    sections.append(format_column_table(params, estimates, trees))
    omits_classes = estimates is not None and len(params.classes) > MAX_LISTED_CLASSES
    if schema.n_columns > MAX_LISTED_COLUMNS or omits_classes:
        sections.append(
            f"At most {MAX_LISTED_COLUMNS} columns and {MAX_LISTED_CLASSES} classes are shown."
        )
    return "\n\n".join(sections)


def format_class_table(params: Params, estimates: Members | None) -> str:
    table = [
        ["class", *map(str, params.classes)],
        ["rows", *(f"{count:,.0f}" for count in np.asarray(params.model.class_size))],
    ]
    if estimates is not None:
        table.append(["prior", *(f"{prior:.3f}" for prior in estimates.prior.mean(0))])
    return align_columns(table)


def format_leaf_counts(trees: Sequence[Nodes]) -> str:
    counts = np.concatenate([1 + (stack.left > 0).sum(1) for stack in trees])
    count_range = f" ({counts.min():,} to {counts.max():,})" if np.ptp(counts) else ""
    return f"Leaves per tree: {counts.mean():,.0f}{count_range}"


def format_column_table(params: Params, estimates: Members | None, trees: Sequence[Nodes]) -> str:
    schema, model = params.schema, params.model
    listed = range(min(schema.n_columns, MAX_LISTED_COLUMNS))
    usage = (np.concatenate([ensemble.columns for ensemble in model.ensembles]) != 0).mean(0)
    kind_header = "likelihood" if uses_likelihoods(model) else "kind"
    table = [
        ["column", *(str(schema.get_name(j)) for j in listed)],
        [kind_header, *(describe_column(params, j) for j in listed)],
        ["members", *(f"{usage[j]:.0%}" for j in listed)],
    ]
    if estimates is not None:
        for k, label in enumerate(params.classes[:MAX_LISTED_CLASSES]):
            mean, variance = estimates.mean[:, k], estimates.variance[:, k]
            entries = (format_mean_and_deviation(mean[:, j], variance[:, j]) for j in listed)
            table.append([f"{label!s}: mean ± sd", *entries])
    if trees:
        split_columns = np.concatenate([stack.column[stack.left > 0] for stack in trees])
        split_counts = np.bincount(split_columns, minlength=schema.n_columns)
        split_fractions = split_counts / max(len(split_columns), 1)
        table.append(["splits", *(f"{split_fractions[j]:.0%}" for j in listed)])
    return align_columns(table)


def describe_column(params: Params, column: int) -> str:
    schema = params.schema
    if categories := schema.categories_by_column.get(column):
        return f"nominal, {format_count(len(categories.non_missing_levels), 'level')}"
    unit = ", dates in seconds" if column in schema.dates else ""
    return get_kind_name(params.model, schema.likelihoods[column]) + unit


def format_mean_and_deviation(mean: AnyArray, variance: AnyArray) -> str:
    """Format the mean and standard deviation, averaged over the members with an estimate."""
    has_estimate = ~np.isnan(mean)
    if not has_estimate.any():
        return ""
    return f"{mean[has_estimate].mean():.4g} ± {variance[has_estimate].mean() ** 0.5:.3g}"


def align_columns(columns: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join(entry.ljust(width) for entry, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    )


@show_progress
def tree_text(
    params: ParamsLike, member: int = 0, *, max_depth: int | None = None, missing: bool = False
) -> str:
    """Format one tree as nested rules, with the training weight of each class at the leaves.

    Args:
        params: A model with trees.
        member: The index of the tree.
        max_depth: The maximum depth to show.
        missing: Whether to mark the branch that missing values follow.

    Returns:
        A multi-line string.

    Examples:
        >>> import jax, jaxnb
        >>> X = [{"wind": wind} for wind in (2, 4, 12, 14, 16, 30)]
        >>> y = ["row", "row", "sail", "sail", "sail", "stay"]
        >>> print(jaxnb.tree_text(jaxnb.fit(jax.random.key(0), X, y, jaxnb.decision_tree())))
        wind <= 8: row (2)
        wind > 8
        |   wind <= 23: sail (3)
        |   wind > 23: stay (1)
    """
    params = read_params(params)
    nodes = extract_tree(params, member)
    depth_limit = np.inf if max_depth is None else read_integer("max_depth", max_depth, minimum=1)
    return format_tree(params.schema, list(map(str, params.classes)), nodes, depth_limit, missing)
