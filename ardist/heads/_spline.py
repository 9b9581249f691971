"""A normal transformed by a monotone rational-quadratic spline (Durkan et al., 2019)."""

from __future__ import annotations

import math
from functools import partial
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._tails.log_space import LogTails, normal
from .._tails.quantiles import Tails
from .._util.arrays import Shape, as_count, as_floats, matmul
from .._util.explained import ExplainedDistribution
from .._util.parameters import Scalar
from .._util.special import positive
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, require_family

# Bounds the logs of the bins' relative sizes and of the derivatives, so that none rounds to 0.
_LARGEST_LOG = 3.5


def _as_share(x: Array) -> Array:
    """Undoes any rounding past 0 or 1. `clip` alone would halve the gradient at a knot."""
    return x + jax.lax.stop_gradient(jnp.clip(x, 0, 1) - x)


class _Bin(NamedTuple):
    """One piece of the spline from `u` to `z`: its corner, its size and its end derivatives."""

    u: Array
    z: Array
    width: Array
    height: Array
    first: Array
    last: Array

    @property
    def slope(self) -> Array:
        return self.height / self.width

    def at(self, share: Array) -> tuple[Array, Array]:
        """`z` and the log of its derivative, this share of the way across."""
        slope, both = self.slope, share * (1 - share)
        below = slope * (share**2 + (1 - share) ** 2) + (self.first + self.last) * both
        above = self.last * share**2 + 2 * slope * both + self.first * (1 - share) ** 2
        z = self.z + self.height * (slope * share**2 + self.first * both) / below
        return z, jnp.log(above * (slope / below) ** 2)

    def share_of(self, z: Array) -> Array:
        """Undoes `at`. The root is taken in the form in which nothing cancels."""
        up = _as_share((z - self.z) / self.height)
        b = self.first * (1 - up) - self.last * up
        root = jnp.sqrt(b**2 + 4 * self.slope**2 * up * (1 - up))
        near = jnp.where(b > 0, 2 * self.slope * up, root - b)
        return near / (near + jnp.where(b > 0, root + b, 2 * self.slope * (1 - up)))


class SplineTransformedNormal(Tails, ExplainedDistribution):
    """`loc + scale * u`, where the spline of `u` is a normal of mean 0 and sd `spread`.

    Outside `(-bound, bound)` the spline is the identity.
    """

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "spline_params": constraints.real_vector,
        "spread": constraints.nonnegative,
    }
    reparametrized_params: ClassVar = list(arg_constraints)
    pytree_aux_fields = ("bound",)
    support = constraints.real

    def __init__(
        self,
        loc: Array,
        scale: Array,
        spline_params: Float[Array, "*batch _"],
        spread: Scalar,
        bound: float,
    ) -> None:
        self.loc, self.scale, self.spline_params, self.bound = loc, scale, spline_params, bound
        self.spread = jnp.asarray(spread, loc.dtype)
        super().__init__(loc.shape, validate_args=False)

    def _bins(self) -> _Bin:
        """All the bins, along a last axis."""
        count, raw = (self.spline_params.shape[-1] + 1) // 3, self.spline_params
        sizes = jnp.exp(raw / (1 + jnp.abs(raw) / _LARGEST_LOG))
        widths, heights, derivatives = jnp.split(sizes, [count, 2 * count], -1)
        widths, heights = (2 * self.bound * a / a.sum(-1, keepdims=True) for a in (widths, heights))
        # On a CPU this product is several times as fast as `cumsum`.
        sums = partial(matmul, b=1 - jnp.tri(count, dtype=raw.dtype))
        ends = jnp.ones_like(widths[..., :1])
        first = jnp.concatenate([ends, derivatives], -1)
        last = jnp.concatenate([derivatives, ends], -1)
        corner = sums(widths) - self.bound, sums(heights) - self.bound
        return _Bin(*corner, widths, heights, first, last)

    def _bin_of(self, value: Array, side: str) -> _Bin:
        bins = self._bins()
        starts = getattr(bins, side)
        is_own = (value[..., None] >= starts[..., 1:]).sum(-1, keepdims=True) == jnp.arange(
            starts.shape[-1]
        )
        return _Bin(*(jnp.where(is_own, field, 0).sum(-1) for field in bins))

    def _to_normal(self, value: ArrayLike) -> tuple[Array, Array]:
        """`z`, and the log of its derivative in `u`."""
        u = (as_floats(value) - self.loc) / self.scale
        is_inside = jnp.abs(u) < self.bound
        inner = jnp.where(is_inside, u, 0)
        own = self._bin_of(inner, "u")
        z, log_derivative = own.at(_as_share((inner - own.u) / own.width))
        return jnp.where(is_inside, z, u), jnp.where(is_inside, log_derivative, 0)

    def from_noise(self, noise: Array) -> Array:
        """The value that a standard normal gives."""
        z = self.spread * noise
        is_inside = jnp.abs(z) < self.bound
        inner = jnp.where(is_inside, z, 0)
        own = self._bin_of(inner, "z")
        u = jnp.where(is_inside, own.u + own.width * own.share_of(inner), z)
        return self.loc + self.scale * u

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        z, log_derivative = self._to_normal(value)
        return norm.logpdf(z, scale=self.spread) + log_derivative - jnp.log(self.scale)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return self.from_noise(jax.random.normal(key, self.shape(sample_shape), self.loc.dtype))

    def log_tails(self, value: Array) -> LogTails:
        return normal(self._to_normal(value)[0] / self.spread)

    def icdf(self, q: ArrayLike) -> Array:
        return self.from_noise(ndtri(as_floats(q)))

    def _moments(self) -> tuple[Array, Array]:
        """The first two moments of `u`: by quadrature in each bin, and exactly in the tails."""
        bins, spread = _Bin(*(a[..., None] for a in self._bins())), self.spread[..., None, None]
        nodes, weights = np.polynomial.legendre.leggauss(64)
        z = bins.z + bins.height * (nodes + 1) / 2
        mass = bins.height * weights / 2 * norm.pdf(z, scale=spread)
        u, edge = bins.u + bins.width * bins.share_of(z), self.bound / self.spread
        tails = 2 * self.spread**2 * (edge * norm.pdf(edge) + ndtr(-edge))
        return (mass * u).sum((-1, -2)), (mass * u**2).sum((-1, -2)) + tails

    @property
    def mean(self) -> Array:
        return self.loc + self.scale * self._moments()[0]

    @property
    def variance(self) -> Array:
        mean, square = self._moments()
        return self.scale**2 * (square - mean**2)


class Spline(AbstractHead):
    """A standard normal through a monotone rational-quadratic spline, then shifted and scaled.

    Outputs: loc, log scale, `bins` widths, as many heights, and the `bins - 1` inner derivatives.
    With zeros after the first two it is `Gaussian`. A tempered spline has no closed form, so its
    normal is tempered, and greedy is the median.

    Args:
        bins: The number of pieces.
        bound: The spline acts within so many scales of the loc. The tails are a normal's.
    """

    bins: int = eqx.field(static=True)
    bound: float = eqx.field(static=True)

    traits = Traits(tempers=True, is_loc_scale=True)

    def __init__(self, bins: int, bound: float = 4.0) -> None:
        self.bins, self.bound = as_count("bins", bins), float(bound)
        if not 0 < self.bound < math.inf:
            raise ValueError(f"`bound` must be positive and finite, but got {bound}.")

    @property
    def num_params(self) -> int:
        return 3 * self.bins + 1

    def distribution(self, outputs: Array) -> Distribution:
        loc, scale = outputs[..., 0], positive(outputs[..., 1])
        return SplineTransformedNormal(loc, scale, outputs[..., 2:], 1.0, self.bound)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, SplineTransformedNormal)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.icdf(0.5), distribution)
        spread = distribution.spread * jnp.sqrt(settings.temperature)
        loc, scale, spline_params = distribution.loc, distribution.scale, distribution.spline_params
        return SplineTransformedNormal(loc, scale, spline_params, spread, self.bound)

    def noise(self, distribution: Distribution) -> Noise:
        return jax.random.normal, SplineTransformedNormal.from_noise
