"""Heads with smooth densities."""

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
from .._tails.log_space import LogTails, mixed, normal
from .._tails.quantiles import ContinuousTails, reparameterised
from .._util.arrays import Shape, as_count
from .._util.moments import Moments, StartingValues
from .._util.special import positive
from . import _noise
from ._finite import Classes, pick
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, as_matrix, require_family
from ._logits import temper_logits
from ._normals import NormalByLogScale, NormalByScale, total_log_density


class Gaussian(AbstractHead):
    """A normal distribution. Outputs: loc, then log scale.

    Args:
        scale: A fixed sd, of shape `(...)`. The network then gives the loc alone.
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
        return 1 + (self.scale is None)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale": moments.sd[..., 0]}

    def distribution(self, outputs: Array) -> Distribution:
        if self.scale is None:
            return NormalByLogScale(*jnp.unstack(outputs, axis=-1))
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
    """NumPyro's mixture, with both its tails and their inverse."""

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
        return mixed(log_softmax(self.mixing_distribution.logits), normal(z))


class GaussianMixture(AbstractHead):
    """A mixture of normals. Outputs: `components` logits, as many locs, as many log scales.

    A tempered mixture has no closed form, so its weights and each component are tempered.
    """

    components: int = eqx.field(static=True, converter=partial(as_count, "components"))

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return 3 * self.components

    def distribution(self, outputs: Array) -> Distribution:
        logits, locs, log_scales = jnp.split(outputs, 3, -1)
        return Normals(logits, locs, positive(log_scales))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution.component_distribution, dist.Normal)
        settings.refuse_truncation(self)
        logits = distribution.mixing_distribution.logits
        normals = distribution.component_distribution
        if settings.greedy:
            return Greedy(pick(normals.loc, logits.argmax(-1)), distribution)
        scales = normals.scale * jnp.sqrt(settings.temperature)
        return Normals(temper_logits(logits, settings), normals.loc, scales)
