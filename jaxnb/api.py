"""The public fitting and scoring functions. They encode the input and decode the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Key

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    compute_clipped_log,
    divide_safely,
    get_float_dtype,
    get_namespace,
    is_sparse,
    is_traced,
)
from jaxnb.backend.compilation import jit, use_auto_axes
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.progress import block_if_progress_shown, show_progress
from jaxnb.core import ensemble
from jaxnb.core.bags import Bags
from jaxnb.core.config import Config, needs_host
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model
from jaxnb.core.learner import Linear, supports_protocol
from jaxnb.core.pooling import MemberWeights, Pooling, check_pooling, pool_scores
from jaxnb.core.settings import read_key
from jaxnb.model.outputs import (
    check_no_offset,
    compute_mean_logits,
    compute_member_logits,
    convert_scores,
    convert_to_log_posterior,
    read_query_offset,
)
from jaxnb.model.params import Params, ParamsLike, read_params
from jaxnb.presets import read_config
from jaxnb.runtime.backend_selection import (
    select_fit_backend,
    select_pooling_backend,
    select_scoring_backend,
)
from jaxnb.runtime.blocks import RowFunction
from jaxnb.runtime.packed_trees import fit_while_compiling_scorer
from jaxnb.runtime.scoring import score_matrix, score_outputs
from jaxnb.runtime.sequential import draw_bags
from jaxnb.tables.vectors import check_index_alignment
from jaxnb.training.arguments import (
    check_not_expanded,
    read_examples,
    read_held_out_examples,
    read_query,
    resolve_learners,
)
from jaxnb.training.calibration import attach_calibrator
from jaxnb.training.distributions import attach_distributions
from jaxnb.training.encoding import build_row_layout
from jaxnb.training.observations import resolve_observations
from jaxnb.training.pipeline import (
    FitResult,
    fit_examples,
    make_member_seeds,
    truncate_example_weights,
)


@use_auto_axes
def fit(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    offset: Any = None,
    bags: Bags | Sequence[Bags] | None = None,
    mesh: Mesh | None = None,
) -> Params:
    """Fit an ensemble.

    Args:
        key: The PRNG key for all sampling. The same key gives the same members. For the same
            `bootstrap`, the first T members of a larger ensemble equal the ensemble of size T,
            except for `Mixture` members, which share their components. The default `bootstrap` of
            `additive` depends on `n_members`.
        X: An array [rows, columns], a pandas, Polars or PyArrow table, a list of dicts or a SciPy
            sparse matrix. Values may be missing.
        y: One label per row, of any sortable type; or one number per row for `additive(loss=...)`.
        cfg: The model configuration; by default `pav_gnb()`.
        sample_weight: Relative weights of the rows. Weight 0 is equivalent to removing the row.
        groups: Each row's group, such as its subject. The rows of a group are sampled together.
        offset: For `additive`, a known term in each row's logit, such as log exposure or another
            model's log odds: [rows], or [rows, classes] for over two classes. Scoring requires it.
        bags: The members' rows and columns, as `draw` returns them; by default they are sampled.
        mesh: The devices to shard the members over; by default all CPU devices.

    Returns:
        The fitted model: an immutable pytree for `posterior`, `predict` and the other functions.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
        >>> print(jaxnb.fit(jax.random.key(0), X, y))
        jaxnb model, fitted on 4 rows
          2 classes: 'high', 'low'
          1 column: 1 gaussian
          100 NaiveBayes members: stratified bootstrap, 1 column each, mean pooling
    """
    key, cfg = read_key(key), read_config(cfg)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is {mesh!r}. Pass a jax.sharding.Mesh, or None.")
    keep_on_device = mesh is None and not needs_host(cfg.families)
    examples = read_examples(
        X, y, cfg, sample_weight, groups, offset=offset, keep_on_device=keep_on_device
    )

    def run_fit() -> FitResult:
        result = fit_examples(key, examples, cfg, bags=bags, mesh=mesh)
        return result._replace(params=attach_distributions(result.params, examples))

    fitted = fit_while_compiling_scorer(run_fit, cfg, examples.schema, examples.matrix)
    return block_if_progress_shown(fitted.params)


@use_auto_axes
def posterior(params: ParamsLike, X: Any, *, offset: Any = None) -> Float[Array, "rows classes"]:
    """Compute each row's class probabilities, in the order of `params.classes`.

    Args:
        params: A fitted model.
        X: The rows to score, with the columns that the model was fitted on.
        offset: Each row's offset, or one scalar for all. Required if and only if `fit` had one.

    Returns:
        [rows, classes]. It is a NumPy array, unless X is a JAX array or the call is traced.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(f"{jaxnb.posterior(params, [[2.4]])[0, 1]:.3f}")
        0.168
    """
    params = read_params(params)
    params.schema.require_labels("posterior")
    return match_input_type(compute_outputs(params, X, offset), X)


@use_auto_axes
def log_posterior(
    params: ParamsLike, X: Any, *, offset: Any = None
) -> Float[Array, "rows classes"]:
    """Compute the logarithm of `posterior` in log space, so that it does not underflow.

    Args:
        params: A fitted model.
        X: The rows to score, with the columns that the model was fitted on.
        offset: Each row's offset, or one scalar for all. Required if and only if `fit` had one.

    Returns:
        [rows, classes].

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(f"{jaxnb.log_posterior(params, [[20.0]])[0, 0]:.0f}")
        -280
    """
    params = read_params(params)
    params.schema.require_labels("log_posterior")
    matrix, offset = read_query_and_offset(params, X, offset)
    if offset is None:
        return match_input_type(score_matrix(ensemble.compute_log_posterior, params, matrix), X)
    logits = score_matrix(compute_mean_logits, params, matrix)
    return match_input_type(convert_to_log_posterior(params.schema, logits, offset), X)


@use_auto_axes
def member_posteriors(
    params: ParamsLike, X: Any, *, offset: Any = None
) -> Float[Array, "members rows classes"]:
    """Compute each member's class probabilities, before pooling.

    Args:
        params: A fitted model.
        X: The rows to score, with the columns that the model was fitted on.
        offset: Each row's offset, or one scalar for all. Required if and only if `fit` had one.

    Returns:
        [members, rows, classes].

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(jaxnb.member_posteriors(params, [[2.4]]).round(3))
        [[[0.832 0.168]]]
    """
    params = read_params(params)
    params.schema.require_labels("member_posteriors")
    matrix, offset = read_query_and_offset(params, X, offset)
    function = ensemble.compute_member_posteriors if offset is None else compute_member_logits
    scores = score_matrix(function, params, matrix).swapaxes(0, 1)
    return match_input_type(convert_scores(params.schema, scores, offset), X)


@use_auto_axes
def predict(params: ParamsLike, X: Any, *, offset: Any = None) -> AnyArray:
    """Predict each row's most probable label, or the mean of a numeric target.

    Args:
        params: A fitted model.
        X: The rows to score, with the columns that the model was fitted on.
        offset: Each row's offset, or one scalar for all. Required if and only if `fit` had one.

    Returns:
        [rows]. A NumPy array: labels with the dtype of y, or means in float64. If the call is
        traced, it is a JAX array, and labels must be numeric.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(jaxnb.predict(params, [[2.4], [2.6]]))
        [0 1]
    """
    params = read_params(params)
    outputs = compute_outputs(params, X, offset)
    if params.schema.is_numeric_target:
        return outputs[:, 0]
    class_indices = outputs.argmax(1)
    if not is_traced(class_indices):
        return params.classes[class_indices]
    classes = params.classes
    if (
        classes.dtype.kind not in "biuf"
        or (classes.astype(jax.dtypes.canonicalize_dtype(classes.dtype)) != classes).any()
    ):
        raise ValueError(
            "predict is traced, but no JAX dtype can represent this model's labels. Trace "
            "posterior(params, X).argmax(1) instead, and index params.classes with the result."
        )
    return jnp.asarray(classes)[class_indices]


@use_auto_axes
def calibrate(params: ParamsLike, X: Any, y: Any, *, sample_weight: Any = None) -> Params:
    """Calibrate the posterior on held-out rows, without refitting the members.

    Any previous calibration is replaced. `calibration="oob"` calibrates without held-out rows.
    A two-class additive model instead gets rescaled scores and a new bias, so it stays additive.

    Args:
        params: A fitted model.
        X: Held-out rows.
        y: The labels of the held-out rows, of at least two classes.
        sample_weight: Relative weights of the rows.

    Returns:
        The calibrated model.

    Examples:
        >>> import jax, jaxnb
        >>> X, y, truth = jaxnb.datasets.simulate(jax.random.key(0), 1000, 50)
        >>> raw = jaxnb.fit(jax.random.key(1), X[:500], y[:500])
        >>> calibrated = jaxnb.calibrate(raw, X[500:], y[500:])
        >>> def compute_error(params):
        ...     return abs(truth - jax.device_get(jaxnb.posterior(params, X))).mean()
        >>> print(compute_error(calibrated) < compute_error(raw) / 2)
        True
    """
    params = read_params(params)
    params.schema.require_labels("calibrate")
    check_no_offset("calibrate", params.schema, "Refit it with the held-out rows included.")
    examples = read_held_out_examples(X, y, params.schema, sample_weight)
    if not is_traced(examples.weight) and np.ptp(examples.y[examples.weight > 0]) == 0:
        raise ValueError("y has only one class. Calibrate on rows of at least two classes.")
    examples = resolve_observations(examples, detect_groups=False)
    matrix = examples.matrix
    with use_backend(select_scoring_backend(params, matrix.shape[0], is_sparse(matrix))):
        log_posteriors = score_matrix(ensemble.compute_family_log_posteriors, params, matrix)
        return attach_calibrator(params, log_posteriors, examples)


@use_auto_axes
def draw(
    key: Key[Array, ""],
    X: Any,
    y: Any,
    cfg: Config | None = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
) -> Bags | tuple[Bags, ...]:
    """Return the rows and columns that `fit` samples for each member, given the same arguments.

    Args:
        key: The PRNG key for all sampling.
        X: The training table.
        y: One label per row.
        cfg: The model configuration; by default `pav_gnb()`.
        sample_weight: Relative weights of the rows. A row of weight 0 is in no bag.
        groups: Each row's group. The rows of a group are sampled together.

    Returns:
        `Bags` in the row order of X, or a tuple with one `Bags` per family if there are several.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0, 7], [1, 8], [4, 7], [5, 9]], [0, 0, 1, 1]
        >>> bags = jaxnb.draw(jax.random.key(0), X, y, jaxnb.pav_gnb(n_members=3))
        >>> print(bags.rows.sum(1), bags.columns.sum(1))
        [4. 4. 4.] [1 1 1]
    """
    key, cfg = read_key(key), read_config(cfg)
    examples = read_examples(X, y, cfg, sample_weight, groups)
    examples = resolve_observations(examples, cfg.needs_independent_rows)
    if cfg.needs_independent_rows:
        check_not_expanded(examples)
    examples = truncate_example_weights(examples, cfg)
    rows = build_row_layout(examples)
    n_columns = examples.schema.n_input_columns
    families = resolve_learners(cfg, examples.schema, examples.weight).families
    family_bags = []
    for family_index, family in enumerate(families):
        settings = family.rows, family.learner.resamples, family.columns, n_columns
        seeds = make_member_seeds(key, family_index, family.n_members)
        with use_backend(select_fit_backend([family], examples.schema, len(examples.y))):
            _, draws, columns = draw_bags(seeds, Bags(), rows, *settings)
        if family.columns.is_screening(n_columns):
            fitted = fit_examples(key, examples, replace(cfg, calibration=None)).params
            columns = fitted.model.ensembles[family_index].columns[:, :n_columns] > 0
        xp = get_namespace(draws)
        draws = xp.asarray(draws).T[rows.locate_rows(examples.weight)]
        draws = xp.where(examples.weight[:, None] == 0, 0, draws)
        bags = Bags(examples.average_by_source(draws).T, columns)
        family_bags.append(match_input_type(bags, X))
    return family_bags[0] if len(family_bags) == 1 else tuple(family_bags)


@use_auto_axes
def log_joint(params: ParamsLike, X: Any) -> Float[AnyArray, "members rows classes"]:
    """Compute each naive Bayes member's log prior plus log density, in the original units of X.

    The density covers the member's columns that are observed in the row. As in scikit-learn, it
    omits the multinomial coefficient.

    Args:
        params: A model of naive Bayes members.
        X: The rows to score.

    Returns:
        [members, rows, classes]. Its softmax over the classes is `member_posteriors`.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0], [2], [4], [6]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(jaxnb.log_joint(params, [[1]])[0, 0].round(2))
        [-1.61 -9.61]
    """
    params = read_params(params)
    params.schema.require_labels("log_joint")
    matrix = read_query(params, X, keep_on_device=True)
    if not all(supports_protocol(family.learner, Linear) for family in params.model.families):
        raise ValueError(
            "log_joint requires naive Bayes members, which model the density of X, but params has "
            "other learners. Use member_posteriors."
        )
    exponent = get_namespace(params).broadcast_to(params.units.exponent[None], matrix.shape)
    scores = score_matrix(
        compute_unscaled_log_joint,
        params,
        matrix,
        exponent,
        needs_dense_values=True,
        n_column_terms=1,
    )
    return match_input_type(scores.swapaxes(0, 1), X)


def compute_unscaled_log_joint(
    model: Model, data: Data, exponent: Float[Array, "rows columns"]
) -> Array:
    """Return the log joint in the original units. Each column was scaled by 2^-`exponent`."""
    return ensemble.compute_log_joint(model, data, exponent[:1].sum(0) * math.log(2))


@show_progress
def pool(
    posteriors: AnyArray, how: Pooling = "mean", weights: AnyArray | None = None
) -> Float[AnyArray, "rows classes"]:
    """Pool the members' posteriors into one posterior per row.

    Args:
        posteriors: [members, rows, classes], as `member_posteriors` returns them.
        how: "mean", "vote", "log" or a function, as a preset's `pooling`. Under "log", a
            probability of 0 is clipped to 1e-30.
        weights: [members] or [members, rows], non-negative. Only their ratios matter. The result
            is NaN for a row whose weights are all 0.

    Returns:
        [rows, classes].

    Examples:
        >>> import jaxnb
        >>> print(jaxnb.pool([[[0.9, 0.1]], [[0.1, 0.9]]], weights=[3, 1]).round(2))
        [[0.7 0.3]]
    """
    check_pooling("how", how)
    xp = get_namespace(posteriors, weights)
    probabilities = xp.asarray(posteriors, get_float_dtype())
    if probabilities.ndim != 3:
        raise ValueError(
            f"posteriors has the shape {probabilities.shape}. Pass [members, rows, classes]."
        )
    if weights is not None:
        weights = xp.asarray(weights, float)
        if weights.shape not in (probabilities.shape[:1], probabilities.shape[:2]):
            raise ValueError(
                f"weights has the shape {weights.shape}. "
                f"Pass weights of shape {probabilities.shape[:1]} or {probabilities.shape[:2]}."
            )
        if xp is np and (is_invalid := ~(weights >= 0)).any():
            invalid_value = weights[is_invalid][0]
            raise ValueError(f"weights contains {invalid_value:g}. Pass non-negative weights.")
        weights = weights[:, None] if weights.ndim == 1 else weights
        weights = divide_safely(weights, weights.max(0, keepdims=True)).astype(probabilities.dtype)
    with use_backend(select_pooling_backend(how, posteriors, probabilities.size)):
        return match_input_type(pool_posteriors(how, probabilities, weights), posteriors)


@jit("how")
def pool_posteriors(how: Pooling, posteriors: Array, weights: MemberWeights) -> Array:
    return pool_scores(how, compute_clipped_log(posteriors).transpose(0, 2, 1), weights).T


def score_rows(function: RowFunction, params: Params, X: Any) -> Any:
    return score_matrix(function, params, read_query(params, X, keep_on_device=True))


def read_query_and_offset(params: Params, X: Any, offset: Any) -> tuple[Matrix, AnyArray | None]:
    if offset is not None:
        check_index_alignment(X, offset=offset)
    matrix = read_query(params, X, keep_on_device=True)
    return matrix, read_query_offset(params.schema, offset, matrix.shape[0])


def compute_outputs(params: Params, X: Any, offset: Any) -> Float[AnyArray, "rows outputs"]:
    """Return the posterior, or the mean of a numeric target as one column."""
    matrix, offset = read_query_and_offset(params, X, offset)
    scores = score_outputs(params, matrix)
    return convert_scores(params.schema, scores, offset)


def match_input_type(result: Any, X: Any) -> Any:
    """Return `result` as JAX arrays if it is traced or `X` is a JAX array, otherwise as NumPy.

    NumPy is the default because each new way of slicing a JAX array triggers a compilation.
    """
    if is_traced(result) or isinstance(X, jax.Array):
        return jax.device_put(result)
    return jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), result)
