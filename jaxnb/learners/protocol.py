"""The public import path of the optional protocols that a user's learner may implement."""

from jaxnb.core.learner import Counting, Learner, Linear, Merging, Scanning, Tabulated

__all__ = ["Counting", "Learner", "Linear", "Merging", "Scanning", "Tabulated"]
