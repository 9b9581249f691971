"""A wrapper that standardises a network's inputs by a rolling level and scale."""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._util.arrays import as_count, as_floats
from .._util.hints import Hints
from ._adapter import as_network
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, outputs_from_row
from ._lags import first_lags, lagged, pushed, recent

_UNKNOWN_SCALE = 1e6  # the scale of a series' first value, which has no past
_PRIOR_SPREAD = 0.25  # the spread that is assumed after a single value, as a fraction of the level
_MIN_SPREAD = 1e-4  # the smallest spread, as a fraction of the level


def _level_and_spread(
    window: Float[Array, "*rows span"], num_earlier: Int[Array, "*rows"]
) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """Returns the mean and the mean absolute deviation of `window[..., :num_earlier]`.

    Until the window is full, a prior term is added to the deviation. The deviation also has a
    floor, so it is 0 only if all the values are 0.
    """
    span = window.shape[-1]
    has_value = jnp.arange(span) < num_earlier[..., None]
    num_values = jnp.clip(num_earlier, 1, span)
    level = jnp.where(has_value, window, 0).sum(-1) / num_values
    spread = jnp.where(has_value, jnp.abs(window - level[..., None]), 0).sum(-1) / num_values
    prior_spread = jnp.where(num_earlier < span, _PRIOR_SPREAD / num_values**2, 0) * jnp.abs(level)
    return level, jnp.maximum(spread + prior_spread, _MIN_SPREAD * jnp.abs(level))


def _standardised(value: Array, level: Array, scale: Array) -> Array:
    """Returns what the inner network reads in place of `value`, which is 0 if the scale is 0.

    The arcsinh keeps that input moderate even after a jump of a thousand times the scale.
    """
    return jnp.where(scale == 0, 0, jnp.arcsinh((value - level) / jnp.where(scale == 0, 1, scale)))


def _in_data_units(outputs: Array, level: Array, scale: Array, num_earlier: Array) -> Array:
    """Maps the loc and the log scale of the inner network back to the units of the data."""
    if getattr(outputs, "ndim", None) != level.ndim + 1 or outputs.shape[-1] < 2:
        raise ValueError(
            "Scaled's `network` must give a loc, a log scale and any other outputs as one array, "
            f"but gave {outputs!r:.80}. Build it with `out_size=head.num_params`, for a head such "
            "as `StudentT()`."
        )
    outputs = jnp.where((scale == 0)[..., None], 0, outputs)
    scale = jnp.where(scale == 0, jnp.where(num_earlier == 0, _UNKNOWN_SCALE, 1), scale)
    loc = level + scale * outputs[..., 0]
    log_scale = jnp.log(scale) + outputs[..., 1]
    return jnp.concatenate([jnp.stack([loc, log_scale], -1), outputs[..., 2:]], -1)


class Scaled(AbstractNetwork):
    """Runs a network on locally standardised values, so that it can serve series on any scale.

    At each row, the *level* is the mean of the last `span` values, and the *scale* is their mean
    absolute deviation. The inner network reads `arcsinh((x - level) / scale)`, and its first two
    outputs are mapped back to the units of the data:

        loc = level + scale * outputs[0]
        log_scale = log(scale) + outputs[1]

    The level and the scale use only the past, so the density is exact. The head's parameters must
    begin with a loc and a log scale, as those of `Gaussian()`, `StudentT()` and `Spline` do. For
    small counts or long runs of zeros, use `Transformed` with `jnp.log1p` and a count head instead.

    Some rows have no spread to measure:

    - The first value of a series gets a loc of 0 and a scale of 1e6.
    - While all the earlier values are 0, the scale is 1.
    - After `span` zeros in a row, the scale stays as it last was.

    Args:
        network: A network of scalar steps, usually a `CausalConv` or a `GRU`.
        span: How many values set the level and the scale. It must be at least 2, and should be a
            whole number of seasons.

    Examples:
        An inner network that gives zeros predicts the level and the scale themselves.

        >>> from ardist import heads, networks
        >>> network = networks.Scaled(networks.Window(lambda window: jnp.zeros(2), 1), span=2)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(), 2, prefix=[90, 110])
        >>> steps = d.conditionals([150.0, 0.0])
        >>> print(np.round(steps.loc), np.round(steps.scale))
        [100. 130.] [10. 20.]
    """

    network: Network
    span: int = eqx.field(static=True)

    _hints = Hints(reads="rescaled")

    def __init__(self, network: Network, span: int) -> None:
        self.network = network
        self.span = as_count("span", span, 2)

    @property
    def _inner(self) -> AbstractNetwork:
        return as_network(self.network)

    @property
    def traits(self) -> Traits:
        inner_traits = self._inner.traits
        # This bound ignores long runs of zeros, which keep an older scale.
        memory = None if inner_traits.memory is None else inner_traits.memory + self.span
        # The rolling mean would be wrong with missing values or with the steps in another order.
        traits = replace(inner_traits, gaps=None, reads_positions=False, checks_prefix=False)
        return replace(traits, memory=memory, skips_rows=True, needs_loc_scale=True)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return self._inner.required_order(before, steps)

    def _levels_and_scales(self, x: Array) -> tuple[Array, Array]:
        """Returns each row's level and scale. The scale is 0 until a nonzero value is seen."""
        if x.ndim != 1:
            raise ValueError(f"Scaled reads scalar steps, but got steps of shape {x.shape[1:]}.")
        rows = jnp.arange(len(x))
        levels, spreads = _level_and_spread(lagged(as_floats(x), first_lags(self.span)), rows)
        last_row_with_spread = lax.cummax(jnp.where(spreads == 0, 0, rows))
        return levels, spreads[last_row_with_spread]

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> Array:
        levels, scales = self._levels_and_scales(x)
        outputs = outputs_from_row(self._inner, _standardised(x, levels, scales), from_row, inputs)
        num_earlier = jnp.arange(from_row, len(x))
        return _in_data_units(outputs, levels[from_row:], scales[from_row:], num_earlier)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """Caches the inner network's cache, the latest values, and the next level and scale."""
        levels, scales = self._levels_and_scales(jnp.pad(prefix, (0, 1)))
        standardised_prefix = _standardised(prefix, levels[:-1], scales[:-1])
        inner_cache = self._inner.prefill(standardised_prefix, rows, **inputs)
        return inner_cache, recent(as_floats(prefix), self.span), levels[-1], scales[-1]

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        inner_cache, window, level, scale = cache
        outputs, inner_cache = self._inner.predict(inner_cache, t, **inputs)
        return _in_data_units(outputs, level, scale, t), (inner_cache, window, level, scale)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        inner_cache, window, level, scale = cache
        standardised_value = _standardised(value, level, scale)
        inner_cache = self._inner.absorb(inner_cache, t, standardised_value, **inputs)
        window = pushed(window, value)
        level, spread = _level_and_spread(window, t + 1)
        return inner_cache, window, level, jnp.where(spread == 0, scale, spread)

    def reserve(self, cache: Cache, rows: int) -> Cache:
        inner_cache, window, level, scale = cache
        return self._inner.reserve(inner_cache, rows), window, level, scale
