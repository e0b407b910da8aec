"""Fit an ensemble with out-of-bag member masks, and score the training rows with them."""

import operator
from dataclasses import replace
from functools import reduce

import numpy as np
from jaxtyping import Array, Key

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.core import ensemble
from jaxnb.core.config import Config
from jaxnb.evaluate.metrics import Metrics, compute_metrics
from jaxnb.runtime.scoring import score_matrix
from jaxnb.training.arguments import Examples
from jaxnb.training.pipeline import FitResult, fit_examples


def fit_with_held_out_rows(key: Key[Array, ""], examples: Examples, cfg: Config) -> FitResult:
    """Fit `cfg` and record the out-of-bag masks. A family without a bootstrap is cross-fitted."""
    if len(cfg.families) > 1:
        raise ValueError(
            f"cfg has {len(cfg.families)} families, so its ensemble size is ambiguous. Pass a "
            "config with one family."
        )
    cross_fitted_cfg = replace(
        cfg, families=(cfg.families[0].make_cross_fitted_family(member_fraction=1.0),)
    )
    return fit_examples(key, examples, cross_fitted_cfg, keep_bags=True)


def score_out_of_bag(fitted: FitResult, examples: Examples) -> AnyArray:
    """Pool the out-of-bag members of each row. The posterior is NaN if a family has none."""
    posterior = score_matrix(
        ensemble.compute_posterior, fitted.params, examples.matrix, *fitted.out_of_bag
    )
    is_scored = reduce(
        operator.and_, (member_mask.any(1, keepdims=True) for member_mask in fitted.out_of_bag)
    )
    return get_namespace(posterior).where(is_scored, posterior, np.nan)


def compute_out_of_bag_metrics(fitted: FitResult, examples: Examples) -> Metrics:
    return compute_metrics(score_out_of_bag(fitted, examples), examples.y, examples.weight)
