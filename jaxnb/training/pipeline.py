"""The fit pipeline: validate, resolve observations, encode, fit each family, calibrate."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Key

from jaxnb.backend.arrays import (
    AnyArray,
    Result,
    get_float_dtype,
    get_namespace,
    is_sparse,
    is_traced,
    reject_gradient,
)
from jaxnb.backend.compilation import compile_function, is_transformed
from jaxnb.backend.execution import use_host_device
from jaxnb.backend.key_splitting import split_key
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.threads import can_run_concurrently, run_jobs
from jaxnb.core.bags import Bags, Seed, make_seeds
from jaxnb.core.config import Config, Family, needs_exact_values, needs_host
from jaxnb.core.data import Data, Rows
from jaxnb.core.ensemble import Ensemble, FitInputs, Model, prepare_family
from jaxnb.core.wrapper import get_predictor
from jaxnb.learners.blend.mixture import Mixture, share_components
from jaxnb.learners.sequential import Sequential
from jaxnb.model.params import Params
from jaxnb.runtime.backend_selection import select_fit_backend
from jaxnb.runtime.fitting import fit_family
from jaxnb.runtime.sequential import draw_bags
from jaxnb.runtime.sparse import prepare_sparse_family
from jaxnb.tables.profile import Profile, compute_profile
from jaxnb.tables.scaling import Scaler
from jaxnb.training.arguments import (
    Examples,
    check_calibration_bags,
    check_not_expanded,
    read_bags,
    resolve_learners,
)
from jaxnb.training.calendar import expand_column_masks
from jaxnb.training.calibration import attach_calibrator, subsample_calibration_rows
from jaxnb.training.encoding import (
    encode_examples,
    expand_bags,
    reorder_bags,
    replace_zero_weight_rows,
)
from jaxnb.training.observations import resolve_observations, summarize_grouping
from jaxnb.training.out_of_bag import extend_bags_to_groups, find_out_of_bag_rows, score_out_of_bag
from jaxnb.training.weights import truncate_weights

CALIBRATION_FOLD_FRACTION = 0.2  # The fraction of rows that each cross-fitted member holds out.
NO_GRADIENT_MESSAGE = (
    "fit is not differentiable for trees, the additive model and the blend. Use a naive Bayes "
    "preset, or pass X, y, offset, sample_weight and bags through jax.lax.stop_gradient."
)


class FitResult(NamedTuple):
    params: Params
    # Each family's out-of-bag mask [rows, members], or None if the fit did not compute it.
    out_of_bag: tuple[AnyArray, ...]


class FitContext(NamedTuple):
    """The inputs that all families of one fit have in common."""

    key: Key[Array, ""]
    examples: Examples
    tables: list[Data]  # One table, or one per column partition of a sparse matrix.
    scaler: Scaler
    profile: Profile
    mesh: Mesh | None
    keep_bags: bool

    @property
    def rows(self) -> Rows:
        return self.tables[0].rows

    def build_params(self, *ensembles: Ensemble) -> Params:
        model = Model(ensembles, self.rows.class_size.astype(get_float_dtype()))
        grouping = summarize_grouping(self.examples)
        return Params(model, self.scaler, self.examples.schema, self.profile, grouping)


class FamilyJob(NamedTuple):
    """One family to fit."""

    family_index: int
    family: Family
    bags: Bags  # The user's bags, in the row order of the examples.


class FamilyFit(NamedTuple):
    """A fitted family, with the inputs from which its bags can be drawn again."""

    ensemble: Ensemble
    out_of_bag: Any  # A mask [rows, members], or None if it was not requested.
    inputs: FitInputs
    seeds: Seed
    bags: Bags


def fit_examples(
    key: Key[Array, ""],
    examples: Examples,
    cfg: Config,
    *,
    bags: Any = None,
    mesh: Mesh | None = None,
    keep_bags: bool = False,
    max_rows: int | None = None,
) -> FitResult:
    """Fit `cfg` to `examples`. `max_rows` is an upper bound on the rows of positive weight.

    With `keep_bags`, the params are only for out-of-bag scoring and must not be returned to users.
    """
    # Validate the bags and reject unsupported gradients.
    family_bags = read_bags(bags, cfg, (examples.input_row_count, examples.schema.n_input_columns))
    examples, family_bags = reject_unsupported_gradients(examples, family_bags, cfg)
    profile = compute_profile(examples.matrix, examples.weight, examples.schema)

    # Resolve observations: group duplicate rows and expand frequency weights.
    n_input_rows = len(examples.y)
    examples = resolve_observations(examples, cfg.needs_independent_rows)
    max_rows = max_rows if len(examples.y) == n_input_rows else None
    family_bags = resolve_bags(family_bags, examples, cfg)
    examples = truncate_example_weights(examples, cfg)
    cfg = resolve_learners(cfg, examples.schema, examples.weight)

    n_rows, is_sparse_table = max_rows or len(examples.y), is_sparse(examples.matrix)
    backend = select_fit_backend(cfg.families, examples.schema, n_rows, is_sparse_table)
    with use_backend(backend if mesh is None else "jax"):
        # Encode the rows once for all families.
        tables, scaler = encode_examples(examples, max_rows, needs_exact_values(cfg.families))
        context = FitContext(key, examples, tables, scaler, profile, mesh, keep_bags)

        # Fit each family, and calibrate.
        jobs = [FamilyJob(i, family, family_bags[i]) for i, family in enumerate(cfg.families)]
        if cfg.calibration is None:
            return fit_uncalibrated_model(context, jobs)
        return fit_calibrated_model(context, jobs)


def reject_unsupported_gradients(
    examples: Examples, family_bags: tuple[Bags, ...], cfg: Config
) -> tuple[Examples, tuple[Bags, ...]]:
    """Make differentiation with respect to the inputs raise if a learner is not differentiable."""
    if all(family.learner.differentiable for family in cfg.families) or not is_transformed():
        return examples, family_bags
    matrix, weight, target, offset, family_bags = jax.tree.map(
        partial(reject_gradient, NO_GRADIENT_MESSAGE),
        (examples.matrix, examples.weight, examples.target, examples.offset, family_bags),
    )
    examples = examples._replace(matrix=matrix, weight=weight, target=target, offset=offset)
    return examples, family_bags


def resolve_bags(
    family_bags: tuple[Bags, ...], examples: Examples, cfg: Config
) -> tuple[Bags, ...]:
    """Check that `cfg` can use the user's bags, and expand them to the rows of `examples`."""
    if cfg.calibration is not None:
        for family, bags in zip(cfg.families, family_bags, strict=True):
            check_calibration_bags(family, bags)
    if cfg.needs_independent_rows and any(bags.rows is not None for bags in family_bags):
        check_not_expanded(examples)
    return tuple(expand_bags(bags, examples) for bags in family_bags)


def truncate_example_weights(examples: Examples, cfg: Config) -> Examples:
    """Truncate extreme sample weights if any learner of `cfg` estimates its uncertainty."""
    if not any(family.learner.estimates_uncertainty for family in cfg.families):
        return examples
    n_classes = examples.schema.n_outputs
    return examples._replace(weight=truncate_weights(examples.weight, examples.y, n_classes))


def fit_uncalibrated_model(context: FitContext, jobs: list[FamilyJob]) -> FitResult:
    results = run_family_jobs(partial(fit_final_ensemble, context), jobs)
    ensembles, out_of_bag = zip(*results, strict=True)
    return FitResult(context.build_params(*ensembles), out_of_bag)


def fit_calibrated_model(context: FitContext, jobs: list[FamilyJob]) -> FitResult:
    """Fit each family, and then a calibrator on the families' out-of-bag log posteriors."""
    sample_rows, sample = subsample_calibration_rows(context.examples)
    results = run_family_jobs(partial(fit_and_score_family, context, sample_rows, sample), jobs)
    ensembles, out_of_bag, family_log_posteriors, is_scored = zip(*results, strict=True)
    log_posteriors = get_namespace(family_log_posteriors).concatenate(family_log_posteriors, axis=1)
    params = attach_calibrator(
        context.build_params(*ensembles), log_posteriors, sample, reduce(operator.and_, is_scored)
    )
    return FitResult(params, out_of_bag)


def run_family_jobs(function: Callable[[FamilyJob], Result], jobs: list[FamilyJob]) -> list[Result]:
    return run_jobs(function, jobs, parallel=can_run_concurrently(), oversubscribe=True)


def fit_final_ensemble(context: FitContext, job: FamilyJob) -> tuple[Ensemble, AnyArray | None]:
    """Return a family's finalized ensemble and, with `context.keep_bags`, its out-of-bag mask."""
    fit = fit_ensemble(context, job, context.keep_bags)
    return finalize_ensemble(context, fit), fit.out_of_bag


def fit_and_score_family(
    context: FitContext, sample_rows: np.ndarray | slice, sample: Examples, job: FamilyJob
) -> tuple[Ensemble, AnyArray | None, AnyArray, AnyArray]:
    """Fit a family, and score the calibration `sample` out-of-bag.

    Returns the ensemble, its out-of-bag mask, the sample's log posteriors, and a mask of the sample
    rows that have an out-of-bag member.
    """
    # A family without a bootstrap has no out-of-bag rows, so a cross-fitted copy is scored instead.
    scored_family = job.family.make_cross_fitted_family(CALIBRATION_FOLD_FRACTION)
    is_copy = scored_family is not job.family
    scored_job = job._replace(family=scored_family, bags=Bags()) if is_copy else job
    fit = fit_ensemble(context, scored_job, keep_bags=True)
    member_mask = fit.out_of_bag[sample_rows]
    log_posteriors = score_out_of_bag(context.build_params(fit.ensemble), sample, member_mask)
    if is_copy:
        ensemble, out_of_bag = fit_final_ensemble(context, job)
    else:
        ensemble, out_of_bag = finalize_ensemble(context, fit), fit.out_of_bag
    return ensemble, out_of_bag, log_posteriors, member_mask.any(1)


def fit_ensemble(context: FitContext, job: FamilyJob, keep_bags: bool) -> FamilyFit:
    """Fit a family's members and, with `keep_bags`, find their out-of-bag rows."""
    family, examples, tables, rows = job.family, context.examples, context.tables, context.rows
    n_members = next((len(array) for array in job.bags if array is not None), family.n_members)
    bags = reorder_bags(job.bags, rows)
    seeds = make_member_seeds(context.key, job.family_index, n_members)
    bags = expand_column_masks(bags, seeds, family, rows, examples.schema)
    with use_host_device(needs_host([family])):
        inputs = prepare_fit_inputs(context, family, bags)
        # Only `prepare` uses the table from `prepare_fit_inputs`. Members are fitted on `tables`.
        member_inputs = inputs if is_sparse(examples.matrix) else replace(inputs, data=tables[0])
        shared, fitted = fit_family(member_inputs, seeds, bags, keep_bags, context.mesh)
    out_of_bag = None
    if (in_bag := fitted.in_bag) is not None:
        if bags.rows is not None and examples.groups is not None:
            in_bag = extend_bags_to_groups(in_bag, rows)
        out_of_bag = find_out_of_bag_rows(in_bag, rows, examples.weight)
    ensemble = Ensemble.from_members(family, shared, fitted.members, fitted.columns)
    return FamilyFit(ensemble, out_of_bag, inputs, seeds, bags)


def prepare_fit_inputs(context: FitContext, family: Family, bags: Bags) -> FitInputs:
    """Run the learner's `prepare` on the rows of positive weight, with the user's `bags`."""
    examples, tables = context.examples, context.tables
    if bags.rows is not None:
        rows_with_bags = context.rows.attach_bags(bags.rows)
        tables = [replace(data, rows=rows_with_bags) for data in tables]
    if is_sparse(examples.matrix):
        return prepare_sparse_family(family, examples.schema, tables)
    data = replace_zero_weight_rows(tables[0]) if examples.is_masked else tables[0]
    return prepare_family(family, data)


def make_member_seeds(key: Key[Array, ""], family: int, n_members: int) -> Seed:
    """Derive a seed for each member of the family with the index `family`."""
    return make_seeds(split_key(key, n_members), family)


def finalize_ensemble(context: FitContext, fit: FamilyFit) -> Ensemble:
    """Apply the steps that must follow out-of-bag scoring, unless `context.keep_bags` is set."""
    if context.keep_bags or not isinstance(get_predictor(fit.ensemble.family.learner), Mixture):
        return fit.ensemble
    return share_mixture_components(fit)


def share_mixture_components(fit: FamilyFit) -> Ensemble:
    """Apply `share_components` to mixture members, with the bags that they were fitted on."""
    inputs = fit.inputs
    learner, shared, data = inputs.learner, inputs.shared, inputs.data
    settings = inputs.bootstrap, learner.resamples, inputs.subspace, data.values.shape[1]
    keys, draws, columns = draw_bags(fit.seeds, fit.bags, data.rows, *settings)
    weights = data.rows.apply_sample_weight(draws if is_traced(draws) else np.asarray(draws))
    if isinstance(learner, Sequential):
        learner, shared, weights = learner.filter_bags(keys, shared, data, weights, columns)
    # The number of components varies, so drop them to compile only once per table shape.
    members = fit.ensemble.members._replace(centers=None, counts=None)
    compute_members = compile_function(share_components, len(data.values))
    members = compute_members(keys, shared, members, data, weights)
    return replace(fit.ensemble, members=learner.finish(shared, members)[1])
