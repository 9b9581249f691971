"""Heads: each maps one step's outputs to a NumPyro distribution."""

from ._continuous import Gaussian, GaussianMixture, MultivariateGaussian
from ._counts import NegativeBinomial, Poisson
from ._discretized import Discretized
from ._finite import Bernoulli, Categorical, DiscretizedLogisticMixture
from ._interface import AbstractHead, Traits
from ._per_position import PerPosition
from ._spline import Spline
from ._student import StudentT
from ._zero_inflated import ZeroInflated

__all__ = [
    "AbstractHead",
    "Bernoulli",
    "Categorical",
    "Discretized",
    "DiscretizedLogisticMixture",
    "Gaussian",
    "GaussianMixture",
    "MultivariateGaussian",
    "NegativeBinomial",
    "PerPosition",
    "Poisson",
    "Spline",
    "StudentT",
    "Traits",
    "ZeroInflated",
]
