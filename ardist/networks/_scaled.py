"""A network for series on any scale."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._base.arrays import as_count, as_floats
from ._adapter import as_network
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, rows_from
from ._lags import first_lags, lagged, pushed, recent

_UNKNOWN_SCALE = 1e6
# As shares of the level: the spread that is presumed of a lone value, and the least of any.
_FIRST_SPREAD, _LEAST_SPREAD = 0.25, 1e-4


def _level_and_scale(
    latest: Float[Array, "*rows span"], count: Int[Array, "*rows"]
) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """From the first `count` of the latest values, or all of them if `count` is larger."""
    span = latest.shape[-1]
    exists, size = jnp.arange(span) < count[..., None], jnp.clip(count, 1, span)
    level = jnp.where(exists, latest, 0).sum(-1) / size
    spread = jnp.where(exists, jnp.abs(latest - level[..., None]), 0).sum(-1) / size
    presumed = jnp.where(count < span, _FIRST_SPREAD / size**2, 0) * jnp.abs(level)
    scale = jnp.maximum(spread + presumed, _LEAST_SPREAD * jnp.abs(level))
    return level, jnp.where(count == 0, _UNKNOWN_SCALE, jnp.where(scale > 0, scale, 1))


def _relative(value: Array, level: Array, scale: Array, count: Array) -> Array:
    """Squashed, so that a jump of a thousand scales is still an ordinary input."""
    return jnp.where(count == 0, 0, jnp.arcsinh((value - level) / scale))


def _in_own_units(outputs: Array, level: Array, scale: Array, count: Array) -> Array:
    if getattr(outputs, "ndim", None) != level.ndim + 1 or outputs.shape[-1] < 2:
        raise ValueError(
            "Scaled's `network` must give a loc, a log scale and any other outputs as one array, "
            f"but gave {outputs!r:.80}. Build it with `out_size=head.num_params`, for a head such "
            "as `StudentT()`."
        )
    outputs = jnp.where((count == 0)[..., None], 0, outputs)
    first = [level + scale * outputs[..., 0], jnp.log(scale) + outputs[..., 1]]
    return jnp.concatenate([jnp.stack(first, -1), outputs[..., 2:]], -1)


class Scaled(AbstractNetwork):
    """`network` on values relative to their recent past, with outputs in the series' own units.

    The level is the mean of the last `span` values, and the scale their mean distance from it.
    Both read only the past, so the density is exact. The head's outputs must begin with a loc and a
    log scale, as those of `Gaussian`, `StudentT` and `Spline` do.

    A series' first value has no past: its loc is 0 and its scale 1e6. After `span` zeros in a row
    the scale is 1, whatever the units.

    Args:
        network: A network of scalar steps, usually a `CausalConv` or a `GRU`.
        span: How many values set the level and the scale. Use whole seasons.
    """

    network: Network
    span: int = eqx.field(static=True)

    def __init__(self, network: Network, span: int) -> None:
        self.network, self.span = network, as_count("span", span, 2)

    @property
    def _inner(self) -> AbstractNetwork:
        return as_network(self.network)

    @property
    def traits(self) -> Traits:
        own = self._inner.traits
        memory = None if own.memory is None else own.memory + self.span
        # A mean of the last rows is no mean of those that are observed, nor of a shuffled few.
        own = replace(own, gaps=None, reads_positions=False, checks_prefix=False)
        return replace(
            own, memory=memory, skips_rows=True, scales_itself=True, needs_loc_scale=True
        )

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return self._inner.required_order(before, steps)

    def _frames(self, x: Array) -> tuple[Array, Array, Array]:
        """Each row's level, its scale, and the count of the values before it."""
        if x.ndim != 1:
            raise ValueError(f"Scaled reads scalar steps, but these have shape {x.shape[1:]}.")
        counts = jnp.arange(len(x))
        return *_level_and_scale(lagged(as_floats(x), first_lags(self.span)), counts), counts

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> Array:
        frames = self._frames(x)
        outputs = rows_from(self._inner, _relative(x, *frames), from_row, inputs)
        return _in_own_units(outputs, *(frame[from_row:] for frame in frames))

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        inner = self._inner.prefill(_relative(prefix, *self._frames(prefix)), rows, **inputs)
        return inner, recent(as_floats(prefix), self.span)

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        outputs, inner = self._inner.predict(cache[0], t, **inputs)
        return _in_own_units(outputs, *_level_and_scale(cache[1], t), t), (inner, cache[1])

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        relative = _relative(value, *_level_and_scale(cache[1], t), t)
        return self._inner.absorb(cache[0], t, relative, **inputs), pushed(cache[1], value)

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return self._inner.reserve(cache[0], rows), cache[1]
