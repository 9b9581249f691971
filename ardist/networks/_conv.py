"""A dilated causal convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._util.arrays import as_count
from ._interface import Cache, Traits
from ._lags import lagged, ring_of, ring_write
from ._neural import Dense, Sequential, Sizes, gate


class Gated(eqx.Module):
    kernel: Dense
    residual: Dense
    lags: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, width: int, kernel_size: int, dilation: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key)
        self.kernel = Dense(kernel_size * width, 2 * width, key=keys[0])
        self.residual = Dense(width, width, key=keys[1])
        self.lags = tuple(range(0, kernel_size * dilation, dilation))

    def __call__(self, h: Array, taps: Array) -> Array:
        taps = taps.reshape(*h.shape[:-1], self.kernel.weight.shape[0])
        return h + self.residual(gate(self.kernel(taps)))


class CausalConv(Sequential):
    """Gated, dilated, residual convolutions, for series of any length.

    Maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. A row sees the
    `1 + (kernel_size - 1) * sum(dilations)` values before it.

    Args:
        out_size: Outputs per step: the head's `num_params`.
        width: The number of channels.
        dilations: One per layer. Powers of `kernel_size`, from 1 up, skip no lag.
        kernel_size: Taps per layer.
        vocab_size: Embeds the integers `0..vocab_size-1`. Without it values are read as floats.
        in_size: The size of a vector step.
        covariate_size: `C` of the distribution's `covariates`.
        context_size: `C` of the distribution's `context`.
        key: Seeds the weights.
    """

    layers: list[Gated]

    def __init__(
        self,
        out_size: int,
        *,
        width: int,
        dilations: Sequence[int],
        kernel_size: int = 2,
        vocab_size: int | None = None,
        in_size: int | None = None,
        covariate_size: int | None = None,
        context_size: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        if np.ndim(dilations) != 1 or len(dilations) == 0:
            raise ValueError(
                f"`dilations` must list one per layer, as in (1, 2, 4): got {dilations}."
            )
        key, *keys = jax.random.split(key, 1 + len(dilations))
        inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        self._build_ends(inputs, width, out_size, key)
        kernel_size = as_count("kernel_size", kernel_size)
        self.layers = [
            Gated(width, kernel_size, as_count("dilations", dilation), key)
            for dilation, key in zip(dilations, keys)
        ]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, memory=1 + sum(layer.lags[-1] for layer in self.layers))

    def _all_rows(self, h: Array, rows: int) -> tuple[Array, Cache]:
        size, rings = max(layer.lags[-1] for layer in self.layers), []
        for layer in self.layers:
            rings.append(ring_of(h, size))
            h = layer(h, lagged(h, layer.lags))
        return h, jnp.stack(rings, 1)

    def _one_row(self, memory: Cache, t: Array, h: Array) -> tuple[Array, Cache]:
        # A step's time goes by its number of operations, so all layers share one read and write.
        lags = np.array([layer.lags[1:] for layer in self.layers], int)
        delayed = memory[(t - lags) % len(memory), np.arange(len(lags))[:, None]]
        inputs = []
        for layer, taps in zip(self.layers, delayed):
            inputs.append(h)
            h = layer(h, jnp.concatenate([h[None], taps]))
        return h, ring_write(memory, t, jnp.stack(inputs))
