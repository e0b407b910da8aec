"""Extract decision trees from a model, and format them as nested rules."""

from typing import Any

import numpy as np

from jaxnb.backend.double_float import from_double_float
from jaxnb.core.settings import check_concrete, read_integer
from jaxnb.core.wrapper import get_predictor
from jaxnb.learners.tree.learner import Tree
from jaxnb.learners.tree.nodes import Nodes
from jaxnb.model.description import format_count
from jaxnb.model.params import Params
from jaxnb.tables.schema import Schema

SIGNIFICANT_DIGITS = 6


def get_tree_stacks(params: Params) -> list[Nodes]:
    """The stacked members of each tree family, as NumPy arrays."""
    ensembles = params.model.ensembles
    stacks = [
        ensemble.members
        for ensemble in ensembles
        if isinstance(get_predictor(ensemble.family.learner), Tree)
    ]
    return [Nodes._make(map(np.asarray, stack)) for stack in stacks]


def extract_tree(params: Params, member: int) -> Any:
    """Return the nodes of tree `member`, with each field as a Python list."""
    check_concrete("tree_text", params)
    trees = [
        (stack, index) for stack in get_tree_stacks(params) for index in range(len(stack.left))
    ]
    if not trees:
        raise ValueError("params has no trees. Use jaxnb.summary or jaxnb.members.")
    if read_integer("member", member, minimum=0) >= len(trees):
        raise ValueError(
            f"member is {member}, but the model has {format_count(len(trees), 'tree')}. "
            f"Pass an index from 0 to {len(trees) - 1}."
        )
    stack, index = trees[member]
    tree = Nodes._make(array[index] for array in stack)
    tree = tree._replace(threshold=from_double_float(tree.threshold))  # type: ignore[arg-type]
    return Nodes._make(array.tolist() for array in tree)  # Lists are faster to index.


def format_tree(
    schema: Schema, classes: list[str], nodes: Any, depth_limit: int | float, mark_missing: bool
) -> str:
    """Format the tree from `extract_tree` as one indented line per branch."""
    if nodes.left[0] == 0:
        return describe_leaf(nodes, 0, classes)
    lines: list[str] = []

    def list_branches(parent: int, depth: int) -> list[tuple[int, str, int]]:
        """The (child, condition, depth) of the right, then the left child, in stack order."""
        conditions = describe_split(schema, nodes, parent, mark_missing)
        return [(nodes.left[parent] + side, conditions[side], depth) for side in (1, 0)]

    stack = list_branches(0, 1)
    while stack:  # An explicit stack supports trees deeper than the recursion limit.
        child, condition, depth = stack.pop()
        line = "|   " * (depth - 1) + condition
        if nodes.left[child] == 0:
            line += f": {describe_leaf(nodes, child, classes)}"
        elif depth == depth_limit:
            line += ": …"
        else:
            stack += list_branches(child, depth + 1)
        lines.append(line)
    return "\n".join(lines)


def get_list_slice(nodes: Nodes, node: int) -> slice:
    """The slice of `node` in the flat arrays of level codes, or of leaf labels and weights."""
    return slice(nodes.list_start[node], nodes.list_stop[node])


def describe_leaf(nodes: Nodes, node: int, classes: list[str]) -> str:
    list_slice = get_list_slice(nodes, node)
    entries = zip(nodes.weights[list_slice], nodes.labels[list_slice], strict=True)
    sorted_entries = sorted(entries, key=lambda entry: (-entry[0], entry[1]))
    texts = (f"{classes[k]} ({weight:.{SIGNIFICANT_DIGITS}g})" for weight, k in sorted_entries)
    return ", ".join(texts) or "no rows"


def describe_split(schema: Schema, nodes: Any, node: int, mark_missing: bool) -> list[str]:
    """Return the conditions of the left and the right branch of `node`."""
    column, threshold = nodes.column[node], nodes.threshold[node]
    name = f"x[{column}]" if schema.names is None else schema.get_name(column)
    codes, missing_side = nodes.codes[get_list_slice(nodes, node)], nodes.missing_right[node]
    categories = schema.categories_by_column.get(column)
    if codes:
        values = schema.categories_by_column[column].values
        levels = ", ".join(
            "missing" if values[code] is None else str(values[code]) for code in codes
        )
        # If missing values are encoded as a level, the level set already determines their branch.
        mark_missing &= values[-1] is not None
        conditions = [f"{name} not in {{{levels}}}"] * 2
        conditions[nodes.listed_right[node]] = f"{name} in {{{levels}}}"
    elif threshold == np.inf or (categories is not None and not categories.ordered):
        return [f"{name} is {'missing' if side == missing_side else 'present'}" for side in (0, 1)]
    else:
        value = describe_threshold(schema, column, threshold)
        conditions = [f"{name} <= {value}", f"{name} > {value}"]
    conditions[missing_side] += " or missing" * mark_missing
    return conditions


def describe_threshold(schema: Schema, column: int, threshold: float) -> str:
    if column in schema.categories_by_column:
        return str(schema.categories_by_column[column].values[int(threshold)])
    if column in schema.dates:
        return str(np.datetime64(round(threshold), "s")).removesuffix("T00:00:00")
    # A double-float has 13 significant digits. Fewer are shown if the difference is only the
    # rounding error of a float32 column.
    rounded = f"{threshold:.{SIGNIFICANT_DIGITS}g}"
    is_close = abs(float(rounded) - threshold) <= 2e-7 * abs(threshold) < 1e-3
    return rounded if is_close else f"{threshold:.13g}"
