"""The base of learners whose fit is a long loop that `vmap` and accelerators do not speed up."""

from typing import Any, ClassVar

from jaxtyping import Array

from jaxnb.backend.arrays import AnyArray
from jaxnb.core.data import Data
from jaxnb.core.learner import Learner, Member, Shared


class Sequential(Learner[Shared, Member]):
    """A learner that is fitted one member at a time, on the host's CPU threads.

    `fit` is called outside `jit` unless the caller traces, so it compiles its own functions. Their
    executables are reused for any number of members and threads.
    """

    vectorised: ClassVar[bool] = False
    differentiable: ClassVar[bool] = False

    def filter_bags(
        self, keys: Array, shared: Any, data: Data, weights: AnyArray, columns: AnyArray
    ) -> tuple[Learner, Any, AnyArray]:
        """Apply any row filter to several members' bags at once.

        Returns the learner that is still to be fitted, its shared state, and the filtered
        `weights`.
        """
        return self, shared, weights

    def trim_padding(self, member: Member) -> Member:
        """Remove unused capacity. When members are stacked, they are zero-padded to one shape."""
        return member
