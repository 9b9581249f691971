"""Lag polynomials: their arithmetic, their stationary region and their state-space form.

`B` is the lag operator: `B y[t] = y[t-1]`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpyro.distributions import biject_to, constraints, transforms

from .._data.containers import Data
from .._util import loops
from .._util.arrays import is_concrete, per_row
from ..networks._linear import as_coefficients, levinson

Polynomial = Array | np.ndarray  # The coefficients, from the power 0 up.


def from_pacf(pacf: Data) -> Float[Array, "*batch p"]:
    """Converts partial autocorrelations to the coefficients of a stationary autoregression.

    The map is the Durbin-Levinson recursion. It is one-to-one from (-1, 1) in each entry onto the
    stationary region, so a prior on the partial autocorrelations covers that region and no more.
    The negative of the result is an invertible moving average: `ma=-from_pacf(pacf)`.

    Args:
        pacf: `(..., p)`: the partial autocorrelations at the lags 1 to `p`, each strictly between
            -1 and 1.

    Returns:
        `(..., p)`: the AR coefficients, lag 1 first, as the `ar` of `SARIMA` takes them.

    Examples:
        >>> from ardist import filters
        >>> print(filters.from_pacf([0.5, 0.25]))  # 0.375 = 0.5 - 0.25 * 0.5
        [0.375 0.25 ]
    """
    pacf = as_coefficients("pacf", pacf)
    if is_concrete(pacf) and not (np.abs(np.asarray(pacf)) < 1).all():
        raise ValueError(f"`pacf` must be strictly between -1 and 1, but got {pacf}.")
    if pacf.shape[-1] < 2:
        return pacf
    return jnp.vectorize(lambda one_pacf: levinson(one_pacf)[-1], signature="(p)->(p)")(pacf)


@partial(jnp.vectorize, signature="(p)->(p)")
def to_pacf(ar: Array) -> Array:
    """Inverts `from_pacf`. If `ar` is not stationary, the result has an entry outside (-1, 1)."""
    index = jnp.arange(len(ar))

    def drop_lag(coef: Array, last: Array) -> tuple[Array, Array]:
        mirrored = coef[last - 1 - index]
        return (coef + coef[last] * mirrored) / ((1 - coef[last]) * (1 + coef[last])), coef[last]

    if len(ar) < 2:
        return ar
    return loops.scan(drop_lag, ar, index, reverse=True, unroll=4)[1]


def is_stationary(ar: Float[Array, "*batch p"]) -> Bool[Array, "*batch"]:
    return (jnp.abs(to_pacf(lax.stop_gradient(ar))) < 1).all(-1)


class StationaryRegion(constraints.Constraint):
    """A constraint that makes `fit` keep `sign * coefficients` stationary.

    Only its bijection restricts anything. As a check it accepts every value, and so prints as
    "real". A `sign` of 1 suits AR coefficients, and -1 keeps MA coefficients invertible.
    """

    event_dim = 1

    def __init__(self, sign: int) -> None:
        self.sign = sign

    def __call__(self, x: Array) -> np.ndarray:
        return np.ones(np.shape(x)[:-1], bool)

    def __repr__(self) -> str:
        return "real"


class _ToStationaryRegion(transforms.Transform):
    """Maps any real vector into a `StationaryRegion`, by way of partial autocorrelations."""

    domain = codomain = constraints.real_vector

    def __init__(self, region: StationaryRegion) -> None:
        self.region = region

    def __call__(self, x: Array) -> Array:
        # Unlike `tanh`, this squashing does not round to 1 after a long step of the optimiser.
        pacf = x / jnp.sqrt(1 + x**2) * (1 - 4 * float(np.finfo(np.float32).eps))
        return self.region.sign * from_pacf(pacf)

    def _inverse(self, y: Array) -> Array:
        pacf = to_pacf(self.region.sign * y)
        # A starting value that is not stationary is moved inside the region.
        pacf = jnp.where(jnp.abs(pacf) < 1, pacf, 0.9 * jnp.sign(pacf))
        return pacf / jnp.sqrt(1 - pacf**2)


biject_to.register(StationaryRegion, _ToStationaryRegion)


def seasonal_product(nonseasonal: Array, seasonal: Array, period: int) -> Float[Array, " degree+1"]:
    """Returns the polynomial `(1 + nonseasonal(B)) (1 + seasonal(B^period))`."""
    factor = jnp.append(1.0, nonseasonal)
    span = period * len(seasonal)
    product = jnp.zeros(())
    for k, weight in enumerate(jnp.append(1.0, seasonal)):
        product = product + weight * jnp.pad(factor, (k * period, span - k * period))
    return product


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    """Returns the product of two polynomials.

    For JAX arrays it multiplies and sums, which XLA fuses with the neighbouring operations.
    `jnp.convolve` would be a separate library call.
    """
    if isinstance(p, np.ndarray) and isinstance(q, np.ndarray):
        return np.convolve(p, q)
    if min(len(p), len(q)) == 1:
        return p * q
    return (toeplitz(padded(p, len(p) + len(q) - 1))[:, : len(q)] * q).sum(1)


def padded(values: Array | np.ndarray, size: int) -> Array:
    """Pads every axis of a vector or a square matrix with zeros at its end, up to `size`."""
    return jnp.pad(values, [(0, size - len(values))] * values.ndim)


def shifted(state: Float[Array, "S ..."]) -> Float[Array, "S ..."]:
    """Moves each entry of `state` up by one place, and sets the last entry to 0."""
    return jnp.concatenate([state[1:], jnp.zeros_like(state[:1])])


def companion(ar: Float[Array, " S"]) -> Callable[[Array], Array]:
    """Returns the transition of `y[t] = sum_k ar[k] * y[t-1-k] + ...` in Harvey's form.

    State `k` is what the past has contributed so far to `y[t+k]`. So a step is mostly a shift, and
    costs O(S) operations rather than O(S^2).
    """
    return lambda state: shifted(state) + per_row(ar, state) * state[0]


def hankel(values: Float[Array, " S"]) -> Float[Array, "S S"]:
    """Returns the matrix whose entry `[i, j]` is `values[i + j]`, or 0 past the end of `values`."""
    size = len(values)
    repeated = jnp.tile(jnp.pad(values, (0, size)), size + 1)[: size * (2 * size + 1)]
    return repeated.reshape(size, -1)[:, :size]


def toeplitz(values: Float[Array, " S"]) -> Float[Array, "S S"]:
    """Returns the matrix whose entry `[i, j]` is `values[i - j]`, or 0 above the diagonal."""
    return hankel(values[::-1])[::-1]
