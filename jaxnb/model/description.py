"""The text summary of a model, which is the `repr` of `Params`."""

from collections import Counter

import jax
import numpy as np

from jaxnb.backend.arrays import AnyArray, is_traced
from jaxnb.core.bags import CROSS_FITTED
from jaxnb.core.ensemble import Ensemble, Model
from jaxnb.core.learner import Learner
from jaxnb.core.settings import count_from_fraction
from jaxnb.core.wrapper import get_predictor
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.tree.learner import Tree
from jaxnb.tables.schema import Schema
from jaxnb.tables.targets import NumericTarget
from jaxnb.tables.values import format_values


def describe_model(model: Model, schema: Schema) -> str:
    kinds = Counter(get_kind_name(model, likelihood) for likelihood in schema.likelihoods)
    lines = [
        f"jaxnb model{describe_training_rows(model.class_size)}",
        f"  {describe_target(schema)}",
        f"  {format_count(schema.n_columns, 'column')}: "
        + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()),
        *(
            f"  {weight}{describe_ensemble(ensemble, schema.n_columns)}"
            for ensemble, weight in zip(model.ensembles, format_family_weights(model), strict=True)
        ),
        *([] if model.calibrator is None else ["  calibrated"]),
    ]
    return "\n".join(lines)


def describe_target(schema: Schema) -> str:
    target, suffix = schema.target, ", with an offset" if schema.has_offset else ""
    if isinstance(target, NumericTarget):
        return f"numeric target: {target.loss} loss, {target.link} link{suffix}"
    return f"{len(target)} classes: {format_values(target.values)}{suffix}"


def describe_training_rows(class_size: AnyArray) -> str:
    if not is_concrete_array(class_size):
        return ""
    if class_size.ndim > 1:
        return f"s, stacked in the shape {class_size.shape[:-1]}"
    return f", fitted on {np.asarray(class_size).sum(dtype=float):,.0f} rows"


def format_family_weights(model: Model) -> list[str]:
    """Format each family's total weight: the logit decrease when its P falls from 1 to 1/e."""
    weight = None if model.calibrator is None else model.calibrator.weight
    if (
        len(model.ensembles) == 1
        or weight is None
        or not is_concrete_array(weight)
        or weight.ndim != 2
    ):
        return [""] * len(model.ensembles)
    return [f"weight {total:.2f}, " for total in np.asarray(weight).sum(1)]


def is_concrete_array(leaf: object) -> bool:
    """Return whether `leaf` is a concrete array. A pytree leaf can be a tracer or any object."""
    return isinstance(leaf, np.ndarray | jax.Array) and not is_traced(leaf)


def describe_ensemble(ensemble: Ensemble, n_columns: int) -> str:
    family, learner = ensemble.family, get_predictor(ensemble.family.learner)
    masks = ensemble.columns
    n_members = masks.shape[-2] if np.ndim(masks) > 1 else family.n_members
    n_selected = (
        round(np.count_nonzero(masks, axis=-1).mean()) if is_concrete_array(masks) else None
    )

    members = format_count(n_members, f"{get_display_name(learner)} member")
    rows = {"none": "all rows", CROSS_FITTED: "all folds but one"}.get(family.rows)
    rows = rows or f"{family.rows} bootstrap"
    columns = "some columns" if n_selected is None else format_count(n_selected, "column")
    is_screening = family.columns.is_screening(n_columns)
    screening = f" of the best {family.columns.screen:,}" if is_screening else ""
    pooling = get_display_name(family.pooling)
    line = f"{members}: {rows}, {columns} each{screening}, {pooling} pooling"

    details = describe_tree_settings(learner, n_selected) if isinstance(learner, Tree) else []
    if isinstance(family.learner, Filtered):
        details.insert(0, f"rows filtered by {get_display_name(family.learner.filter)}")
    return f"{line}\n    {', '.join(details)}" if details else line


def describe_learner(learner: Learner) -> str:
    name = get_display_name(get_predictor(learner))
    return f"filtered {name}" if isinstance(learner, Filtered) else name


def describe_tree_settings(tree: Tree, n_columns: int | None) -> list[str]:
    settings = [f"{tree.criterion} splits"]
    if tree.columns_per_node is not None:
        columns_per_node = "some columns"
        if n_columns and tree.columns_per_node == "sqrt":
            columns_per_node = format_count(int(count_from_fraction("sqrt", n_columns)), "column")
        settings.append(f"{columns_per_node} per node")
    if tree.max_depth is not None:
        settings.append(f"depth at most {tree.max_depth:,}")
    if tree.min_leaf_weight:
        settings.append(f"leaf weight at least {tree.min_leaf_weight:g}")
    return settings


def uses_likelihoods(model: Model) -> bool:
    """Return whether any learner uses likelihoods. Others distinguish only nominal and numeric."""
    return any(
        hasattr(getattr(f.learner, "filter", f.learner), "likelihood") for f in model.families
    )


def get_kind_name(model: Model, likelihood: object) -> str:
    if likelihood == "nominal" or uses_likelihoods(model):
        return get_display_name(likelihood)
    return "numeric"


def get_display_name(value: object) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
