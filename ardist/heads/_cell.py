"""The distribution of a table's cell: a categorical, or a transformed Gaussian mixture."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid, softmax
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import constraints

from .._tails.log_space import (
    LogTails,
    certain,
    either,
    mixed,
    normal,
    normal_between,
    of_classes,
    with_extra_zeros,
)
from .._tails.quantiles import Tails, level_of, quantile
from .._util import loops
from .._util.arrays import Shape, as_floats
from .._util.column_supports import support_of_column
from .._util.columns import CLASS, INTEGER, NONNEGATIVE, Scale
from .._util.explained import ExplainedDistribution
from ._finite import Classes, inside, pick

# A loc stays within so many sds of the bounds, so that enough of its mass is between them.
_FARTHEST_OUTSIDE = 4.0


def _log_normal_mass(middle: Array, half: Array, is_first: Array, is_last: Array) -> Array:
    """Log standard normal mass of the bin `middle ± half`. The end bins include the tails."""
    threshold = 0.1 if jnp.finfo(middle.dtype).bits < 64 else 0.003
    is_narrow = (half * (1 + jnp.abs(middle)) < threshold) & ~is_first & ~is_last
    narrow_half = jnp.where(is_narrow, half, threshold)
    # In a narrow bin the difference of two CDFs loses precision, so use a Taylor series.
    curvature = jnp.where(is_narrow, narrow_half**2 * (middle**2 - 1) / 6, 0)
    narrow = norm.logpdf(middle) + jnp.log(2 * narrow_half) + jnp.log1p(curvature)
    left = jnp.where(is_first, middle, jnp.where(is_last, -middle, -jnp.abs(middle)))
    left, half = jnp.where(is_narrow, 0, left), jnp.where(is_narrow, 1, half)
    upper, lower = log_ndtr(left + half), log_ndtr(left - half)
    log_ratio = jnp.minimum(lower - upper, -threshold / 100)
    wide = upper + jnp.where(is_first | is_last, 0, jnp.log(-jnp.expm1(log_ratio)))
    return jnp.where(is_narrow, narrow, wide)


class Mixture(NamedTuple):
    """Normal components of a column's standard value. Each is truncated to the column's bounds."""

    log_weights: Float[Array, "*batch components"]
    locs: Float[Array, "*batch components"]
    sds: Float[Array, "*batch components"]


class Cell(Tails, ExplainedDistribution):
    """The distribution of one cell.

    Args:
        column: The fields of its `Scale`.
        logits: Those of its classes.
        mixture: That of its number.
        gate: The logit of an exact zero.
        kinds: Those of all the table's columns. No other is computed.
        is_truncated: Whether any real column has a bound.
    """

    pytree_data_fields = ("column", "logits", "log_weights", "locs", "sds", "gate")
    pytree_aux_fields = ("kinds", "is_truncated")

    def __init__(
        self,
        column: Array,
        logits: Array,
        mixture: Mixture,
        gate: Array,
        kinds: frozenset[int],
        is_truncated: bool,
    ) -> None:
        self.column, self.logits, self.gate = column, logits, gate
        self.log_weights, self.locs, self.sds = mixture
        self.kinds, self.is_truncated = kinds, is_truncated
        if is_truncated:
            (low, high), reach = self._scale.standard_bounds, _FARTHEST_OUTSIDE * self.sds
            self.locs = jnp.clip(self.locs, low - reach, high + reach)
        super().__init__(validate_args=False)

    @property
    def _scale(self) -> Scale:
        return Scale.of(self.column)

    @property
    def _for_components(self) -> Scale:
        return Scale.of(self.column[..., None, :])

    @property
    def _limits(self) -> tuple[Array, Array]:
        """The bounds, in each component's sds from its loc."""

        def distance(bound: Array) -> Array:
            finite = (jnp.where(jnp.isinf(bound), 0, bound) - self.locs) / self.sds
            return jnp.where(jnp.isinf(bound), bound, finite)

        low, high = self._for_components.standard_bounds
        return distance(low), distance(high)

    @property
    def _masses_inside(self) -> Array:
        """Each component's, before it is truncated. The side with the smaller tails is exact."""
        low, high = self._limits
        is_above = low > -high
        return ndtr(jnp.where(is_above, -low, high)) - ndtr(jnp.where(is_above, -high, low))

    def _values_at(self, noise: Array) -> Array:
        """Each component's quantile at the level that `noise` has under a standard normal."""
        if self.is_truncated:
            (low, high), mass = self._limits, self._masses_inside
            below, above = ndtr(low) + mass * ndtr(noise), ndtr(-high) + mass * ndtr(-noise)
            noise = jnp.where(below < above, 1, -1) * ndtri(jnp.minimum(below, above))
        return self._for_components.value(self.locs + self.sds * noise)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return support_of_column(self._scale, self.kinds)

    @property
    def probs(self) -> Array:
        """The class probabilities, in the order of the table's `classes`, padded with zeros."""
        return softmax(self.logits)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value, col, scale = as_floats(value), self._scale, self._for_components
        x = jnp.where(jnp.isfinite(value), value, 0)[..., None]
        z = scale.standard(x)
        terms = norm.logpdf(z, self.locs, self.sds) + scale.log_derivative(z)
        if self.is_truncated:
            terms -= jnp.log(self._masses_inside)
        if INTEGER in self.kinds:
            counts = scale._replace(kind=INTEGER)
            x = jnp.where(scale.kind == INTEGER, x, scale.centre)
            middle = (counts.standard(x - 0.5) + counts.standard(x + 0.5)) / 2
            is_integer = scale.kind == INTEGER
            half = jnp.where(is_integer, counts.step(x), 1) / (2 * self.sds)
            middle = (jnp.where(is_integer, middle, 0) - self.locs) / self.sds
            masses = _log_normal_mass(middle, half, x == scale.low, x == scale.high)
            masses = jnp.where((x < scale.low) | (x > scale.high), -jnp.inf, masses)
            terms = jnp.where(is_integer, masses, terms)
        log_p = logsumexp(self.log_weights + terms, -1)
        if NONNEGATIVE in self.kinds:
            is_zero = (col.kind == NONNEGATIVE) & (value == 0)
            log_p = jnp.where(is_zero, log_sigmoid(self.gate), log_sigmoid(-self.gate) + log_p)
        if CLASS in self.kinds:
            log_p = jnp.where(col.kind == CLASS, pick(log_softmax(self.logits), value), log_p)
        return inside(self.support, value, log_p)

    def log_tails(self, value: Array) -> LogTails:
        col = self._scale
        is_integer = col.kind == INTEGER
        x = jnp.where(is_integer, jnp.floor(value) + 0.5, value)
        z = (col.standard(x)[..., None] - self.locs) / self.sds
        is_before = jnp.where(is_integer, value < col.low, col.is_log & (value <= 0))
        is_after = (is_integer & (value >= col.high)) | (value == jnp.inf)
        tails = mixed(self.log_weights, self._tails_of_components(z))
        tails = either(is_before | is_after, certain(is_after), tails)
        tails = with_extra_zeros(log_sigmoid(self.gate), log_sigmoid(-self.gate), value, tails)
        return either(col.kind == CLASS, of_classes(log_softmax(self.logits), value), tails)

    def _tails_of_components(self, z: Array) -> LogTails:
        if not self.is_truncated:
            return normal(z)
        low, high = self._limits
        z, log_mass = jnp.clip(z, low, high), normal_between(low, high)
        return LogTails(normal_between(low, z) - log_mass, normal_between(z, high) - log_mass)

    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, level_of(q))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        keys, col = jax.random.split(key, 4), self._scale
        choice = Classes(self.log_weights).sample(keys[0], sample_shape)
        noise = jax.random.normal(keys[1], choice.shape, self.locs.dtype)
        x = pick(self._values_at(noise[..., None]), choice)
        x = jnp.where(jax.random.logistic(keys[2], choice.shape) < self.gate, 0, x)
        if CLASS in self.kinds:
            x = jnp.where(col.kind == CLASS, Classes(self.logits).sample(keys[3], sample_shape), x)
        return jnp.where(choice < 0, jnp.nan, x)

    @property
    def greedy_value(self) -> Array:
        """The likeliest class, or the loc of the heaviest component, or a zero that is likelier."""
        number = self._scale.value(pick(self.locs, self.log_weights.argmax(-1)))
        number = jnp.where(self.gate > 0, 0, number)
        return jnp.where(self._scale.kind == CLASS, self.logits.argmax(-1), number)

    def _moment(self, centre: Array, power: int) -> Array:
        """`E[(x - centre) ** power]` by the trapezoid rule. A class counts as its integer code."""
        noise = np.linspace(-8, 8, 1025)

        def add(total: Array, node: Array) -> tuple[Array, None]:
            x = self._values_at(node[0])
            return total + node[1] * (x - centre[..., None]) ** power, None

        nodes = jnp.stack([noise, softmax(-(noise**2) / 2)], 1).astype(self.locs.dtype)
        moments = loops.scan(add, jnp.zeros_like(self.locs), nodes)[0]
        numeric, gate = (jnp.exp(self.log_weights) * moments).sum(-1), sigmoid(self.gate)
        codes = (self.probs * (jnp.arange(self.logits.shape[-1]) - centre[..., None]) ** power).sum(
            -1
        )
        numeric = (1 - gate) * numeric + gate * (-centre) ** power
        return jnp.where(self._scale.kind == CLASS, codes, numeric)

    @property
    def mean(self) -> Array:
        return self._scale.centre + self._moment(self._scale.centre, 1)

    @property
    def variance(self) -> Array:
        return self._moment(self.mean, 2)
