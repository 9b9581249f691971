"""The head of `tabular`, which gives each column the distribution that its kind requires."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._util.columns import (
    CLASS,
    COMPONENTS,
    GATE,
    LINEAR_OUTPUTS,
    NONNEGATIVE,
    REAL,
    SHIFT,
    SPREAD,
    Rows,
    Scale,
)
from ._cell import Cell, Mixture
from ._interface import AbstractHead, Greedy, Head, Position, Tempering, Traits
from ._logits import temper_logits

_COLDEST = 1e-12  # A traced temperature may be 0, and an sd may not.


class Cells(AbstractHead):
    """The head of a table. Zero outputs give each column roughly its marginal distribution.

    A tempered mixture has no closed form, so its weights and each component are tempered.

    Args:
        scales: Each column's `Scale`.
        starts: Each column's class logits, or the logits, locs and log sds of its mixture, two
            zeros, and the logit of the probability of an exact zero.
        has_linear_path: A table of format 3 has none.
    """

    scales: Rows = eqx.field(static=True, repr=False)
    starts: Rows = eqx.field(static=True, repr=False)
    has_linear_path: bool = eqx.field(default=False, static=True, repr=False)

    @property
    def __name__(self) -> str:
        return "tabular"

    @property
    def traits(self) -> Traits:
        return Traits(tempers=True, reads_position=True, num_positions=len(self.scales))

    @property
    def num_params(self) -> int:
        return max(GATE + 1, *map(len, self.starts)) + LINEAR_OUTPUTS * self.has_linear_path

    @property
    def _is_truncated(self) -> bool:
        reals = [scale for row in self.scales if (scale := Scale(*row)).kind >= REAL]
        return any(own.high < np.inf or own.low > (0 if own.is_log else -np.inf) for own in reals)

    def distribution(self, outputs: Array, position: Position) -> Distribution:
        starts = [np.pad(row, (0, self.num_params - len(row))) for row in self.starts]
        column, start = (jnp.asarray(np.array(x))[position] for x in (self.scales, starts))
        scale, kinds = Scale.of(column), frozenset(int(row[0]) for row in self.scales)
        is_class = (scale.kind == CLASS) & (jnp.arange(len(outputs)) <= scale.high)
        logits = jnp.where(is_class.at[0].set(True), start + outputs, -jnp.inf)
        gate = jnp.where(scale.kind == NONNEGATIVE, start[GATE] + outputs[GATE], -jnp.inf)
        mixture = _mixture(scale, outputs, start, self.has_linear_path)
        return Cell(column, logits, mixture, gate, kinds, self._is_truncated)

    def temper(self, distribution: Cell, settings: Tempering) -> Distribution:
        cell, is_finite = distribution, distribution.kinds == {CLASS}
        cuts = settings.top_k, settings.top_p, settings.min_p
        if not is_finite and any(cut is not None for cut in cuts):
            raise NotImplementedError(
                "The table has a column of numbers, whose values cannot be ranked, so it cannot do "
                "`top_k`, `top_p` or `min_p`. Use `temperature`."
            )
        if settings.greedy and not is_finite:
            return Greedy(cell.greedy_value, cell)
        temperature = jnp.maximum(settings.temperature, _COLDEST)
        log_weights = log_softmax(temper_logits(cell.log_weights, settings))
        mixture = Mixture(log_weights, cell.locs, cell.sds * jnp.sqrt(temperature))
        has_zeros = cell.gate > -jnp.inf
        gate = jnp.where(has_zeros, jnp.where(has_zeros, cell.gate, 0) / temperature, -jnp.inf)
        logits = temper_logits(cell.logits, settings)
        return Cell(cell.column, logits, mixture, gate, cell.kinds, cell.is_truncated)


def scales_in(head: Head) -> Rows | None:
    """The scales of the columns, if `head` is a table's or wraps one."""
    nodes = jax.tree.leaves(head, lambda node: isinstance(node, Cells))
    return next((node.scales for node in nodes if isinstance(node, Cells)), None)


def _mixture(scale: Scale, outputs: Array, start: Array, has_linear_path: bool) -> Mixture:
    """The `outputs` adjust `start`, which is the column's marginal."""
    (logits, locs, log_sds), (first_logits, first_locs, first_log_sds) = (
        x[:SHIFT].reshape(3, COMPONENTS) for x in (outputs, start)
    )
    # Each loc moves in units of its first sd, so that a narrow component stays in place.
    locs = first_locs + jnp.exp(first_log_sds) * (locs + outputs[SHIFT])
    logits, log_sds = first_logits + logits, first_log_sds + log_sds + outputs[SPREAD]
    if has_linear_path:
        linear = outputs[-LINEAR_OUTPUTS:]
        logits, locs, log_sds = map(jnp.append, (logits, locs, log_sds), linear)
        first_log_sds = jnp.append(first_log_sds, -jnp.inf)
    log_min_sd = jnp.minimum(jnp.log(scale.resolution / 2) + scale.log_derivative(locs), 0)
    # On a log scale, a wide component would inflate the mean even with a tiny weight.
    log_max_sd = jnp.minimum(jnp.maximum(first_log_sds, -jnp.log(scale.sd)) + 0.3, 1)
    sds = jnp.exp(jnp.minimum(log_sds, log_max_sd))
    sds = jnp.hypot(sds, jnp.maximum(jnp.exp(log_min_sd), scale.least_sd))
    return Mixture(log_softmax(logits), locs, sds)
