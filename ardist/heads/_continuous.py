"""Heads with smooth densities."""

from functools import partial
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import add_diag, vec_to_tril_matrix

from .._base.arrays import as_count
from .._base.containers import Data
from .._base.parameters import as_parameter
from . import _noise
from ._finite import Classes, pick
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, require_family
from ._logits import temper_logits
from ._normals import ByLogScale, ByScale
from ._special import LOG_ROOT_2PI, positive
from ._tails import ContinuousTails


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

    def distribution(self, outputs: Array) -> Distribution:
        if self.scale is None:
            return ByLogScale(outputs[..., 0], outputs[..., 1])
        return ByScale(outputs[..., 0], self.scale, validate_args=False)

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

    def tails(self, value: Array) -> tuple[Array, Array]:
        normals, weights = self.component_distribution, self.mixing_distribution.probs
        z = (value[..., None] - normals.loc) / normals.scale
        return (weights * ndtr(z)).sum(-1), (weights * ndtr(-z)).sum(-1)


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
        logits, normals = (
            distribution.mixing_distribution.logits,
            distribution.component_distribution,
        )
        if settings.greedy:
            return Greedy(pick(normals.loc, logits.argmax(-1)), distribution)
        scales = normals.scale * jnp.sqrt(settings.temperature)
        return Normals(temper_logits(logits, settings), normals.loc, scales)


class MultivariateGaussian(AbstractHead):
    """A normal distribution of vector steps. Outputs: `size` locs, then the Cholesky factor.

    The factor comes as its entries below the diagonal, row by row, then the log of its diagonal.

    Args:
        size: The size of a step.
        scale_tril: A fixed lower Cholesky factor of the covariance, `(..., size, size)`. The
            network then gives the locs alone.
    """

    size: int = eqx.field(static=True)
    scale_tril: Float[Array, "*batch size size"] | None

    arg_constraints: ClassVar = {"scale_tril": constraints.lower_cholesky}

    def __init__(self, size: int, scale_tril: Data | None = None) -> None:
        self.size, self.scale_tril = as_count("size", size), as_parameter("scale_tril", scale_tril)
        if scale_tril is not None and np.shape(self.scale_tril)[-2:] != (size, size):
            raise ValueError(
                f"`scale_tril` must have shape (..., {size}, {size}), but has "
                f"{np.shape(self.scale_tril)}."
            )

    traits = Traits(tempers=True)

    @property
    def num_params(self) -> int:
        return self.size * (self.size + 3) // 2 if self.scale_tril is None else self.size

    def distribution(self, outputs: Array) -> Distribution:
        loc, factor = outputs[..., : self.size], self.scale_tril
        if factor is None:
            below = vec_to_tril_matrix(outputs[..., self.size : -self.size], diagonal=-1)
            factor = add_diag(below, positive(outputs[..., -self.size :]))
        return dist.MultivariateNormal(loc, scale_tril=factor, validate_args=False)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.MultivariateNormal)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        factor = distribution.scale_tril * jnp.sqrt(settings.temperature)
        return dist.MultivariateNormal(distribution.loc, scale_tril=factor, validate_args=False)

    def noise(self, distribution: Distribution) -> Noise:
        return _noise.MULTIVARIATE_NORMAL

    def marginal_log_prob(self, distribution: Distribution, value: Array, observed: Array) -> Array:
        # Each missing entry becomes an independent standard normal at 0, whose term is taken back.
        rows = jnp.where(observed[:, None], distribution.scale_tril, 0)
        root = jnp.linalg.cholesky(rows @ rows.T + jnp.diag(~observed))
        errors = jnp.where(observed, value - distribution.loc, 0)
        padded = dist.MultivariateNormal(0.0, scale_tril=root, validate_args=False).log_prob(errors)
        is_proper = jnp.isfinite(distribution.scale_tril.diagonal()).all()
        return jnp.where(is_proper, padded + (~observed).sum() * LOG_ROOT_2PI, -jnp.inf)
