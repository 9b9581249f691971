"""Tempers what a plain function returns, as the built-in head of that family would."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from .._tails.log_space import safe_log
from .._util.arrays import as_floats
from ._continuous import Gaussian, GaussianMixture, Normals
from ._counts import NegativeBinomial, NegativeBinomialCounts, Poisson, PoissonCounts
from ._finite import Bernoulli, Bit, Categorical, Classes
from ._interface import AbstractHead, Greedy, Tempering, name_of
from ._multivariate import MultivariateGaussian, MultivariateStudent, MultivariateStudentT
from ._normals import NormalByLogScale, NormalByScale
from ._positive import LogNormal, LogNormalAmounts
from ._student import Student, StudentT

# A head, and the distribution in the form that it tempers.
Rule = Callable[[Any], tuple[AbstractHead, Distribution]]


def _normal(d: Any) -> tuple[AbstractHead, Distribution]:
    return Gaussian(), d


def _student(d: Any) -> tuple[AbstractHead, Distribution]:
    return StudentT(), d


def _vector_t(d: Any) -> tuple[AbstractHead, Distribution]:
    return MultivariateStudentT(*d.event_shape), d


def _bernoulli(d: Any) -> tuple[AbstractHead, Distribution]:
    # NumPyro's own logits of probabilities are clamped, so that none is impossible.
    of_probs = isinstance(d, dist.BernoulliProbs)
    return Bernoulli(), Bit(safe_log(d.probs) - safe_log(1 - d.probs) if of_probs else d.logits)


def _logits(d: Any) -> Any:
    return safe_log(d.probs) if isinstance(d, dist.CategoricalProbs) else as_floats(d.logits)


def _categorical(d: Any) -> tuple[AbstractHead, Distribution]:
    return Categorical(_logits(d).shape[-1]), Classes(_logits(d))


def _negative_binomial(d: Any) -> tuple[AbstractHead, Distribution]:
    return NegativeBinomial(), NegativeBinomialCounts(jnp.log(d.mean), jnp.log(d.concentration))


def _mixture(d: Any) -> tuple[AbstractHead, Distribution]:
    components = d.component_distribution
    if _RULES.get(type(components)) is not _normal:
        raise _no_tempered_form(f"mixture of {name_of(components)}s")
    parameters = _logits(d.mixing_distribution), components.loc, components.scale
    return GaussianMixture(d.mixture_size), Normals(*jnp.broadcast_arrays(*parameters))


# By exact class, because a subclass may have another density.
_RULES: Mapping[type, Rule] = MappingProxyType(
    dict.fromkeys((dist.Normal, NormalByScale, NormalByLogScale), _normal)
    | dict.fromkeys((dist.StudentT, Student), _student)
    | dict.fromkeys((dist.MultivariateStudentT, MultivariateStudent), _vector_t)
    | dict.fromkeys((dist.BernoulliLogits, dist.BernoulliProbs, Bit), _bernoulli)
    | dict.fromkeys(
        (dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic, Classes), _categorical
    )
    | dict.fromkeys((dist.MixtureSameFamily, Normals), _mixture)
    | dict.fromkeys(
        (dist.Poisson, PoissonCounts), lambda d: (Poisson(), PoissonCounts(jnp.log(d.mean)))
    )
    | dict.fromkeys(
        (
            dist.GammaPoisson,
            dist.NegativeBinomial2,
            dist.NegativeBinomialLogits,
            dist.NegativeBinomialProbs,
            NegativeBinomialCounts,
        ),
        _negative_binomial,
    )
    | dict.fromkeys(
        (dist.LogNormal, LogNormalAmounts),
        lambda d: (LogNormal(), LogNormalAmounts(as_floats(d.loc), jnp.log(d.scale))),
    )
    | {dist.MultivariateNormal: lambda d: (MultivariateGaussian(*d.event_shape), d)}
)


def temper_family(distribution: Distribution, settings: Tempering) -> Distribution:
    if type(distribution) is dist.Independent:
        settings.refuse_truncation_of_entries()
        entries = temper_family(distribution.base_dist, settings)
        if isinstance(entries, Greedy):
            return Greedy(entries.sample(jax.random.key(0)), distribution)
        return entries.to_event(distribution.reinterpreted_batch_ndims)
    if type(distribution) is dist.DiscreteUniform and settings.greedy:  # a count's mode already
        return dist.DiscreteUniform(distribution.low, distribution.low, validate_args=False)
    if (rule := _RULES.get(type(distribution))) is None:
        is_built_in = type(distribution).__module__.startswith("ardist.")
        raise _no_tempered_form("distribution" if is_built_in else name_of(distribution))
    head, own = rule(distribution)
    return head.temper(own, settings)


def _no_tempered_form(family: str) -> NotImplementedError:
    return NotImplementedError(
        f"The head gives a {family}, for which ardist knows no tempered form, so it cannot do "
        "`temperature`, `top_k` or `top_p`. Subclass `heads.AbstractHead`, and give it a `temper` "
        "method."
    )
