"""Lag polynomials: the stationary region, and the state-space form of a recursion."""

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

Polynomial = Array | np.ndarray  # its coefficients, from the power 0 up


def from_pacf(pacf: Data) -> Float[Array, "*batch p"]:
    """The stationary `ar` with these partial autocorrelations. Its negative is an invertible `ma`.

    Args:
        pacf: `(..., p)`, each strictly between -1 and 1. A prior on those covers the whole region.
    """
    pacf = as_coefficients("pacf", pacf)
    if is_concrete(pacf) and not (np.abs(np.asarray(pacf)) < 1).all():
        raise ValueError(f"`pacf` must be strictly between -1 and 1, but got {pacf}.")
    if pacf.shape[-1] < 2:
        return pacf
    return jnp.vectorize(lambda own: levinson(own)[-1], signature="(p)->(p)")(pacf)


@partial(jnp.vectorize, signature="(p)->(p)")
def to_pacf(ar: Array) -> Array:
    """The inverse of `from_pacf`. Outside the stationary region, some entry is not in (-1, 1)."""
    index = jnp.arange(len(ar))

    def drop_lag(coef: Array, last: Array) -> tuple[Array, Array]:
        mirrored = coef[last - 1 - index]
        return (coef + coef[last] * mirrored) / ((1 - coef[last]) * (1 + coef[last])), coef[last]

    return ar if len(ar) < 2 else loops.scan(drop_lag, ar, index, reverse=True, unroll=4)[1]


def is_stationary(ar: Float[Array, "*batch p"]) -> Bool[Array, "*batch"]:
    return (jnp.abs(to_pacf(lax.stop_gradient(ar))) < 1).all(-1)


class StationaryRegion(constraints.Constraint):
    """Makes `fit` keep `sign * coefficients` stationary. As a check, it accepts every value."""

    event_dim = 1

    def __init__(self, sign: int) -> None:
        self.sign = sign

    def __call__(self, x: Array) -> np.ndarray:
        return np.ones(np.shape(x)[:-1], bool)

    def __repr__(self) -> str:
        return "real"


class _ToStationaryRegion(transforms.Transform):
    domain = codomain = constraints.real_vector

    def __init__(self, region: StationaryRegion) -> None:
        self.region = region

    def __call__(self, x: Array) -> Array:
        # Unlike `tanh`, this does not round to 1 on a long step of the optimiser.
        pacf = x / jnp.sqrt(1 + x**2) * (1 - 4 * float(np.finfo(np.float32).eps))
        return self.region.sign * from_pacf(pacf)

    def _inverse(self, y: Array) -> Array:
        pacf = to_pacf(self.region.sign * y)
        # A start that is not stationary moves inside the region.
        pacf = jnp.where(jnp.abs(pacf) < 1, pacf, 0.9 * jnp.sign(pacf))
        return pacf / jnp.sqrt(1 - pacf**2)


biject_to.register(StationaryRegion, _ToStationaryRegion)


def product(short: Array, seasonal: Array, period: int) -> Float[Array, " degree+1"]:
    """The coefficients of `(1 + short(B)) (1 + seasonal(B^period))`, from the power 0 up."""
    short, span = jnp.append(1.0, short), period * len(seasonal)
    weights = enumerate(jnp.append(1.0, seasonal))
    return sum(
        (w * jnp.pad(short, (k * period, span - k * period)) for k, w in weights), jnp.zeros(())
    )


def times(p: Polynomial, q: Polynomial) -> Polynomial:
    """Multiplying and summing fuses with its neighbours, where `jnp.convolve` is a library call."""
    if isinstance(p, np.ndarray) and isinstance(q, np.ndarray):
        return np.convolve(p, q)
    if min(len(p), len(q)) == 1:
        return p * q
    return (toeplitz(padded(p, len(p) + len(q) - 1))[:, : len(q)] * q).sum(1)


def padded(values: Array | np.ndarray, size: int) -> Array:
    return jnp.pad(values, [(0, size - len(values))] * values.ndim)


def shifted(state: Float[Array, "S ..."]) -> Float[Array, "S ..."]:
    """Each entry moves up by one, and the last becomes 0."""
    return jnp.concatenate([state[1:], jnp.zeros_like(state[:1])])


def companion(ar: Float[Array, " S"]) -> Callable[[Array], Array]:
    """The transition of `y[t] = sum_k ar[k] * y[t-1-k] + ...`, in Harvey's form.

    State `k` is what the past has so far added to `y[t+k]`. So a step is a shift, and costs S and
    not S squared.
    """
    return lambda state: shifted(state) + per_row(ar, state) * state[0]


def hankel(values: Float[Array, " S"]) -> Float[Array, "S S"]:
    """Entry `[i, j]` is `values[i + j]`, or 0 past the end."""
    size = len(values)
    repeated = jnp.tile(jnp.pad(values, (0, size)), size + 1)[: size * (2 * size + 1)]
    return repeated.reshape(size, -1)[:, :size]


def toeplitz(values: Float[Array, " S"]) -> Float[Array, "S S"]:
    """Entry `[i, j]` is `values[i - j]`, or 0 above the diagonal."""
    return hankel(values[::-1])[::-1]
