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
from ._interface import AbstractHead, Greedy, Head, Position, Tempering, Traits, truncates
from ._logits import temper_logits

_MIN_TEMPERATURE = 1e-12  # A traced temperature may be 0, but an sd must stay positive.


class Cells(AbstractHead):
    """The head of a table. Outputs of zero give each column roughly its marginal distribution.

    A tempered mixture has no closed form, so the temperature is applied to the weights and to each
    component.

    Args:
        scales: For each column, the fields of its `Scale`.
        starts: For each column, the parameters of its marginal distribution, which the outputs
            adjust. For classes these are the logits. For numbers they are the mixture's logits,
            locs and log sds, then two zeros in the places of `SHIFT` and `SPREAD`, and then the
            logit of an exact zero.
        has_linear_path: Whether the last outputs describe one more component, which starts as a
            linear regression on the other columns. A table saved in file format 3 has none.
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
        num_network_outputs = max(GATE + 1, *map(len, self.starts))
        return num_network_outputs + (LINEAR_OUTPUTS if self.has_linear_path else 0)

    @property
    def _is_truncated(self) -> bool:
        """Whether any continuous column has a bound, besides the 0 that a log scale implies."""
        for row in self.scales:
            scale = Scale(*row)
            natural_low = 0 if scale.is_log else -np.inf
            if scale.kind >= REAL and (scale.high < np.inf or scale.low > natural_low):
                return True
        return False

    def distribution(self, outputs: Array, position: Position) -> Distribution:
        padded_starts = [np.pad(row, (0, self.num_params - len(row))) for row in self.starts]
        column = jnp.asarray(np.array(self.scales))[position]
        start = jnp.asarray(np.array(padded_starts))[position]
        scale = Scale.of(column)
        kinds = frozenset(int(Scale(*row).kind) for row in self.scales)
        is_class = (scale.kind == CLASS) & (jnp.arange(len(outputs)) <= scale.high)
        # A column of numbers keeps one finite logit, so that its unused softmax is not NaN.
        logits = jnp.where(is_class.at[0].set(True), start + outputs, -jnp.inf)
        gate = jnp.where(scale.kind == NONNEGATIVE, start[GATE] + outputs[GATE], -jnp.inf)
        mixture = _mixture(scale, outputs, start, self.has_linear_path)
        return Cell(column, logits, mixture, gate, kinds, self._is_truncated)

    def temper(self, distribution: Cell, settings: Tempering) -> Distribution:
        cell = distribution
        has_numbers = cell.kinds != {CLASS}
        if has_numbers and truncates(settings):
            raise NotImplementedError(
                "The table has a column of numbers, whose values cannot be ranked, so it cannot do "
                "`top_k`, `top_p` or `min_p`. Use `temperature`."
            )
        if settings.greedy and has_numbers:
            return Greedy(cell.greedy_value, cell)
        temperature = jnp.maximum(settings.temperature, _MIN_TEMPERATURE)
        log_weights = log_softmax(temper_logits(cell.log_weights, settings))
        mixture = Mixture(log_weights, cell.locs, cell.sds * jnp.sqrt(temperature))
        has_zeros = cell.gate > -jnp.inf
        gate = jnp.where(has_zeros, jnp.where(has_zeros, cell.gate, 0) / temperature, -jnp.inf)
        logits = temper_logits(cell.logits, settings)
        return Cell(cell.column, logits, mixture, gate, cell.kinds, cell.is_truncated)


def table_scales_of(head: Head) -> Rows | None:
    """Returns the columns' scales if `head` is a table's head or wraps one, and otherwise None."""
    nodes = jax.tree.leaves(head, lambda node: isinstance(node, Cells))
    return next((node.scales for node in nodes if isinstance(node, Cells)), None)


def _mixture(scale: Scale, outputs: Array, start: Array, has_linear_path: bool) -> Mixture:
    """Returns a number's mixture: its marginal one, `start`, as the `outputs` adjust it."""
    logit_offsets, loc_offsets, log_sd_offsets = outputs[:SHIFT].reshape(3, COMPONENTS)
    start_logits, start_locs, start_log_sds = start[:SHIFT].reshape(3, COMPONENTS)
    # Each loc moves in units of its starting sd, so that a narrow component stays in place.
    locs = start_locs + jnp.exp(start_log_sds) * (loc_offsets + outputs[SHIFT])
    logits = start_logits + logit_offsets
    log_sds = start_log_sds + log_sd_offsets + outputs[SPREAD]
    if has_linear_path:
        linear_logit, linear_loc, linear_log_sd = outputs[-LINEAR_OUTPUTS:]
        logits = jnp.append(logits, linear_logit)
        locs = jnp.append(locs, linear_loc)
        log_sds = jnp.append(log_sds, linear_log_sd)
        start_log_sds = jnp.append(start_log_sds, -jnp.inf)
    # No component is narrower than the column's rounding, or it could collapse onto one value.
    log_min_sd = jnp.minimum(jnp.log(scale.resolution / 2) + scale.log_derivative(locs), 0)
    # On a log scale, a wide component would inflate the mean even with a tiny weight.
    log_max_sd = jnp.minimum(jnp.maximum(start_log_sds, -jnp.log(scale.sd)) + 0.3, 1)
    sds = jnp.exp(jnp.minimum(log_sds, log_max_sd))
    sds = jnp.hypot(sds, jnp.maximum(jnp.exp(log_min_sd), scale.least_sd))
    return Mixture(log_softmax(logits), locs, sds)
