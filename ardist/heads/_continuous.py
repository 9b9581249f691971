"""The normal head and the mixture of normals."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import log_softmax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution, constraints

from .._data.labelled_parameters import as_parameter
from .._tails.log_space import LogTails, mixture_tails, normal
from .._tails.quantiles import ContinuousTails, reparameterised
from .._util.arrays import Shape, as_count
from .._util.moments import Moments, StartingValues
from .._util.special import floored_exp
from . import _noise
from ._finite import Classes, pick
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, as_matrix, require_family
from ._logits import temper_logits
from ._normals import NormalByLogScale, NormalByScale, total_log_density


class Gaussian(AbstractHead):
    """A normal distribution for real values.

    The network gives two outputs for each step, a loc and a log scale:

        x ~ Normal(loc, exp(log_scale))

    A temperature `T` multiplies the standard deviation by `sqrt(T)`.

    Args:
        scale: A fixed standard deviation. The network then gives only the loc, as `networks.AR`
            does. The axes of an array are batch axes, as for one scale for each series.

    Examples:
        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(2.0), 3)
        >>> print(d.conditionals([4.0, 6.0, 1.0]).mean)
        [0. 2. 3.]
        >>> heads.Gaussian().num_params, heads.Gaussian(2.0).num_params
        (2, 1)
    """

    scale: Float[Array, "*batch"] | float | None = eqx.field(
        default=None, converter=partial(as_parameter, "scale")
    )

    arg_constraints: ClassVar = {"scale": constraints.positive}

    @property
    def traits(self) -> Traits:
        return Traits(tempers=True, is_loc_scale=self.scale is None)

    @property
    def num_params(self) -> int:
        return 2 if self.scale is None else 1

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale": moments.sd[..., 0]}

    def distribution(self, outputs: Array) -> Distribution:
        if self.scale is None:
            loc, log_scale = jnp.unstack(outputs, axis=-1)
            return NormalByLogScale(loc, log_scale)
        return NormalByScale(outputs[..., 0], self.scale, validate_args=False)

    def total_log_prob(self, outputs: PyTree, values: Array, counted: Array) -> Array | None:
        if self.scale is None:
            return None
        errors = jnp.where(counted, values - as_matrix(self, outputs)[:, 0], 0)
        return total_log_density(errors, jnp.asarray(self.scale, errors.dtype), counted.sum())

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.Normal)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        scale = distribution.scale * jnp.sqrt(settings.temperature)
        return dist.Normal(distribution.loc, scale, validate_args=False)

    def noise(self, distribution: Distribution) -> Noise:
        return _noise.NORMAL


class Normals(ContinuousTails, dist.MixtureSameFamily):
    """NumPyro's mixture of normals, with log tails, quantiles and reparameterised draws."""

    def __init__(self, logits: Array, locs: Array, scales: Array) -> None:
        components = dist.Normal(locs, scales, validate_args=False)
        super().__init__(Classes(logits), components, validate_args=False)

    @property
    def has_rsample(self) -> bool:
        return True

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return reparameterised(self, super().sample(key, sample_shape))

    def log_tails(self, value: Array) -> LogTails:
        normals = self.component_distribution
        z = (value[..., None] - normals.loc) / normals.scale
        return mixture_tails(log_softmax(self.mixing_distribution.logits), normal(z))


class GaussianMixture(AbstractHead):
    """A mixture of normal distributions, for real values with several modes.

    With `K` components, the network gives `3 * K` outputs for each step: `K` logits, then `K` locs,
    then `K` log scales.

        p(x) = sum over k of softmax(logits)[k] * Normal(x; locs[k], exp(log_scales[k]))

    A tempered mixture has no closed form, so the temperature is applied to the weights and to each
    component. Temperature 0 gives the loc of the component with the largest weight.

    Args:
        components: The number of normal distributions, `K`.

    Examples:
        Two components with equal weights, at -1 and 5, each with a scale of 1:

        >>> from ardist import heads
        >>> step = heads.GaussianMixture(2)(jnp.array([0.0, 0.0, -1.0, 5.0, 0.0, 0.0]))
        >>> print(f"{step.mean:.1f} {step.variance:.1f}")
        2.0 10.0
    """

    components: int = eqx.field(static=True, converter=partial(as_count, "components"))

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return 3 * self.components

    def distribution(self, outputs: Array) -> Distribution:
        logits, locs, log_scales = jnp.split(outputs, 3, -1)
        return Normals(logits, locs, floored_exp(log_scales))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution.component_distribution, dist.Normal)
        settings.refuse_truncation(self)
        logits = distribution.mixing_distribution.logits
        normals = distribution.component_distribution
        if settings.greedy:
            return Greedy(pick(normals.loc, logits.argmax(-1)), distribution)
        scales = normals.scale * jnp.sqrt(settings.temperature)
        return Normals(temper_logits(logits, settings), normals.loc, scales)
