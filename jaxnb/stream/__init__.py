"""Fit naive Bayes members in one pass over batches, with mergeable sufficient statistics.

Examples:
    >>> import jax, jaxnb
    >>> from jaxnb import stream
    >>> state = stream.start(jax.random.key(0), jaxnb.naive_bayes())
    >>> state = stream.update(state, [[0.0], [1.0]], ["low", "low"])
    >>> state = stream.update(state, [[4.0], [5.0]], ["high", "high"])
    >>> print(f"{jaxnb.posterior(stream.finish(state), [[2.4]])[0, 0]:.3f}")
    0.168
"""

from jaxnb.stream.api import consume, fit_stream, update
from jaxnb.stream.buffer import BatchError
from jaxnb.stream.estimation import finish
from jaxnb.stream.merging import merge
from jaxnb.stream.state import Stream, start

__all__ = ["BatchError", "Stream", "consume", "finish", "fit_stream", "merge", "start", "update"]
