"""Both tails of a scalar distribution: `1 - cdf` would lose the upper one to rounding."""

from collections.abc import Callable
from functools import singledispatch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution

from .._util.arrays import as_floats
from .._util.supports import has_mass


class Tails:
    """A distribution that computes its cdf and its survival function together."""

    log_prob: Callable[[ArrayLike], Array]

    def tails(self, value: Array) -> tuple[Array, Array]:
        """The probability of `value` or less, and that of more."""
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


def quantile(distribution: Distribution, q: Array, rest: Array | None = None) -> Array:
    """The inverse of a continuous cdf, by bisection on a float's bits: exact on any scale.

    `rest` is `1 - q`, for a caller that knows it more accurately.
    """
    q = q + jnp.zeros_like(tails(distribution, q)[0])
    level = q, 1 - q if rest is None else rest
    width = jnp.finfo(q.dtype).bits
    unsigned = np.dtype(f"uint{width}").type
    sign, fixed = unsigned(1 << (width - 1)), lax.stop_gradient((distribution, level))

    def as_float(ranks: Array) -> Array:  # from integers that sort as the floats do
        return lax.bitcast_convert_type(jnp.where(ranks >= sign, ranks ^ sign, ~ranks), q.dtype)

    def try_bit(i: Array, lowest: Array) -> Array:
        raised = lowest | (sign >> i.astype(unsigned))
        return jnp.where(_shortfall(*fixed, as_float(raised)) > 0, raised, lowest)

    value = as_float(lax.fori_loop(0, width, try_bit, jnp.zeros(q.shape, unsigned)) + unsigned(1))
    value = jnp.where(
        level[1] == 0, jnp.inf, jnp.where(jnp.isnan(value) | (q == 0), -jnp.inf, value)
    )
    is_valid = (q >= 0) & (q <= 1) & ~jnp.isnan(_shortfall(*fixed, jnp.zeros_like(value)))
    return jnp.where(is_valid, _at_fixed_quantile(distribution, level, value), jnp.nan)


def _shortfall(distribution: Distribution, level: tuple[Array, Array], value: Array) -> Array:
    (below, above), (q, rest) = tails(distribution, value), level
    return jnp.where(q > 0.5, above - rest, q - below)


def _at_fixed_quantile(
    distribution: Distribution, level: tuple[Array, Array], value: Array
) -> Array:
    """`value`, with the derivative of that quantile by the implicit function theorem."""
    density = lax.stop_gradient(jnp.exp(distribution.log_prob(value)))
    is_regular = jnp.isfinite(value) & (density > 0)
    missed = _shortfall(distribution, level, jnp.where(is_regular, value, 0))
    zero = jnp.where(is_regular, missed - lax.stop_gradient(missed), 0)
    return value + zero / jnp.where(is_regular, density, 1)


@jax.custom_jvp
def reparameterised(distribution: Distribution, draws: Array) -> Array:
    """Continuous scalar draws, differentiable in the parameters (Figurnov et al., 2018)."""
    return draws


@reparameterised.defjvp
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    distribution, draws = lax.stop_gradient(primals)
    level = tails(distribution, draws)
    return jax.jvp(lambda d: _at_fixed_quantile(d, level, draws), primals[:1], tangents[:1])


def residual(distribution: Distribution, value: Array, uniform: Float[Array, ""]) -> Array:
    """The standard normal with the cdf of `value`. `uniform` randomises it for an integer."""
    if isinstance(distribution, dist.Normal):  # The closed form is accurate however far out.
        return (value - distribution.loc) / distribution.scale
    below, above = tails(distribution, value)
    if (is_discrete := has_mass(distribution.support, value)) is not False:
        mass = jnp.where(is_discrete, jnp.exp(distribution.log_prob(value)), 0)
        less = jnp.where(distribution.support(value - 1), tails(distribution, value - 1)[0], 0)
        below = jnp.where(is_discrete, less, below) + uniform * mass
        above = above + (1 - uniform) * mass
    return jnp.where(below < above, 1, -1) * ndtri(jnp.minimum(below, above))


def _nodes_and_weights() -> tuple[np.ndarray, np.ndarray]:
    """For integrals over the positive reals (Takahasi and Mori, 1974)."""
    t = np.arange(-4.5, 2.3, 1 / 14)
    nodes = np.exp(np.pi / 2 * np.sinh(t))
    return nodes, nodes * np.pi / 2 * np.cosh(t) / 14


def integral(fn: Callable[[Array], Array], decay_length: Array) -> Array:
    """The integral of `fn` over the positive reals. It falls by about e in `decay_length`.

    `fn` is given a first axis of points. JAX's incomplete gamma and beta functions would be
    shorter, but in float32 they lose all their digits when a parameter is large.
    """
    decay_length = lax.stop_gradient(decay_length)
    nodes, weights = (
        jnp.asarray(a, decay_length.dtype).reshape(-1, *[1] * decay_length.ndim)
        for a in _nodes_and_weights()
    )
    return decay_length * (weights * fn(decay_length * nodes)).sum(0)
