"""The entry points that add batches to a stream."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxtyping import Array, Key

from jaxnb.backend.compilation import is_transformed
from jaxnb.backend.progress import count_units, show_progress
from jaxnb.core.config import Config
from jaxnb.model.params import Params
from jaxnb.stream.buffer import BatchBuffer, add_batches
from jaxnb.stream.estimation import finish
from jaxnb.stream.reading import read_traced_batch
from jaxnb.stream.state import Stream, check_stream, start

BUFFER_CAPACITY = 2**18  # The number of buffered values at which `fit_stream` counts its batches.


@show_progress
def fit_stream(
    key: Key[Array, ""], batches: Iterable[Sequence[Any]], cfg: Config | None = None
) -> Params:
    """Fit naive Bayes members in one pass, with one batch or a few small batches in memory.

    With `bootstrap="poisson"` or `"none"`, the result equals that of `fit` on the same rows, for
    any batch boundaries. Any other bootstrap is replaced by the Poisson bootstrap. `jaxnb.stream`
    exposes the individual steps.

    Args:
        key: The PRNG key for all random sampling.
        batches: Each is `(X, y)` or `(X, y, sample_weight)`, in any format that `fit` accepts.
        cfg: A config whose members need only sufficient statistics; by default `pav_gnb()`.

    Returns:
        The fitted model, of the same type as the result of `fit`.

    Examples:
        >>> import jax, jaxnb
        >>> batches = [([[0.0], [1.0]], [0, 0]), ([[4.0], [5.0]], [1, 1])]
        >>> print(jaxnb.fit_stream(jax.random.key(0), batches))
        jaxnb model, fitted on 4 rows
          2 classes: 0, 1
          1 column: 1 gaussian
          100 NaiveBayes members: poisson bootstrap, 1 column each, mean pooling
    """
    state = consume_batches(BatchBuffer(start(key, cfg), BUFFER_CAPACITY), batches)
    try:
        return finish(state)
    except ValueError as error:  # `finish` raises if, for example, a class is absent.
        # Attach the state, so that the caller need not repeat the pass.
        error.state = state  # type: ignore[attr-defined]
        raise


@show_progress
def consume(state: Stream, batches: Iterable[Sequence[Any]]) -> Stream:
    """Call `update` with each of `batches` in order.

    Any exception, including one raised by `batches`, has the current stream as its `state`.

    Args:
        state: The current stream. It is not mutated.
        batches: Each is `(X, y)` or `(X, y, sample_weight)`.

    Returns:
        A new stream that includes the rows of `batches`.

    Examples:
        >>> import jax, jaxnb
        >>> state = jaxnb.stream.start(jax.random.key(0), jaxnb.naive_bayes())
        >>> batches = [([[0.0], [1.0]], [0, 0]), ([[4.0], [5.0]], [1, 1])]
        >>> print(jaxnb.stream.consume(state, batches).n_rows)
        4
    """
    check_stream(state)
    return consume_batches(BatchBuffer(state), batches)


def consume_batches(buffer: BatchBuffer, batches: Iterable[Sequence[Any]]) -> Stream:
    total = len(batches) if isinstance(batches, Sequence) else None
    try:
        with count_units("batch", total) as advance:
            for batch in batches:
                if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                    raise buffer.make_error(
                        f"The batch, of type {type(batch).__name__}, is not a tuple or list of "
                        "length 2 or 3. Pass (X, y) or (X, y, sample_weight)."
                    )
                buffer.add_batch(*batch)
                advance()
        return buffer.flush_batches()
    except BaseException as error:
        error.state = state = buffer.flush_batches()  # type: ignore[attr-defined]
        error.add_note(
            f"The stream stopped at batch {state.n_batches:,}. Resume from this error's .state."
        )
        raise


@show_progress
def update(state: Stream, X: Any, y: Any, sample_weight: Any = None) -> Stream:
    """Add one batch to a stream. Weights are relative across all batches.

    With arrays and `n_classes`, no shape changes after the first batch, so this function runs under
    `jit` and `lax.scan`. Nominal columns also need `n_levels`.

    Args:
        state: The current stream. It is not mutated.
        X: The batch, in any format that `fit` accepts.
        y: One label per row.
        sample_weight: Relative weights of the rows.

    Returns:
        A new stream.

    Raises:
        BatchError: If the batch is invalid. The message has its zero-based index and the cause.

    Examples:
        >>> import jax, jaxnb
        >>> state = jaxnb.stream.start(jax.random.key(0), jaxnb.naive_bayes())
        >>> print(jaxnb.stream.update(state, [[0.0], [1.0]], [0, 0]).n_rows, state.n_rows)
        2 0
    """
    check_stream(state)
    if is_transformed():
        batch = read_traced_batch(state.cfg, state.schema, X, y, sample_weight)
        return add_batches(state, [batch._replace(guessed=state.guessed)])
    buffer = BatchBuffer(state)
    buffer.add_batch(X, y, sample_weight)
    return buffer.flush_batches()
