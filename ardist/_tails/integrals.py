"""The tails of the gamma, the beta and Student's t, which give those of counts too.

JAX's incomplete gamma and beta functions lose all their digits in float32 when a parameter is
large, underflow far out, and lack some gradients. So each tail that does not hold the peak is
integrated, on a scale on which the density is smooth.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp, softplus
from jaxtyping import Array

from .._util.special import (
    LOG_ROOT_2PI,
    deviance,
    stirling_error,
    student_decay,
    student_log_density_at_mode,
)
from .log_space import LogTails, between, from_one_tail, of_counts, symmetric

_LARGEST_LOG = 80.0


def _log_integral(log_density: Callable[[Array], Array], decay_length: Array) -> Array:
    """Over the positive reals (Takahasi and Mori, 1974). It falls by about e in `decay_length`.

    `log_density` is given a first axis of points.
    """
    decay_length = lax.stop_gradient(decay_length)
    first, spacing = (-3.3, 1 / 14) if jnp.finfo(decay_length.dtype).bits < 64 else (-4.1, 1 / 28)
    t = np.arange(first, 2.3, spacing).reshape(-1, *[1] * decay_length.ndim)
    log_nodes = np.pi / 2 * np.sinh(t)
    nodes, log_weights = (
        jnp.asarray(array, decay_length.dtype)
        for array in (np.exp(log_nodes), log_nodes + np.log(np.pi / 2 * np.cosh(t) * spacing))
    )
    return jnp.log(decay_length) + logsumexp(log_weights + log_density(decay_length * nodes), 0)


def _gamma_peak(log_shape: Array) -> Array:
    return log_shape / 2 - LOG_ROOT_2PI - stirling_error(log_shape)


def _gamma_excess(shape: Array, log_ratio: Array, log_value: Array) -> tuple[Array, Array]:
    """The value less the mean, and whether that was computed from `log_value`."""
    is_far = log_ratio > 5
    near = shape * jnp.expm1(jnp.where(is_far, 0, log_ratio))
    return jnp.where(is_far, jnp.exp(log_value) - shape, near), is_far


@jax.custom_jvp
def _fall_within_limits(shape: Array, log_ratio: Array, log_value: Array) -> Array:
    return deviance(shape, _gamma_excess(shape, log_ratio, log_value)[0], log_ratio)


@_fall_within_limits.defjvp
def _in_closed_form(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiating the deviance's series at every point of an integral takes twice as long."""
    shape, log_ratio, _ = primals
    excess, is_far = _gamma_excess(*primals)
    near = jnp.where(is_far, 0, log_ratio)
    slopes = (
        jnp.where(is_far, -1 - log_ratio, deviance(jnp.ones_like(near), jnp.expm1(near), near)),
        jnp.where(is_far, -shape, excess),
        jnp.where(is_far, excess + shape, 0),
    )
    by_shape, by_ratio, by_value = map(jnp.multiply, slopes, tangents)
    return _fall_within_limits(*primals), by_shape + by_ratio + by_value


def _gamma_fall(shape: Array, log_ratio: Array, log_value: Array) -> Array:
    limited = jnp.minimum(log_ratio, 1000), jnp.minimum(log_value, _LARGEST_LOG + 7)
    return _fall_within_limits(shape, *limited)


def gamma_log_density(log_shape: Array, log_ratio: Array, log_value: Array) -> Array:
    """The log density of the log of a gamma variable. The arguments are those of `gamma`."""
    return _gamma_peak(log_shape) - _gamma_fall(jnp.exp(log_shape), log_ratio, log_value)


def gamma(log_shape: Array, log_ratio: Array, log_value: Array) -> LogTails:
    """With a rate of 1, at `exp(log_value)`, which is `exp(log_ratio)` times the mean.

    Near the mean only the ratio has enough digits. Far above it, the derivative in the shape needs
    a value that does not pass through the shape.
    """
    log_shape = jnp.minimum(log_shape, _LARGEST_LOG)
    shape, is_low = jnp.exp(log_shape), log_ratio < 0
    slope = shape * jnp.abs(jnp.expm1(jnp.minimum(log_ratio, _LARGEST_LOG - softplus(log_shape))))
    length = 1 / (slope + jnp.sqrt(shape) / 2)
    # With a small shape the density stays flat above the mean, and then falls off a cliff.
    to_cliff = 1 + softplus(-log_shape - log_ratio)

    def log_density(step: Array) -> Array:
        step = jnp.where(is_low, -step, step)
        return -_gamma_fall(shape, log_ratio + step, log_value + step)

    length = jnp.where(is_low, length, jnp.minimum(length, to_cliff))
    return from_one_tail(_gamma_peak(log_shape) + _log_integral(log_density, length), is_low)


def _log_share_over_mean(log_own: Array, log_other: Array, shift: Array) -> Array:
    """The log of a beta variable over its mean, where its logit is `shift` above the mean's."""
    log_mean, log_rest = -softplus(log_other - log_own), -softplus(log_own - log_other)
    is_near = jnp.abs(shift) < 1
    near = jnp.log1p(jnp.exp(log_rest) * jnp.expm1(-jnp.where(is_near, shift, 0)))
    return -jnp.where(is_near, near, jnp.logaddexp(log_mean, log_rest - shift))


def beta(log_a: Array, log_b: Array, shift: Array) -> LogTails:
    """At the value whose logit is `shift` above that of the mean."""
    log_a, log_b = (jnp.minimum(x, _LARGEST_LOG) for x in (log_a, log_b))
    a, b, log_total = jnp.exp(log_a), jnp.exp(log_b), jnp.logaddexp(log_a, log_b)
    log_curvature = log_a - softplus(log_a - log_b)
    errors = stirling_error(log_total) - stirling_error(log_a) - stirling_error(log_b)
    peak, is_low = log_curvature / 2 - LOG_ROOT_2PI + errors, shift < 0

    def log_density(step: Array) -> Array:
        at = shift + jnp.where(is_low, -step, step)
        of_a, of_b = _log_share_over_mean(log_a, log_b, at), _log_share_over_mean(log_b, log_a, -at)
        return -deviance(a, a * jnp.expm1(of_a), of_a) - deviance(b, b * jnp.expm1(of_b), of_b)

    # Going up, the share of `a` grows until the density falls at the rate `b`, and the reverse.
    growing, falling = jnp.where(is_low, log_b, log_a), jnp.where(is_low, log_a, log_b)
    log_share = _log_share_over_mean(growing, falling, jnp.abs(shift))
    length = 1 / (jnp.exp(growing) * jnp.expm1(log_share) + jnp.exp(log_curvature / 2) / 2)
    to_cliff = 1 + softplus(-growing - log_share) + jnp.exp(-falling)
    return from_one_tail(peak + _log_integral(log_density, jnp.minimum(length, to_cliff)), is_low)


def _log_ratio(mean: Array, log_mean: Array, count: Array) -> Array:
    """`log(mean / count)`. Near 0 a difference of two large logs would have few digits left."""
    difference = log_mean - jnp.log(count)
    is_near = jnp.abs(difference) < 1
    return jnp.where(is_near, jnp.log(jnp.where(is_near, mean, count) / count), difference)


def poisson(mean: Array, log_mean: Array, value: Array) -> LogTails:
    def at(count: Array) -> LogTails:
        return gamma(jnp.log1p(count), _log_ratio(mean, log_mean, count + 1), log_mean).swapped()

    return of_counts(value, at)


def negative_binomial(
    mean: Array, log_mean: Array, log_concentration: Array, value: Array
) -> LogTails:
    def at(count: Array) -> LogTails:
        return beta(log_concentration, jnp.log1p(count), -_log_ratio(mean, log_mean, count + 1))

    return of_counts(value, at)


def binomial(trials: Array, logit: Array, value: Array) -> LogTails:
    def at(count: Array) -> LogTails:
        failures = jnp.maximum(trials - count, 1)
        return beta(jnp.log(failures), jnp.log1p(count), jnp.log((count + 1) / failures) - logit)

    return of_counts(value, at, trials)


def student(df: Array, z: Array) -> LogTails:
    """In `w = sqrt(df * decay)` the density is a normal's, times a smooth factor."""
    at_mode = student_log_density_at_mode(df)

    def log_tail(distance: Array) -> Array:
        squared = df * student_decay(distance / jnp.sqrt(df))
        # At the centre the root has no derivative, and the tail is a straight line.
        is_central = squared < jnp.finfo(squared.dtype).eps
        start = jnp.sqrt(jnp.where(is_central, 1, squared))

        def log_density(step: Array) -> Array:
            decay = (start + step) ** 2 / df
            is_tiny = decay < 1e-3
            large = jnp.where(is_tiny, 1, decay)
            log_factor = jnp.where(
                is_tiny, decay / 2 - decay**2 / 24, jnp.log(large / -jnp.expm1(-large))
            )
            return log_factor / 2 - step * (start + step / 2)

        curve = at_mode - squared / 2 + _log_integral(log_density, 1 / (1 + start))
        line = jnp.log(0.5 - jnp.exp(at_mode) * jnp.where(is_central, distance, 0))
        return jnp.where(is_central, line, curve)

    return between(-jnp.inf, jnp.inf, z, lambda z: symmetric(z, log_tail), 0)
