"""Heads: each maps one step's outputs to a NumPyro distribution."""

from ._continuous import Gaussian, GaussianMixture
from ._counts import NegativeBinomial, Poisson
from ._discretized import Discretized
from ._finite import Bernoulli, Categorical, DiscretizedLogisticMixture
from ._interface import AbstractHead, Traits
from ._joint import Joint
from ._multivariate import MultivariateGaussian, MultivariateStudentT
from ._per_position import PerPosition
from ._positive import Gamma, LogNormal
from ._spline import Spline
from ._student import StudentT
from ._zero_inflated import Hurdle, ZeroInflated

__all__ = [
    "AbstractHead",
    "Bernoulli",
    "Categorical",
    "Discretized",
    "DiscretizedLogisticMixture",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "Hurdle",
    "Joint",
    "LogNormal",
    "MultivariateGaussian",
    "MultivariateStudentT",
    "NegativeBinomial",
    "PerPosition",
    "Poisson",
    "Spline",
    "StudentT",
    "Traits",
    "ZeroInflated",
]
