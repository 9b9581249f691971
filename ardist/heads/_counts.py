"""Heads for counts. They compute in logs, so that float32 suffices for tiny and huge means."""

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
from ._finite import log_prob_on_support
from ._interface import AbstractHead, Tempering, Traits, name_of

# Above this rate or concentration, JAX's samplers lose digits in float32, and an expansion about
# the normal distribution is more accurate.
_LARGE = 1000.0
_LARGEST_LOG = 80.0  # Its exponential is still finite in float32.


@quick_jit
def _draw_poisson(key: PRNGKeyArray, rate: Array) -> Array:
    """Draws Poisson counts. A draw is -1 if its rate is NaN, or too large for the integer dtype."""
    small_key, large_key = jax.random.split(key)
    is_large = rate > _LARGE
    small_draws = jax.random.poisson(small_key, jnp.where(is_large, 0, rate))
    # For a large rate, use the quantile function to order 1 / rate (Giles, 2016).
    z = jax.random.normal(large_key, rate.shape)
    sd = jnp.sqrt(rate)
    floor_rate = jnp.floor(rate)
    offset = rate - floor_rate + sd * z + (2 + z**2) / 6 - (2 * z + z**3) / (72 * sd)
    large_draws = floor_rate.astype(int) + jnp.floor(offset).astype(int)
    is_representable = rate < 0.99 * jnp.iinfo(large_draws.dtype).max
    return jnp.where(is_representable, jnp.where(is_large, large_draws, small_draws), -1)


def draw_log_gamma(key: PRNGKeyArray, log_concentration: Array, shape: Shape) -> Array:
    """Returns the logs of draws from a gamma distribution whose mean is 1."""
    small_key, large_key = jax.random.split(key)
    concentration = jnp.exp(log_concentration)
    small_concentration = jnp.minimum(concentration, _LARGE)
    small_draws = jax.random.loggamma(small_key, small_concentration, shape) - log_concentration
    # At a large concentration, a gamma's cube root is nearly normal (Wilson and Hilferty, 1931).
    z = jax.random.normal(large_key, shape)
    large_concentration = jnp.maximum(concentration, _LARGE)
    cube_root_minus_1 = z / (3 * jnp.sqrt(large_concentration)) - 1 / (9 * large_concentration)
    large_draws = 3 * jnp.log1p(cube_root_minus_1)
    return jnp.where(concentration > _LARGE, large_draws, small_draws)


def log_prob_at_mean(log_count: Array) -> Array:
    """Returns the log probability of a count under the Poisson whose mean is that count."""
    return -stirling_error(log_count) - log_count / 2 - LOG_ROOT_2PI


@jax.custom_jvp
def _poisson_log_prob(count: Array, log_mean: Array) -> Array:
    """Returns the log probability in Loader's (2000) form, in which no large terms cancel."""
    mean = jnp.exp(log_mean)
    k = jnp.maximum(count, 1)  # The formula needs a positive count, so 0 is handled at the end.
    log_k = jnp.log(k)
    log_prob = log_prob_at_mean(log_k) - deviance(k, mean - k, log_mean - log_k)
    return jnp.where(count == 0, -mean, jnp.where(mean == jnp.inf, -mean, log_prob))


def _jvp_in_log_mean(tangent: Array, _: Array, count: Array, log_mean: Array) -> Array:
    return tangent * (count - jnp.exp(log_mean))


_poisson_log_prob.defjvps(None, _jvp_in_log_mean)


def _finite_mean(log_mean: Array) -> Array:
    """Returns the mean with a cap, since an infinite one makes even an unused gradient NaN."""
    return jnp.exp(jnp.minimum(log_mean, _LARGEST_LOG))


class PoissonCounts(Tails, ExplainedDistribution):
    """A Poisson distribution that is parameterised by its log mean."""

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
        return log_prob_on_support(self.support, value, log_prob)

    def log_tails(self, value: Array) -> LogTails:
        return integrals.poisson(_finite_mean(self.log_mean), self.log_mean, value)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return _draw_poisson(key, jnp.broadcast_to(self.mean, self.shape(sample_shape)))


class NegativeBinomialCounts(Tails, ExplainedDistribution):
    """A negative binomial that is parameterised by its log mean and its log concentration."""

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
        """Returns the log probability in Loader's (2000) form, in which no large terms cancel.

        With the count `k` and the concentration `r`, the two deviances are those of a binomial
        with `r` successes in `r + k` trials.
        """
        value = jnp.asarray(value)
        k = jnp.maximum(value.astype(self.log_mean.dtype), 1)  # A count of 0 is handled at the end.
        log_k = jnp.log(k)
        log_r = jnp.minimum(self.log_concentration, _LARGEST_LOG)
        r = jnp.exp(log_r)
        capped_log_mean = jnp.minimum(self.log_mean, _LARGEST_LOG)
        log_count_ratio = softplus(log_k - log_r)  # log((r + k) / r)
        log_mean_ratio = softplus(self.log_mean - log_r)  # log((r + mean) / r)
        # The binomial's expected number of successes, minus `r`.
        excess = (k - jnp.exp(capped_log_mean)) * sigmoid(log_r - capped_log_mean)
        log_prob = (
            log_prob_at_mean(log_k)
            + stirling_error(log_r + log_count_ratio)
            - stirling_error(log_r)
            - log_count_ratio / 2
            - deviance(r, excess, log_count_ratio - log_mean_ratio)
            - deviance(k, -excess, softplus(log_r - log_k) - softplus(log_r - self.log_mean))
        )
        return log_prob_on_support(
            self.support, value, jnp.where(value == 0, -r * log_mean_ratio, log_prob)
        )

    def log_tails(self, value: Array) -> LogTails:
        mean = _finite_mean(self.log_mean)
        return integrals.negative_binomial(mean, self.log_mean, self.log_concentration, value)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        gamma_key, poisson_key = jax.random.split(key)
        log_gamma = draw_log_gamma(gamma_key, self.log_concentration, self.shape(sample_shape))
        return _draw_poisson(poisson_key, jnp.exp(self.log_mean + log_gamma))


class _CountHead(AbstractHead):
    """A head of counts. Its only tempered form is the mode, at temperature 0."""

    traits = Traits(tempers=True)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        if not settings.greedy:
            raise NotImplementedError(
                f"{name_of(self)} has infinitely many values and no tempered form, so it cannot do "
                "`top_k`, `top_p`, or a `temperature` other than 0 and 1. `Categorical` can."
            )
        if isinstance(distribution, dist.DiscreteUniform):  # It was made greedy before.
            return distribution
        is_representable = distribution.mode < 0.99 * jnp.iinfo(jnp.result_type(int)).max
        mode = jnp.where(is_representable, distribution.mode, -1).astype(int)
        return dist.DiscreteUniform(mode, mode, validate_args=False)


class Poisson(_CountHead):
    """A Poisson distribution, for counts whose variance equals their mean.

    The network gives one output for each step, the log mean:

        x ~ Poisson(exp(log_mean))

    A log mean that is linear in the earlier counts can explode, so let a linear network read
    `log(1 + count)` through `networks.Transformed`. Temperature 0 gives the mode, and there is no
    other tempered form.

    Examples:
        With a coefficient of 1, each mean is the previous count plus 1:

        >>> from ardist import heads, networks
        >>> network = networks.Transformed(networks.AR([1.0]), jnp.log1p)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Poisson(), 3)
        >>> print(d.conditionals([3, 7, 2]).mean.round(2))
        [1. 4. 8.]
    """

    @property
    def num_params(self) -> int:
        return 1

    def distribution(self, outputs: Array) -> Distribution:
        return PoissonCounts(outputs[..., 0])


class NegativeBinomial(_CountHead):
    """A negative binomial distribution, for counts that vary more than Poisson counts do.

    The network gives two outputs for each step, the log mean and the log concentration.

        variance = mean + mean**2 / concentration

    As the concentration grows, the distribution tends to a Poisson. Temperature 0 gives the mode,
    and there is no other tempered form.

    Args:
        concentration: A fixed concentration. The network then gives only the log mean. The axes of
            an array are batch axes, as for one concentration for each series.

    Examples:
        >>> from ardist import heads
        >>> step = heads.NegativeBinomial(concentration=5.0)(jnp.log(10.0))
        >>> print(f"{step.mean:.1f} {step.variance:.1f}")
        10.0 30.0
    """

    concentration: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "concentration")
    )

    arg_constraints: ClassVar = {"concentration": constraints.positive}

    @property
    def num_params(self) -> int:
        return 2 if self.concentration is None else 1

    def distribution(self, outputs: Array) -> Distribution:
        if self.concentration is None:
            log_concentration = outputs[..., 1]
        else:
            log_concentration = jnp.log(self.concentration)
        return NegativeBinomialCounts(outputs[..., 0], log_concentration)
