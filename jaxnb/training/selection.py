"""Build models by selecting or concatenating the members of fitted models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnb.backend.arrays import (
    AnyArray,
    concatenate_padded_arrays,
    get_float_dtype,
    get_namespace,
    is_traced,
)
from jaxnb.backend.progress import show_progress
from jaxnb.core.bags import Subspace
from jaxnb.core.data import Block, Data
from jaxnb.core.ensemble import Ensemble
from jaxnb.core.learner import Learner, runs_on_numpy
from jaxnb.core.settings import check_concrete
from jaxnb.core.wrapper import Wrapper, get_predictor
from jaxnb.model.description import describe_learner, describe_target, get_display_name
from jaxnb.model.params import Params, read_params
from jaxnb.tables.profile import join_profiles
from jaxnb.tables.values import format_values
from jaxnb.training.distributions import drop_training_scores, join_distributions


class SeparateMember(NamedTuple):
    """A member with the shared state of its original fit, whose input is `scale` · x + `shift`."""

    member: Any
    shared: Any
    scale: Float[AnyArray, " columns"]
    shift: Float[AnyArray, " columns"]


@dataclass(frozen=True)
class Separate(Wrapper):
    """A wrapper that scores members of several fits that cannot use a common `shared` state."""

    learner: Learner

    data_fields: ClassVar = ("learner",)

    @property
    def supports_numpy(self) -> bool:
        return runs_on_numpy(self.learner)

    def get_member_priors(self, members: SeparateMember) -> Float[AnyArray, "members classes"]:
        return self.learner.get_member_priors(members.member)

    def log_scores(
        self, shared: Any, member: SeparateMember, data: Data
    ) -> Float[Array, "rows classes"]:
        values = member.scale[None] * data.values + member.shift[None]
        return self.learner.log_scores(member.shared, member.member, replace(data, values=values))

    def convert(
        self, members: SeparateMember, blocks: tuple[Block, ...], scale: Array, shift: Array
    ) -> SeparateMember:
        ratio = members.scale / scale[None]
        return members._replace(scale=ratio, shift=members.shift - ratio * shift[None])


@show_progress
def take(params: Any, members: Any) -> Params:
    """Select a subset of a model's members.

    Args:
        params: A model or a fitted estimator that is not calibrated.
        members: Indices, a mask or a slice, in the order of `member_posteriors`. Indices may
            repeat and, for one family, be traced.

    Returns:
        The params of a model with the selected members.

    Examples:
        >>> import jax, jaxnb
        >>> params = jaxnb.fit(jax.random.key(0), [[0], [1], [4], [5]], [0, 0, 1, 1])
        >>> jaxnb.member_posteriors(jaxnb.take(params, [7, 5, 6]), [[2]]).shape
        (3, 1, 2)
    """
    params = read_params(params)
    check_no_calibrator("take", params)
    ensembles = params.model.ensembles
    if is_traced(members) and len(ensembles) == 1:
        return replace_ensembles(params, [take_traced_members(ensembles[0], members)])
    check_concrete("take, for several families,", members)
    indices = read_member_indices(members, params.model.n_members)
    selected, start = [], 0
    for ensemble in ensembles:
        stop = start + len(ensemble.columns)
        family_indices = indices[(start <= indices) & (indices < stop)] - start
        if len(family_indices):
            selected.append(take_members(ensemble, family_indices))
        start = stop
    return replace_ensembles(params, selected)


def read_member_indices(members: Any, n_members: int) -> np.ndarray:
    """Convert indices, a mask or a slice to non-negative indices."""
    fix = f"Pass one or more indices from 0 to {n_members - 1}, or a mask of length {n_members}."
    try:
        selector = members if isinstance(members, slice) else np.asarray(members)
        indices = np.arange(n_members)[selector].reshape(-1)
    except IndexError as error:
        raise ValueError(f"members is not a valid index ({error}). {fix}") from None
    if not len(indices):
        raise ValueError(f"members is empty. {fix}")
    return indices


def take_traced_members(ensemble: Ensemble, members: Any) -> Ensemble:
    """Select members by traced indices. An index out of range makes the parameters NaN."""
    indices, n_members = jnp.reshape(members, -1), len(ensemble.columns)
    is_valid = ((indices >= -n_members) & (indices < n_members)).all()
    selected = take_members(ensemble, indices)

    def mask_invalid_members(leaf: Array) -> Array:
        return jnp.where(is_valid, leaf, jnp.nan) if leaf.dtype.kind == "f" else leaf

    return replace(selected, members=jax.tree.map(mask_invalid_members, selected.members))


def take_members(fitted: Ensemble, indices: AnyArray) -> Ensemble:
    xp = get_namespace(fitted, indices)
    members, columns = jax.tree.map(
        lambda leaf: xp.asarray(leaf)[indices], (fitted.members, fitted.columns)
    )
    return Ensemble.from_members(fitted.family, fitted.shared, members, columns)


@show_progress
def concatenate(models: Sequence[Any]) -> Params:
    """Combine the members of several models, which may have been fitted on different rows.

    Args:
        models: Params or fitted estimators that are not calibrated. They must have the same
            columns, levels and labels, and the same kinds of learner and pooling.

    Returns:
        Params with the members of all `models`, in order.

    Examples:
        >>> import jax, jaxnb
        >>> key, y = jax.random.key(0), [0, 0, 1, 1]
        >>> fits = [jaxnb.fit(key, X, y) for X in ([[0], [1], [4], [5]], [[1], [2], [6], [9]])]
        >>> jaxnb.member_posteriors(jaxnb.concatenate(fits), [[2]]).shape
        (200, 1, 2)
    """
    if not isinstance(models, Sequence) or not models:
        description = "empty" if isinstance(models, Sequence) else f"a {type(models).__name__}"
        raise TypeError(
            f"models is {description}. Pass a list of one or more params or fitted estimators."
        )
    models = list(map(read_params, models))
    check_model_compatibility(models)
    xp = get_namespace(list(models))
    scale, origin = models[0].units.to_affine()
    # The affine map from each model's scaled values to those of the first model.
    transforms = [
        (s / scale, (o - origin) / scale) for s, o in (p.units.to_affine() for p in models)
    ]
    transforms = jax.tree.map(lambda array: array.astype(get_float_dtype()), transforms)
    families = zip(*(params.model.ensembles for params in models), strict=True)
    blocks = models[0].schema.blocks
    ensembles = [concatenate_ensembles(family, blocks, transforms) for family in families]
    combined = replace_ensembles(models[0], ensembles)
    class_size = reduce(xp.maximum, (params.model.class_size for params in models))
    n_rows = [params.model.class_size.sum() for params in models]
    profile = join_profiles([params.profile for params in models], n_rows)
    distributions = join_distributions([params.distributions for params in models])
    model = combined.model._replace(class_size=class_size)
    return replace(combined, model=model, profile=profile, distributions=distributions)


def check_model_compatibility(models: Sequence[Params]) -> None:
    """Raise unless all `models` are uncalibrated and have the same learners and schema."""
    for index, params in enumerate(models):
        check_no_calibrator("concatenate", params)
        if get_family_types(params) != get_family_types(models[0]):
            raise ValueError(
                f"models[0] and models[{index}] differ in their learners or their pooling: "
                f"{describe_families(models[0])} and {describe_families(params)}. "
                "Pool their member_posteriors with jaxnb.pool instead."
            )
        schema, first = params.schema, models[0].schema
        targets = describe_target(first), describe_target(schema)
        if schema.has_offset != first.has_offset or (
            schema.target != first.target and (schema.is_numeric_target or first.is_numeric_target)
        ):
            raise ValueError(
                f"models[0] and models[{index}] differ in their targets: {targets[0]}; and "
                f"{targets[1]}. Fit them with the same y, loss and offset."
            )
        has_same_columns = schema == first or replace(schema, target=first.target) == first
        if not has_same_columns or schema.output_names.tolist() != first.output_names.tolist():
            difference = (
                f"labels: [{format_values(first.output_names.tolist())}] and "
                f"[{format_values(schema.output_names.tolist())}]"
                if has_same_columns
                else "columns or levels"
            )
            raise ValueError(
                f"models[0] and models[{index}] differ in their {difference}. Fit them on one "
                "table, with zeros in Bags(rows) for omitted rows, or on tables with one schema."
            )


def describe_families(params: Params) -> list[str]:
    return [
        f"{describe_learner(family.learner)}, {get_display_name(family.pooling)} pooling"
        for family in params.model.families
    ]


def get_family_types(params: Params) -> list[tuple[Any, ...]]:
    """Return each family's learner type, predictor type and pooling."""

    def unwrap_separate(learner: Learner) -> Learner:
        return learner.learner if isinstance(learner, Separate) else learner

    return [
        (type(learner := unwrap_separate(f.learner)), type(get_predictor(learner)), f.pooling)
        for f in params.model.families
    ]


def concatenate_ensembles(
    ensembles: Sequence[Ensemble], blocks: tuple[Block, ...], transforms: Any
) -> Ensemble:
    """Concatenate ensembles, after converting their members by the affine maps in `transforms`."""

    def convert_members(ensembles: Sequence[Ensemble]) -> list[Any]:
        pairs = zip(ensembles, transforms, strict=True)
        return [e.family.learner.convert(e.members, blocks, *transform) for e, transform in pairs]

    ensembles = ensembles if is_traced(ensembles) else jax.device_get(ensembles)
    converted = convert_members(ensembles)
    learner, shared = ensembles[0].family.learner, ensembles[0].shared
    if (
        any(members is None for members in converted)
        or len({type(e.family.learner) for e in ensembles}) > 1
        or not (
            is_traced(converted)
            or all(learner.can_share(shared, members) for members in converted[1:])
        )
    ):
        ensembles = list(map(wrap_in_separate, ensembles))
        converted = convert_members(ensembles)
    members, columns = jax.tree.map(
        concatenate_padded_arrays, *zip(converted, (e.columns for e in ensembles), strict=True)
    )
    return Ensemble.from_members(ensembles[0].family, ensembles[0].shared, members, columns)


def wrap_in_separate(fitted: Ensemble) -> Ensemble:
    """Wrap the learner in `Separate`, and copy the shared state into each member."""
    if isinstance(fitted.family.learner, Separate):
        return fitted
    xp, columns = get_namespace(fitted), fitted.columns
    shared = jax.tree.map(
        lambda leaf: xp.broadcast_to(leaf, (len(columns), *leaf.shape)), fitted.shared
    )
    members = SeparateMember(fitted.members, shared, xp.ones_like(columns), xp.zeros_like(columns))
    family = replace(fitted.family, learner=Separate(fitted.family.learner), columns=Subspace())
    return Ensemble.from_members(family, (), members, columns)


def replace_ensembles(params: Params, ensembles: list[Ensemble]) -> Params:
    model = params.model._replace(ensembles=tuple(ensembles))
    return replace(drop_training_scores(params), model=model)


def check_no_calibrator(function: str, params: Params) -> None:
    if params.model.calibrator is not None:
        raise ValueError(
            f"{function} would change the members that the model was calibrated for. Fit without "
            "calibration, and call jaxnb.calibrate on the result."
        )
