"""Plots. Each function draws on the Matplotlib axes `ax`, or on new ones, and returns them."""

from jaxnb.plot.contributions import explanation, importance
from jaxnb.plot.distributions import densities
from jaxnb.plot.effects import effect
from jaxnb.plot.performance import oob_error, reliability
from jaxnb.plot.surface import decision_surface

__all__ = [
    "decision_surface",
    "densities",
    "effect",
    "explanation",
    "importance",
    "oob_error",
    "reliability",
]
