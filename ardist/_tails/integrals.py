"""Computes the log tails of the gamma, the beta and Student's t by numerical integration.

The tails of the Poisson, the negative binomial and the binomial follow from the first two.

JAX's incomplete gamma and beta functions lose all their digits in float32 when a parameter is
large, underflow far out, and lack some gradients. So this module integrates the density over the
tail that does not hold the peak, on a scale on which the density is smooth: the log of a gamma
variable, and the logit of a beta variable. The other tail is the complement.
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

_LARGEST_LOG = 80.0  # `exp` overflows float32 a little above 88.


def _log_integral(log_density: Callable[[Array], Array], decay_length: Array) -> Array:
    """Returns the log of the integral of `exp(log_density)` over the positive reals.

    It uses the double exponential rule of Takahasi and Mori (1974).

    Args:
        log_density: The log of the integrand. Its argument has a leading axis of nodes.
        decay_length: The distance over which the integrand falls by a factor of about e.
    """
    decay_length = lax.stop_gradient(decay_length)
    if jnp.finfo(decay_length.dtype).bits < 64:
        first_t, spacing = -3.3, 1 / 14
    else:
        first_t, spacing = -4.1, 1 / 28
    t = np.arange(first_t, 2.3, spacing).reshape(-1, *[1] * decay_length.ndim)
    log_nodes = np.pi / 2 * np.sinh(t)
    nodes = jnp.asarray(np.exp(log_nodes), decay_length.dtype)
    log_weights = jnp.asarray(
        log_nodes + np.log(np.pi / 2 * np.cosh(t) * spacing), decay_length.dtype
    )
    return jnp.log(decay_length) + logsumexp(log_weights + log_density(decay_length * nodes), 0)


def _gamma_log_peak(log_shape: Array) -> Array:
    """Returns the log density of the log of a gamma variable at its mode, the log of the mean."""
    return log_shape / 2 - LOG_ROOT_2PI - stirling_error(log_shape)


def _gamma_excess(shape: Array, log_ratio: Array, log_value: Array) -> tuple[Array, Array]:
    """Returns the value minus the mean, and a mask of where that was computed from `log_value`."""
    is_far = log_ratio > 5
    near_excess = shape * jnp.expm1(jnp.where(is_far, 0, log_ratio))
    return jnp.where(is_far, jnp.exp(log_value) - shape, near_excess), is_far


@jax.custom_jvp
def _unclipped_gamma_deviance(shape: Array, log_ratio: Array, log_value: Array) -> Array:
    return deviance(shape, _gamma_excess(shape, log_ratio, log_value)[0], log_ratio)


@_unclipped_gamma_deviance.defjvp
def _gamma_deviance_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Gives the derivative in closed form.

    Differentiating the deviance's series at every node of an integral takes twice as long.
    """
    shape, log_ratio, _ = primals
    excess, is_far = _gamma_excess(*primals)
    near_log_ratio = jnp.where(is_far, 0, log_ratio)
    partial_derivatives = (
        jnp.where(
            is_far,
            -1 - log_ratio,
            deviance(jnp.ones_like(near_log_ratio), jnp.expm1(near_log_ratio), near_log_ratio),
        ),
        jnp.where(is_far, -shape, excess),
        jnp.where(is_far, excess + shape, 0),
    )
    via_shape, via_ratio, via_value = map(jnp.multiply, partial_derivatives, tangents)
    return _unclipped_gamma_deviance(*primals), via_shape + via_ratio + via_value


def _gamma_deviance(shape: Array, log_ratio: Array, log_value: Array) -> Array:
    """Returns how far the log density of the log of a gamma variable is below its peak."""
    log_ratio = jnp.minimum(log_ratio, 1000)
    log_value = jnp.minimum(log_value, _LARGEST_LOG + 7)
    return _unclipped_gamma_deviance(shape, log_ratio, log_value)


def gamma_log_density(log_shape: Array, log_ratio: Array, log_value: Array) -> Array:
    """Returns the log density of the log of a gamma variable. It takes the arguments of `gamma`."""
    return _gamma_log_peak(log_shape) - _gamma_deviance(jnp.exp(log_shape), log_ratio, log_value)


def gamma(log_shape: Array, log_ratio: Array, log_value: Array) -> LogTails:
    """Returns the tails of a gamma variable with a rate of 1.

    The value is passed in two forms. Near the mean, only its ratio to the mean has enough digits.
    Far above the mean, the derivative in the shape needs a form that does not involve the shape.

    Args:
        log_shape: The log of the shape, which is also the mean.
        log_ratio: The log of the value divided by the mean.
        log_value: The log of the value.
    """
    log_shape = jnp.minimum(log_shape, _LARGEST_LOG)
    shape = jnp.exp(log_shape)
    is_lower = log_ratio < 0
    slope = shape * jnp.abs(jnp.expm1(jnp.minimum(log_ratio, _LARGEST_LOG - softplus(log_shape))))
    decay_length = 1 / (slope + jnp.sqrt(shape) / 2)
    # With a small shape the density stays flat above the mean, and then falls off a cliff.
    distance_to_cliff = 1 + softplus(-log_shape - log_ratio)

    def log_density(distance: Array) -> Array:
        offset = jnp.where(is_lower, -distance, distance)
        return -_gamma_deviance(shape, log_ratio + offset, log_value + offset)

    decay_length = jnp.where(is_lower, decay_length, jnp.minimum(decay_length, distance_to_cliff))
    log_tail = _gamma_log_peak(log_shape) + _log_integral(log_density, decay_length)
    return from_one_tail(log_tail, is_lower)


def _log_ratio_to_beta_mean(log_a: Array, log_b: Array, shift: Array) -> Array:
    """Returns `log(x / mean)` for a Beta(a, b), where `logit(x) = logit(mean) + shift`."""
    log_mean = -softplus(log_b - log_a)
    log_one_minus_mean = -softplus(log_a - log_b)
    is_near = jnp.abs(shift) < 1
    if_near = jnp.log1p(jnp.exp(log_one_minus_mean) * jnp.expm1(-jnp.where(is_near, shift, 0)))
    if_far = jnp.logaddexp(log_mean, log_one_minus_mean - shift)
    return -jnp.where(is_near, if_near, if_far)


def beta(log_a: Array, log_b: Array, shift: Array) -> LogTails:
    """Returns the tails of a Beta(a, b) at the `x` for which `logit(x) = logit(mean) + shift`."""
    log_a, log_b = jnp.minimum(log_a, _LARGEST_LOG), jnp.minimum(log_b, _LARGEST_LOG)
    a, b = jnp.exp(log_a), jnp.exp(log_b)
    log_total = jnp.logaddexp(log_a, log_b)
    log_curvature = log_a - softplus(log_a - log_b)
    stirling_errors = stirling_error(log_total) - stirling_error(log_a) - stirling_error(log_b)
    log_peak = log_curvature / 2 - LOG_ROOT_2PI + stirling_errors
    is_lower = shift < 0

    def log_density(distance: Array) -> Array:
        node_shift = shift + jnp.where(is_lower, -distance, distance)
        log_ratio_a = _log_ratio_to_beta_mean(log_a, log_b, node_shift)
        log_ratio_b = _log_ratio_to_beta_mean(log_b, log_a, -node_shift)
        term_a = -deviance(a, a * jnp.expm1(log_ratio_a), log_ratio_a)
        return term_a - deviance(b, b * jnp.expm1(log_ratio_b), log_ratio_b)

    # In the upper tail, `x` grows towards 1 until the log density falls at the rate `b`. In the
    # lower tail, `1 - x` grows and the rate is `a`.
    log_growing = jnp.where(is_lower, log_b, log_a)
    log_final_rate = jnp.where(is_lower, log_a, log_b)
    log_ratio = _log_ratio_to_beta_mean(log_growing, log_final_rate, jnp.abs(shift))
    slope = jnp.exp(log_growing) * jnp.expm1(log_ratio)
    decay_length = 1 / (slope + jnp.exp(log_curvature / 2) / 2)
    distance_to_cliff = 1 + softplus(-log_growing - log_ratio) + jnp.exp(-log_final_rate)
    decay_length = jnp.minimum(decay_length, distance_to_cliff)
    return from_one_tail(log_peak + _log_integral(log_density, decay_length), is_lower)


def _log_ratio(mean: Array, log_mean: Array, count: Array) -> Array:
    """Returns `log(mean / count)`.

    Where that is near 0 it is the log of a quotient, as a difference of large logs loses digits.
    """
    difference = log_mean - jnp.log(count)
    is_near = jnp.abs(difference) < 1
    return jnp.where(is_near, jnp.log(jnp.where(is_near, mean, count) / count), difference)


def poisson(mean: Array, log_mean: Array, value: Array) -> LogTails:
    """Returns the tails of a Poisson count, from `P(X <= k) = P(Gamma(k + 1) > mean)`."""

    def tails_at(count: Array) -> LogTails:
        return gamma(jnp.log1p(count), _log_ratio(mean, log_mean, count + 1), log_mean).swapped()

    return of_counts(value, tails_at)


def negative_binomial(
    mean: Array, log_mean: Array, log_concentration: Array, value: Array
) -> LogTails:
    """Returns the tails of a negative binomial count with the concentration `r`.

    They follow from `P(X <= k) = P(Beta(r, k + 1) <= r / (r + mean))`.
    """

    def tails_at(count: Array) -> LogTails:
        return beta(log_concentration, jnp.log1p(count), -_log_ratio(mean, log_mean, count + 1))

    return of_counts(value, tails_at)


def binomial(trials: Array, logit: Array, value: Array) -> LogTails:
    """Returns the tails of a binomial count, from `P(X <= k) = P(Beta(n - k, k + 1) <= 1 - p)`."""

    def tails_at(count: Array) -> LogTails:
        failures = jnp.maximum(trials - count, 1)
        return beta(jnp.log(failures), jnp.log1p(count), jnp.log((count + 1) / failures) - logit)

    return of_counts(value, tails_at, trials)


def student(df: Array, z: Array) -> LogTails:
    """Returns the tails at `z` of a standard Student's t.

    The integral runs over `w = sqrt(df * decay)`, where `decay = log(1 + z**2 / df)`. The density
    of `w` is a standard normal's times a smooth factor.
    """
    log_peak = student_log_density_at_mode(df)

    def log_tail(distance: Array) -> Array:
        w_squared = df * student_decay(distance / jnp.sqrt(df))
        # At the centre the square root has no derivative, and the tail is a straight line.
        is_central = w_squared < jnp.finfo(w_squared.dtype).eps
        w = jnp.sqrt(jnp.where(is_central, 1, w_squared))

        def log_density(offset: Array) -> Array:
            decay = (w + offset) ** 2 / df
            is_tiny = decay < 1e-3
            large_decay = jnp.where(is_tiny, 1, decay)
            series = decay / 2 - decay**2 / 24
            log_factor = jnp.where(is_tiny, series, jnp.log(large_decay / -jnp.expm1(-large_decay)))
            return log_factor / 2 - offset * (w + offset / 2)

        by_integral = log_peak - w_squared / 2 + _log_integral(log_density, 1 / (1 + w))
        by_line = jnp.log(0.5 - jnp.exp(log_peak) * jnp.where(is_central, distance, 0))
        return jnp.where(is_central, by_line, by_integral)

    return between(-jnp.inf, jnp.inf, z, lambda z: symmetric(z, log_tail), 0)
