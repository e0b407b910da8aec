"""Translation rules from JAX primitives to ONNX operators.

A rule takes the graph, the abstract value (shape and dtype) of the result, the operands and the
parameters of the primitive. It returns the name of its result, or a list of names. For an
unsupported case it raises `NotImplementedError` with a noun phrase that describes the case.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxnb.onnx import indexing
from jaxnb.onnx.graph import Graph, Tensor, get_storage_dtype

Rule = Callable[..., str | list[str]]
ONE = np.float64(1)
# Each of these primitives has an equivalent ONNX operator with the same name, capitalized.
DIRECT_PRIMITIVES = (
    *("abs", "sign", "floor", "ceil", "sqrt", "div"),
    *("exp", "log", "tanh", "erf", "sin", "cos", "pow"),
)


def make_scalar_like(x: Any, number: float) -> np.ndarray:
    return np.array(number, get_storage_dtype(x.dtype))


def make_direct_rule(operator: str) -> Rule:
    return lambda graph, out, *operands, **_: graph(operator, *operands)


def wrap_integer_overflow(graph: Graph, out: Any, x: str) -> str:
    """Emulate the overflow of `out.dtype`, since the graph stores all integers as int64."""
    if out.dtype.kind not in "iu" or out.dtype.itemsize == 8:
        return x
    min_value, mask = np.int64(np.iinfo(out.dtype).min), np.int64(2 ** (8 * out.dtype.itemsize) - 1)
    if not min_value:
        return graph("BitwiseAnd", x, mask)
    return graph("Add", graph("BitwiseAnd", graph("Sub", x, min_value), mask), min_value)


def make_arithmetic_rule(operator: str) -> Rule:
    return lambda graph, out, *operands, **_: wrap_integer_overflow(
        graph, out, graph(operator, *operands)
    )


def make_logical_rule(operator: str) -> Rule:
    def translate_logical(graph: Graph, out: Any, *operands: Tensor) -> str:
        if out.dtype.kind == "b":
            return graph(operator, *operands)
        result = graph(f"Bitwise{operator}", *operands)
        # Only the Not operator can overflow the range of `out.dtype`.
        return wrap_integer_overflow(graph, out, result) if operator == "Not" else result

    return translate_logical


def cast_boolean_to_integer(graph: Graph, x: Tensor) -> str:
    """Cast a boolean `x` to int64, since ONNX cannot compare or reduce booleans."""
    return graph.add_cast(x, np.int64) if x.dtype.kind == "b" else x.name


def make_comparison_rule(operator: str) -> Rule:
    return lambda graph, out, a, b: graph(
        operator, cast_boolean_to_integer(graph, a), cast_boolean_to_integer(graph, b)
    )


def translate_total_order_less(graph: Graph, out: Any, a: Tensor, b: Tensor) -> str:
    """Less-than in sort order, in which NaN is the largest value."""
    less = graph("Less", cast_boolean_to_integer(graph, a), cast_boolean_to_integer(graph, b))
    if a.dtype.kind != "f":
        return less
    return graph("Or", less, graph("And", graph("IsNaN", b), graph("Not", graph("IsNaN", a))))


def make_min_max_rule(operator: str, boolean_operator: str) -> Rule:
    return lambda graph, out, a, b: graph(
        boolean_operator if out.dtype.kind == "b" else operator, a, b
    )


def translate_convert(graph: Graph, out: Any, x: Tensor, **_: Any) -> str:
    # XLA saturates out-of-range values and maps NaN to 0.
    if x.dtype.kind == "f" and out.dtype.kind in "iu":
        limits, as_float64 = np.iinfo(out.dtype), graph.add_cast(x, np.float64)
        bounds = np.float64(limits.min), np.float64(min(limits.max, 2**62))
        without_nan = graph("Where", graph("IsNaN", x), np.float64(0), as_float64)
        return graph.add_cast(graph("Clip", without_nan, *bounds), out.dtype)
    has_same_storage = get_storage_dtype(x.dtype) == get_storage_dtype(out.dtype)
    name = x.name if has_same_storage else graph.add_cast(x, out.dtype)
    return name if np.can_cast(x.dtype, out.dtype) else wrap_integer_overflow(graph, out, name)


def make_float64_rule(formula: Callable[[Graph, str], str]) -> Rule:
    """Emulate a function that runtimes lack by evaluating `formula` in float64.

    The wider dtype preserves the digits that adding 1 would lose.
    """
    return lambda graph, out, x, **_: graph.add_cast(
        formula(graph, graph.add_cast(x, np.float64)), out.dtype
    )


def add_asinh(graph: Graph, x: str) -> str:
    root = graph("Sqrt", graph("Add", graph("Mul", x, x), ONE))
    return graph("Mul", graph("Sign", x), graph("Log", graph("Add", graph("Abs", x), root)))


def translate_integer_pow(graph: Graph, out: Any, x: Tensor, *, y: int) -> str:
    if y == 0:
        return graph.add_expand(make_scalar_like(out, 1), out.shape)
    power = wrap_integer_overflow(graph, out, reduce(partial(graph, "Mul"), [x.name] * abs(y)))
    return power if y > 0 else graph("Reciprocal", power)


def add_power_of_two(graph: Graph, exponent: Tensor) -> str:
    return graph("Gather", 2 ** np.arange(63, dtype=np.int64), graph("Min", exponent, np.int64(62)))


def translate_shift_right_arithmetic(graph: Graph, out: Any, x: Tensor, shift: Tensor) -> str:
    """Floor division by 2**shift. BitShift requires unsigned inputs, and Div rounds toward 0."""
    divisor = add_power_of_two(graph, shift)
    return graph("Div", graph("Sub", x, graph("Mod", x, divisor)), divisor)


def translate_shift_right_logical(graph: Graph, out: Any, x: Tensor, shift: Tensor) -> str:
    bits = graph("BitwiseAnd", x, np.int64(2 ** min(8 * x.dtype.itemsize, 63) - 1))
    return graph("Div", bits, add_power_of_two(graph, shift))


def translate_select(
    graph: Graph, out: Any, selector: Tensor, first_case: Tensor, *other_cases: Tensor
) -> str:
    result = first_case.name
    for index, case in enumerate(other_cases, 1):
        is_case = (
            selector if selector.dtype.kind == "b" else graph("Equal", selector, np.int64(index))
        )
        result = graph.add_where(is_case, case, result, out.dtype)
    return result


def make_reduction_rule(operator: str) -> Rule:
    def translate_reduction(
        graph: Graph, out: Any, x: Tensor, *, axes: Sequence[int], **_: Any
    ) -> str:
        if not axes:
            return x.name
        if any(x.shape[axis] == 0 for axis in axes) and x.dtype.kind == "b":
            return graph.add_expand(np.bool_(operator == "ReduceMin"), out.shape)
        operand = cast_boolean_to_integer(graph, x)
        result = graph(operator, operand, graph.add_sizes(axes), keepdims=0)
        if x.dtype.kind == "b":
            return graph.add_cast(result, bool)
        return wrap_integer_overflow(graph, out, result)

    return translate_reduction


def translate_cumsum(graph: Graph, out: Any, x: Tensor, *, axis: int, reverse: bool) -> str:
    result = graph("CumSum", x, graph.add_size(axis), reverse=int(reverse))
    return wrap_integer_overflow(graph, out, result)


def make_arg_reduction_rule(operator: str) -> Rule:
    return lambda graph, out, x, axes, **_: graph(
        operator, cast_boolean_to_integer(graph, x), axis=axes[0], keepdims=0
    )


def translate_sort(
    graph: Graph, outs: Any, *operands: Tensor, dimension: int, num_keys: int, **_: Any
) -> list[str]:
    key = operands[0]
    if num_keys > 1 or key.dtype.kind == "f":  # TopK does not define an order for NaN.
        raise NotImplementedError("a sort with float keys or with several keys")
    inputs = cast_boolean_to_integer(graph, key), graph.add_sizes([key.shape[dimension]])
    # TopK is a stable sort.
    order = graph.add_node("TopK", inputs, 2, axis=dimension, largest=0)[1]
    return [graph("GatherElements", x, order, axis=dimension) for x in operands]


def translate_dot_general(
    graph: Graph, out: Any, a: Tensor, b: Tensor, dimension_numbers: Any, **_: Any
) -> str:
    def reshape_to_matrices(x: Tensor, operand_index: int) -> str:
        contracted, batch = (axes[operand_index] for axes in dimension_numbers)
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        groups = (batch, contracted, free) if operand_index else (batch, free, contracted)
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        name = x.name if x.dtype == out.dtype else graph.add_cast(x, out.dtype)
        ordered = graph.add_transpose(name, [axis for group in groups for axis in group])
        return graph.add_reshape(ordered, sizes if batch else sizes[1:])

    product = graph("MatMul", reshape_to_matrices(a, 0), reshape_to_matrices(b, 1))
    return wrap_integer_overflow(graph, out, graph.add_reshape(product, out.shape))


def translate_reshape(
    graph: Graph, out: Any, x: Tensor, *sizes: Any, dimensions: Any = None, **_: Any
) -> str:
    return graph.add_reshape(graph.add_transpose(x, dimensions or ()), out.shape)


def translate_broadcast(
    graph: Graph, out: Any, x: Tensor, *, broadcast_dimensions: Any, **_: Any
) -> str:
    size_by_axis = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = tuple(size_by_axis.get(axis, 1) for axis in range(len(out.shape)))
    name = graph.add_reshape(x, shape)
    return name if shape == out.shape else graph.add_expand(name, out.shape)


def translate_stack(graph: Graph, out: Any, *parts: Tensor, axis: int) -> str:
    expanded = (graph("Unsqueeze", part, graph.add_sizes([axis])) for part in parts)
    return graph("Concat", *expanded, axis=axis)


def translate_iota(graph: Graph, out: Any, *, dimension: int, **_: Any) -> str:
    indices = indexing.add_index_range(graph, out.shape, dimension)
    return graph.add_expand(graph.add_cast(indices, out.dtype), out.shape)


RULES: dict[str, Rule] = {
    **{name: make_direct_rule(name.title()) for name in DIRECT_PRIMITIVES},
    **{name: make_arithmetic_rule(name.title()) for name in ("add", "sub", "mul", "neg")},
    **{name: make_logical_rule(name.title()) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("stop_gradient", "copy"), lambda graph, out, x: x.name),
    "logistic": make_direct_rule("Sigmoid"),
    "log1p": make_float64_rule(lambda graph, x: graph("Log", graph("Add", x, ONE))),
    "expm1": make_float64_rule(lambda graph, x: graph("Sub", graph("Exp", x), ONE)),
    "asinh": make_float64_rule(add_asinh),
    "rsqrt": lambda graph, out, x, **_: graph("Reciprocal", graph("Sqrt", x)),
    "square": partial(translate_integer_pow, y=2),
    "integer_pow": translate_integer_pow,
    "rem": lambda graph, out, a, b: graph("Mod", a, b, fmod=1),
    "shift_left": lambda graph, out, x, shift: wrap_integer_overflow(
        graph, out, graph("Mul", x, add_power_of_two(graph, shift))
    ),
    "shift_right_arithmetic": translate_shift_right_arithmetic,
    "shift_right_logical": translate_shift_right_logical,
    "max": make_min_max_rule("Max", "Or"),
    "min": make_min_max_rule("Min", "And"),
    "clamp": lambda graph, out, low, x, high: graph("Min", graph("Max", x, low), high),
    "eq": make_direct_rule("Equal"),
    "ne": lambda graph, out, a, b: graph("Not", graph("Equal", a, b)),
    "lt": make_comparison_rule("Less"),
    "le": make_comparison_rule("LessOrEqual"),
    "gt": make_comparison_rule("Greater"),
    "ge": make_comparison_rule("GreaterOrEqual"),
    "lt_to": translate_total_order_less,
    "le_to": lambda graph, out, a, b: graph("Not", translate_total_order_less(graph, out, b, a)),
    "is_finite": lambda graph, out, x: graph("Less", graph("Abs", x), make_scalar_like(x, np.inf)),
    "select_n": translate_select,
    "convert_element_type": translate_convert,
    "reduce_sum": make_reduction_rule("ReduceSum"),
    "reduce_prod": make_reduction_rule("ReduceProd"),
    **dict.fromkeys(("reduce_max", "reduce_or"), make_reduction_rule("ReduceMax")),
    **dict.fromkeys(("reduce_min", "reduce_and"), make_reduction_rule("ReduceMin")),
    "argmax": make_arg_reduction_rule("ArgMax"),
    "argmin": make_arg_reduction_rule("ArgMin"),
    "cumsum": translate_cumsum,
    "sort": translate_sort,
    "dot_general": translate_dot_general,
    "reshape": translate_reshape,
    "squeeze": lambda graph, out, x, **_: graph.add_reshape(x, out.shape),
    "transpose": lambda graph, out, x, permutation: graph.add_transpose(x, permutation),
    "broadcast_in_dim": translate_broadcast,
    "concatenate": lambda graph, out, *parts, dimension: graph("Concat", *parts, axis=dimension),
    "stack": translate_stack,
    "tile": lambda graph, out, x, reps: graph("Tile", x, graph.add_sizes(reps)),
    "iota": translate_iota,
    "dim_as_value": lambda graph, out, dim: graph.add_size(dim),
    "slice": indexing.translate_slice,
    "dynamic_slice": indexing.translate_dynamic_slice,
    "rev": indexing.translate_rev,
    "split": indexing.translate_split,
    "unstack": indexing.translate_unstack,
    "pad": indexing.translate_pad,
    "gather": indexing.translate_gather,
    "scatter": partial(indexing.translate_scatter, "none"),
    "scatter-add": partial(indexing.translate_scatter, "add"),
}
