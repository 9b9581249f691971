"""The linear path of a table: least squares of each number on the numbers before it.

All those regressions, in any order, follow from one covariance by conditioning on each cell.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._util.arrays import matmul
from .._util.columns import Scale

LEAST_VARIANCE = 1e-5  # Below it, float32 loses what is left of a column that others determine.
# Before training, the regression's odds are 1 to 80, times a power of the factor by which it
# narrows the column's sd.
_FIRST_LOGIT, _TRUST = -4.4, 6.0
_FARTHEST = 30.0


class Belief(NamedTuple):
    """The normal distribution of the standardised columns, given the cells that have been read."""

    means: Float[Array, " columns"]
    covariance: Float[Array, "columns columns"]

    @classmethod
    def of(cls, factor: Float[Array, "columns columns"]) -> Belief:
        """Before any cell. `factor` is a root of the correlations, which training leaves alone."""
        factor = lax.stop_gradient(factor)
        covariance = matmul(factor, factor.T) + LEAST_VARIANCE * jnp.eye(len(factor))
        return cls(jnp.zeros(len(factor), covariance.dtype), covariance)

    def at(self, position: Any) -> tuple[Array, Array]:
        """That column's mean and variance."""
        return self.means[position], jnp.maximum(
            self.covariance[position, position], LEAST_VARIANCE
        )

    def given(self, position: Any, value: Array, is_read: Array) -> Belief:
        (mean, variance), covariances = self.at(position), self.covariance[position]
        slopes = jnp.where(is_read, covariances / variance, 0)
        means = self.means + slopes * jnp.where(is_read, value - mean, 0)
        return Belief(means, self.covariance - jnp.outer(slopes, covariances))


def linear_component(
    adjustments: Float[Array, " 3"], scale: Scale, mean: Array, sd: Array, share: Array
) -> Float[Array, " 3"]:
    """The logit, the loc and the log sd of the component at the regression's prediction.

    Args:
        adjustments: The network's, to each of the three. The loc's is in units of the sd.
        scale: The column's.
        mean: The prediction, in the column's units.
        sd: That of its error.
        share: That sd over the column's own.
    """
    lowest = jnp.where(scale.is_log, jnp.maximum(scale.low, sd / 2), scale.low)
    loc = jnp.clip(scale.standard(jnp.clip(mean, lowest, scale.high)), -_FARTHEST, _FARTHEST)
    widest = jnp.minimum(-jnp.log(scale.sd), 0)  # On a log scale, more would inflate the mean.
    log_sd = jnp.minimum(jnp.log(sd) + scale.log_derivative(loc), widest)
    first = jnp.stack([_FIRST_LOGIT - _TRUST * jnp.log(share), loc, log_sd])
    return first + adjustments * jnp.stack([1, jnp.exp(log_sd), 1])
