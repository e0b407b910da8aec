"""An incremental builder for ONNX graphs."""

import ast
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

ROWS = "rows"  # The name of the only dynamic dimension.
SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}


@dataclass(frozen=True)
class Tensor:
    """A named value in the graph, with its JAX shape and dtype."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


def get_storage_dtype(dtype: Any) -> np.dtype:
    """Map all integer dtypes to int64, since runtimes lack most operators for other widths."""
    return np.dtype(np.int64 if np.dtype(dtype).kind in "iu" else dtype)


def get_onnx_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(get_storage_dtype(dtype))


class Graph:
    """An ONNX graph under construction. The `add_*` methods return their output names."""

    def __init__(self, inputs: Sequence[str], parent: "Graph | None" = None) -> None:
        """The length of `inputs[0]` is the row count. The body of a loop has a `parent`."""
        self.inputs, self.input_names = inputs, set(inputs)
        self.root: Graph = self if parent is None else parent.root
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.cached_names: dict[Any, str] = {}  # Deduplicates constants and size vectors.
        self.name_counter = itertools.count()

    def generate_name(self) -> str:
        names = (f"_{number}" for number in self.root.name_counter)
        return next(name for name in names if name not in self.root.input_names)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, and return the name of that output."""
        return self.add_node(operator, inputs, 1, **attributes)[0]

    def add_node(
        self, operator: str, inputs: Iterable[Any], n_results: int, **attributes: Any
    ) -> list[str]:
        """Add one node. Each of the `inputs` is a `Tensor`, a value name or a constant."""
        results = [self.generate_name() for _ in range(n_results)]
        names = list(map(self.resolve_name, inputs))
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results

    def resolve_name(self, value: Any) -> str:
        """Return the name of `value`. A constant is added to the root graph on first use."""
        if isinstance(value, Tensor | str):
            return value if isinstance(value, str) else value.name
        array, root = np.asarray(value, order="C"), self.root
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        cache_key = array.dtype, array.shape, hashlib.sha256(content).digest()
        if cache_key not in root.cached_names:
            name = root.generate_name()
            root.constants[name] = array
            # Narrow integers keep their dtype and are cast in the graph, to reduce the file size.
            has_storage_dtype = array.dtype == get_storage_dtype(array.dtype)
            root.cached_names[cache_key] = (
                name if has_storage_dtype else root.add_cast(name, array.dtype)
            )
        return root.cached_names[cache_key]

    def add_cast(self, x: Any, dtype: Any) -> str:
        return self("Cast", x, to=get_onnx_element_type(dtype))

    def add_sizes(self, sizes: Iterable[Any]) -> str:
        """Add an int64 vector of integers and of symbolic expressions in the row count."""
        texts, root = tuple(map(str, sizes)), self.root
        if not any(ROWS in text for text in texts):
            return self.resolve_name(np.array(list(map(int, texts)), np.int64))
        if texts not in root.cached_names:
            parts = [root.add_size_expression(ast.parse(text, mode="eval").body) for text in texts]
            root.cached_names[texts] = root("Concat", *parts, axis=0)
        return root.cached_names[texts]

    def add_size(self, size: Any) -> str:
        """Add one integer or symbolic size as an int64 scalar."""
        if isinstance(size, int | np.integer):
            return self.resolve_name(np.int64(size))
        return self.add_reshape(self.add_sizes([size]), ())

    def add_size_expression(self, size: ast.expr) -> str:
        match size:
            case ast.Constant(value):
                return self.add_sizes([value])
            case ast.Name():
                return self("Shape", self.inputs[0])
            case ast.UnaryOp(ast.USub(), operand):
                return self("Neg", self.add_size_expression(operand))
            case ast.BinOp(left, operator, right) if type(operator) in SIZE_OPERATORS:
                return self(
                    SIZE_OPERATORS[type(operator)],
                    self.add_size_expression(left),
                    self.add_size_expression(right),
                )
        raise NotImplementedError(f"an array dimension of size {ast.unparse(size)}")

    def add_reshape(self, x: Any, shape: Iterable[Any]) -> str:
        return self("Reshape", x, self.add_sizes(shape), allowzero=1)

    def add_expand(self, x: Any, shape: Iterable[Any]) -> str:
        return self("Expand", x, self.add_sizes(shape))

    def add_transpose(self, x: Any, order: Iterable[int]) -> str:
        order = [int(axis) for axis in order]
        return self.resolve_name(x) if order == sorted(order) else self("Transpose", x, perm=order)

    def add_where(self, condition: Any, then: Any, otherwise: Any, dtype: Any) -> str:
        if np.dtype(dtype).kind != "b":
            return self("Where", condition, then, otherwise)
        # ONNX Runtime has no Where for booleans.
        if_false = self("And", self("Not", condition), otherwise)
        return self("Or", self("And", condition, then), if_false)

    def build_proto(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        """Build the `GraphProto`, omitting nodes and constants that `outputs` do not depend on."""
        live_names, live_nodes = {output.name for output in outputs}, []
        for node in reversed(self.nodes):
            if live_names.intersection(node.output):
                live_nodes.append(node)
                live_names.update(list_node_inputs(node))
        constants = [
            numpy_helper.from_array(array, name)
            for name, array in self.constants.items()
            if name in live_names
        ]
        return helper.make_graph(live_nodes[::-1], "jaxnb", inputs, outputs, constants)


def list_node_inputs(node: onnx.NodeProto) -> Iterable[str]:
    """The inputs of `node`, including those that a loop body reads from the enclosing graph."""
    body_inputs = (
        list_node_inputs(body_node)
        for attribute in node.attribute
        for body_node in attribute.g.node
    )
    return itertools.chain(node.input, *body_inputs)


def declare_tensor(name: str, dtype: Any, shape: Iterable[Any]) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(name, get_onnx_element_type(dtype), sizes)
