"""Heads: each maps one step's outputs to a NumPyro distribution."""

from ._continuous import Gaussian, GaussianMixture
from ._discretized import Discretized
from ._finite import Bernoulli, Categorical, DiscretizedLogisticMixture

__all__ = [
    "Bernoulli",
    "Categorical",
    "Discretized",
    "DiscretizedLogisticMixture",
    "Gaussian",
    "GaussianMixture",
]
