"""Buffer small validated batches, so that one call computes their sufficient statistics."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxnb.backend.arrays import is_sparse, is_traced
from jaxnb.core.settings import check_concrete
from jaxnb.stream.counting import count_batch
from jaxnb.stream.merging import add_statistics, expand_to_schema, move_to_host
from jaxnb.stream.reading import Batch, Description, read_batch
from jaxnb.stream.state import Stream
from jaxnb.tables.conversion import check_finite
from jaxnb.training.arguments import Examples
from jaxnb.training.observations import expand_frequency_weights

MAX_PENDING_BATCHES = 1024


class BatchError(ValueError):
    """A batch was rejected. The stream can resume from either of two states.

    Attributes:
        state: The stream before the batch. Resume from it with the corrected batch.
        skipped: The same stream with `n_batches` incremented. Resume from it to skip the batch.
    """

    state: Stream
    skipped: Stream


class BatchBuffer:
    """A stream and its pending batches, which are counted once they have `capacity` values."""

    def __init__(self, state: Stream, capacity: int = 0) -> None:
        check_concrete("A stream", state)
        self.state, self.capacity = move_to_host(state), capacity
        self.pending: list[Batch] = []
        self.n_values = 0
        self.description = None if self.state.tally is None else self.state.description

    def add_batch(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        check_concrete("A stream", X, y, sample_weight)
        try:
            batch = read_batch(self.state.cfg, self.description, X, y, sample_weight)
            if batch is None:
                self.state = replace(self.state, n_batches=self.state.n_batches + 1)
            elif not is_sparse(matrix := batch.examples.matrix) and matrix.size < self.capacity:
                self.enqueue_batch(batch)
            else:
                self.state = add_batches(self.flush_batches(), [batch])
                self.description = self.state.description
        except (ValueError, TypeError) as error:
            raise self.make_error(str(error)) from error

    def enqueue_batch(self, batch: Batch) -> None:
        matrix, schema = cast(np.ndarray, batch.examples.matrix), batch.examples.schema
        present_counts = np.full(schema.n_columns, len(matrix))
        if not np.isfinite(matrix).all():
            check_finite(matrix, schema)
            present_counts -= np.isnan(matrix).sum(0)
        if self.description is not None:
            present_counts = present_counts + self.description.present_counts
            is_full = self.n_values >= self.capacity or len(self.pending) >= MAX_PENDING_BATCHES
            if is_full or schema != self.description.schema:
                self.flush_batches()
        self.description = Description(schema, batch.guessed, present_counts)
        self.n_values += matrix.size
        # Copy `matrix`, because the caller's reader may reuse the array for the next batch.
        self.pending.append(batch._replace(examples=batch.examples._replace(matrix=matrix.copy())))

    def flush_batches(self) -> Stream:
        """Count the pending batches, and return the updated stream."""
        if self.pending:
            state = add_batches(self.state, self.pending)
            self.state, self.pending, self.n_values = state, [], 0
        return self.state

    def make_error(self, cause: str) -> BatchError:
        state = self.flush_batches()
        error = BatchError(f"Batch {state.n_batches:,}, after {state.next_row:,} rows: {cause}")
        error.state, error.skipped = state, replace(state, n_batches=state.n_batches + 1)
        return error


def add_batches(state: Stream, batches: list[Batch]) -> Stream:
    """Add `batches` to `state`. They must share one schema, which extends that of `state`."""
    examples, guessed = batches[-1]
    if len(batches) > 1:
        fields = zip(*(batch.examples[:3] for batch in batches), strict=True)
        matrix, y, weight = map(np.concatenate, fields)
        examples = Examples(matrix, y, weight, None, examples.schema)
    examples = expand_frequency_weights(examples)
    statistics, schema = count_batch(state, examples), examples.schema
    n_rows = statistics.class_size.sum() if is_traced(statistics) else len(examples.y)
    if state.tally is not None:
        statistics = add_statistics(expand_to_schema(state, schema), statistics, schema, state.cfg)
    next_row, n_batches = state.next_row + n_rows, state.n_batches + len(batches)
    return Stream(state.keys, state.cfg, next_row, n_batches, schema, guessed, statistics)
