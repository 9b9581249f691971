"""The `Spline` head: a normal through a monotone rational-quadratic spline (Durkan et al., 2019).

Throughout, `u = (x - loc) / scale` is the standardised value, and `z = spline(u)` is normal.
"""

from __future__ import annotations

import math
from functools import partial
from typing import ClassVar, Literal, NamedTuple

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
from .._util.special import floored_exp
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, require_family

# The logs of the bins' relative sizes and of the derivatives are squashed to within this bound, so
# that no size or derivative rounds to 0.
_LARGEST_LOG = 3.5


def _clip_fraction(x: Array) -> Array:
    """Undoes any rounding past 0 or 1. A plain `clip` would halve the gradient at a knot."""
    return x + jax.lax.stop_gradient(jnp.clip(x, 0, 1) - x)


class _Bin(NamedTuple):
    """One piece of the spline that maps `u` to `z`.

    Attributes:
        u: The value of `u` at the bin's left knot.
        z: The value of `z` at the bin's left knot.
        width: The bin's size in `u`.
        height: The bin's size in `z`.
        left_derivative: `dz / du` at the left knot.
        right_derivative: `dz / du` at the right knot.
    """

    u: Array
    z: Array
    width: Array
    height: Array
    left_derivative: Array
    right_derivative: Array

    @property
    def slope(self) -> Array:
        return self.height / self.width

    def evaluate(self, t: Array) -> tuple[Array, Array]:
        """Returns `z` and `log(dz / du)` at the fraction `t` of the way across the bin."""
        left, right = self.left_derivative, self.right_derivative
        slope = self.slope
        cross_term = t * (1 - t)
        denominator = slope * (t**2 + (1 - t) ** 2) + (left + right) * cross_term
        derivative_numerator = right * t**2 + 2 * slope * cross_term + left * (1 - t) ** 2
        z = self.z + self.height * (slope * t**2 + left * cross_term) / denominator
        return z, jnp.log(derivative_numerator * (slope / denominator) ** 2)

    def invert(self, z: Array) -> Array:
        """Returns the fraction `t` at which `evaluate` gives `z`.

        The odds `t / (1 - t)` solve a quadratic. Of the two forms of its root, the sign of `b`
        picks the one in which nothing cancels.
        """
        rise = _clip_fraction((z - self.z) / self.height)
        b = self.left_derivative * (1 - rise) - self.right_derivative * rise
        root = jnp.sqrt(b**2 + 4 * self.slope**2 * rise * (1 - rise))
        odds_numerator = jnp.where(b > 0, 2 * self.slope * rise, root - b)
        odds_denominator = jnp.where(b > 0, root + b, 2 * self.slope * (1 - rise))
        return odds_numerator / (odds_numerator + odds_denominator)


class SplineTransformedNormal(Tails, ExplainedDistribution):
    """The distribution of `loc + scale * u`, where `spline(u) ~ Normal(0, spread)`.

    Outside `(-bound, bound)` the spline is the identity. `spread` is 1 until tempering changes it.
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
        self.loc = loc
        self.scale = scale
        self.spline_params = spline_params
        self.bound = bound
        self.spread = jnp.asarray(spread, loc.dtype)
        super().__init__(loc.shape, validate_args=False)

    def _bins(self) -> _Bin:
        """Returns all the bins, along a last axis."""
        params = self.spline_params
        num_bins = (params.shape[-1] + 1) // 3
        positive_params = jnp.exp(params / (1 + jnp.abs(params) / _LARGEST_LOG))
        widths, heights, derivatives = jnp.split(positive_params, [num_bins, 2 * num_bins], -1)
        widths = 2 * self.bound * widths / widths.sum(-1, keepdims=True)
        heights = 2 * self.bound * heights / heights.sum(-1, keepdims=True)
        # On a CPU this matrix product is several times as fast as `cumsum`.
        sum_of_earlier_bins = partial(matmul, b=1 - jnp.tri(num_bins, dtype=params.dtype))
        # The derivative is 1 at the two outer knots, where the spline meets the identity.
        outer_derivative = jnp.ones_like(widths[..., :1])
        left_derivatives = jnp.concatenate([outer_derivative, derivatives], -1)
        right_derivatives = jnp.concatenate([derivatives, outer_derivative], -1)
        left_u = sum_of_earlier_bins(widths) - self.bound
        left_z = sum_of_earlier_bins(heights) - self.bound
        return _Bin(left_u, left_z, widths, heights, left_derivatives, right_derivatives)

    def _bin_of(self, value: Array, coordinate: Literal["u", "z"]) -> _Bin:
        """Returns the bin that holds `value`, which is a value of `u` or of `z`."""
        bins = self._bins()
        left_knots = bins.u if coordinate == "u" else bins.z
        index = (value[..., None] >= left_knots[..., 1:]).sum(-1, keepdims=True)
        is_selected = index == jnp.arange(left_knots.shape[-1])
        return _Bin(*(jnp.where(is_selected, field, 0).sum(-1) for field in bins))

    def _to_normal(self, value: ArrayLike) -> tuple[Array, Array]:
        """Returns `z` and `log(dz / du)` at `value`."""
        u = (as_floats(value) - self.loc) / self.scale
        is_inside = jnp.abs(u) < self.bound
        safe_u = jnp.where(is_inside, u, 0)
        piece = self._bin_of(safe_u, "u")
        z, log_derivative = piece.evaluate(_clip_fraction((safe_u - piece.u) / piece.width))
        return jnp.where(is_inside, z, u), jnp.where(is_inside, log_derivative, 0)

    def from_noise(self, noise: Array) -> Array:
        """Transforms standard normal `noise` into a draw from this distribution."""
        z = self.spread * noise
        is_inside = jnp.abs(z) < self.bound
        safe_z = jnp.where(is_inside, z, 0)
        piece = self._bin_of(safe_z, "z")
        u = jnp.where(is_inside, piece.u + piece.width * piece.invert(safe_z), z)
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
        """Returns `E[u]` and `E[u**2]`, by quadrature in each bin and exactly in the tails."""
        bins = _Bin(*(field[..., None] for field in self._bins()))
        spread = self.spread[..., None, None]
        nodes, weights = np.polynomial.legendre.leggauss(64)
        z = bins.z + bins.height * (nodes + 1) / 2
        mass = bins.height * weights / 2 * norm.pdf(z, scale=spread)
        u = bins.u + bins.width * bins.invert(z)
        # The two tails cancel in the mean, and add this much to the mean square.
        edge = self.bound / self.spread
        tail_square = 2 * self.spread**2 * (edge * norm.pdf(edge) + ndtr(-edge))
        return (mass * u).sum((-1, -2)), (mass * u**2).sum((-1, -2)) + tail_square

    @property
    def mean(self) -> Array:
        return self.loc + self.scale * self._moments()[0]

    @property
    def variance(self) -> Array:
        mean, mean_square = self._moments()
        return self.scale**2 * (mean_square - mean**2)


class Spline(AbstractHead):
    """A normal distribution bent by a spline, for real values that are skewed or of any shape.

    The spline is monotone and rational-quadratic (Durkan et al., 2019):

        spline((x - loc) / exp(log_scale)) ~ Normal(0, 1)

    The network gives `3 * bins + 1` unconstrained outputs for each step: the loc, the log scale,
    `bins` for the widths of the pieces, `bins` for their heights, and `bins - 1` for the
    derivatives at the inner knots. If all but the first two are zero, this head equals `Gaussian`.

    A tempered spline has no closed form, so the temperature is applied to the underlying normal
    distribution. Temperature 0 gives the median.

    Args:
        bins: The number of pieces in the spline.
        bound: The spline acts within this many scales of the loc. Further out it is the identity,
            so the tails are those of a normal distribution.

    Examples:
        With a loc of 3 and zeros for the rest, the quantiles are those of `Normal(3, 1)`:

        >>> from ardist import heads
        >>> head = heads.Spline(bins=4)
        >>> head.num_params
        13
        >>> step = head(jnp.zeros(13).at[0].set(3.0))
        >>> print(f"{step.icdf(0.5):.2f} {step.icdf(0.975):.2f}")
        3.00 4.96
    """

    bins: int = eqx.field(static=True)
    bound: float = eqx.field(static=True)

    traits = Traits(tempers=True, is_loc_scale=True)

    def __init__(self, bins: int, bound: float = 4.0) -> None:
        self.bins = as_count("bins", bins)
        self.bound = float(bound)
        if not 0 < self.bound < math.inf:
            raise ValueError(f"`bound` must be positive and finite, but got {bound}.")

    @property
    def num_params(self) -> int:
        return 3 * self.bins + 1

    def distribution(self, outputs: Array) -> Distribution:
        loc, scale = outputs[..., 0], floored_exp(outputs[..., 1])
        return SplineTransformedNormal(loc, scale, outputs[..., 2:], 1.0, self.bound)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, SplineTransformedNormal)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.icdf(0.5), distribution)
        spread = distribution.spread * jnp.sqrt(settings.temperature)
        return SplineTransformedNormal(
            distribution.loc, distribution.scale, distribution.spline_params, spread, self.bound
        )

    def noise(self, distribution: Distribution) -> Noise:
        return jax.random.normal, SplineTransformedNormal.from_noise
