"""Heads for amounts above 0."""

from functools import partial
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammainc, gammaincc, ndtr, ndtri
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from .._data.labelled_parameters import as_parameter
from .._util.arrays import Shape, as_floats
from .._util.hints import Hints
from ._counts import draw_log_gamma
from ._finite import inside
from ._interface import AbstractHead, Greedy, Tempering, Traits, require_family
from ._normals import NormalByLogScale
from ._special import LOG_ROOT_2PI, deviance, positive, stirling_error
from ._tails import ContinuousTails, Tails, integral

# Up to this concentration, JAX's incomplete gamma functions are accurate in float32.
_SMALL = 10.0
_LARGEST_LOG = 80.0


def _log(value: ArrayLike) -> Array:
    """It is 0 outside the support, so that no gradient is NaN."""
    return jnp.log(jnp.where(jnp.asarray(value) > 0, as_floats(value), 1))


class LogNormalAmounts(Tails, Distribution):
    arg_constraints: ClassVar = {"loc": constraints.real, "log_scale": constraints.real}
    reparametrized_params: ClassVar = list(arg_constraints)
    support = constraints.positive

    def __init__(self, loc: Array, log_scale: Array) -> None:
        self.loc, self.log_scale = promote_shapes(loc, log_scale)
        super().__init__(jnp.broadcast_shapes(loc.shape, log_scale.shape), validate_args=False)

    @property
    def scale(self) -> Array:
        return positive(self.log_scale)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    @property
    def variance(self) -> Array:
        return jnp.expm1(self.scale**2) * self.mean**2

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        normal = NormalByLogScale(self.loc, self.log_scale)
        return inside(self.support, value, normal.log_prob(_log(value)) - _log(value))

    def tails(self, value: Array) -> tuple[Array, Array]:
        z = jnp.where(value <= 0, -jnp.inf, (_log(value) - self.loc) / self.scale)
        return ndtr(z), ndtr(-z)

    def icdf(self, q: ArrayLike) -> Array:
        return jnp.exp(self.loc + self.scale * ndtri(as_floats(q)))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        normal = dist.Normal(self.loc, self.scale, validate_args=False)
        return positive(normal.sample(key, sample_shape))


class GammaAmounts(ContinuousTails, Distribution):
    arg_constraints: ClassVar = {
        "log_mean": constraints.real,
        "log_concentration": constraints.real,
    }
    reparametrized_params: ClassVar = list(arg_constraints)
    support = constraints.positive

    def __init__(self, log_mean: Array, log_concentration: Array) -> None:
        capped = jnp.minimum(log_concentration, _LARGEST_LOG)
        self.log_mean, self.log_concentration = promote_shapes(log_mean, capped)
        super().__init__(jnp.broadcast_shapes(log_mean.shape, capped.shape), validate_args=False)

    @property
    def concentration(self) -> Array:
        return positive(self.log_concentration)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(jnp.exp(self.log_mean), self.batch_shape)

    @property
    def variance(self) -> Array:
        return self.mean**2 / self.concentration

    def _log_density_of_log(self, log_ratio: Array) -> Array:
        """That of the log of the value over its mean."""
        k, log_k = self.concentration, self.log_concentration
        peak = log_k / 2 - LOG_ROOT_2PI - stirling_error(log_k)
        return peak - deviance(k, k * jnp.expm1(jnp.minimum(log_ratio, _LARGEST_LOG)), log_ratio)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        log_prob = self._log_density_of_log(_log(value) - self.log_mean) - _log(value)
        return inside(self.support, value, log_prob)

    def tails(self, value: Array) -> tuple[Array, Array]:
        log_ratio = jnp.minimum(_log(value) - self.log_mean, _LARGEST_LOG / 4)
        log_ratio, k = jnp.broadcast_arrays(log_ratio, self.concentration)
        is_low, small = log_ratio < 0, jnp.minimum(k, _SMALL)

        def density(step: Array) -> Array:
            return jnp.exp(self._log_density_of_log(log_ratio + jnp.where(is_low, -step, step)))

        side = integral(density, 1 / (k * jnp.abs(jnp.expm1(log_ratio)) + jnp.sqrt(k) / 2))
        x = small * positive(log_ratio)
        below = jnp.where(k < _SMALL, gammainc(small, x), jnp.where(is_low, side, 1 - side))
        above = jnp.where(k < _SMALL, gammaincc(small, x), jnp.where(is_low, 1 - side, side))
        return jnp.where(value <= 0, 0, below), jnp.where(value <= 0, 1, above)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        logs = draw_log_gamma(key, self.log_concentration, self.shape(sample_shape))
        return positive(self.log_mean + logs)


class LogNormal(AbstractHead):
    """Amounts whose log is normal. Outputs: the loc and the log scale of that log.

    Args:
        scale: A fixed sd of the log, of shape `(...)`. The network then gives the loc alone.
    """

    scale: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "scale")
    )

    arg_constraints: ClassVar = {"scale": constraints.positive}
    traits = Traits(tempers=True)
    _hints = Hints(link="log")

    @property
    def num_params(self) -> int:
        return 1 + (self.scale is None)

    def distribution(self, outputs: Array) -> Distribution:
        log_scale = outputs[..., 1] if self.scale is None else jnp.log(self.scale)
        return LogNormalAmounts(outputs[..., 0], log_scale)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, LogNormalAmounts)
        settings.refuse_truncation(self)
        loc = distribution.loc + (settings.temperature - 1) * distribution.scale**2
        if settings.greedy:
            return Greedy(jnp.exp(loc), distribution)
        return LogNormalAmounts(loc, distribution.log_scale + jnp.log(settings.temperature) / 2)


class Gamma(AbstractHead):
    """Amounts with variance `mean**2 / concentration`. Outputs: log mean, log concentration.

    Args:
        concentration: A fixed one, of shape `(...)`. The network then gives the log mean alone.
    """

    concentration: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "concentration")
    )

    arg_constraints: ClassVar = {"concentration": constraints.positive}
    _hints = Hints(link="log")

    @property
    def num_params(self) -> int:
        return 1 + (self.concentration is None)

    def distribution(self, outputs: Array) -> Distribution:
        fixed = self.concentration
        return GammaAmounts(outputs[..., 0], outputs[..., 1] if fixed is None else jnp.log(fixed))
