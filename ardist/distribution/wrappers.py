"""The NumPyro wrappers that the methods `to_event` and `mask` of a distribution return."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, Independent, MaskedDistribution, constraints

from .._core.time_axis import refuse_time_as_a_batch_axis
from .._data.containers import Data, as_array
from .._util.arrays import Shape, batch_shape_of
from .._util.compat import has_array_bounds, independent_support


class JoinedSeries(Independent):
    """The result of `to_event`: several series as one event.

    Unlike the support of `Independent`, this class's support still tells NumPyro that the bounds
    may depend on latent variables.
    """

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        series_support = self.base_dist.support
        return independent_support(
            series_support, self.reinterpreted_batch_ndims, has_array_bounds(series_support)
        )

    def mask(self, mask: Data) -> Distribution:
        if isinstance(mask, bool):
            return super().mask(mask)
        ndim = self.reinterpreted_batch_ndims
        series_mask = as_array("mask", mask)[(..., *[None] * ndim)]
        return JoinedSeries(self.base_dist.mask(series_mask), ndim)


class SeriesMask(MaskedDistribution):
    """The result of `mask`: a distribution in which some whole series are not scored.

    NumPyro's `MaskedDistribution` would round and broadcast a value before the distribution saw it.
    This class reads the value first, so that its labels, digits and shape are still checked.
    """

    def mask(self, mask: Data) -> Distribution:
        if isinstance(mask, bool):
            return super().mask(mask)
        return SeriesMask(self.base_dist, self._mask & self.base_dist.mask(mask)._mask)

    def expand(self, batch_shape: Shape) -> Distribution:
        return SeriesMask(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: Data, intermediates: None = None) -> Array:
        d, x = self.base_dist._read("value", value, reorders=True)
        refuse_time_as_a_batch_axis(d._events, batch_shape_of(x, self.event_dim))
        is_scored = self._mask[(..., *[None] * self.event_dim)]
        log_prob = d._log_prob(jnp.where(is_scored, x, d.support.feasible_like(x)))
        return jnp.where(self._mask, log_prob, 0.0)
