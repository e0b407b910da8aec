"""Derive a Dask frame's row orders, as defined in `task_order`, from its expression."""

from functools import cache
from typing import Any

from dask.dataframe.dask_expr import _expr
from dask.dataframe.dask_expr.io import BlockwiseIO, FromGraph, FromPandas
from dask.dataframe.dask_expr.io._delayed import FromDelayed

from jaxnb.dask.task_order import (
    INDEX_ORDER,
    INPUT_ORDER,
    RowOrders,
    find_task_orders,
    has_sorted_labels,
    is_order_preserving_class,
)

# These operations align their other operands to the first operand's index.
FIRST_OPERAND_CLASSES = (_expr.Assign, _expr.AssignAlign, _expr.Filter, _expr.FilterAlign)


def find_frame_orders(frame: Any) -> RowOrders:
    @cache
    def find_orders(name: str) -> RowOrders:
        expression = expressions[name]
        if isinstance(expression, FromPandas):
            return find_pandas_orders(expression.operand("frame").index, expression.sort) | {name}
        if isinstance(expression, FromGraph):
            return find_task_orders(expression.operand("layer"), expression.operand("keys"))
        if isinstance(expression, FromDelayed):
            return find_task_orders(expression.__dask_graph__(), expression.__dask_keys__())
        if isinstance(expression, BlockwiseIO):
            return frozenset({INPUT_ORDER, name})
        inputs = {operand._name: operand for operand in list_row_inputs(expression)}
        expressions.update(inputs)
        if not inputs:
            return frozenset({name})
        return frozenset.intersection(*map(find_orders, inputs)) | {name}

    expressions = {frame.expr._name: frame.expr}
    return find_orders(frame.expr._name)


def find_pandas_orders(index: Any, is_sorted_by_dask: bool = False) -> RowOrders:
    """`from_pandas` sorts the rows by their index, unless it is given `sort=False`."""
    if is_sorted_by_dask and not index.is_monotonic_increasing:
        return frozenset({INDEX_ORDER})
    return frozenset({INPUT_ORDER, INDEX_ORDER} if has_sorted_labels(index) else {INPUT_ORDER})


def list_row_inputs(expression: Any) -> list[Any]:
    """Return the operands whose row order `expression` preserves, if it is on the allowlist."""
    name, operands = type(expression).__name__, expression.dependencies()
    if name == "Fused":
        return expression.exprs[:1]
    if name == "Partitions":
        is_allowed = list(expression.partitions) == sorted(expression.partitions)
    elif name == "Concat":
        is_allowed = not expression.interleave_partitions
    else:
        is_allowed = is_order_preserving_class(type(expression))
    if not is_allowed or not operands:
        return []
    if isinstance(expression, FIRST_OPERAND_CLASSES):
        return operands[:1]
    # Operands with fewer axes are broadcast.
    max_ndim = max(operand.ndim for operand in operands)
    return [operand for operand in operands if operand.ndim == max_ndim or name == "Concat"]
