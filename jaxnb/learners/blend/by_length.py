"""Select one of two learners by the number of training rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxnb.core.learner import Learner
from jaxnb.core.settings import read_integer
from jaxnb.core.wrapper import Wrapper


@dataclass(frozen=True)
class ByLength(Wrapper):
    """Resolves to `short` for up to `most_rows` training rows, and to `long` for more.

    The fitted model contains only the selected learner.

    Attributes:
        short: The learner for at most `most_rows` rows.
        long: The learner for more rows.
        most_rows: The maximum row count for `short`. Only rows of positive weight are counted,
            unless the weights are traced.
    """

    short: Learner
    long: Learner
    most_rows: int

    data_fields: ClassVar = ("short", "long")

    def __post_init__(self) -> None:
        read_integer("most_rows", self.most_rows, minimum=0)

    def for_table(self, schema: Any, n_rows: int) -> Learner:
        return (self.short if n_rows <= self.most_rows else self.long).for_table(schema, n_rows)
