"""Evaluate a function once in a NumPy loop over members or rounds, for constant arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from operator import is_
from typing import Any, TypeVar

Result = TypeVar("Result")

# Each function's last arguments and result. None outside a NumPy loop.
last_calls: ContextVar[dict[Any, tuple[tuple, Any]] | None] = ContextVar("last_calls", default=None)


@contextmanager
def open_loop_scope() -> Iterator[None]:
    """Enable `hoist_from_loop`, and release its results at the end."""
    token = last_calls.set({})
    try:
        yield
    finally:
        last_calls.reset(token)


def hoist_from_loop(function: Callable[..., Result]) -> Callable[..., Result]:
    """Reuse the last result in the innermost loop, if the arguments are the same objects.

    Callers must not modify the result.
    """

    @wraps(function)
    def call_once(*arguments: Any) -> Result:
        if (calls := last_calls.get()) is None:
            return function(*arguments)
        if function not in calls or not all(map(is_, calls[function][0], arguments)):
            calls[function] = arguments, function(*arguments)
        return calls[function][1]

    return call_once
