"""A counter-based random number generator: the bits are a hash of a key and a counter.

Each value depends only on its own counter, so padding and block sizes do not affect results. The
hash is MurmurHash3's finalizer. On a CPU it runs and compiles several times faster than
`jax.random`, and its output does not depend on the JAX version.
"""

import math

import jax
import numpy as np
from jaxtyping import Array, DTypeLike, Integer, Key, UInt32

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.namespace import is_numpy_backend, xp


def mix_bits(x: UInt32[AnyArray, "*shape"]) -> UInt32[AnyArray, "*shape"]:
    """Apply MurmurHash3's 32-bit finalizer, which is a bijection."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def get_key_data(key: Key[AnyArray, "*batch"]) -> UInt32[AnyArray, "*batch words"]:
    """Return the words of a typed PRNG key. Key data, as a stream state stores it, is unchanged."""
    return key if key.dtype == np.uint32 else jax.random.key_data(key)


def wrap_key_data(words: UInt32[Array, "*batch words"]) -> Key[Array, "*batch"]:
    """Return the typed PRNG key of `words`. On NumPy, which has no typed keys, return `words`."""
    return words if is_numpy_backend() else jax.random.wrap_key_data(words, impl="threefry2x32")


def generate_bits(
    key: Key[AnyArray, "*batch"], counter: Integer[AnyArray, "*shape"]
) -> UInt32[Array, "*shape"]:
    """Return uniform random bits. For a fixed `key`, distinct counters give distinct results.

    `key` is a typed PRNG key or its key data. Its batch axes broadcast against all axes of
    `counter` but the last.
    """
    bits, words = counter.astype(xp.uint32), get_key_data(key)
    for index in range(words.shape[-1]):
        bits = mix_bits(bits + (words[index] if words.ndim == 1 else words[..., index, None]))
    return xp.asarray(bits)


def derive_key(key: Key[AnyArray, "*batch"], index: Integer[AnyArray, "*batch"] | int) -> Array:
    """Derive an independent key for `index`, like `jax.random.fold_in`."""
    first_counter = 2 * xp.asarray(index, xp.uint32) + 1
    # Hash the counters first: typical seeds are small integers, so unhashed sums of a seed and a
    # counter would collide.
    counters = xp.stack([first_counter, first_counter + 1], -1)
    return wrap_key_data(generate_bits(key, mix_bits(counters)))


def generate_uniform(key: Key[Array, ""], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return uniform random values in the open interval (0, 1)."""
    bits = generate_bits(key, xp.arange(math.prod(shape), dtype=xp.uint32).reshape(shape))
    return ((bits >> 9).astype(dtype) + 0.5) / 2**23


def map_to_range(bits: UInt32[AnyArray, "*shape"], limit: Integer[AnyArray, "*#shape"]) -> AnyArray:
    """Map uniform `bits` to `range(limit)`, as the high 32 bits of `bits * limit`."""
    if is_numpy_backend():  # JAX has no 64-bit integers by default.
        return (bits.astype(np.int64) * limit) >> 32
    limit = limit.astype(xp.uint32)
    bits_high, bits_low = bits >> 16, bits & 0xFFFF
    limit_high, limit_low = limit >> 16, limit & 0xFFFF
    middle = bits_high * limit_low + ((bits_low * limit_low) >> 16)
    carry = bits_low * limit_high + (middle & 0xFFFF)
    return (bits_high * limit_high + (middle >> 16) + (carry >> 16)).astype(xp.int32)
