"""Heads for positive amounts."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from .._data.labelled_parameters import as_parameter
from .._tails import integrals
from .._tails.log_space import LogTails, normal, of_amounts
from .._tails.quantiles import ContinuousTails, Tails
from .._util.arrays import Shape, as_floats
from .._util.explained import ExplainedDistribution
from .._util.hints import Hints
from .._util.special import clip_log_underflow, floored_exp
from ._counts import draw_log_gamma
from ._finite import log_prob_on_support
from ._interface import AbstractHead, Greedy, Tempering, Traits, require_family
from ._normals import NormalByLogScale

_LARGEST_LOG = 80.0  # Its exponential is still finite in float32.


def _log_if_positive(value: ArrayLike) -> Array:
    """Returns the log of a positive value, and 0 for any other, so that no gradient is NaN."""
    return jnp.log(jnp.where(jnp.asarray(value) > 0, as_floats(value), 1))


class LogNormalAmounts(Tails, ExplainedDistribution):
    """A log-normal distribution that is parameterised by the loc and the log scale of its log."""

    arg_constraints: ClassVar = {"loc": constraints.real, "log_scale": constraints.real}
    reparametrized_params: ClassVar = list(arg_constraints)
    support = constraints.positive

    def __init__(self, loc: Array, log_scale: Array) -> None:
        self.loc, self.log_scale = promote_shapes(loc, log_scale)
        super().__init__(jnp.broadcast_shapes(loc.shape, log_scale.shape), validate_args=False)

    @property
    def scale(self) -> Array:
        return floored_exp(self.log_scale)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    @property
    def variance(self) -> Array:
        return jnp.expm1(self.scale**2) * self.mean**2

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        normal = NormalByLogScale(self.loc, self.log_scale)
        log_prob = normal.log_prob(_log_if_positive(value)) - _log_if_positive(value)
        return log_prob_on_support(self.support, value, log_prob)

    def log_tails(self, value: Array) -> LogTails:
        return of_amounts(value, lambda x: normal((jnp.log(x) - self.loc) / self.scale))

    def icdf(self, q: ArrayLike) -> Array:
        return jnp.exp(self.loc + self.scale * ndtri(as_floats(q)))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        normal = dist.Normal(self.loc, self.scale, validate_args=False)
        return floored_exp(normal.sample(key, sample_shape))


class GammaAmounts(ContinuousTails, ExplainedDistribution):
    """A gamma distribution that is parameterised by its log mean and its log concentration."""

    arg_constraints: ClassVar = {
        "log_mean": constraints.real,
        "log_concentration": constraints.real,
    }
    reparametrized_params: ClassVar = list(arg_constraints)
    support = constraints.positive

    def __init__(self, log_mean: Array, log_concentration: Array) -> None:
        log_concentration = jnp.minimum(log_concentration, _LARGEST_LOG)
        self.log_mean, self.log_concentration = promote_shapes(log_mean, log_concentration)
        batch_shape = jnp.broadcast_shapes(log_mean.shape, log_concentration.shape)
        super().__init__(batch_shape, validate_args=False)

    @property
    def concentration(self) -> Array:
        return floored_exp(self.log_concentration)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(jnp.exp(self.log_mean), self.batch_shape)

    @property
    def variance(self) -> Array:
        return self.mean**2 / self.concentration

    def _standardised(self, value: ArrayLike) -> tuple[Array, Array, Array]:
        """Returns the logs of the concentration, of `value / mean`, and of their product."""
        log_concentration = clip_log_underflow(self.log_concentration)
        log_ratio = _log_if_positive(value) - self.log_mean
        return log_concentration, log_ratio, log_concentration + log_ratio

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        log_prob = integrals.gamma_log_density(*self._standardised(value)) - _log_if_positive(value)
        return log_prob_on_support(self.support, value, log_prob)

    def log_tails(self, value: Array) -> LogTails:
        return of_amounts(value, lambda x: integrals.gamma(*self._standardised(x)))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        log_ratios = draw_log_gamma(key, self.log_concentration, self.shape(sample_shape))
        return floored_exp(self.log_mean + log_ratios)


class LogNormal(AbstractHead):
    """A log-normal distribution, for positive amounts.

    The network gives two outputs for each step, the loc and the log scale of the value's log:

        log(x) ~ Normal(loc, exp(log_scale))

    The network still reads the values themselves. To let it read their logs, wrap it in
    `networks.Transformed`. A temperature is exact, and 0 gives the mode.

    Args:
        scale: A fixed standard deviation of `log(x)`. The network then gives only the loc. The
            axes of an array are batch axes, as for one scale for each series.

    Examples:
        The median is `exp(loc)`, and the mean is `exp(loc + scale**2 / 2)`:

        >>> from ardist import heads
        >>> step = heads.LogNormal(scale=1.0)(jnp.log(100.0))
        >>> print(f"{step.icdf(0.5):.0f} {step.mean:.0f}")
        100 165
    """

    scale: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "scale")
    )

    arg_constraints: ClassVar = {"scale": constraints.positive}
    traits = Traits(tempers=True)
    _hints = Hints(link="log")

    @property
    def num_params(self) -> int:
        return 2 if self.scale is None else 1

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
    """A gamma distribution, for positive amounts.

    The network gives two outputs for each step, the log mean and the log concentration.

        variance = mean**2 / concentration

    The concentration is the gamma's shape parameter, so 1 gives an exponential distribution. This
    head cannot be tempered.

    Args:
        concentration: A fixed concentration. The network then gives only the log mean. The axes of
            an array are batch axes, as for one concentration for each series.

    Examples:
        >>> from ardist import heads
        >>> step = heads.Gamma(concentration=4.0)(jnp.log(10.0))
        >>> print(f"{step.mean:.1f} {step.variance:.1f}")
        10.0 25.0
    """

    concentration: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "concentration")
    )

    arg_constraints: ClassVar = {"concentration": constraints.positive}
    _hints = Hints(link="log")

    @property
    def num_params(self) -> int:
        return 2 if self.concentration is None else 1

    def distribution(self, outputs: Array) -> Distribution:
        if self.concentration is None:
            return GammaAmounts(outputs[..., 0], outputs[..., 1])
        return GammaAmounts(outputs[..., 0], jnp.log(self.concentration))
