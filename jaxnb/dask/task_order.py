"""Derive the row orders of a Dask task graph from an allowlist of order-preserving operations.

A row order is a name: `INPUT_ORDER`, `INDEX_ORDER`, or that of an operation whose output order the
rows still have. Two collections can be paired by position if they have a row order in common. An
operation that is not on the allowlist has only its own name as its row order.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from dask._task_spec import Alias, DataNode, Task, TaskRef, convert_legacy_graph
from dask.core import toposort
from dask.dataframe.dask_expr import _expr
from dask.utils import M, funcname

RowOrders: TypeAlias = frozenset[str]

INPUT_ORDER = "input"  # The row order of the source file, array or pandas object.
INDEX_ORDER = "index"  # The ascending order of a pandas index that is not a range.

# The order-preserving expression classes. Their subclasses are also allowed, except `Split`, which
# Dask marks as element-wise although it may shuffle rows.
FRAME_CLASSES = frozenset(
    """Elemwise UFuncElemwise MaybeAlignPartitions Filter Query DropnaFrame DropnaSeries LocSlice
    Categorize CatBlockwise GetDummies Repartition FFill BFill FillnaCheck Shift Diff
    CumulativeAggregations RollingReduction ConcatIndexed ConcatUnindexed""".split()  # noqa: SIM905
)
# Order-preserving Dask and NumPy functions, in addition to the element-wise ones.
TASK_FUNCTIONS = frozenset(
    """values astype nan_to_num where clip round around copy asarray asanyarray getitem_variadic
    concatenate concatenate3 concatenate_shaped concatenate_arrays _concat concat boundary_slice
    _sqrt safe_sqrt _matmul _tensordot reshape split_evenly loc _return_input _to_string_dtype
    _partition_from_array""".split()  # noqa: SIM905
)
INDEXING_FUNCTIONS = frozenset({"getitem", "_getitem", "getter", "getter_nofancy", "getter_inline"})
REDUCTION = re.compile(r"-(aggregate|partial)-[0-9a-f]+$")
NAME_SUFFIX = re.compile(r"((?<=^read_parquet)-fused|(?<=rechunk)-merge)?-[0-9a-f]+$")
SOURCE_OPERATIONS = frozenset(
    """array from zarr read read_parquet normal standard_normal uniform random random_sample randint
    integers""".split()  # noqa: SIM905
)


def is_order_preserving_class(expression_class: type) -> bool:
    names = {base.__name__ for base in expression_class.__mro__}
    return "Split" not in names and not names.isdisjoint(FRAME_CLASSES)


@cache
def list_frame_functions() -> list[Any]:
    """Return the task functions of the order-preserving frame operations."""
    classes = [_expr.Blockwise]
    for expression_class in classes:
        classes += expression_class.__subclasses__()
    return [c.operation for c in classes if is_order_preserving_class(c) and c.operation]


def has_sorted_labels(index: Any) -> bool:
    """Whether a pandas index could be the result of sorting by it."""
    return type(index).__name__ != "RangeIndex" and index.is_monotonic_increasing


def find_task_orders(graph: Mapping, keys: Iterable[Any], has_lengths: bool = False) -> RowOrders:
    """Return the row orders of the partitions `keys`.

    `has_lengths` is True for an array with known chunk lengths.
    """
    outer_tasks = dict(graph) | convert_legacy_graph(dict(graph))  # The conversion drops futures.
    tasks = inline_fused_tasks(outer_tasks)
    reordering_names = find_partition_reorderings(tasks)
    partitioned_names = {key[0] for key in tasks if is_partition(key) and key[1] != 0}
    has_lengths &= not any(re.search(r"\bvalues-", get_key_name(key)) for key in tasks)
    dependencies = {key: list_dependencies(task, tasks) for key, task in tasks.items()}
    orders: dict[Any, RowOrders] = {}
    row_keys = set()  # The keys of partitions and of all tasks that depend on them.
    for key in toposort(tasks, dependencies):
        task, name = tasks[key], get_key_name(key)
        inputs = [k for k in dependencies[key] if k in row_keys]
        if inputs or is_partition(key):
            row_keys.add(key)
        if not inputs:
            inherited = find_source_orders(key, task, dependencies[key], has_lengths)
        elif REDUCTION.search(name):
            # Skip the reduction's first stage, which is an arbitrary function of one chunk.
            chunks = [k for stage in inputs for k in dependencies[stage] if k in row_keys]
            inherited = frozenset.intersection(*(orders[k] for k in chunks or inputs))
        elif name not in reordering_names and is_order_preserving_task(task, tasks):
            if name in partitioned_names and is_elementwise(get_function(task)):
                inputs = [k for k in inputs if get_key_name(k) in partitioned_names] or inputs
            inherited = frozenset.intersection(*(orders[k] for k in inputs))
        else:
            inherited = frozenset()
        # A fused task runs once for each collection that contains it, so its order is not shared.
        orders[key] = inherited | {name} if key in outer_tasks else inherited
    return frozenset.intersection(*(orders[key] for key in keys))


def get_key_name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def is_partition(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) > 1 and isinstance(key[1], int | np.integer)


def list_dependencies(task: Any, tasks: Mapping) -> list[Any]:
    """Return the dependencies of `task`, excluding a future's reference to its own key."""
    task_key = getattr(task, "key", None)
    return [key for key in getattr(task, "dependencies", ()) if key in tasks and key != task_key]


def inline_fused_tasks(tasks: Mapping) -> dict[Any, Any]:
    inlined: dict[Any, Any] = {}
    for key, task in tasks.items():
        if isinstance(task, Task) and funcname(task.func) == "_execute_subgraph":
            subgraph, output_key = task.args[:2]
            inlined |= {key: Alias(key, output_key)} | inline_fused_tasks(subgraph)
        else:
            inlined.setdefault(key, task)  # A fused task's output has an alias of the same key.
    return inlined


def find_source_orders(
    key: Any, task: Any, dependencies: list[Any], has_lengths: bool
) -> RowOrders:
    """Return the row orders of a source task, which loads rows or contains persisted rows."""
    name = get_key_name(key)
    if name.startswith("frompandas") and isinstance(task, DataNode):
        if name.count("-") == 1:
            return frozenset({INDEX_ORDER if has_sorted_labels(task.value.index) else INPUT_ORDER})
    elif isinstance(task, Task) or dependencies or not is_partition(key):
        return frozenset({INPUT_ORDER})
    # A persisted partition's key names only its last operations; a "fused" key omits some of them.
    operations = NAME_SUFFIX.sub("", name).split("-")
    starts_at_source = operations[0] in SOURCE_OPERATIONS or has_lengths
    is_known = starts_at_source and all(map(is_order_preserving_name, operations))
    return frozenset({INPUT_ORDER} if is_known else ())


def is_order_preserving_name(name: str) -> bool:
    frame_names = set(map(funcname, list_frame_functions())) - {"operation"}
    known_names = SOURCE_OPERATIONS | TASK_FUNCTIONS | frame_names | {"rechunk"}
    return name in known_names or is_elementwise(getattr(operator, name, getattr(np, name, None)))


def get_function(task: Any) -> Any:
    """Return the function that `task` applies, without Dask's wrappers."""
    function, keywords = getattr(task, "func", None), getattr(task, "kwargs", {})
    while isinstance(function, partial):
        keywords, function = function.keywords | keywords, function.func
    return keywords.get("_func") or keywords.get("enforce_dtype_function") or function


def is_elementwise(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return function.signature is None
    is_operator = getattr(function, "__module__", None) == "_operator"
    return is_operator and function not in (operator.getitem, operator.matmul)


def is_order_preserving_task(task: Any, tasks: Mapping) -> bool:
    if isinstance(task, Alias):
        return True
    function = get_function(task)
    if is_elementwise(function) or function is M.reshape:
        return True
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    name = funcname(function) if package in ("dask", "numpy", "_operator") else None
    if name in INDEXING_FUNCTIONS:
        return is_ascending(get_row_indexer(task, tasks))
    if name == "concatenate_arrays":  # This task is the last stage of indexing by an array.
        _, sorter, axis = task.args
        return axis != 0 or is_ascending(resolve_argument(sorter, tasks)[1])
    return name in TASK_FUNCTIONS or any(function is known for known in list_frame_functions())


def resolve_argument(argument: Any, tasks: Mapping) -> Any:
    if isinstance(argument, TaskRef):
        argument = tasks.get(argument.key)
    return argument() if isinstance(argument, DataNode) else argument


def get_row_indexer(task: Any, tasks: Mapping) -> Any:
    """Return an indexing task's indexer for axis 0. Column labels and masks keep row order."""
    indexer = resolve_argument(task.args[1], tasks)
    if funcname(task.func) == "_getitem":
        indexer = indexer[1]
    if isinstance(indexer, Task) and not indexer.dependencies:
        indexer = indexer()
    if isinstance(indexer, tuple) and indexer:
        return indexer[0]
    return indexer if isinstance(indexer, slice | np.ndarray) else slice(None)


def is_ascending(indexer: Any) -> bool:
    if isinstance(indexer, slice):
        return indexer.step is None or indexer.step > 0
    if isinstance(indexer, np.ndarray) and indexer.ndim == 1:
        return indexer.dtype == bool or bool((indexer[1:] >= indexer[:-1]).all())
    return indexer is Ellipsis


def find_partition_reorderings(tasks: Mapping) -> set[str]:
    """Return the operations whose partitions do not read an input in ascending order."""
    reads = defaultdict(list)
    for key, task in tasks.items():
        # The tasks that split chunks are numbered by a counter, and not by their rows.
        if not is_partition(key) or get_key_name(key).startswith(("rechunk-", "shuffle-split")):
            continue
        is_take = isinstance(task, Task) and funcname(task.func) == "_getitem"
        indexer = get_row_indexer(task, tasks) if is_take else None
        first_row = indexer[0] if isinstance(indexer, np.ndarray) and indexer.size else 0
        for source in filter(is_partition, list_dependencies(task, tasks)):
            if not get_key_name(source).startswith("shuffle-"):
                reads[key[0], key[2:], source[0]].append((key[1], source[1], first_row))
    return {
        name
        for (name, _, _), entries in reads.items()
        if (positions := [entry[1:] for entry in sorted(entries)]) != sorted(positions)
    }
