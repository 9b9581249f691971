"""The distribution of one cell of a table: a categorical, or a transformed Gaussian mixture.

The column's `Scale` maps a number `x` to its standard value `z`, which is a mixture of normals.
The column is traced, so a cell computes the result for every kind of column in the table, and then
selects the one for its column's kind.
"""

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
    degenerate_tails,
    either,
    mixture_tails,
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
from ._finite import Classes, log_prob_on_support, pick

# A loc is kept within this many sds of the bounds, so that its component has mass between them.
_FARTHEST_OUTSIDE = 4.0


def _log_normal_mass(middle: Array, half_width: Array, is_first: Array, is_last: Array) -> Array:
    """Returns the log of the standard normal mass in the bin `middle ± half_width`.

    The first bin includes the lower tail, and the last bin the upper tail.
    """
    threshold = 0.1 if jnp.finfo(middle.dtype).bits < 64 else 0.003
    is_narrow = (half_width * (1 + jnp.abs(middle)) < threshold) & ~is_first & ~is_last

    # In a narrow bin the difference of two CDFs loses precision, so use a Taylor series.
    narrow_half_width = jnp.where(is_narrow, half_width, threshold)
    curvature = jnp.where(is_narrow, narrow_half_width**2 * (middle**2 - 1) / 6, 0)
    narrow_log_mass = norm.logpdf(middle) + jnp.log(2 * narrow_half_width) + jnp.log1p(curvature)

    # Mirror a wide bin into the lower tail, where the CDF is accurate. An end bin is mirrored so
    # that its open side is the lower one.
    wide_middle = jnp.where(is_first, middle, jnp.where(is_last, -middle, -jnp.abs(middle)))
    wide_middle = jnp.where(is_narrow, 0, wide_middle)
    wide_half_width = jnp.where(is_narrow, 1, half_width)
    log_cdf_upper = log_ndtr(wide_middle + wide_half_width)
    log_cdf_lower = log_ndtr(wide_middle - wide_half_width)
    log_ratio = jnp.minimum(log_cdf_lower - log_cdf_upper, -threshold / 100)
    log_fraction_in_bin = jnp.where(is_first | is_last, 0, jnp.log(-jnp.expm1(log_ratio)))
    wide_log_mass = log_cdf_upper + log_fraction_in_bin
    return jnp.where(is_narrow, narrow_log_mass, wide_log_mass)


class Mixture(NamedTuple):
    """The normal components of a standard value. Each is truncated to the column's bounds."""

    log_weights: Float[Array, "*batch components"]
    locs: Float[Array, "*batch components"]
    sds: Float[Array, "*batch components"]


class Cell(Tails, ExplainedDistribution):
    """The distribution of one cell of a table.

    Args:
        column: The fields of the column's `Scale`, as an array.
        logits: The logits of the classes, for a column of classes.
        mixture: The distribution of the standard value, for a column of numbers.
        gate: The logit of an exact zero. It is -inf unless the column's kind is `NONNEGATIVE`.
        kinds: The kinds of all the table's columns. The code for any other kind is skipped.
        is_truncated: Whether any of the table's continuous columns has a bound.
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
        self.column = column
        self.logits = logits
        self.log_weights, self.locs, self.sds = mixture
        self.gate = gate
        self.kinds = kinds
        self.is_truncated = is_truncated
        if is_truncated:
            low, high = self._scale.standard_bounds
            margin = _FARTHEST_OUTSIDE * self.sds
            self.locs = jnp.clip(self.locs, low - margin, high + margin)
        super().__init__(validate_args=False)

    @property
    def _scale(self) -> Scale:
        return Scale.of(self.column)

    @property
    def _component_scale(self) -> Scale:
        """The column's scale, with a last axis that broadcasts against the mixture's components."""
        return Scale.of(self.column[..., None, :])

    @property
    def _bound_z_scores(self) -> tuple[Array, Array]:
        """The column's two bounds as z-scores under each component."""

        def z_score(bound: Array) -> Array:
            finite_z_score = (jnp.where(jnp.isinf(bound), 0, bound) - self.locs) / self.sds
            return jnp.where(jnp.isinf(bound), bound, finite_z_score)

        low, high = self._component_scale.standard_bounds
        return z_score(low), z_score(high)

    @property
    def _masses_inside(self) -> Array:
        """The mass that each component has between the bounds, before it is truncated."""
        low, high = self._bound_z_scores
        # The CDF is accurate in the lower tail, so an interval in the upper tail is mirrored.
        is_mirrored = low > -high
        return ndtr(jnp.where(is_mirrored, -low, high)) - ndtr(jnp.where(is_mirrored, -high, low))

    def _values_at(self, noise: Array) -> Array:
        """Transforms standard normal `noise` into a value of the column under each component."""
        if self.is_truncated:
            low, high = self._bound_z_scores
            mass_inside = self._masses_inside
            lower_tail = ndtr(low) + mass_inside * ndtr(noise)
            upper_tail = ndtr(-high) + mass_inside * ndtr(-noise)
            # Invert the smaller tail, which has more digits.
            sign = jnp.where(lower_tail < upper_tail, 1, -1)
            noise = sign * ndtri(jnp.minimum(lower_tail, upper_tail))
        return self._component_scale.value(self.locs + self.sds * noise)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return support_of_column(self._scale, self.kinds)

    @property
    def probs(self) -> Array:
        """The class probabilities, in the order of the table's `classes`, padded with zeros."""
        return softmax(self.logits)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = as_floats(value)
        kind = self._scale.kind
        scale = self._component_scale
        x = jnp.where(jnp.isfinite(value), value, 0)[..., None]
        z = scale.standard(x)
        component_log_probs = norm.logpdf(z, self.locs, self.sds) + scale.log_derivative(z)
        if self.is_truncated:
            component_log_probs -= jnp.log(self._masses_inside)
        if INTEGER in self.kinds:
            # An integer has the mass of the bin from `x - 1/2` to `x + 1/2`.
            integer_scale = scale._replace(kind=INTEGER)
            x = jnp.where(scale.kind == INTEGER, x, scale.centre)
            middle = (integer_scale.standard(x - 0.5) + integer_scale.standard(x + 0.5)) / 2
            is_integer = scale.kind == INTEGER
            half_width = jnp.where(is_integer, integer_scale.step(x), 1) / (2 * self.sds)
            middle = (jnp.where(is_integer, middle, 0) - self.locs) / self.sds
            log_masses = _log_normal_mass(middle, half_width, x == scale.low, x == scale.high)
            log_masses = jnp.where((x < scale.low) | (x > scale.high), -jnp.inf, log_masses)
            component_log_probs = jnp.where(is_integer, log_masses, component_log_probs)
        log_p = logsumexp(self.log_weights + component_log_probs, -1)
        if NONNEGATIVE in self.kinds:
            is_zero = (kind == NONNEGATIVE) & (value == 0)
            log_p = jnp.where(is_zero, log_sigmoid(self.gate), log_sigmoid(-self.gate) + log_p)
        if CLASS in self.kinds:
            log_p = jnp.where(kind == CLASS, pick(log_softmax(self.logits), value), log_p)
        return log_prob_on_support(self.support, value, log_p)

    def log_tails(self, value: Array) -> LogTails:
        scale = self._scale
        is_integer = scale.kind == INTEGER
        x = jnp.where(is_integer, jnp.floor(value) + 0.5, value)
        z = (scale.standard(x)[..., None] - self.locs) / self.sds
        has_no_mass_below = jnp.where(is_integer, value < scale.low, scale.is_log & (value <= 0))
        has_no_mass_above = (is_integer & (value >= scale.high)) | (value == jnp.inf)
        tails = mixture_tails(self.log_weights, self._tails_of_components(z))
        tails = either(
            has_no_mass_below | has_no_mass_above, degenerate_tails(has_no_mass_above), tails
        )
        tails = with_extra_zeros(log_sigmoid(self.gate), log_sigmoid(-self.gate), value, tails)
        return either(scale.kind == CLASS, of_classes(log_softmax(self.logits), value), tails)

    def _tails_of_components(self, z: Array) -> LogTails:
        if not self.is_truncated:
            return normal(z)
        low, high = self._bound_z_scores
        z = jnp.clip(z, low, high)
        log_mass = normal_between(low, high)
        return LogTails(normal_between(low, z) - log_mass, normal_between(z, high) - log_mass)

    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, level_of(q))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        component_key, noise_key, gate_key, class_key = jax.random.split(key, 4)
        kind = self._scale.kind
        component = Classes(self.log_weights).sample(component_key, sample_shape)
        noise = jax.random.normal(noise_key, component.shape, self.locs.dtype)
        x = pick(self._values_at(noise[..., None]), component)
        x = jnp.where(jax.random.logistic(gate_key, component.shape) < self.gate, 0, x)
        if CLASS in self.kinds:
            x = jnp.where(kind == CLASS, Classes(self.logits).sample(class_key, sample_shape), x)
        return jnp.where(component < 0, jnp.nan, x)

    @property
    def greedy_value(self) -> Array:
        """The value at temperature 0.

        For a class it is the likeliest one. For a number it is the loc of the component with the
        largest weight, or 0 if an exact zero is more likely than not.
        """
        number = self._scale.value(pick(self.locs, self.log_weights.argmax(-1)))
        number = jnp.where(self.gate > 0, 0, number)
        return jnp.where(self._scale.kind == CLASS, self.logits.argmax(-1), number)

    def _moment(self, centre: Array, power: int) -> Array:
        """Returns `E[(x - centre) ** power]` by the trapezoid rule. A class counts as its code."""
        noise_grid = np.linspace(-8, 8, 1025)

        def add_node(total: Array, node: Array) -> tuple[Array, None]:
            noise, weight = node
            x = self._values_at(noise)
            return total + weight * (x - centre[..., None]) ** power, None

        nodes = jnp.stack([noise_grid, softmax(-(noise_grid**2) / 2)], 1).astype(self.locs.dtype)
        component_moments, _ = loops.scan(add_node, jnp.zeros_like(self.locs), nodes)
        mixture_moment = (jnp.exp(self.log_weights) * component_moments).sum(-1)
        zero_prob = sigmoid(self.gate)
        codes = jnp.arange(self.logits.shape[-1])
        class_moment = (self.probs * (codes - centre[..., None]) ** power).sum(-1)
        number_moment = (1 - zero_prob) * mixture_moment + zero_prob * (-centre) ** power
        return jnp.where(self._scale.kind == CLASS, class_moment, number_moment)

    @property
    def mean(self) -> Array:
        return self._scale.centre + self._moment(self._scale.centre, 1)

    @property
    def variance(self) -> Array:
        return self._moment(self.mean, 2)
