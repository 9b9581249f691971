"""A gated PixelCNN (van den Oord et al., 2016).

A vertical stack reads the lines above a pixel and a horizontal one the pixels to its left, so
there is no blind spot. A small perceptron then adds the pixel's own earlier channels.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._util import loops
from .._util.arrays import as_count, as_shape
from .._util.hints import Hints
from ._interface import AbstractNetwork, Row, Traits
from ._lags import delay
from ._neural import Dense, Encoder, Sizes, gate, output_layer, require_rows


def _to_the_right(x: Float[Array, "*lines columns width"], by: int) -> Array:
    padding = [(0, 0, 0)] * (x.ndim - 2) + [(by, -by, 0), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


class Stacks(eqx.Module):
    vertical: Dense
    link: Dense
    horizontal: Dense
    residual: Dense

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 4)
        self.vertical = Dense(6 * width, 2 * width, key=keys[0])
        self.link = Dense(width, 2 * width, use_bias=False, key=keys[1])
        self.horizontal = Dense(2 * width, 2 * width, key=keys[2])
        self.residual = Dense(width, width, key=keys[3])

    def down(self, above: Array, v: Array) -> Array:
        taps = [_to_the_right(line, by) for line in (above, v) for by in (1, 0, -1)]
        return v + gate(self.vertical(jnp.concatenate(taps, -1)))

    def across(self, left: Array, h: Array, v: Array) -> Array:
        mixed = self.horizontal(jnp.concatenate([left, h], -1)) + self.link(v)
        return h + self.residual(gate(mixed))


class _Cache(NamedTuple):
    line: Array  # the embeddings of this line's pixels so far
    # The vertical stack's input on this line, and each layer's output. As a list, XLA would copy
    # them at every pixel.
    vertical: Array
    horizontal: list[Array]  # the same for the horizontal stack, at this pixel


class PixelCNN(AbstractNetwork):
    """Gated convolutions over an image in raster order. Under another order it is still exact.

    Maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. A pixel sees `depth + 1`
    lines above it, at least `depth` columns to either side, and `depth + 1` pixels to its left.

    Args:
        image_shape: `(H, W)`, or `(H, W, C)` for colour, modelled channel by channel.
        out_size: Outputs per step: the head's `num_params`.
        width: The number of feature channels.
        depth: The number of layers.
        vocab_size: Embeds the integers `0..vocab_size-1`. Without it values are read as floats.
        in_size: The size of a vector step.
        covariate_size: `C` of the distribution's `covariates`.
        context_size: `C` of the distribution's `context`.
        key: Seeds the weights.
    """

    encoder: Encoder
    layers: list[Stacks]
    hidden: Dense
    output: Dense
    image_shape: tuple[int, ...] = eqx.field(static=True)

    _hints = Hints(is_neural=True)

    def __init__(
        self,
        image_shape: tuple[int, ...],
        out_size: int,
        *,
        width: int,
        depth: int,
        vocab_size: int | None = None,
        in_size: int | None = None,
        covariate_size: int | None = None,
        context_size: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        self.image_shape = as_shape("image_shape", image_shape)
        if len(self.image_shape) not in (2, 3) or 0 in self.image_shape:
            raise ValueError(f"`image_shape` must be (H, W) or (H, W, C), but got {image_shape}.")
        keys, channels = jax.random.split(key, 3 + as_count("depth", depth)), self._grid[2]
        inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        self.encoder = Encoder(inputs, as_count("width", width), keys[0], channels)
        self.hidden = Dense(width, width, key=keys[1])
        self.output = output_layer(width, channels * as_count("out_size", out_size), keys[2])
        self.layers = [Stacks(width, key) for key in keys[3:]]

    @property
    def traits(self) -> Traits:
        return Traits(has_cache=True, stays_finite=True, vocab_size=self.vocab_size)

    @property
    def vocab_size(self) -> int | None:
        return self.encoder.inputs.vocab_size

    @property
    def _grid(self) -> tuple[int, ...]:
        return (*self.image_shape, 1)[:3]

    def _on_grid(self, rows: Array) -> Float[Array, "lines columns channels width"]:
        padding = [(0, math.prod(self._grid) - len(rows)), (0, 0)]
        return jnp.pad(rows, padding).reshape(*self._grid, rows.shape[1])

    def _embed(self, x: Array, covariates: Array | None, context: Array | None) -> Array:
        self.encoder.inputs.check(x, covariates, context)
        embedded = jax.vmap(self.encoder.embed)(x, jnp.arange(len(x)) % self._grid[2])
        return self._on_grid(embedded + self.encoder.condition(covariates, context))

    def _stacks(self, pixels: Float[Array, "lines columns width"]) -> tuple[list, list]:
        vertical, horizontal = [delay(pixels, 1)], [_to_the_right(pixels, 1)]
        for layer in self.layers:
            v, h = vertical[-1], horizontal[-1]
            vertical.append(layer.down(delay(v, 1), v))
            horizontal.append(layer.across(_to_the_right(h, 1), h, vertical[-1]))
        return vertical, horizontal

    def _emit(self, features: Array, channel: Any) -> Array:
        hidden = features + jax.nn.gelu(self.hidden(features))
        weight, bias = (
            a.reshape(*a.shape[:-1], self._grid[2], -1)[..., channel, :]
            for a in jax.tree.leaves(self.output)
        )
        return hidden @ weight + bias

    def __call__(
        self, x: Array, covariates: Array | None = None, context: Array | None = None
    ) -> Float[Array, "rows out_size"]:
        require_rows(self, "image_shape", math.prod(self._grid), len(x))
        embedded = self._embed(x, covariates, context)
        own = self.encoder.condition(covariates, context) + jnp.zeros((len(x), embedded.shape[-1]))
        own, features, outputs = self._on_grid(own), self._stacks(embedded.sum(2))[1][-1], []
        for channel in range(self._grid[2]):
            outputs.append(self._emit(features + own[:, :, channel], channel))
            features = features + embedded[:, :, channel]
        return jnp.stack(outputs, 2).reshape(math.prod(self._grid), -1)[: len(x)]

    def prefill(
        self,
        prefix: Array,
        rows: int,
        covariates: Array | None = None,
        context: Array | None = None,
        **_: Array,
    ) -> _Cache:
        require_rows(self, "image_shape", math.prod(self._grid), rows)
        pixels = self._embed(prefix, covariates, context).sum(2)
        if len(prefix) == 0:
            line, count = jnp.zeros_like(pixels[0]), len(self.layers) + 1
            return _Cache(line, jnp.stack([line] * count), [line[0]] * count)
        i, j = divmod((len(prefix) - 1) // self._grid[2], self._grid[1])
        vertical, horizontal = self._stacks(pixels)
        lines = jnp.stack([v[i] for v in vertical])
        return _Cache(pixels[i], lines, [h[i, j] for h in horizontal])

    def _locate(self, t: Row) -> tuple[Any, Any]:
        _, columns, channels = self._grid
        return t // channels % columns, t % channels if channels > 1 else 0

    def predict(self, cache: _Cache, t: Row, **inputs: Array) -> tuple[Array, _Cache]:
        column, channel = self._locate(t)

        def next_line() -> Array:
            stack = [cache.line]
            for layer, above in zip(self.layers, cache.vertical):
                stack.append(layer.down(above, stack[-1]))
            return jnp.stack(stack)

        vertical = loops.cond((column == 0) & (channel == 0), next_line, lambda: cache.vertical)

        def next_pixel() -> list[Array]:
            stack = [jnp.where(column > 0, cache.line[column - 1], 0)]
            for layer, left, v in zip(self.layers, cache.horizontal, vertical[1:, column]):
                stack.append(layer.across(jnp.where(column > 0, left, 0), stack[-1], v))
            return stack

        horizontal = loops.cond(channel == 0, next_pixel, lambda: cache.horizontal)
        earlier = jnp.where(channel > 0, cache.line[column], 0)
        outputs = self._emit(horizontal[-1] + earlier + self.encoder.condition(**inputs), channel)
        return outputs, _Cache(cache.line, vertical, horizontal)

    def absorb(self, cache: _Cache, t: Row, value: Array, **inputs: Array) -> _Cache:
        column, channel = self._locate(t)
        pixel = self.encoder.embed(value, channel) + self.encoder.condition(**inputs)
        pixel += jnp.where(channel > 0, cache.line[column], 0)
        return cache._replace(line=lax.dynamic_update_index_in_dim(cache.line, pixel, column, 0))
