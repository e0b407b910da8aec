"""`Family` and `Config`: the immutable specification of a model."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from jaxnb.core.bags import CROSS_FITTED, N_FOLDS, Subspace, check_bootstrap
from jaxnb.core.learner import Counting, Learner, supports_protocol
from jaxnb.core.pooling import Pooling, check_pooling
from jaxnb.core.settings import Settings, read_integer
from jaxnb.core.wrapper import get_predictor, replace_predictor

LIKELIHOODS = ("gaussian", "kde", "nominal", "bernoulli", "poisson", "multinomial", "complement")


@dataclass(frozen=True)
class Family(Settings):
    """A set of members with the same learner, sampling scheme and pooling rule.

    Args:
        learner: The base learner, such as a `Tree`.
        rows: How each member samples its rows: a value of a preset's `bootstrap`.
        columns: How each member samples its columns; by default it uses all columns.
        n_members: The number of members.
        pooling: "mean", "vote", "log", or a function of the members' posteriors.

    Returns:
        A frozen, hashable value, for a `Config`.

    Examples:
        >>> import jaxnb
        >>> stumps = Family(jaxnb.Tree(max_depth=1), columns=Subspace(0.5))
        >>> stumps == jaxnb.bagged_dt(max_depth=1, feature_fraction=0.5, pooling="mean").families[0]
        True
    """

    learner: Learner
    rows: str = "plain"
    columns: Subspace = field(default_factory=Subspace)
    n_members: int = 100
    pooling: Pooling = "mean"

    data_fields: ClassVar = ("learner", "columns")

    def __post_init__(self) -> None:
        self.set_fields(n_members=read_integer("n_members", self.n_members, minimum=1))
        if not isinstance(self.learner, Learner):
            raise TypeError(
                f"learner is {self.learner!r}. Pass an instance of a subclass of "
                "jaxnb.learners.Learner, such as jaxnb.Tree()."
            )
        if not isinstance(self.columns, Subspace):
            raise TypeError(
                f"columns is {self.columns!r}. Pass a Subspace, such as jaxnb.Subspace(0.5)."
            )
        check_bootstrap("rows", self.rows)
        check_pooling("pooling", self.pooling)
        if self.columns.screen and not supports_protocol(self.learner, Counting):
            raise ValueError(
                "screen needs a learner with sufficient statistics (the Counting protocol), but "
                f"learner is a {type(self.learner).__name__}. Omit screen, or use NaiveBayes."
            )

    def replace_fraction(self, fraction: float | str) -> "Family":
        """Return a copy with this column `fraction`: per node in a forest, else per member."""
        tree: Any = get_predictor(self.learner)
        if getattr(tree, "columns_per_node", None) is not None:
            tree = replace(tree, columns_per_node=fraction)
            return replace(self, learner=replace_predictor(self.learner, tree))
        return replace(self, columns=replace(self.columns, fraction=fraction))

    def make_cross_fitted_family(self, member_fraction: float) -> "Family":
        """Return a cross-fitted copy, or this family if it already samples its rows.

        Each member of the copy holds out one fold. Each row is then out-of-bag for
        ceil(`member_fraction` · `n_members`) members.
        """
        if self.rows != "none":
            return self
        n_members = N_FOLDS * math.ceil(member_fraction * self.n_members)
        return replace(self, rows=CROSS_FITTED, n_members=n_members)


def needs_exact_values(families: Iterable[Family]) -> bool:
    return any(family.learner.compares for family in families)


def needs_host(families: Iterable[Family]) -> bool:
    """Return whether any learner runs long sequential loops, which are faster on the CPU."""
    return any(hasattr(family.learner, "trim_padding") for family in families)


@dataclass(frozen=True)
class Config:
    """A frozen, hashable specification of a model. The presets build the common ones.

    Attributes:
        families: The families of members. Each method from the papers has one family.
        likelihood: One likelihood for all numeric columns, or (column, likelihood) pairs; a dict is
            converted to pairs. A likelihood is a name or a `jaxnb.learners.Likelihood`.
        calibration: None, or "oob" to fit the combination of the families on out-of-bag rows.
        n_classes: Required only if y is traced. The labels are then 0..K-1.
        n_levels: Required only for nominal columns of a traced X. Their codes are then 0..L-1.
        labels: The sorted labels that y must contain, if a setting was specified by label.
        calendar: Whether a timestamp column also gives its hour, weekday and month as columns.

    Examples:
        >>> import jaxnb
        >>> both = jaxnb.pav_gnb().families + jaxnb.random_forest().families
        >>> [type(family.learner).__name__ for family in Config(both, calibration="oob").families]
        ['NaiveBayes', 'Tree']
    """

    families: tuple[Family, ...]
    likelihood: Any = None
    calibration: str | None = None
    n_classes: int | None = None
    n_levels: int | None = None
    labels: tuple[Hashable, ...] | None = None
    calendar: bool = False

    def __post_init__(self) -> None:
        families = self.families
        if not (
            isinstance(families, tuple | list)
            and families
            and all(isinstance(family, Family) for family in families)
        ):
            raise ValueError(f"families is {families!r}. Pass a tuple of one or more Family.")
        object.__setattr__(self, "families", tuple(families))
        if not isinstance(self.calibration, str | None) or self.calibration not in (None, "oob"):
            raise ValueError(f"calibration is {self.calibration!r}. Pass 'oob' or None.")
        if not isinstance(self.calendar, bool | np.bool_):
            raise TypeError(f"calendar is {self.calendar!r}. Pass True or False.")
        object.__setattr__(self, "calendar", bool(self.calendar))
        if self.n_classes is not None:
            object.__setattr__(self, "n_classes", read_integer("n_classes", self.n_classes, 2))
        if self.n_levels is not None:
            object.__setattr__(self, "n_levels", read_integer("n_levels", self.n_levels, 1))
        if self.labels is not None:
            object.__setattr__(self, "labels", read_labels(self.labels))
        self._normalize_likelihood()
        if self.numeric_loss:
            self._check_numeric_loss()

    def _check_numeric_loss(self) -> None:
        cause = f"loss={self.numeric_loss!r} has a numeric target"
        for name in ("calibration", "n_classes", "labels"):
            if (value := getattr(self, name)) is not None:
                raise ValueError(f"{name} is {value!r}, but {cause}. Omit {name}.")
        if not self.averages_logits:
            raise ValueError(f"{cause}, so families must be one Family with pooling='log'.")

    @property
    def numeric_loss(self) -> str | None:
        """The name of the loss if the target is numeric; otherwise None."""
        return next(filter(None, (family.learner.numeric_loss for family in self.families)), None)

    @property
    def averages_logits(self) -> bool:
        """Whether the model's logits are the mean of its members' logits."""
        family, *others = self.families
        is_mean = family.pooling == "log" or family.n_members == 1
        return is_mean and not others and self.calibration is None

    def _normalize_likelihood(self) -> None:
        """Convert a `likelihood` dict to sorted, hashable pairs, and validate each likelihood."""
        if isinstance(self.likelihood, Mapping):
            pairs = sorted(self.likelihood.items(), key=lambda pair: repr(pair[0]))
            object.__setattr__(self, "likelihood", tuple(pairs))
        if isinstance(self.likelihood, tuple):
            if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in self.likelihood):
                raise ValueError(
                    f"likelihood is {self.likelihood!r}. Pass one likelihood, or a dict by column."
                )
            for column, likelihood in self.likelihood:
                check_likelihood(f"likelihood[{column!r}]", likelihood)
        elif self.likelihood is not None:
            check_likelihood("likelihood", self.likelihood)

    @property
    def needs_independent_rows(self) -> bool:
        """Whether a fit must first group duplicate rows and expand frequency weights."""
        return self.calibration is not None or any(
            f.learner.estimates_uncertainty for f in self.families
        )

    @property
    def declared_likelihoods(self) -> list[Any]:
        if isinstance(self.likelihood, tuple):
            return [likelihood for _, likelihood in self.likelihood]
        return [] if self.likelihood is None else [self.likelihood]


def read_labels(labels: Any) -> tuple[Hashable, ...]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"labels is {labels!r}. Pass a tuple of the sorted labels, or None.")
    return tuple(labels)


def check_likelihood(argument: str, likelihood: Any) -> None:
    is_custom = hasattr(likelihood, "merge_classes") and not isinstance(likelihood, type)
    if not isinstance(likelihood, Hashable) or not (is_custom or likelihood in LIKELIHOODS):
        raise ValueError(
            f"{argument} is {likelihood!r}. Pass one of {LIKELIHOODS}, or an instance of a "
            "frozen dataclass that inherits from jaxnb.learners.Likelihood."
        )
