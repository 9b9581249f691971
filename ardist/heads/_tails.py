"""Both tails of a scalar distribution: `1 - cdf` would lose the upper one to rounding."""

from collections.abc import Callable
from functools import singledispatch

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution

from .._base.arrays import as_floats
from .._base.supports import holds_integers


class Tails:
    """A distribution that works both its tails out together."""

    log_prob: Callable[[ArrayLike], Array]

    def tails(self, value: Array) -> tuple[Array, Array]:
        """The chance of `value` or less, and that of more."""
        raise NotImplementedError

    def cdf(self, value: ArrayLike) -> Array:
        return self.tails(as_floats(value))[0]


class ContinuousTails(Tails):
    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, as_floats(q))


@singledispatch
def tails(distribution: Distribution, value: Array) -> tuple[Array, Array]:
    below = distribution.cdf(value)
    return below, 1 - below


tails.register(Tails, lambda distribution, value: distribution.tails(as_floats(value)))
for _family in (dist.Normal, dist.Laplace, dist.Cauchy, dist.Logistic):
    tails.register(_family, lambda d, value: (d.cdf(value), d.cdf(2 * d.loc - value)))


def quantile(distribution: Distribution, q: Array) -> Array:
    """The inverse of a continuous cdf, found bit by bit: that is exact on any scale."""
    q = q + jnp.zeros_like(tails(distribution, q)[0])
    width = jnp.finfo(q.dtype).bits
    unsigned = np.dtype(f"uint{width}").type
    sign, fixed = unsigned(1 << (width - 1)), lax.stop_gradient((distribution, q))

    def as_float(ranks: Array) -> Array:  # from integers that sort as the floats do
        return lax.bitcast_convert_type(jnp.where(ranks >= sign, ranks ^ sign, ~ranks), q.dtype)

    def shortfall(distribution: Distribution, q: Array, value: Array) -> Array:
        below, above = tails(distribution, value)
        return jnp.where(q > 0.5, above - (1 - q), q - below)

    def try_bit(i: Array, lowest: Array) -> Array:
        raised = lowest | (sign >> i.astype(unsigned))
        return jnp.where(shortfall(*fixed, as_float(raised)) > 0, raised, lowest)

    value = as_float(lax.fori_loop(0, width, try_bit, jnp.zeros(q.shape, unsigned)) + unsigned(1))
    value = jnp.where(q == 1, jnp.inf, jnp.where(jnp.isnan(value) | (q == 0), -jnp.inf, value))
    # This adds 0, with the derivative that the implicit function theorem gives.
    density = lax.stop_gradient(jnp.exp(distribution.log_prob(value)))
    is_regular = jnp.isfinite(value) & (density > 0)
    missed = shortfall(distribution, q, jnp.where(is_regular, value, 0))
    value += jnp.where(is_regular, missed - lax.stop_gradient(missed), 0) / jnp.where(
        is_regular, density, 1
    )
    return jnp.where((q >= 0) & (q <= 1) & ~jnp.isnan(missed), value, jnp.nan)


def residual(distribution: Distribution, value: Array, uniform: Float[Array, ""]) -> Array:
    """The standard normal with the cdf of `value`. `uniform` spreads an integer over its step."""
    if isinstance(distribution, dist.Normal):  # which then has no limit
        return (value - distribution.loc) / distribution.scale
    below, above = tails(distribution, value)
    if (is_discrete := holds_integers(distribution.support)) is not False:
        mass = jnp.where(is_discrete, jnp.exp(distribution.log_prob(value)), 0)
        less = jnp.where(distribution.support(value - 1), tails(distribution, value - 1)[0], 0)
        below, above = (
            jnp.where(is_discrete, less, below) + uniform * mass,
            above + (1 - uniform) * mass,
        )
    return jnp.where(below < above, 1, -1) * ndtri(jnp.minimum(below, above))


# Nodes and weights for integrals over the positive reals (Takahasi and Mori, 1974).
_T = np.arange(-4.5, 2.3, 1 / 14)
_NODES = np.exp(np.pi / 2 * np.sinh(_T))
_WEIGHTS = _NODES * np.pi / 2 * np.cosh(_T) / 14


def integral(fn: Callable[[Array], Array], reach: Array) -> Array:
    """Of `fn` from 0 on, for a function that falls by about a factor of e within `reach`.

    `fn` is given a first axis of points. JAX's incomplete gamma and beta functions would be
    shorter, but in float32 they lose all their digits when a parameter is large.
    """
    reach = lax.stop_gradient(reach)
    nodes, weights = (
        jnp.asarray(a, reach.dtype).reshape(-1, *[1] * reach.ndim) for a in (_NODES, _WEIGHTS)
    )
    return reach * (weights * fn(reach * nodes)).sum(0)
