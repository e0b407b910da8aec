"""Bagged naive Bayes as pure functions on JAX."""

from importlib import import_module
from types import ModuleType

from jaxnb import datasets, runtime, storage, stream, theory
from jaxnb.api import (
    calibrate,
    draw,
    fit,
    log_joint,
    log_posterior,
    member_posteriors,
    pool,
    posterior,
    predict,
)
from jaxnb.core.bags import Bags, Subspace
from jaxnb.core.config import Config, Family
from jaxnb.evaluate.cross_validation import cross_validate
from jaxnb.evaluate.drift import drift
from jaxnb.evaluate.inspection import members
from jaxnb.evaluate.out_of_bag import dropped_share, oob_curve, oob_posterior, tune
from jaxnb.evaluate.uncertainty import uncertainty
from jaxnb.inspection.editing import edit_term, remove_terms
from jaxnb.inspection.explanations import explain
from jaxnb.inspection.importance import importance
from jaxnb.inspection.points import make_points_table
from jaxnb.inspection.scorecard import scorecard
from jaxnb.inspection.summary import summary, tree_text
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.tree.learner import Tree
from jaxnb.model.params import Params
from jaxnb.presets import (
    additive,
    bagged_dt,
    bagged_nb,
    blend,
    bnbdt,
    decision_tree,
    naive_bayes,
    pav_gnb,
    random_forest,
    rf_nb,
    rfb_nb,
)
from jaxnb.storage import load, load_metadata, save
from jaxnb.stream import fit_stream
from jaxnb.training.selection import concatenate, take
from jaxnb.training.warm_up import warm_up

__all__ = [
    "Bags",
    "Config",
    "Family",
    "Filtered",
    "Params",
    "Subspace",
    "Tree",
    "additive",
    "bagged_dt",
    "bagged_nb",
    "blend",
    "bnbdt",
    "calibrate",
    "concatenate",
    "cross_validate",
    "datasets",
    "decision_tree",
    "draw",
    "drift",
    "dropped_share",
    "edit_term",
    "explain",
    "fit",
    "fit_stream",
    "importance",
    "load",
    "load_metadata",
    "log_joint",
    "log_posterior",
    "make_points_table",
    "member_posteriors",
    "members",
    "naive_bayes",
    "oob_curve",
    "oob_posterior",
    "pav_gnb",
    "pool",
    "posterior",
    "predict",
    "random_forest",
    "remove_terms",
    "rf_nb",
    "rfb_nb",
    "runtime",
    "save",
    "scorecard",
    "storage",
    "stream",
    "summary",
    "take",
    "theory",
    "tree_text",
    "tune",
    "uncertainty",
    "warm_up",
]


def __getattr__(name: str) -> ModuleType:
    """Import an adapter module on first access, because it requires optional dependencies."""
    if name not in ("dask", "onnx", "plot", "sklearn", "sql"):
        raise AttributeError(f"module 'jaxnb' has no attribute {name!r}")
    return import_module(f"jaxnb.{name}")
