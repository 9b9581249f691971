"""Tempers the distribution that a plain function returns, with the built-in head of its family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array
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

# A rule returns the built-in head of a distribution's family, and the distribution converted to the
# class which that head's `temper` expects.
Rule = Callable[[Distribution], tuple[AbstractHead, Distribution]]


def _normal(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return Gaussian(), d


def _student(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return StudentT(), d


def _multivariate_student(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return MultivariateStudentT(*d.event_shape), d


def _bernoulli(d: Distribution) -> tuple[AbstractHead, Distribution]:
    # NumPyro's own logits of probabilities are clamped, so that none is impossible.
    if isinstance(d, dist.BernoulliProbs):
        # NumPyro's `logits` clamps the probabilities, which would leave no value impossible.
        return Bernoulli(), Bit(safe_log(d.probs) - safe_log(1 - d.probs))
    return Bernoulli(), Bit(d.logits)


def _logits(d: Distribution) -> Array:
    """Returns the logits of a categorical distribution, with -inf for a probability of 0."""
    return safe_log(d.probs) if isinstance(d, dist.CategoricalProbs) else as_floats(d.logits)


def _categorical(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return Categorical(_logits(d).shape[-1]), Classes(_logits(d))


def _multivariate_normal(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return MultivariateGaussian(*d.event_shape), d


def _log_normal(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return LogNormal(), LogNormalAmounts(as_floats(d.loc), jnp.log(d.scale))


def _poisson(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return Poisson(), PoissonCounts(jnp.log(d.mean))


def _negative_binomial(d: Distribution) -> tuple[AbstractHead, Distribution]:
    return NegativeBinomial(), NegativeBinomialCounts(jnp.log(d.mean), jnp.log(d.concentration))


def _mixture(d: Distribution) -> tuple[AbstractHead, Distribution]:
    components = d.component_distribution
    if _RULES.get(type(components)) is not _normal:
        raise _no_tempered_form(f"mixture of {name_of(components)}s")
    parameters = _logits(d.mixing_distribution), components.loc, components.scale
    return GaussianMixture(d.mixture_size), Normals(*jnp.broadcast_arrays(*parameters))


# A rule is looked up by exact class, because a subclass may have another density.
_RULES: Mapping[type, Rule] = MappingProxyType(
    dict.fromkeys((dist.Normal, NormalByScale, NormalByLogScale), _normal)
    | dict.fromkeys((dist.StudentT, Student), _student)
    | dict.fromkeys((dist.MultivariateStudentT, MultivariateStudent), _multivariate_student)
    | dict.fromkeys((dist.BernoulliLogits, dist.BernoulliProbs, Bit), _bernoulli)
    | dict.fromkeys(
        (dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic, Classes), _categorical
    )
    | dict.fromkeys((dist.MixtureSameFamily, Normals), _mixture)
    | dict.fromkeys((dist.Poisson, PoissonCounts), _poisson)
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
    | dict.fromkeys((dist.LogNormal, LogNormalAmounts), _log_normal)
    | {dist.MultivariateNormal: _multivariate_normal}
)


def temper_family(distribution: Distribution, settings: Tempering) -> Distribution:
    """Tempers `distribution`, or raises an error if no built-in head tempers its family."""
    if type(distribution) is dist.Independent:
        settings.refuse_truncation_of_entries()
        entries = temper_family(distribution.base_dist, settings)
        if isinstance(entries, Greedy):
            return Greedy(entries.sample(jax.random.key(0)), distribution)
        return entries.to_event(distribution.reinterpreted_batch_ndims)
    if type(distribution) is dist.DiscreteUniform and settings.greedy:
        # This is how a count that was made greedy before holds its mode.
        return dist.DiscreteUniform(distribution.low, distribution.low, validate_args=False)
    rule = _RULES.get(type(distribution))
    if rule is None:
        # The name of one of ardist's private classes would mean nothing to the user.
        is_built_in = type(distribution).__module__.startswith("ardist.")
        raise _no_tempered_form("distribution" if is_built_in else name_of(distribution))
    head, converted_distribution = rule(distribution)
    return head.temper(converted_distribution, settings)


def _no_tempered_form(family: str) -> NotImplementedError:
    return NotImplementedError(
        f"The head gives a {family}, for which ardist knows no tempered form, so it cannot do "
        "`temperature`, `top_k` or `top_p`. Subclass `heads.AbstractHead`, and give it a `temper` "
        "method."
    )
