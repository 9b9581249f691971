"""Heads for counts, written in logs so that float32 holds from tiny means to huge ones."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import sigmoid, softplus
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from .._data.labelled_parameters import as_parameter
from .._tails import integrals
from .._tails.log_space import LogTails
from .._tails.quantiles import Tails
from .._util.arrays import Shape
from .._util.compiling import quick_jit
from .._util.explained import ExplainedDistribution
from .._util.special import LOG_ROOT_2PI, deviance, stirling_error
from ._finite import inside
from ._interface import AbstractHead, Tempering, Traits, name_of

# Past this, JAX's samplers lose digits in float32, and a normal expansion is the more exact.
_LARGE = 1000.0
_LARGEST_LOG = 80.0


@quick_jit
def _draw_poisson(key: PRNGKeyArray, rate: Array) -> Array:
    """-1 stands for a count that is NaN, or that the integers cannot hold."""
    small_key, large_key = jax.random.split(key)
    is_large = rate > _LARGE
    small = jax.random.poisson(small_key, jnp.where(is_large, 0, rate))
    # The quantile function to order 1 / rate (Giles, 2016).
    z, root, whole = jax.random.normal(large_key, rate.shape), jnp.sqrt(rate), jnp.floor(rate)
    offset = rate - whole + root * z + (2 + z**2) / 6 - (2 * z + z**3) / (72 * root)
    large = whole.astype(int) + jnp.floor(offset).astype(int)
    fits = rate < 0.99 * jnp.iinfo(large.dtype).max
    return jnp.where(fits, jnp.where(is_large, large, small), -1)


def draw_log_gamma(key: PRNGKeyArray, log_concentration: Array, shape: Shape) -> Array:
    """The log of a gamma draw with a mean of 1."""
    (small_key, large_key), r = jax.random.split(key), jnp.exp(log_concentration)
    small = jax.random.loggamma(small_key, jnp.minimum(r, _LARGE), shape) - log_concentration
    # A gamma's cube root is nearly normal (Wilson and Hilferty, 1931).
    z, large_r = jax.random.normal(large_key, shape), jnp.maximum(r, _LARGE)
    large = 3 * jnp.log1p(z / (3 * jnp.sqrt(large_r)) - 1 / (9 * large_r))
    return jnp.where(r > _LARGE, large, small)


def log_prob_at_mean(log_count: Array) -> Array:
    """The Poisson log probability of a count that equals the mean."""
    return -stirling_error(log_count) - log_count / 2 - LOG_ROOT_2PI


@jax.custom_jvp
def _poisson_log_prob(count: Array, log_mean: Array) -> Array:
    mean, positive = jnp.exp(log_mean), jnp.maximum(count, 1)
    log_count = jnp.log(positive)
    log_prob = log_prob_at_mean(log_count) - deviance(
        positive, mean - positive, log_mean - log_count
    )
    return jnp.where(count == 0, -mean, jnp.where(mean == jnp.inf, -mean, log_prob))


def _derivative(tangent: Array, _: Array, count: Array, log_mean: Array) -> Array:
    return tangent * (count - jnp.exp(log_mean))


_poisson_log_prob.defjvps(None, _derivative)


def _finite_mean(log_mean: Array) -> Array:
    """An infinite one would make the gradient NaN, even where it is not used."""
    return jnp.exp(jnp.minimum(log_mean, _LARGEST_LOG))


class PoissonCounts(Tails, ExplainedDistribution):
    arg_constraints: ClassVar = {"log_mean": constraints.real}
    support = constraints.nonnegative_integer

    def __init__(self, log_mean: Array) -> None:
        self.log_mean = log_mean
        super().__init__(log_mean.shape, validate_args=False)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_mean)

    @property
    def variance(self) -> Array:
        return self.mean

    @property
    def mode(self) -> Array:
        return jnp.maximum(jnp.ceil(self.mean) - 1, 0)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        log_prob = _poisson_log_prob(value.astype(self.log_mean.dtype), self.log_mean)
        return inside(self.support, value, log_prob)

    def log_tails(self, value: Array) -> LogTails:
        return integrals.poisson(_finite_mean(self.log_mean), self.log_mean, value)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return _draw_poisson(key, jnp.broadcast_to(self.mean, self.shape(sample_shape)))


class NegativeBinomialCounts(Tails, ExplainedDistribution):
    arg_constraints: ClassVar = {
        "log_mean": constraints.real,
        "log_concentration": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(self, log_mean: Array, log_concentration: Array) -> None:
        self.log_mean, self.log_concentration = promote_shapes(log_mean, log_concentration)
        shape = jnp.broadcast_shapes(log_mean.shape, log_concentration.shape)
        super().__init__(shape, validate_args=False)

    @property
    def concentration(self) -> Array:
        return jnp.exp(self.log_concentration)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(jnp.exp(self.log_mean), self.batch_shape)

    @property
    def variance(self) -> Array:
        return self.mean + self.mean**2 / self.concentration

    @property
    def mode(self) -> Array:
        return jnp.maximum(jnp.ceil(self.mean * (1 - 1 / self.concentration)) - 1, 0)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        k = jnp.maximum(value.astype(self.log_mean.dtype), 1)
        log_k, log_r = jnp.log(k), jnp.minimum(self.log_concentration, _LARGEST_LOG)
        r, capped = jnp.exp(log_r), jnp.minimum(self.log_mean, _LARGEST_LOG)
        # The logs of (r + k) / r and (r + mean) / r. The deviances are a binomial's: r of r + k.
        by_count, by_mean = softplus(log_k - log_r), softplus(self.log_mean - log_r)
        excess = (k - jnp.exp(capped)) * sigmoid(log_r - capped)
        log_prob = (
            log_prob_at_mean(log_k)
            + stirling_error(log_r + by_count)
            - stirling_error(log_r)
            - by_count / 2
            - deviance(r, excess, by_count - by_mean)
            - deviance(k, -excess, softplus(log_r - log_k) - softplus(log_r - self.log_mean))
        )
        return inside(self.support, value, jnp.where(value == 0, -r * by_mean, log_prob))

    def log_tails(self, value: Array) -> LogTails:
        mean = _finite_mean(self.log_mean)
        return integrals.negative_binomial(mean, self.log_mean, self.log_concentration, value)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        keys = jax.random.split(key)
        logs = draw_log_gamma(keys[0], self.log_concentration, self.shape(sample_shape))
        return _draw_poisson(keys[1], jnp.exp(self.log_mean + logs))


class _CountHead(AbstractHead):
    traits = Traits(tempers=True)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        if not settings.greedy:
            raise NotImplementedError(
                f"{name_of(self)} has infinitely many values and no tempered form, so it cannot do "
                "`top_k`, `top_p`, or a `temperature` other than 0 and 1. `Categorical` can."
            )
        if isinstance(distribution, dist.DiscreteUniform):
            return distribution
        fits = distribution.mode < 0.99 * jnp.iinfo(jnp.result_type(int)).max
        mode = jnp.where(fits, distribution.mode, -1).astype(int)
        return dist.DiscreteUniform(mode, mode, validate_args=False)


class Poisson(_CountHead):
    """Counts whose variance is their mean. Output: log mean."""

    @property
    def num_params(self) -> int:
        return 1

    def distribution(self, outputs: Array) -> Distribution:
        return PoissonCounts(outputs[..., 0])


class NegativeBinomial(_CountHead):
    """Counts with variance `mean + mean**2 / concentration`. Outputs: log mean, log concentration.

    Args:
        concentration: A fixed one, of shape `(...)`. The network then gives the log mean alone.
    """

    concentration: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "concentration")
    )

    arg_constraints: ClassVar = {"concentration": constraints.positive}

    @property
    def num_params(self) -> int:
        return 1 + (self.concentration is None)

    def distribution(self, outputs: Array) -> Distribution:
        fixed = self.concentration
        log_concentration = outputs[..., 1] if fixed is None else jnp.log(fixed)
        return NegativeBinomialCounts(outputs[..., 0], log_concentration)
