"""A neural network of dilated causal convolutions."""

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
    """One gated convolution with a residual connection. Its taps are its inputs at `lags`."""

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
    """A stack of gated, dilated causal convolutions, for series of any length.

    The network maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. Each row sees the
    `1 + (kernel_size - 1) * sum(dilations)` values before it. For series on many scales wrap it in
    `Scaled`, and for counts wrap it in `Transformed` with `jnp.log1p`.

    Args:
        out_size: The number of outputs per row, which is the head's `num_params`.
        width: The number of channels in each layer.
        dilations: The distance between the taps of each layer. The successive powers of
            `kernel_size`, such as `(1, 2, 4)`, reach furthest without skipping a lag.
        kernel_size: The number of taps in each layer.
        vocab_size: The number of classes, if the values are the integers `0..vocab_size-1`. Each
            class then gets a learnt embedding. Without it, the values are read as floats, and
            should be of about unit size.
        in_size: The number of entries in each step, if the steps are vectors.
        covariate_size: The number of columns of the distribution's `covariates`, if it has any.
        context_size: The size of the distribution's `context`, if it has one.
        key: A JAX random key for the initial weights.

    Examples:
        >>> from ardist import networks
        >>> network = networks.CausalConv(2, width=8, dilations=(1, 2, 4), key=jax.random.key(0))
        >>> network(jnp.zeros(20)).shape
        (20, 2)
        >>> network.traits.memory  # how many earlier values each row sees
        8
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
                f"`dilations` must list a dilation for each layer, as in (1, 2, 4), but got "
                f"{dilations}."
            )
        ends_key, *layer_keys = jax.random.split(key, 1 + len(dilations))
        sizes = Sizes(vocab_size, in_size, covariate_size, context_size)
        self._build_ends(sizes, width, out_size, ends_key)
        kernel_size = as_count("kernel_size", kernel_size)
        self.layers = [
            Gated(width, kernel_size, as_count("dilations", dilation), layer_key)
            for dilation, layer_key in zip(dilations, layer_keys)
        ]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, memory=1 + sum(layer.lags[-1] for layer in self.layers))

    def _all_rows(self, h: Array, rows: int) -> tuple[Array, Cache]:
        """The memory is a ring buffer of each layer's input, of shape `(lags, layers, width)`."""
        largest_lag = max(layer.lags[-1] for layer in self.layers)
        rings = []
        for layer in self.layers:
            rings.append(ring_of(h, largest_lag))
            h = layer(h, lagged(h, layer.lags))
        return h, jnp.stack(rings, 1)

    def _one_row(self, memory: Cache, t: Array, h: Array) -> tuple[Array, Cache]:
        # The time of a step depends on its number of operations, so all the layers share one read
        # from the memory and one write to it.
        lags = np.array([layer.lags[1:] for layer in self.layers], int)
        taps_by_layer = memory[(t - lags) % len(memory), np.arange(len(lags))[:, None]]
        layer_inputs = []
        for layer, earlier_taps in zip(self.layers, taps_by_layer):
            layer_inputs.append(h)
            h = layer(h, jnp.concatenate([h[None], earlier_taps]))
        return h, ring_write(memory, t, jnp.stack(layer_inputs))
