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
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, rows_from
from ._lags import first_lags, lagged, pushed, recent

_UNKNOWN_SCALE = 1e6
# As fractions of the level: the spread assumed after a single value, and the smallest allowed.
_PRIOR_SPREAD, _MIN_SPREAD = 0.25, 1e-4


def _level_and_spread(
    latest: Float[Array, "*rows span"], count: Int[Array, "*rows"]
) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """The mean and the mean absolute deviation (with a floor) of `latest[..., :count]`."""
    span = latest.shape[-1]
    exists, size = jnp.arange(span) < count[..., None], jnp.clip(count, 1, span)
    level = jnp.where(exists, latest, 0).sum(-1) / size
    spread = jnp.where(exists, jnp.abs(latest - level[..., None]), 0).sum(-1) / size
    prior = jnp.where(count < span, _PRIOR_SPREAD / size**2, 0) * jnp.abs(level)
    return level, jnp.maximum(spread + prior, _MIN_SPREAD * jnp.abs(level))


def _standardised(value: Array, level: Array, scale: Array) -> Array:
    """The arcsinh keeps the input moderate even after a jump of a thousand times the scale."""
    return jnp.where(scale == 0, 0, jnp.arcsinh((value - level) / jnp.where(scale == 0, 1, scale)))


def _in_data_units(outputs: Array, level: Array, scale: Array, count: Array) -> Array:
    if getattr(outputs, "ndim", None) != level.ndim + 1 or outputs.shape[-1] < 2:
        raise ValueError(
            "Scaled's `network` must give a loc, a log scale and any other outputs as one array, "
            f"but gave {outputs!r:.80}. Build it with `out_size=head.num_params`, for a head such "
            "as `StudentT()`."
        )
    outputs = jnp.where((scale == 0)[..., None], 0, outputs)
    scale = jnp.where(scale == 0, jnp.where(count == 0, _UNKNOWN_SCALE, 1), scale)
    loc_scale = [level + scale * outputs[..., 0], jnp.log(scale) + outputs[..., 1]]
    return jnp.concatenate([jnp.stack(loc_scale, -1), outputs[..., 2:]], -1)


class Scaled(AbstractNetwork):
    """Runs `network` on locally standardised values, and maps its outputs back to data units.

    The level is the mean of the last `span` values, and the scale their mean absolute deviation.
    Both use only the past, so the density is exact. The head's parameters must begin with a loc and
    a log scale, as those of `Gaussian`, `StudentT` and `Spline` do.

    After `span` zeros in a row, the scale stays as it last was. A series' first value has no past:
    its loc is 0 and its scale 1e6. While all the values so far are 0, the scale is 1.

    Args:
        network: A network of scalar steps, usually a `CausalConv` or a `GRU`.
        span: How many values set the level and the scale. Use whole seasons.
    """

    network: Network
    span: int = eqx.field(static=True)

    _hints = Hints(reads="rescaled")

    def __init__(self, network: Network, span: int) -> None:
        self.network, self.span = network, as_count("span", span, 2)

    @property
    def _inner(self) -> AbstractNetwork:
        return as_network(self.network)

    @property
    def traits(self) -> Traits:
        inner = self._inner.traits
        # This bound ignores long runs of zeros, which keep an older scale.
        memory = None if inner.memory is None else inner.memory + self.span
        # The rolling mean would be wrong with missing values or with the steps in another order.
        inner = replace(inner, gaps=None, reads_positions=False, checks_prefix=False)
        return replace(inner, memory=memory, skips_rows=True, needs_loc_scale=True)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return self._inner.required_order(before, steps)

    def _levels_and_scales(self, x: Array) -> tuple[Array, Array]:
        """Each row's level and scale. The scale is 0 until a nonzero value has been seen."""
        if x.ndim != 1:
            raise ValueError(f"Scaled reads scalar steps, but these have shape {x.shape[1:]}.")
        rows = jnp.arange(len(x))
        levels, spreads = _level_and_spread(lagged(as_floats(x), first_lags(self.span)), rows)
        return levels, spreads[lax.cummax(jnp.where(spreads == 0, 0, rows))]

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> Array:
        levels, scales = self._levels_and_scales(x)
        outputs = rows_from(self._inner, _standardised(x, levels, scales), from_row, inputs)
        counts = jnp.arange(from_row, len(x))
        return _in_data_units(outputs, levels[from_row:], scales[from_row:], counts)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """The inner cache, the latest values, and the next row's level and scale."""
        levels, scales = self._levels_and_scales(jnp.pad(prefix, (0, 1)))
        inner = self._inner.prefill(_standardised(prefix, levels[:-1], scales[:-1]), rows, **inputs)
        return inner, recent(as_floats(prefix), self.span), levels[-1], scales[-1]

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        outputs, inner = self._inner.predict(cache[0], t, **inputs)
        return _in_data_units(outputs, cache[2], cache[3], t), (inner, *cache[1:])

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        inner, latest, level, scale = cache
        inner = self._inner.absorb(inner, t, _standardised(value, level, scale), **inputs)
        level, spread = _level_and_spread(latest := pushed(latest, value), t + 1)
        return inner, latest, level, jnp.where(spread == 0, scale, spread)

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return self._inner.reserve(cache[0], rows), *cache[1:]
