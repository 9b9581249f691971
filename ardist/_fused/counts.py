"""Small counts, scored without the series that keeps large ones accurate."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import softplus
from jaxtyping import Array, Float

from .._base.arrays import default_float, is_concrete
from .._core.event import Event
from .._core.fused import fuses
from ..heads import AbstractHead, NegativeBinomial, Poisson
from ..heads._counts import (
    LARGEST_LOG,
    NegativeBinomialCounts,
    log_peak,
    poisson_slope,
)
from ..heads._special import stirling_error
from ..networks import AbstractNetwork

# By the bits of a float, the largest count at which the plain formula keeps its digits.
_LARGEST_COUNT = {32: 64, 64: 10_000}


def _are_small(head: AbstractHead, values: Array) -> bool:
    limit = _LARGEST_COUNT[jnp.finfo(default_float()).bits]
    return is_concrete(values) and not (np.asarray(values) > limit).any()


@jax.custom_jvp
def _poisson(count: Array, log_mean: Array) -> Array:
    log_count, shortfall = jnp.log(jnp.maximum(count, 1)), count - jnp.exp(log_mean)
    log_ratio = count * (log_mean - log_count) + shortfall
    # An infinite log mean gives NaN, and its limit is the shortfall.
    log_ratio = jnp.where(jnp.isnan(log_ratio), shortfall, log_ratio)
    return jnp.where(count == 0, 0, log_peak(log_count)) + log_ratio


_poisson.defjvps(None, poisson_slope)


@fuses(AbstractNetwork, Poisson, _are_small)
def poisson(event: Event, x: Array) -> Float[Array, ""]:
    # With 64-bit floats enabled the limit is theirs, so narrower outputs are widened.
    dtype = default_float()
    return event.by_step(lambda d, k: _poisson(k.astype(dtype), d.log_mean.astype(dtype)), x).sum()


def _negative_binomial(d: NegativeBinomialCounts, count: Array) -> Array:
    k = jnp.maximum(count.astype(default_float()), 1)
    log_k, log_r = jnp.log(k), jnp.minimum(d.log_concentration.astype(k.dtype), LARGEST_LOG)
    # Every term reads these two as they were rounded, so that their errors cancel.
    count_odds, mean_odds = log_k - log_r, d.log_mean - log_r
    r, by_count, by_mean = jnp.exp(log_r), softplus(count_odds), softplus(mean_odds)
    positive = (
        log_peak(log_k)
        + stirling_error(log_r + by_count)
        - stirling_error(log_r)
        + (r - 0.5) * by_count
        + k * ((mean_odds - count_odds) - (by_mean - by_count))
    )
    return jnp.where((count == 0) | (by_mean == jnp.inf), 0, positive) - r * by_mean


@fuses(AbstractNetwork, NegativeBinomial, _are_small)
def negative_binomial(event: Event, x: Array) -> Float[Array, ""]:
    return event.by_step(_negative_binomial, x).sum()
