"""Find the roundest number in an interval, in double-float arithmetic so that it can be traced."""

from functools import reduce

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.backend.double_float import DoubleFloat, add_double_floats, is_greater, to_double_float

MAX_EXPONENT = 15
N_LEVELS = 13  # The number of step sizes that are tried: 1000, 500, 100, 50 and so on.
DECIMAL_STEPS = np.outer(10.0 ** np.arange(MAX_EXPONENT, -MAX_EXPONENT, -1), [1, 0.5]).ravel()
DATE_STEPS = np.array([86_400.0] + [3600.0] * (N_LEVELS - 1))  # A day and an hour, in seconds.
STEPS = to_double_float(np.concatenate([DECIMAL_STEPS, DATE_STEPS]))


@np.errstate(all="ignore")
def find_round_numbers(
    low: Float[AnyArray, "columns n 2"],
    high: Float[AnyArray, "columns n 2"],
    is_date: Bool[AnyArray, " columns"],
    default: Float[AnyArray, "columns n 2"],
) -> tuple[Float[AnyArray, "columns n 2"], Int[AnyArray, "columns n"]]:
    """The multiple of the largest possible step in each interval [`low`, `high`), and its level.

    The level counts the larger steps, so it is about twice the number of significant digits. If
    there is no such multiple, the result is `default`, and the level is N_LEVELS.
    """
    xp = get_namespace(low, high)
    magnitude = xp.nan_to_num(xp.maximum(xp.abs(low[..., 0]), xp.abs(high[..., 0])))
    powers = STEPS[: len(DECIMAL_STEPS) : 2, 0]
    first_step = 2 * ((powers[None, None] > magnitude[..., None]).sum(2, dtype=np.int32) - 1)
    first_step = first_step.clip(0, len(DECIMAL_STEPS) - N_LEVELS)
    first_step = xp.where(is_date[:, None], len(DECIMAL_STEPS), first_step)
    # For each step, the candidates are the multiple that is nearest to `low`, and the next one.
    level, increment = np.divmod(np.arange(2 * N_LEVELS, dtype=np.int32)[None, None], 2)
    step = xp.asarray(STEPS)[first_step[..., None] + level]
    low, high = low[:, :, None], high[:, :, None]
    multiplier = xp.round(low[..., 0] / step[..., 0]) + increment.astype(np.float32)
    candidates = multiply_exactly(multiplier, step)

    # A fraction such as 0.3 is raised by more than its rounding error, so that an equal value falls
    # below it. It is rejected if casting `low` or `high` to float32 would move them across it.
    is_fraction = (step[..., 0] < 1) & (step[..., 1] != 0)
    value, error = candidates[..., 0], candidates[..., 1]
    error = error + xp.where(is_fraction, 2.0**-45 * xp.abs(value), 0)
    candidates = xp.stack([value, error], -1)
    is_ambiguous = is_fraction & ((value == low[..., 0]) & (error < 0) | (value == high[..., 0]))
    is_inside = is_greater(high, candidates) & ~is_greater(low, candidates)
    is_valid = is_inside & ~is_ambiguous & (xp.abs(multiplier) < 2**24)
    best, exists = is_valid.argmax(2).astype(np.int32), is_valid.any(2)
    roundest = xp.take_along_axis(candidates, best[..., None, None], 2)[:, :, 0]
    return xp.where(exists[..., None], roundest, default), xp.where(exists, best // 2, N_LEVELS)


def multiply_exactly(factor: Float[AnyArray, "*shape"], other: DoubleFloat) -> DoubleFloat:
    """Multiply a float32 by a double-float. The product of two 12-bit halves is exact (Dekker)."""
    xp = get_namespace(factor, other)

    def split_mantissa(x: AnyArray) -> tuple[AnyArray, AnyArray]:
        leading = (x.view(np.int32) & -(2**12)).view(np.float32)
        return leading, x - leading

    products = [a * b for a in split_mantissa(factor) for b in split_mantissa(other[..., 0])]
    products.append(factor * other[..., 1])
    return reduce(add_double_floats, (xp.stack([x, xp.zeros_like(x)], -1) for x in products))
