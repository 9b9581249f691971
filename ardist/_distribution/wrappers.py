"""What `mask` and `to_event` return."""

import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, Independent, MaskedDistribution, constraints

from .._base.arrays import Shape, leading
from .._base.private_names import has_array_bounds, independent_support
from .._core.misuse import refuse_time_as_a_batch_axis
from .._data.containers import Data, as_array


class JoinedSeries(Independent):
    """Like `Independent`, but its support still tells NumPyro that the bounds may be latent."""

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        own = self.base_dist.support
        return independent_support(own, self.reinterpreted_batch_ndims, has_array_bounds(own))

    def mask(self, mask: Data) -> Distribution:
        if isinstance(mask, bool):
            return super().mask(mask)
        ndim = self.reinterpreted_batch_ndims
        return JoinedSeries(
            self.base_dist.mask(as_array("mask", mask)[(..., *[None] * ndim)]), ndim
        )


class SeriesMask(MaskedDistribution):
    """NumPyro's mask, which reads the value before that is rounded or broadcast."""

    def mask(self, mask: Data) -> Distribution:
        if isinstance(mask, bool):
            return super().mask(mask)
        return SeriesMask(self.base_dist, self._mask & self.base_dist.mask(mask)._mask)

    def expand(self, batch_shape: Shape) -> Distribution:
        return SeriesMask(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: Data, intermediates: None = None) -> Array:
        d, x = self.base_dist._read("value", value, reorders=True)
        refuse_time_as_a_batch_axis(d._events, leading(x, self.event_dim))
        is_kept = self._mask[(..., *[None] * self.event_dim)]
        log_prob = d._log_prob(jnp.where(is_kept, x, d.support.feasible_like(x)))
        return jnp.where(self._mask, log_prob, 0.0)
