"""Translate a jaxpr to ONNX nodes, including nested calls, loops and conditionals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxnb.onnx.graph import Graph, Tensor, declare_tensor
from jaxnb.onnx.primitives import RULES, Rule, translate_select

# Primitives that only call a jaxpr, and the name of the parameter that contains the jaxpr.
CALL_PRIMITIVES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def translate_function(graph: Graph, function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace `function(*arguments)` into `graph`, and return its result as a pytree of `Tensor`s.

    Each leaf of `arguments` is a `Tensor` or a constant array.
    """
    leaves, structure = jax.tree.flatten(arguments)
    tensors = [leaf if isinstance(leaf, Tensor) else add_constant(graph, leaf) for leaf in leaves]
    shapes = jax.tree.unflatten(
        structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tensors]
    )
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    return jax.tree.unflatten(jax.tree.structure(results), translate_jaxpr(graph, jaxpr, tensors))


def add_constant(graph: Graph, value: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(value)
    array = np.asarray(array, dtype or jax.dtypes.canonicalize_dtype(array.dtype))
    return Tensor(graph.resolve_name(array), array.shape, array.dtype)


def translate_jaxpr(graph: Graph, closed_jaxpr: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    consts = getattr(closed_jaxpr, "consts", ())
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, consts, strict=True):
        values[variable] = add_constant(graph, value, variable.aval.dtype)

    def read_atom(atom: Any) -> Tensor:
        dtype = atom.aval.dtype
        return add_constant(graph, atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read_atom, equation.invars))
        outs = [variable.aval for variable in equation.outvars]
        names = translate_equation(graph, equation, outs, operands)
        for variable, name, out in zip(equation.outvars, names, outs, strict=True):
            values[variable] = Tensor(name, out.shape, out.dtype)
    return list(map(read_atom, jaxpr.outvars))


def translate_equation(
    graph: Graph, equation: Any, outs: list[Any], operands: list[Tensor]
) -> list[str]:
    name = equation.primitive.name
    if name in CALL_PRIMITIVES:
        jaxpr = equation.params[CALL_PRIMITIVES[name]]
        return [result.name for result in translate_jaxpr(graph, jaxpr, operands)]
    # jax 0.12 and later have high-level primitives, which `to_lojax` lowers to ordinary primitives.
    if name == "call_hi_primitive":
        expand = partial(equation.primitive.to_lojax, **equation.params)
        return [result.name for result in translate_function(graph, expand, *operands)]
    if (rule := CONTROL_FLOW_RULES.get(name) or RULES.get(name)) is None:
        raise NotImplementedError(f"JAX's primitive {name!r}")
    out = outs if equation.primitive.multiple_results else outs[0]
    outputs = rule(graph, out, *operands, **equation.params)
    return [outputs] if isinstance(outputs, str) else outputs


def translate_while(
    graph: Graph,
    outs: Any,
    *operands: Tensor,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[str]:
    """Emit an ONNX Loop.

    Under `vmap`, each batch element has a separate condition, and its state is frozen once that
    condition is false.
    """
    cond_consts, remainder = operands[:cond_nconsts], operands[cond_nconsts:]
    body_consts, initial_state = remainder[:body_nconsts], remainder[body_nconsts:]

    def evaluate_condition(graph: Graph, state: Sequence[Tensor]) -> list[Tensor]:
        """Return whether any batch element is active, and the mask of the active elements."""
        (is_active,) = translate_jaxpr(graph, cond_jaxpr, [*cond_consts, *state])
        return [translate_function(graph, lambda is_active: is_active.any(), is_active), is_active]

    def freeze_finished_elements(is_active: Any, new: Any, old: Any) -> Any:
        mask = jax.lax.expand_dims(is_active, range(is_active.ndim, new.ndim))
        return jax.numpy.where(mask, new, old)

    body = Graph((), parent=graph)
    loop_inputs = [*evaluate_condition(graph, initial_state), *initial_state]
    iteration = Tensor(graph.generate_name(), (), np.dtype(np.int64))
    should_continue, is_active, *state = (
        replace(x, name=graph.generate_name()) for x in loop_inputs
    )
    next_state = translate_jaxpr(body, body_jaxpr, [*body_consts, *state])
    if is_active.ndim:
        pairs = zip(next_state, state, strict=True)
        next_state = [
            translate_function(body, freeze_finished_elements, is_active, new, old)
            for new, old in pairs
        ]
    results = [
        replace(x, name=body("Identity", x))
        for x in (*evaluate_condition(body, next_state), *next_state)
    ]
    signature = (iteration, should_continue, is_active, *state), results
    body_proto = body.build_proto(
        *([declare_tensor(x.name, x.dtype, x.shape) for x in tensors] for tensors in signature)
    )
    return graph.add_node("Loop", ["", *loop_inputs], 1 + len(initial_state), body=body_proto)[1:]


def translate_scan(
    graph: Graph, outs: Any, *operands: Tensor, jaxpr: Any, **parameters: Any
) -> list[str]:
    """Unroll the scan, since scans in scorers, such as a bisection, have few iterations."""
    if not isinstance(length := parameters["length"], int) or not length:
        raise NotImplementedError("a scan of dynamic or zero length")
    # Only scanned inputs and stacked outputs have one more axis than in the body jaxpr.
    n_unscanned = sum(x.ndim == aval.ndim for x, aval in zip(operands, jaxpr.in_avals, strict=True))
    n_carry = sum(a.ndim == b.ndim for a, b in zip(outs, jaxpr.out_avals, strict=True))
    consts = operands[: n_unscanned - n_carry]
    carry = list(operands[n_unscanned - n_carry : n_unscanned])
    stacked, direction = [], -1 if parameters["reverse"] else 1
    for iteration in range(length)[::direction]:
        slices = [
            replace(x, name=graph("Gather", x, graph.add_size(iteration)), shape=x.shape[1:])
            for x in operands[n_unscanned:]
        ]
        results = translate_jaxpr(graph, jaxpr, [*consts, *carry, *slices])
        carry = results[:n_carry]
        stacked.append([graph.add_reshape(x, (1, *x.shape)) for x in results[n_carry:]])
    stacked_outputs = zip(*stacked[::direction], strict=True)
    return [x.name for x in carry] + [graph("Concat", *parts, axis=0) for parts in stacked_outputs]


def translate_cond(
    graph: Graph, outs: Any, selector: Tensor, *operands: Tensor, branches: Any
) -> list[str]:
    """Compute every branch and select the result, as `cond` does under `vmap`."""
    cases = zip(*(translate_jaxpr(graph, branch, operands) for branch in branches), strict=True)
    return [
        translate_select(graph, out, selector, *branch_results)
        for out, branch_results in zip(outs, cases, strict=True)
    ]


CONTROL_FLOW_RULES: dict[str, Rule] = {
    "while": translate_while,
    "scan": translate_scan,
    "cond": translate_cond,
}
