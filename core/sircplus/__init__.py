"""Image classification that knows when not to answer."""

from sircplus.classifier import SelectiveClassifier
from sircplus.errors import SircplusError
from sircplus.prediction import Prediction

__all__ = ["Prediction", "SelectiveClassifier", "SircplusError"]
