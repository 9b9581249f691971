"""Arithmetic on log probabilities, and on the pair of log tails of a distribution.

No function here has a gradient of NaN where its result is -inf or unused. A caller often takes one
tail and drops the other, and in reverse mode 0 times NaN would spoil both. That is why a branch of
a `jnp.where` is given a harmless input wherever the other branch is taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.nn import logsumexp, softplus
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike
from jaxtyping import Array

from .._util.arrays import as_floats
from .._util.special import LOG_ROOT_2PI

_LOG_HALF = math.log(0.5)


class LogTails(NamedTuple):
    """The logs of both tails of a variable `X` at a value `x`.

    Attributes:
        below: `log P(X <= x)`.
        above: `log P(X > x)`.
    """

    below: Array
    above: Array

    def swapped(self) -> LogTails:
        """Exchanges the two tails, as a decreasing transform of the variable does."""
        return LogTails(self.above, self.below)


def either(condition: ArrayLike, if_true: LogTails, if_false: LogTails) -> LogTails:
    """Applies `jnp.where` to both tails."""
    return LogTails(*(jnp.where(condition, *pair) for pair in zip(if_true, if_false)))


def safe_log(x: ArrayLike) -> Array:
    """Returns `log(x)`, or -inf with a gradient of 0 where `x` is not positive."""
    x = as_floats(x)
    return jnp.where(x <= 0, -jnp.inf, jnp.log(jnp.where(x <= 0, 1, x)))


def log_complement(log_p: Array) -> Array:
    """Returns `log(1 - p)`, accurately for any probability `p` (Mächler, 2012)."""
    is_small = log_p < _LOG_HALF
    if_small = jnp.log1p(-jnp.exp(jnp.where(is_small, log_p, -1)))
    if_large = safe_log(-jnp.expm1(jnp.where(is_small, -1, log_p)))
    return jnp.where(is_small, if_small, if_large)


def log_difference(log_larger: Array, log_smaller: Array) -> Array:
    """Returns `log(exp(log_larger) - exp(log_smaller))`."""
    is_zero = log_smaller == -jnp.inf
    log_ratio = jnp.where(is_zero, -1, log_smaller) - jnp.where(is_zero, 0, log_larger)
    return log_larger + jnp.where(is_zero, 0, log_complement(log_ratio))


def log_sum(log_terms: Array) -> Array:
    """Returns `logsumexp` along the last axis, with a gradient of 0 if every term is -inf."""
    is_zero = (log_terms == -jnp.inf).all(-1)
    return jnp.where(is_zero, -jnp.inf, logsumexp(jnp.where(is_zero[..., None], 0, log_terms), -1))


def log_add(log_a: Array, log_b: Array) -> Array:
    """Returns `log(a + b)`, with a gradient of 0 if both logs are -inf."""
    return log_sum(jnp.stack(jnp.broadcast_arrays(log_a, log_b), -1))


def log_softplus(x: Array) -> Array:
    """Returns `log(log(1 + exp(x)))`, without underflow far below 0."""
    return jnp.where(x < -40, x, jnp.log(softplus(jnp.where(x < -40, 0, x))))


def from_one_tail(log_tail: Array, is_lower: ArrayLike) -> LogTails:
    """Completes the pair from `log_tail`: the lower tail where `is_lower`, and else the upper."""
    tails = LogTails(log_tail, log_complement(log_tail))
    return either(is_lower, tails, tails.swapped())


def from_smaller_tail(below: Array, above: Array) -> LogTails:
    """Recomputes the larger tail from the smaller, which alone is known to all its digits."""
    return from_one_tail(jnp.where(below < above, below, above), below < above)


def from_hazard(log_hazard: Array) -> LogTails:
    """Returns the tails from the log of the cumulative hazard `H`, where `P(X > x) = exp(-H)`."""
    is_overflow = log_hazard > math.log(jnp.finfo(log_hazard.dtype).max) - 1
    above = jnp.where(is_overflow, -jnp.inf, -jnp.exp(jnp.where(is_overflow, 0, log_hazard)))
    is_tiny = log_hazard < -40  # Here `1 - exp(-H)` equals `H` to the last digit.
    below = log_complement(jnp.where(is_tiny, -1, above))
    return LogTails(jnp.where(is_tiny, log_hazard, below), above)


def symmetric(z: Array, log_tail_at: Callable[[Array], Array]) -> LogTails:
    """Returns the tails at `z` of a distribution that is symmetric about 0.

    `log_tail_at` maps a distance from 0 to the log mass beyond that distance on one side.
    """
    # The distance is taken with `where`, so that it has the right gradient at 0.
    return from_one_tail(log_tail_at(jnp.where(z < 0, -z, z)), z < 0)


def degenerate_tails(is_past: Array) -> LogTails:
    """Returns the tails at a value that is past all the mass if `is_past`, and else before it."""
    return LogTails(jnp.where(is_past, 0.0, -jnp.inf), jnp.where(is_past, -jnp.inf, 0.0))


def between(
    low: ArrayLike,
    high: ArrayLike,
    value: Array,
    tails_at: Callable[[Array], LogTails],
    stand_in: ArrayLike,
) -> LogTails:
    """Returns the tails at `value` of a distribution whose mass is all in `(low, high]`.

    `tails_at` needs to be valid only strictly between the bounds. Where `value` is not between
    them, `tails_at` is given `stand_in`, which must be.
    """
    is_outside = (value <= low) | (value >= high)
    return either(
        is_outside,
        degenerate_tails(value >= high),
        tails_at(jnp.where(is_outside, stand_in, value)),
    )


def of_amounts(value: Array, tails_at: Callable[[Array], LogTails]) -> LogTails:
    """Extends `tails_at`, the tails of a positive variable, to any real `value`."""
    return between(0, jnp.inf, value, tails_at, 1)


def of_counts(
    value: Array, tails_at: Callable[[Array], LogTails], last: ArrayLike = jnp.inf
) -> LogTails:
    """Extends `tails_at`, the tails of a count from 0 to `last`, to any real `value`."""
    return between(-1, last, jnp.floor(value), tails_at, 0)


def mixture_tails(log_weights: Array, components: LogTails) -> LogTails:
    """Returns the tails of a mixture whose components lie along the last axis."""
    return from_smaller_tail(*(log_sum(log_weights + tail) for tail in components))


def stacked(components: Sequence[LogTails]) -> LogTails:
    """Stacks the tails of several components along a new last axis, for `mixture_tails`."""
    return LogTails(*(jnp.stack(jnp.broadcast_arrays(*tails), -1) for tails in zip(*components)))


def of_classes(log_masses: Array, value: Array) -> LogTails:
    """Returns the tails of a variable that equals `k` with the mass `exp(log_masses[..., k])`."""
    tails = mixture_tails(
        log_masses, degenerate_tails(value[..., None] >= jnp.arange(log_masses.shape[-1]))
    )
    return either(jnp.isnan(value), LogTails(value, value), tails)


def with_extra_zeros(log_gate: Array, log_rest: Array, value: Array, base: LogTails) -> LogTails:
    """Returns the tails at `value` of a mixture of a point mass at 0 and a base distribution.

    `log_gate` is the log weight of the point mass. The base distribution has the log weight
    `log_rest`, and the tails `base` at `value`.
    """
    below, above = (
        log_add(log_gate + zero_tail, log_rest + base_tail)
        for zero_tail, base_tail in zip(degenerate_tails(value >= 0), base)
    )
    return from_smaller_tail(below, above)


def without_zero(value: Array, tails_at: Callable[[Array], LogTails]) -> LogTails:
    """Returns the tails at `value` of a count with the tails `tails_at`, given that it is not 0."""

    def truncated_tails(count: Array) -> LogTails:
        at_count = tails_at(count)
        at_zero = tails_at(jnp.zeros_like(count))
        below = log_difference(at_count.below, at_zero.below)
        return from_smaller_tail(below - at_zero.above, at_count.above - at_zero.above)

    return between(0, jnp.inf, jnp.floor(value), truncated_tails, 1)


def _normal_tail(distance: Array) -> Array:
    """Returns the log mass of a standard normal above `distance`.

    JAX's `log_ndtr` has the right value, but far out its gradient is a ratio of rounded numbers.
    So the far tail comes from the asymptotic series of Mills' ratio.
    """
    is_far = distance > (10 if jnp.finfo(distance.dtype).bits < 64 else 35)
    z = jnp.where(is_far, distance, 40)
    q = 1 / z / z
    log_series = jnp.log1p(-q * (1 - 3 * q * (1 - 5 * q * (1 - 7 * q * (1 - 9 * q)))))
    near_tail = jnp.log(ndtr(-jnp.where(is_far, 0, distance)))
    far_tail = log_series - z * (z / 2) - jnp.log(z) - LOG_ROOT_2PI
    return jnp.where(is_far, far_tail, near_tail)


def normal(z: Array) -> LogTails:
    """Returns the tails of a standard normal."""
    return symmetric(z, _normal_tail)


def normal_between(low: Array, high: Array) -> Array:
    """Returns the log mass of a standard normal between two bounds, which may be infinite."""

    def log_cdf(z: Array) -> Array:
        if_finite = normal(jnp.where(jnp.isinf(z), 0, z)).below
        return jnp.where(jnp.isinf(z), degenerate_tails(z > 0).below, if_finite)

    # An interval that is mostly above 0 is mirrored, because only a small cdf has all its digits.
    is_above = low > -high
    low, high = jnp.where(is_above, -high, low), jnp.where(is_above, -low, high)
    return log_difference(log_cdf(high), log_cdf(low))


def normal_score(tails: LogTails) -> Array:
    """Returns the `z` at which a standard normal has these tails."""
    log_tail = jnp.minimum(*tails)
    is_far = (log_tail < -60) & (log_tail > -jnp.inf)
    far_log_tail = jnp.where(is_far, log_tail, -60)
    distance = jnp.sqrt(2.0) * jnp.sqrt(-far_log_tail)
    for _ in range(4):  # This is Newton's method, with the slope that the log tail has far out.
        distance += (_normal_tail(distance) - far_log_tail) / (distance + 1 / distance)
    near_distance = -ndtri(jnp.exp(jnp.where(is_far, -1, log_tail)))
    return jnp.where(tails.below < tails.above, -1, 1) * jnp.where(is_far, distance, near_distance)
