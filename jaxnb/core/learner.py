"""The `Learner` base class, and the optional protocols that enable further features."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Generic, Protocol, TypeVar, cast

from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import AnyArray, segment_sum
from jaxnb.backend.namespace import lax, vmap, vmap_broadcasting, xp
from jaxnb.backend.rng import generate_bits
from jaxnb.backend.xla import Scan
from jaxnb.core.data import Block, Data, Rows
from jaxnb.core.settings import Settings

Shared = TypeVar("Shared")  # The state that all members share: the result of `prepare`.
Member = TypeVar("Member")  # The parameters of a member: the result of `fit`.

# The weight added to each class, so that a class absent from a bag has a nonzero prior.
CLASS_PSEUDO_COUNT = 0.1


class Learner(Settings, Generic[Shared, Member]):
    """A base learner, which the ensemble maps over keys, row weights and column masks.

    Define a learner as a frozen dataclass that inherits from this class, and implement `fit` and
    `log_scores` for one member. Its fields are static under `jit`, except those in `data_fields`.
    The optional type parameters are the result types of `prepare` and `fit`.
    """

    vectorised: ClassVar[bool] = True
    """Whether members are fitted in batches under `vmap`, instead of sequentially."""

    is_costly: ClassVar[bool] = False
    """Whether scoring is so expensive per row that padding rows should be avoided."""

    is_long_to_compile: ClassVar[bool] = False
    """Whether compile time exceeds the benefit of optimized code at any number of rows."""

    compares: ClassVar[bool] = False
    """Whether the learner compares or sorts values. It then reads them from `data.pairs`.

    `data.pairs` is [rows, columns, 2]: the unscaled values as (high, low) double-floats. It is
    unrelated to `additive(pairs=)`.
    """

    resamples: ClassVar[bool] = False
    """Whether sample weights affect row sampling, because they have little effect within a bag."""

    differentiable: ClassVar[bool] = True
    """Whether JAX's gradient through `fit` is correct. If not, differentiation raises an error."""

    uses_missing: ClassVar[bool] = False
    """Whether missingness is informative. It is then a separate level in a nominal column."""

    estimates_uncertainty: ClassVar[bool] = False
    """Whether the learner estimates its own uncertainty, which requires independent rows.

    `jaxnb.fit` then groups dependent rows, expands frequency weights and truncates extreme sample
    weights.
    """

    cross_fits: ClassVar[bool] = False
    """Whether, without a bootstrap, `oob_posterior` fits members that each hold out a fold."""

    @property
    def broadcasts(self) -> bool:
        """Whether the methods use only negative axes, so one NumPy call serves all members."""
        return False

    @property
    def accepts_offset(self) -> bool:
        """Whether `fit` adds `data.rows.offset` to its logits."""
        return False

    @property
    def given_prior(self) -> Any:
        """The user-specified class priors, or None. Each member stores its priors as `prior`."""
        return None

    @property
    def numeric_loss(self) -> str | None:
        """The name of the loss if the target is numeric, in `data.rows.target`; otherwise None."""
        return None

    @property
    def accepts_column_weights(self) -> bool:
        """Whether `fit` takes any non-negative weights as `columns`, and not only a mask."""
        return False

    def get_member_priors(self, members: Member) -> Float[AnyArray, "members classes"]:
        """Return the fitted members' class priors. Called only if `given_prior` is not None."""
        return cast(Any, members).prior

    def for_table(self, schema: Any, n_rows: int) -> "Learner":
        """Validate the settings against the table, and resolve column names to indices.

        Args:
            schema: The table's columns and labels.
            n_rows: The number of training rows.

        Returns:
            The learner to fit; by default this one.
        """
        return self

    def prepare(
        self,
        data: Data,
        y: Int[AnyArray, " rows"],
        weight: Float[AnyArray, " rows"],
        n_classes: int,
    ) -> Shared:
        """Compute the state that all members share, from all training rows.

        The arrays are NumPy arrays, unless the call is traced.

        Args:
            data: The training rows, as `Data`.
            y: [rows]. The class indices, from 0.
            weight: [rows]. The sample weights, with 0 for padding.
            n_classes: The number of classes.

        Returns:
            Any pytree, which the other methods receive as `shared`.
        """
        return cast(Shared, ())

    def fit(
        self,
        key: Key[Array, ""],
        shared: Shared,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> Member:
        """Fit one member.

        Args:
            key: The member's PRNG key.
            shared: The result of `prepare`.
            data: The training rows, as `Data`.
            y: [rows]. The class indices, from 0.
            weight: [rows]. Each row's draw count multiplied by its sample weight.
            columns: [columns]. A mask of the columns that the member may use.

        Returns:
            The member, as a pytree.
        """
        raise NotImplementedError

    def finish(self, shared: Shared, members: Member) -> tuple[Shared, Member]:
        """Postprocess the fitted members, which may be traced.

        Args:
            shared: The result of `prepare`.
            members: The results of `fit`, stacked along a first axis.

        Returns:
            The `shared` and `members` to store in the model.
        """
        return shared, members

    def log_scores(
        self, shared: Shared, member: Member, data: Data
    ) -> Float[Array, "rows classes"]:
        """Compute one member's log posteriors, up to an additive constant per row.

        Args:
            shared: The result of `prepare`, after `finish`.
            member: The result of `fit`, after `finish`.
            data: The rows to score, as `Data`.

        Returns:
            [rows, classes]. A score may be -inf only for a class that was absent from the bag.
        """
        raise NotImplementedError

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        """Estimate the number of values per class in a fit; 0 if it depends on the rows."""
        return 0

    def convert(
        self, members: Member, blocks: tuple[Block, ...], scale: Array, shift: Array
    ) -> Member | None:
        """Reparameterize `members` for the values `scale` · x + `shift`.

        The result must be valid with the `shared` of any other fit. None means that the learner
        does not support the conversion.
        """
        return None

    def can_share(self, shared: Shared, members: Member) -> bool:
        """Return whether `members` from `convert` keep their precision with this `shared`."""
        return True


# A learner implements a protocol by defining its methods. A protocol's `replaced_methods` are the
# methods that it bypasses, or whose behavior it assumes: overriding one disables the protocol.


class Counting(Protocol):
    """A learner that fits members from sufficient statistics, which also enable screening."""

    replaced_methods: ClassVar[tuple[str, ...]] = ("fit",)

    def estimate(self, shared: Any, data: Data, statistics: Any, columns: AnyArray) -> Any:
        """Return the member for the `statistics` of a bag and a mask or weights `columns`."""

    def count(self, shared: Any, data: Data, draws: AnyArray) -> Any:
        """Return the sufficient statistics of a bag with the draw counts `draws` [rows]."""

    def column_scores(self, shared: Any, data: Data, statistics: Any) -> AnyArray:
        """Return a screening score [columns]. A higher score means better class separation."""


class Merging(Protocol):
    """A learner whose statistics are per-class sums of likelihood features. It can be streamed."""

    replaced_methods: ClassVar[tuple[str, ...]] = ("fit", "prepare", "count", "likelihood")

    def merge(self, a: Any, b: Any) -> Any:
        """Combine the statistics of two sets of rows, both counted with the same `shared`."""

    def likelihood(self, block: Block) -> Any:
        """Return the `Likelihood` that models the columns of `block`."""


class Linear(Protocol):
    """A learner whose log score is a sum over columns of terms that are linear in features.

    Such a learner has exact attributions, and accepts sparse input.
    """

    replaced_methods: ClassVar[tuple[str, ...]] = ("log_scores", "coefficients")

    def cell_evidence(self, shared: Any, member: Any, data: Data) -> Array:
        """Return each value's contribution to `log_scores`, as [classes, rows, columns]."""

    def coefficients(self, shared: Any, member: Any, blocks: tuple[Block, ...]) -> Any:
        """Return one `Density` per block: the coefficients, multiplied by the column weights."""

    def log_joint(self, shared: Any, member: Any, data: Data, log_unit: Array) -> Array:
        """Return log p(x, class) as [rows, classes], including the class-independent terms.

        `log_unit` [columns] is the log scale of each column, which converts densities to the
        original units.
        """


class Tabulated(Protocol):
    """A learner whose logits are a sum of lookup tables, with exact attributions per term."""

    replaced_methods: ClassVar[tuple[str, ...]] = ("log_scores",)

    def term_points(self, shared: Any, member: Any, data: Data) -> Array:
        """Return the scores [terms, rows, logits]: main effects first, then interactions."""


class Scanning(Protocol):
    """A learner with a CPU kernel that scores its members sequentially."""

    replaced_methods: ClassVar[tuple[str, ...]] = ("log_scores",)

    def scan(self, shared: Any, members: Any, data: Data) -> Scan | None:
        """Return a `Scan` that scores the stacked `members`, or None to use `log_scores`."""


def supports_protocol(learner: Learner, protocol: type) -> bool:
    """Return whether `learner` implements `protocol`.

    It must define all of the protocol's methods. In addition, none of `protocol.replaced_methods`
    may be overridden in a subclass of the class that defines the protocol's first method, because
    the protocol would then bypass that override.
    """
    learner_type: type = type(learner)
    return class_implements_protocol(learner_type, protocol)


@cache
def class_implements_protocol(learner_type: type, protocol: Any) -> bool:
    def find_mro_index(method: str) -> float:
        return next(
            (i for i, base in enumerate(learner_type.__mro__) if method in vars(base)), math.inf
        )

    methods = [name for name, value in vars(protocol).items() if callable(value) and name[0] != "_"]
    has_methods = all(hasattr(learner_type, method) for method in methods)
    is_overridden = any(
        find_mro_index(method) < find_mro_index(methods[0]) for method in protocol.replaced_methods
    )
    return has_methods and not is_overridden


def runs_on_numpy(learner: Learner) -> bool:
    """Return whether the class of `learner` itself sets `supports_numpy`.

    Subclasses do not inherit the flag, because their overrides may need JAX arrays.
    """
    return "supports_numpy" in vars(type(learner)) and cast(Any, learner).supports_numpy


def map_members(
    learner: Learner, function: Callable[..., Any], in_axes: Any = 0
) -> Callable[..., Any]:
    """Map `function`, which calls the methods of `learner` for one member, over stacked members."""
    return (vmap_broadcasting if learner.broadcasts else vmap)(function, in_axes)


def estimate_smoothed_prior(rows: Rows, weight: Float[Array, " rows"]) -> Float[Array, " classes"]:
    """Return the class frequencies under `weight`, smoothed with `CLASS_PSEUDO_COUNT`."""
    totals = segment_sum(weight, rows.label, len(rows.class_size))
    totals += xp.where(rows.class_size > 0, CLASS_PSEUDO_COUNT, 0)
    return totals / totals.sum()


def sample_bag_rows(
    key: Key[Array, ""], rows: Rows, weight: Float[Array, " rows"], max_rows: int
) -> tuple[Int[Array, " sample"], Bool[Array, " sample"]]:
    """Sample up to `max_rows` rows of positive `weight`, without replacement.

    Returns:
        The row indices in random order, and a mask of the valid ones, which precede the padding.
    """
    # Bit-cast the priorities to positive float32, for which XLA has a fast `top_k`.
    bits = (generate_bits(key, rows.rank) >> 2) + 2**23
    priority = xp.where(weight > 0, lax.bitcast_convert_type(bits, xp.float32), -1)
    priority, indices = lax.top_k(priority, min(max_rows, rows.capacity))
    return indices, priority > 0
