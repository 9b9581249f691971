"""The head of `tabular`: for each column, a categorical or a transformed Gaussian mixture."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid, softmax
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._tails.log_space import (
    LogTails,
    certain,
    either,
    mixed,
    normal,
    of_classes,
    with_extra_zeros,
)
from .._tails.quantiles import Tails, level_of, quantile
from .._util import loops
from .._util.arrays import Shape, as_floats
from .._util.columns import CLASS, INTEGER, NONNEGATIVE, POSITIVE, REAL, Rows, Scale
from .._util.supports import OneOf, integers, zero_or_positive
from ._finite import Classes, inside, pick
from ._interface import AbstractHead, Position, Traits

COMPONENTS = 8
# Each component has a logit, a loc and a log scale. Then come a shift of all the locs, a shift
# of all the log scales, and the logit of the probability of an exact zero.
NUMERIC_OUTPUTS = 3 * COMPONENTS + 3
_UNBOUNDED = 2.0**30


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


class Cell(Tails, Distribution):
    """The distribution of one table cell. Only the column types in `kinds` are computed."""

    pytree_data_fields = ("column", "logits", "log_weights", "locs", "sds", "gate")
    pytree_aux_fields = ("kinds",)

    def __init__(self, column: Array, outputs: Array, start: Array, kinds: frozenset[int]) -> None:
        """`column` holds a `Scale`'s fields. `outputs` adjust `start`, the column's marginal."""
        self.column, self.kinds, scale = column, kinds, Scale.of(column)
        is_class = (scale.kind == CLASS) & (jnp.arange(len(outputs)) <= scale.high)
        self.logits = jnp.where(is_class.at[0].set(True), start + outputs, -jnp.inf)
        delta, initial = (x[: 3 * COMPONENTS].reshape(3, -1) for x in (outputs, start))
        shift, spread, gate = outputs[3 * COMPONENTS : NUMERIC_OUTPUTS]
        self.log_weights = log_softmax(initial[0] + delta[0])
        # Each loc moves in units of its initial sd, so that a narrow component stays in place.
        self.locs = initial[1] + jnp.exp(initial[2]) * (delta[1] + shift)
        log_min_sd = jnp.minimum(jnp.log(scale.resolution / 2) + scale.log_derivative(self.locs), 0)
        # On a log scale, a wide component would inflate the mean even with a tiny weight.
        log_max_sd = jnp.minimum(jnp.maximum(initial[2], -jnp.log(scale.sd)) + 0.3, 1)
        log_sds = jnp.minimum(initial[2] + delta[2] + spread, log_max_sd)
        self.sds = jnp.hypot(jnp.exp(log_sds), jnp.maximum(jnp.exp(log_min_sd), scale.least_sd))
        self.gate = jnp.where(
            scale.kind == NONNEGATIVE, start[NUMERIC_OUTPUTS - 1] + gate, -jnp.inf
        )
        super().__init__(validate_args=False)

    @property
    def _scale(self) -> Scale:
        return Scale.of(self.column)

    @property
    def _for_components(self) -> Scale:
        return Scale.of(self.column[..., None, :])

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        col = self._scale
        members = {}
        if self.kinds & {CLASS, INTEGER}:
            members[CLASS] = constraints.integer_interval(col.low, col.high)
        if INTEGER in self.kinds:
            members |= {INTEGER: constraints.nonnegative_integer, -1: integers}
        others = {REAL: constraints.real, POSITIVE: constraints.positive}
        others[NONNEGATIVE] = zero_or_positive
        members |= {kind: support for kind, support in others.items() if kind in self.kinds}
        of_integer = jnp.where(col.high < _UNBOUNDED, CLASS, jnp.where(col.low < 0, -1, INTEGER))
        kind = jnp.where(col.kind == INTEGER, of_integer, col.kind)
        return OneOf((kind[..., None] == np.array(list(members))).argmax(-1), [*members.values()])

    @property
    def probs(self) -> Array:
        """The class probabilities, in the sorted order of the labels, padded with zeros."""
        return softmax(self.logits)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value, col, scale = as_floats(value), self._scale, self._for_components
        x = jnp.where(jnp.isfinite(value), value, 0)[..., None]
        z = scale.standard(x)
        terms = norm.logpdf(z, self.locs, self.sds) + scale.log_derivative(z)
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
        tails = either(is_before | is_after, certain(is_after), mixed(self.log_weights, normal(z)))
        tails = with_extra_zeros(log_sigmoid(self.gate), log_sigmoid(-self.gate), value, tails)
        return either(col.kind == CLASS, of_classes(log_softmax(self.logits), value), tails)

    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, level_of(q))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        keys, col = jax.random.split(key, 4), self._scale
        choice = Classes(self.log_weights).sample(keys[0], sample_shape)
        noise = jax.random.normal(keys[1], choice.shape, self.locs.dtype)
        x = col.value(pick(self.locs, choice) + pick(self.sds, choice) * noise)
        x = jnp.where(jax.random.logistic(keys[2], choice.shape) < self.gate, 0, x)
        if CLASS in self.kinds:
            x = jnp.where(col.kind == CLASS, Classes(self.logits).sample(keys[3], sample_shape), x)
        return jnp.where(choice < 0, jnp.nan, x)

    def _moment(self, centre: Array, power: int) -> Array:
        """`E[(x - centre) ** power]` by the trapezoid rule. A class counts as its integer code."""
        noise = np.linspace(-8, 8, 1025)

        def add(total: Array, node: Array) -> tuple[Array, None]:
            x = self._for_components.value(self.locs + self.sds * node[0])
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


class Cells(AbstractHead):
    """The head of a table. Zero outputs give each column roughly its marginal distribution.

    Args:
        scales: Each column's `Scale`.
        starts: Each column's class logits, or the logits, locs and log sds of its mixture, two
            zeros, and the logit of the probability of an exact zero.
    """

    scales: Rows = eqx.field(static=True, repr=False)
    starts: Rows = eqx.field(static=True, repr=False)

    @property
    def traits(self) -> Traits:
        return Traits(reads_position=True, num_positions=len(self.scales))

    @property
    def num_params(self) -> int:
        return max(NUMERIC_OUTPUTS, *map(len, self.starts))

    def distribution(self, outputs: Array, position: Position) -> Distribution:
        starts = [np.pad(row, (0, self.num_params - len(row))) for row in self.starts]
        column, start = (jnp.asarray(np.array(x))[position] for x in (self.scales, starts))
        return Cell(column, outputs, start, frozenset(int(row[0]) for row in self.scales))
