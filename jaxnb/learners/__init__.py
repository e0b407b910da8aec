"""The base learners of an ensemble. They receive encoded arrays, not column names or labels."""

from jaxnb.core.data import Data
from jaxnb.core.learner import Learner
from jaxnb.learners.additive.learner import Additive
from jaxnb.learners.blend.by_length import ByLength
from jaxnb.learners.blend.mixture import Mixture
from jaxnb.learners.blend.rotated import Rotated
from jaxnb.learners.blend.weighted import Weighted
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.naive_bayes.learner import NaiveBayes
from jaxnb.learners.naive_bayes.likelihood import Density, Likelihood, Sums
from jaxnb.learners.tree.learner import Tree

__all__ = [
    "Additive",
    "ByLength",
    "Data",
    "Density",
    "Filtered",
    "Learner",
    "Likelihood",
    "Mixture",
    "NaiveBayes",
    "Rotated",
    "Sums",
    "Tree",
    "Weighted",
]
