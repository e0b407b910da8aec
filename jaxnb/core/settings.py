"""The `Settings` pytree base class, and validation of common arguments."""

import math
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced
from jaxnb.backend.execution import check_not_forked

Setting: TypeAlias = float | Array  # A scalar that may be traced.
Fraction: TypeAlias = Setting | str  # The only string that users pass is "sqrt".

MAX_MODEL_BYTES = 4 * 10**9
# Placeholder for a data field in fitted params, so that its value does not affect the treedef.
FITTED = "(fitted)"


class Settings:
    """Base class of frozen dataclasses that are pytrees, with the `data_fields` as leaves.

    Data fields may be traced, and changing their values causes no recompilation. All other fields
    are static.
    """

    data_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        if hasattr(self, "__slots__"):
            static = {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]
        else:
            static = dict(vars(self))
        names = tuple(name for name in self.data_fields if not isinstance(static[name], str))
        values = (static.pop(name) for name in names)
        leaves = [np.array(value) if isinstance(value, tuple) else value for value in values]
        return leaves, (names, tuple(static.items()))

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Any) -> Self:
        names, static = structure
        return object.__new__(cls).set_fields(
            **dict(static), **dict(zip(names, leaves, strict=True))
        )

    def set_fields(self, **values: object) -> Self:
        """Set fields of a frozen instance. Call this only during construction."""
        for name, value in values.items():
            object.__setattr__(self, name, value)
        return self

    def erase_data_fields(self) -> Self:
        """Return a copy with every leaf replaced by the `FITTED` placeholder."""
        return jax.tree.map(lambda _: FITTED, self)


def read_integer(argument: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{argument} is {value!r}. Pass an integer of at least {minimum}.")
    return int(value)


def read_setting(value: Any) -> Setting | None:
    """Return `value` as a hashable Python float or a traced scalar, or None if it is neither."""
    if is_traced(value):
        return value if getattr(value, "shape", None) == () else None
    if isinstance(value, np.ndarray | jax.Array) and value.shape == ():
        value = np.asarray(value)[()]
    if not isinstance(value, Real) or isinstance(value, bool):
        return None
    # Convert through `str`, so that np.float32(0.29) becomes exactly 0.29.
    return float(str(value) if isinstance(value, np.floating) else value)


def read_non_negative_number(argument: str, value: object) -> Setting | str:
    if isinstance(value, str) and value == FITTED:
        return value
    setting = read_setting(value)
    if setting is None or not (is_traced(setting) or 0 <= setting < math.inf):
        raise ValueError(f"{argument} is {value!r}. Pass a finite, non-negative number.")
    return setting


def read_fraction(argument: str, value: object) -> Fraction:
    if isinstance(value, str) and value in ("sqrt", FITTED):
        return value
    fraction = read_setting(value)
    if fraction is None or not (is_traced(fraction) or 0 < fraction <= 1):
        raise ValueError(
            f'{argument} is {value!r}. Pass a fraction of the columns in (0, 1], or "sqrt".'
        )
    return fraction


def count_from_fraction(fraction: Fraction, count: AnyArray | int) -> AnyArray:
    """Return floor(`fraction` · `count`), or floor(√`count`) for "sqrt", and at least 1.

    The computation uses float32, so that concrete and traced fractions give the same result.
    """
    xp = get_namespace(fraction, count)
    total = xp.asarray(count, np.float32)
    is_sqrt = isinstance(fraction, str)
    scaled = xp.sqrt(total) if is_sqrt else xp.asarray(fraction, np.float32) * total
    # The factor compensates for rounding: 0.29 · 100 evaluates to 28.99….
    return xp.clip(xp.floor(scaled * (1 + 3e-7)), 1, total).astype(np.int32)


def read_key(key: Any) -> Key[Array, ""]:
    """Validate `key`, and convert a legacy `PRNGKey` array to a typed key."""
    check_not_forked()
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return key  # type: ignore[return-value]
    description = (
        f"an array of shape {key.shape}" if getattr(key, "shape", ()) else type(key).__name__
    )
    raise TypeError(
        f"key is {description}. Pass one JAX key as the first argument, such as jax.random.key(0)."
    )


def make_numpy_generator(key: object) -> np.random.Generator:
    """Return a NumPy generator seeded by `key`. It is faster than JAX's, and compiles nothing."""
    return np.random.default_rng(np.asarray(jax.random.key_data(read_key(key))))


def check_concrete(function_name: str, *arguments: object) -> None:
    # Skip lists, which are slow to flatten if long.
    arrays = [a for a in arguments if not isinstance(a, list)]
    if is_traced(arrays):
        raise ValueError(
            f"{function_name} needs concrete arrays. Call it outside jit, vmap and grad."
        )


def check_member_size(member: object, n_members: int) -> None:
    """Raise if `n_members` copies of `member` exceed `MAX_MODEL_BYTES`.

    This applies to members whose size depends on the data. Stacking pads all to the largest.
    """
    n_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(member))
    if n_bytes * n_members > MAX_MODEL_BYTES:
        raise ValueError(
            f"The model would take {n_bytes * n_members / 1e9:,.2f} GB, and the limit is "
            f"{MAX_MODEL_BYTES / 1e9:g} GB: {n_members:,} members × {n_bytes:,} bytes. Reduce "
            "n_members, or grow smaller trees with max_depth or min_leaf_weight. For a blend, "
            "pass trees=False."
        )
