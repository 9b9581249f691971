"""Arithmetic on log probabilities.

No function here has a gradient of NaN where its result is -inf or unused. A caller takes one tail
and drops the other, and in reverse mode 0 times NaN would spoil both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.nn import logsumexp, softplus
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array

from .._util.arrays import as_floats
from .._util.special import LOG_ROOT_2PI

_LOG_HALF = math.log(0.5)


class LogTails(NamedTuple):
    below: Array  # the log probability of the value or less
    above: Array  # that of more

    def swapped(self) -> LogTails:
        return LogTails(self.above, self.below)


def either(condition: Any, first: LogTails, second: LogTails) -> LogTails:
    return LogTails(*(jnp.where(condition, *pair) for pair in zip(first, second)))


def safe_log(x: Any) -> Array:
    x = as_floats(x)
    return jnp.where(x <= 0, -jnp.inf, jnp.log(jnp.where(x <= 0, 1, x)))


def log_complement(log_p: Array) -> Array:
    """`log(1 - p)` (Mächler, 2012)."""
    is_small = log_p < _LOG_HALF
    of_small = jnp.log1p(-jnp.exp(jnp.where(is_small, log_p, -1)))
    return jnp.where(is_small, of_small, safe_log(-jnp.expm1(jnp.where(is_small, -1, log_p))))


def log_difference(larger: Array, smaller: Array) -> Array:
    is_zero = smaller == -jnp.inf
    ratio = jnp.where(is_zero, -1, smaller) - jnp.where(is_zero, 0, larger)
    return larger + jnp.where(is_zero, 0, log_complement(ratio))


def log_sum(terms: Array) -> Array:
    """Along the last axis."""
    is_zero = (terms == -jnp.inf).all(-1)
    return jnp.where(is_zero, -jnp.inf, logsumexp(jnp.where(is_zero[..., None], 0, terms), -1))


def log_add(first: Array, second: Array) -> Array:
    return log_sum(jnp.stack(jnp.broadcast_arrays(first, second), -1))


def log_softplus(x: Array) -> Array:
    return jnp.where(x < -40, x, jnp.log(softplus(jnp.where(x < -40, 0, x))))


def from_one_tail(log_tail: Array, is_lower: Any) -> LogTails:
    tails = LogTails(log_tail, log_complement(log_tail))
    return either(is_lower, tails, tails.swapped())


def from_the_smaller(below: Array, above: Array) -> LogTails:
    """Only the smaller tail is known to all its digits."""
    return from_one_tail(jnp.where(below < above, below, above), below < above)


def from_hazard(log_hazard: Array) -> LogTails:
    """From the log of the cumulative hazard, which is minus the log of the upper tail."""
    overflows = log_hazard > math.log(jnp.finfo(log_hazard.dtype).max) - 1
    above = jnp.where(overflows, -jnp.inf, -jnp.exp(jnp.where(overflows, 0, log_hazard)))
    is_tiny = log_hazard < -40
    below = log_complement(jnp.where(is_tiny, -1, above))
    return LogTails(jnp.where(is_tiny, log_hazard, below), above)


def symmetric(z: Array, log_tail_at: Callable[[Array], Array]) -> LogTails:
    """`log_tail_at` is given the distance from 0, by a route that has a gradient at 0."""
    return from_one_tail(log_tail_at(jnp.where(z < 0, -z, z)), z < 0)


def certain(is_past: Array) -> LogTails:
    """The tails at a value that is past all the mass, or else before it."""
    return LogTails(jnp.where(is_past, 0.0, -jnp.inf), jnp.where(is_past, -jnp.inf, 0.0))


def between(
    low: Any, high: Any, value: Array, tails_at: Callable[[Array], LogTails], stand_in: Any
) -> LogTails:
    """The tails of mass that is above `low`, and not above `high`. `stand_in` is inside."""
    is_outside = (value <= low) | (value >= high)
    return either(
        is_outside, certain(value >= high), tails_at(jnp.where(is_outside, stand_in, value))
    )


def of_amounts(value: Array, tails_at: Callable[[Array], LogTails]) -> LogTails:
    return between(0, jnp.inf, value, tails_at, 1)


def of_counts(value: Array, tails_at: Callable[[Array], LogTails], last: Any = jnp.inf) -> LogTails:
    return between(-1, last, jnp.floor(value), tails_at, 0)


def mixed(log_weights: Array, components: LogTails) -> LogTails:
    """The components are along the last axis."""
    return from_the_smaller(*(log_sum(log_weights + tail) for tail in components))


def stacked(components: Sequence[LogTails]) -> LogTails:
    return LogTails(*(jnp.stack(jnp.broadcast_arrays(*tails), -1) for tails in zip(*components)))


def of_classes(log_masses: Array, value: Array) -> LogTails:
    """Class `k` has the mass `exp(log_masses[..., k])`."""
    tails = mixed(log_masses, certain(value[..., None] >= jnp.arange(log_masses.shape[-1])))
    return either(jnp.isnan(value), LogTails(value, value), tails)


def with_extra_zeros(log_gate: Array, log_rest: Array, value: Array, base: LogTails) -> LogTails:
    pairs = zip(certain(value >= 0), base)
    return from_the_smaller(*(log_add(log_gate + zero, log_rest + rest) for zero, rest in pairs))


def without_zero(value: Array, tails_at: Callable[[Array], LogTails]) -> LogTails:
    """The tails of a count, given that it is not 0."""

    def of_positive(count: Array) -> LogTails:
        tails, at_zero = tails_at(count), tails_at(jnp.zeros_like(count))
        below = log_difference(tails.below, at_zero.below)
        return from_the_smaller(below - at_zero.above, tails.above - at_zero.above)

    return between(0, jnp.inf, jnp.floor(value), of_positive, 1)


def _normal_tail(distance: Array) -> Array:
    """JAX's `log_ndtr` has the value, but far out its gradient is a ratio of rounded numbers."""
    is_far = distance > (10 if jnp.finfo(distance.dtype).bits < 64 else 35)
    far = jnp.where(is_far, distance, 40)
    q = 1 / far / far
    series = jnp.log1p(-q * (1 - 3 * q * (1 - 5 * q * (1 - 7 * q * (1 - 9 * q)))))
    near = jnp.log(ndtr(-jnp.where(is_far, 0, distance)))
    return jnp.where(is_far, series - far * (far / 2) - jnp.log(far) - LOG_ROOT_2PI, near)


def normal(z: Array) -> LogTails:
    return symmetric(z, _normal_tail)


def normal_between(low: Array, high: Array) -> Array:
    """The log mass of a standard normal between two points, of which either may be infinite."""

    def log_cdf(z: Array) -> Array:
        finite = normal(jnp.where(jnp.isinf(z), 0, z)).below
        return jnp.where(jnp.isinf(z), certain(z > 0).below, finite)

    is_above = low > -high  # The mirror image has the smaller tails, which have all their digits.
    low, high = jnp.where(is_above, -high, low), jnp.where(is_above, -low, high)
    return log_difference(log_cdf(high), log_cdf(low))


def normal_score(tails: LogTails) -> Array:
    """The `z` at which a standard normal has these tails."""
    log_tail = jnp.minimum(*tails)
    is_far = (log_tail < -60) & (log_tail > -jnp.inf)
    far = jnp.where(is_far, log_tail, -60)
    distance = jnp.sqrt(2.0) * jnp.sqrt(-far)
    for _ in range(4):  # Newton's method, with the slope that the tail has far out
        distance += (_normal_tail(distance) - far) / (distance + 1 / distance)
    near = -ndtri(jnp.exp(jnp.where(is_far, -1, log_tail)))
    return jnp.where(tails.below < tails.above, -1, 1) * jnp.where(is_far, distance, near)
