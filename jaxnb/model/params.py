"""`Params`, the container of a fitted model, and its validation."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.execution import check_not_forked
from jaxnb.core.data import STATIC
from jaxnb.core.ensemble import Model
from jaxnb.model.description import describe_model
from jaxnb.model.markup import render_html
from jaxnb.tables.histograms import Distributions
from jaxnb.tables.profile import Profile
from jaxnb.tables.scaling import Scaler
from jaxnb.tables.schema import Schema


class Grouping(NamedTuple):
    """The number of training rows that were automatically grouped as dependent, and of groups.

    The counts are float32 scalars, so that `jax.grad` accepts the params.
    """

    grouped_row_count: Float[AnyArray, ""]
    group_count: Float[AnyArray, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Params:
    """The result of `fit`: an immutable pytree whose leaves are the model's parameters.

    Compiled functions receive only `model`, so new column names or labels cause no recompilation.

    Attributes:
        model: The members' parameters, the pooling rules and the calibrator.
        units: The scaler: each column's offset and scale.
        schema: The columns' names, kinds and levels, and the target. It is static under `jit`.
        profile: The training columns' missing fractions and ranges, for `drift`; or None.
        grouping: The number of training rows grouped as dependent, and of their groups; or None.
        distributions: Histograms of the training columns and scores, for `drift`; or None.
    """

    model: Model
    units: Scaler
    schema: Schema = field(metadata=STATIC)
    profile: Profile | None = None  # None if loaded from a file of format version 1 or 2.
    grouping: Grouping | None = None
    distributions: Distributions | None = None

    def __post_init__(self) -> None:
        for name in ("model", "units", "profile", "grouping", "distributions"):
            object.__setattr__(self, name, jax.tree.map(make_read_only_view, getattr(self, name)))

    @property
    def classes(self) -> np.ndarray:
        """The sorted labels, in the order of a posterior's columns."""
        return self.schema.require_labels("params.classes").to_array()

    def __repr__(self) -> str:
        return describe_model(self.model, self.schema)

    def _repr_html_(self) -> str:
        return render_html(preformatted=repr(self))


class Estimator(Protocol):
    @property
    def params_(self) -> Params: ...


ParamsLike: TypeAlias = Params | Estimator


def make_read_only_view(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


def read_params(model: Any) -> Params:
    """Return validated params from `model`: a `Params` or a fitted scikit-learn estimator."""
    params = getattr(model, "params_", model)
    if params is model and hasattr(model, "fit") and hasattr(model, "get_params"):
        raise ValueError(
            f"This {type(model).__name__} has no fitted jaxnb model. Call its fit first. For a "
            "pipeline or a parameter search, pass the fitted jaxnb estimator that it contains."
        )
    check_params(params)
    return params


def check_params(params: object) -> None:
    check_not_forked()
    if not isinstance(params, Params):
        raise TypeError(
            f"params is a {type(params).__name__}. Pass the result of jaxnb.fit as the first "
            "argument, before X."
        )
    if params.model.class_size.ndim != 1:
        raise ValueError(
            "params is a stack of models. Map over it with jax.vmap, or select one model."
        )
