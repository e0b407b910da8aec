"""scikit-learn estimators, each of which wraps one preset."""

from jaxnb.sklearn.base import PresetClassifier
from jaxnb.sklearn.estimators import (
    AdditiveClassifier,
    BaggedNBClassifier,
    BlendClassifier,
    BNBDTClassifier,
)
from jaxnb.sklearn.regressor import AdditiveRegressor

__all__ = [
    "AdditiveClassifier",
    "AdditiveRegressor",
    "BNBDTClassifier",
    "BaggedNBClassifier",
    "BlendClassifier",
    "PresetClassifier",
]
