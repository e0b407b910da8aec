"""The state of a stream, and the check that a config supports streaming."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt32

from jaxnb.backend.arrays import AnyArray, is_traced
from jaxnb.backend.execution import check_not_forked
from jaxnb.core.bags import Seed, make_seeds
from jaxnb.core.config import Config
from jaxnb.core.learner import Merging, supports_protocol
from jaxnb.core.settings import check_concrete, read_integer, read_key
from jaxnb.learners.naive_bayes.learner import has_custom_prepare
from jaxnb.learners.naive_bayes.likelihood import Sums
from jaxnb.model.description import describe_learner, format_count, get_display_name
from jaxnb.presets import read_config
from jaxnb.stream.reading import Description
from jaxnb.tables.schema import Schema
from jaxnb.training.pipeline import make_member_seeds


class StreamStatistics(NamedTuple):
    """Per-bag sufficient statistics, in float64 unless they are traced.

    The last bag contains every row once; the others are the members' bootstrap samples. A Gaussian
    block's features are in the format of `moments`, which merges without the cancellation of raw
    sums of squares.
    """

    class_size: Int[AnyArray, " classes"]
    class_weight: Float[AnyArray, "bags classes"]
    blocks: tuple[Sums, ...]  # Each block's sums have a leading bag axis.
    extremes: Float[AnyArray, "4 columns"]  # Only the Gaussian columns have extremes.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stream:
    """An immutable pytree whose size does not grow with the row count.

    Attributes:
        keys: The members' PRNG keys.
        cfg: The config to fit.
        next_row: The index of the next row of positive weight, which seeds its bootstrap counts.
        n_batches: The number of batches consumed. Skip this many to resume.
        schema: The columns and labels so far; None before the first batch.
        guessed: The columns that were inferred to be nominal from their values, and not declared.
        tally: The sufficient statistics so far; None before the first batch.
    """

    keys: UInt32[AnyArray, "members words"]
    cfg: Config = field(metadata={"static": True})
    next_row: int | AnyArray = 0
    n_batches: int = 0
    schema: Schema | None = field(default=None, metadata={"static": True})
    guessed: tuple[int, ...] = field(default=(), metadata={"static": True})
    tally: StreamStatistics | None = None

    @property
    def n_rows(self) -> int:
        """The number of rows of positive weight consumed so far."""
        return 0 if self.tally is None else int(self.tally.class_size.sum())

    @property
    def description(self) -> Description:
        schema, statistics = self.get_schema_and_statistics()
        present_counts = np.zeros(schema.n_columns)
        for block, sums in zip(schema.blocks, statistics.blocks, strict=True):
            present_counts[block.index] = np.round(sums.draws[-1].sum(0))
        return Description(schema, self.guessed, present_counts)

    def get_seeds(self, family_index: int) -> Seed:
        return make_seeds(self.keys[: self.cfg.families[family_index].n_members], family_index)

    def get_schema_and_statistics(self) -> tuple[Schema, StreamStatistics]:
        if self.schema is None or self.tally is None:
            raise ValueError("The stream has no rows. Pass batches with rows of two classes.")
        return self.schema, self.tally

    def __repr__(self) -> str:
        if is_traced(self):
            return "jaxnb stream, traced"
        row_count = format_count(self.n_rows, "row")
        return f"jaxnb stream of {row_count}; the next is batch {self.n_batches:,}"


def start(key: Key[Array, ""], cfg: Config | None = None, *, first_row: int = 0) -> Stream:
    """Create an empty stream. Any bootstrap of `cfg` is replaced by the Poisson bootstrap.

    Args:
        key: The PRNG key for all random sampling.
        cfg: A config whose members need only sufficient statistics; by default `pav_gnb()`.
        first_row: The index of the stream's first row, if it is one partition of a larger table.

    Returns:
        A `Stream`, for `update` or `consume`.

    Raises:
        ValueError: If `cfg` cannot be fitted from sufficient statistics.

    Examples:
        >>> import jax, jaxnb
        >>> state = jaxnb.stream.start(jax.random.key(0), jaxnb.naive_bayes())
        >>> print(state.n_rows)
        0
    """
    key, cfg = read_key(key), read_config(cfg)
    check_concrete("A stream's cfg", cfg.families)
    if problem := describe_streaming_error(cfg):
        raise ValueError(
            f"cfg cannot be streamed: {problem} Alternatively, pass a sample to jaxnb.fit."
        )
    # `finish` gives the members of a balanced bootstrap equal priors.
    families = tuple(
        f if f.rows in ("none", "balanced") else replace(f, rows="poisson") for f in cfg.families
    )
    keys = make_member_seeds(key, 0, max(family.n_members for family in families)).key
    return Stream(keys, replace(cfg, families=families), read_integer("first_row", first_row, 0))


def describe_streaming_error(cfg: Config) -> str | None:
    for family in cfg.families:
        if not supports_protocol(family.learner, Merging):
            members = describe_learner(family.learner)
            return f"its {members} members need all rows in memory. Use a naive Bayes preset."
    if cfg.calibration is not None:
        return (
            "its calibration needs a second pass. Omit it, and call jaxnb.calibrate on "
            "held-out rows."
        )
    for likelihood in cfg.declared_likelihoods:
        if likelihood == "kde" or has_custom_prepare(likelihood):
            return (
                f"the likelihood {get_display_name(likelihood)!r} needs a pass over all rows "
                "before counting. Use another likelihood."
            )
    return None


def check_stream(state: object) -> None:
    check_not_forked()
    if not isinstance(state, Stream):
        raise TypeError(f"state is a {type(state).__name__}. Pass a Stream from stream.start.")
