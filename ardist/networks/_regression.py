"""The linear path of a table's network, which regresses each number on the numbers before it.

The least-squares regressions for every order all follow from one covariance matrix, by conditioning
a normal distribution on each cell in turn. A regression's prediction becomes one more component of
the mixture that the head gives for that column.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._util.arrays import matmul
from .._util.columns import Scale

# When other columns almost determine a column, float32 loses any variance smaller than this.
MIN_VARIANCE = 1e-5
# Before training, the odds of the linear component are `exp(_BASE_LOGIT)`, about 1 to 80. They are
# multiplied by the factor by which the regression narrows the column's sd, to this power.
_BASE_LOGIT = -4.4
_NARROWING_POWER = 6.0
_MAX_LOC = 30.0  # on the column's standard scale


class Belief(NamedTuple):
    """The normal distribution of the standardised columns, given the cells that have been read."""

    means: Float[Array, " columns"]
    covariance: Float[Array, "columns columns"]

    @classmethod
    def prior(cls, factor: Float[Array, "columns columns"]) -> Belief:
        """Returns the belief before any cell is read.

        `factor @ factor.T` is the correlation matrix of the columns. Training does not change it.
        """
        factor = lax.stop_gradient(factor)
        covariance = matmul(factor, factor.T) + MIN_VARIANCE * jnp.eye(len(factor))
        return cls(jnp.zeros(len(factor), covariance.dtype), covariance)

    def marginal(self, position: Int[Array, ""]) -> tuple[Array, Array]:
        """Returns the mean and the variance of the column at `position`."""
        mean = self.means[position]
        variance = jnp.maximum(self.covariance[position, position], MIN_VARIANCE)
        return mean, variance

    def condition(self, position: Int[Array, ""], value: Array, is_read: Array) -> Belief:
        """Conditions on the column at `position` having `value`, unless `is_read` is False."""
        mean, variance = self.marginal(position)
        covariances = self.covariance[position]
        slopes = jnp.where(is_read, covariances / variance, 0)
        means = self.means + slopes * jnp.where(is_read, value - mean, 0)
        return Belief(means, self.covariance - jnp.outer(slopes, covariances))


def linear_component(
    adjustments: Float[Array, " 3"], scale: Scale, mean: Array, sd: Array, sd_ratio: Array
) -> Float[Array, " 3"]:
    """Returns the logit, the loc and the log sd of the component at the regression's prediction.

    The loc and the log sd are on the column's standard scale.

    Args:
        adjustments: What the network adds to each of the three results. The adjustment of the loc
            is in units of the component's sd.
        scale: The column's `Scale`.
        mean: The regression's prediction, in the column's units.
        sd: The standard deviation of the regression's error, in the column's units.
        sd_ratio: `sd` divided by the marginal standard deviation of the column.
    """
    min_mean = jnp.where(scale.is_log, jnp.maximum(scale.low, sd / 2), scale.low)
    loc = jnp.clip(scale.standard(jnp.clip(mean, min_mean, scale.high)), -_MAX_LOC, _MAX_LOC)
    # On a log scale, a wider component would inflate the mean.
    max_log_sd = jnp.minimum(-jnp.log(scale.sd), 0)
    log_sd = jnp.minimum(jnp.log(sd) + scale.log_derivative(loc), max_log_sd)
    logit = _BASE_LOGIT - _NARROWING_POWER * jnp.log(sd_ratio)
    return jnp.stack([logit, loc, log_sd]) + adjustments * jnp.stack([1, jnp.exp(log_sd), 1])
