"""`jax.random.split`, without compilation for a concrete key of the default type."""

import jax
import numpy as np
from jaxtyping import Array, Key, UInt32

from jaxnb.backend.arrays import AnyArray, is_traced

# The constants of Threefry-2x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PARITY = 0x1BD11BDA
N_KEY_INJECTIONS = 5


def split_key(key: Key[Array, ""], n_keys: int) -> UInt32[AnyArray, "keys words"]:
    """Return the key data of `jax.random.split`. The first T keys do not depend on `n_keys`."""
    words = jax.random.key_data(key)
    if not is_traced(words) and jax.random.key_impl(key) == "threefry2x32":
        first_word, second_word = np.asarray(words).tolist()
        return encrypt_counters(first_word, second_word, np.arange(n_keys, dtype=np.uint32))
    with jax.threefry_partitionable(True):
        return jax.random.key_data(jax.random.split(key, n_keys))


def encrypt_counters(
    first_word: int, second_word: int, counters: UInt32[np.ndarray, " keys"]
) -> UInt32[np.ndarray, "keys 2"]:
    """Apply the Threefry block cipher to each block (0, counter)."""
    schedule = first_word, second_word, first_word ^ second_word ^ PARITY
    left, right = np.full_like(counters, first_word), counters + second_word
    for injection in range(1, N_KEY_INJECTIONS + 1):
        for rotation in ROTATIONS[(injection - 1) % 2]:
            left += right
            right = left ^ (right << rotation | right >> (32 - rotation))
        left += schedule[injection % 3]
        right += (schedule[(injection + 1) % 3] + injection) % 2**32
    return np.stack([left, right], 1)
