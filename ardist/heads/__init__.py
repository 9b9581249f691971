"""Heads, each of which maps one step's network outputs to a NumPyro distribution.

The outputs are unconstrained, so a head reads a log scale, a log mean or a logit. A parameter that
you fix in a head's constructor is left out of the outputs, and `head.num_params` says how many the
network must give. The leading axes of a fixed parameter are batch axes, as for one scale for each
series of a panel.

| values | heads |
|-|-|
| real | `Gaussian`, `StudentT`, `GaussianMixture`, `Spline`, `Discretized` |
| positive | `LogNormal`, `Gamma` |
| counts | `Poisson`, `NegativeBinomial` |
| with many zeros | `ZeroInflated`, `Hurdle` |
| classes and levels | `Bernoulli`, `Categorical`, `DiscretizedLogisticMixture` |
| vectors | `MultivariateGaussian`, `MultivariateStudentT`, `Joint` |
| columns of several kinds | `PerPosition` |

Any function that returns a NumPyro or TFP distribution is a head too. To write a head that has
parameters, subclass `AbstractHead`.
"""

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
