"""A gated PixelCNN (van den Oord et al., 2016).

A vertical stack of layers reads the lines above a pixel, and a horizontal stack reads the pixels to
its left, so there is no blind spot. A small perceptron then adds the pixel's earlier channels. The
rows of an image are called *lines* here, because a *row* of a network is one channel of one pixel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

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


def _shift_right(x: Float[Array, "*lines columns width"], shift: int) -> Array:
    """Moves each line `shift` columns to the right, or left if it is negative, and adds zeros."""
    padding = [(0, 0, 0)] * (x.ndim - 2) + [(shift, -shift, 0), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


class Stacks(eqx.Module):
    """One layer of the vertical stack, and one of the horizontal stack."""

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

    def vertical_layer(self, v_above: Array, v: Array) -> Array:
        """Applies a gated 2 x 3 convolution to the vertical features of two adjacent lines."""
        taps = [_shift_right(line, shift) for line in (v_above, v) for shift in (1, 0, -1)]
        return v + gate(self.vertical(jnp.concatenate(taps, -1)))

    def horizontal_layer(self, h_left: Array, h: Array, v: Array) -> Array:
        """Combines the horizontal features of a pixel and its left neighbour with the vertical."""
        pre_activations = self.horizontal(jnp.concatenate([h_left, h], -1)) + self.link(v)
        return h + self.residual(gate(pre_activations))


class _Cache(NamedTuple):
    line: Array  # the embeddings of this line's pixels so far
    # The vertical stack's input on this line, followed by each layer's output. This is one array,
    # because XLA would copy a list of arrays at every pixel.
    vertical: Array
    horizontal: list[Array]  # the horizontal stack's input at this pixel, and each layer's output


class PixelCNN(AbstractNetwork):
    """A gated convolutional network for grey or colour images (van den Oord et al., 2016).

    The network maps `(rows, *step_shape)` values to `(rows, out_size)` outputs, with a row for each
    channel of each pixel. A pixel sees the `depth + 1` lines above it, out to at least `depth`
    columns on either side, and the `depth + 1` pixels to its left.

    The convolutions assume the default order, which goes through the image line by line. Under any
    other order the density is still exact, but the network no longer sees a pixel's neighbours.

    Args:
        image_shape: `(H, W)`, or `(H, W, C)` for colour. The channels of a pixel are modelled one
            after another. The prefix and the steps must fit in one image together.
        out_size: The number of outputs per row, which is the head's `num_params`.
        width: The number of feature channels in each layer.
        depth: The number of layers.
        vocab_size: The number of classes, if the values are the integers `0..vocab_size-1`. Each
            class then gets a learnt embedding. Without it, the values are read as floats, and
            should be of about unit size.
        in_size: The number of entries in each step, if the steps are vectors.
        covariate_size: The number of columns of the distribution's `covariates`, if it has any.
        context_size: The size of the distribution's `context`, if it has one.
        key: A JAX random key for the initial weights.

    Examples:
        A model of binary 4 x 4 images has a term for each pixel.

        >>> from ardist import heads, networks
        >>> network = networks.PixelCNN((4, 4), 1, width=4, depth=1, key=jax.random.key(0))
        >>> d = ardist.AutoregressiveDistribution(network, heads.Bernoulli(), (4, 4))
        >>> d.step_log_probs(np.eye(4)).shape
        (4, 4)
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
        keys = jax.random.split(key, 3 + as_count("depth", depth))
        _, _, num_channels = self._grid
        input_sizes = Sizes(vocab_size, in_size, covariate_size, context_size)
        self.encoder = Encoder(input_sizes, as_count("width", width), keys[0], num_channels)
        self.hidden = Dense(width, width, key=keys[1])
        self.output = output_layer(width, num_channels * as_count("out_size", out_size), keys[2])
        self.layers = [Stacks(width, key) for key in keys[3:]]

    @property
    def traits(self) -> Traits:
        return Traits(has_cache=True, stays_finite=True, vocab_size=self.vocab_size)

    @property
    def vocab_size(self) -> int | None:
        return self.encoder.inputs.vocab_size

    @property
    def _grid(self) -> tuple[int, ...]:
        """The numbers of lines, columns and channels. A grey image has one channel."""
        return (*self.image_shape, 1)[:3]

    def _on_grid(self, rows: Array) -> Float[Array, "lines columns channels width"]:
        """Arranges a vector for each row as an image, with zeros after the last row."""
        padding = [(0, math.prod(self._grid) - len(rows)), (0, 0)]
        return jnp.pad(rows, padding).reshape(*self._grid, rows.shape[1])

    def _embed(
        self, x: Array, covariates: Array | None, context: Array | None
    ) -> Float[Array, "lines columns channels width"]:
        self.encoder.inputs.check(x, covariates, context)
        _, _, num_channels = self._grid
        embeddings = jax.vmap(self.encoder.embed)(x, jnp.arange(len(x)) % num_channels)
        return self._on_grid(embeddings + self.encoder.condition(covariates, context))

    def _run_stacks(
        self, pixels: Float[Array, "lines columns width"]
    ) -> tuple[list[Array], list[Array]]:
        """Returns the input and each layer's output, for the vertical and the horizontal stack."""
        vertical = [delay(pixels, 1)]
        horizontal = [_shift_right(pixels, 1)]
        for layer in self.layers:
            v, h = vertical[-1], horizontal[-1]
            vertical.append(layer.vertical_layer(delay(v, 1), v))
            horizontal.append(layer.horizontal_layer(_shift_right(h, 1), h, vertical[-1]))
        return vertical, horizontal

    def _channel_outputs(self, features: Array, channel: Array | int) -> Array:
        """Applies the final perceptron, with the output weights of one channel."""
        _, _, num_channels = self._grid
        hidden = features + jax.nn.gelu(self.hidden(features))
        weight, bias = (
            array.reshape(*array.shape[:-1], num_channels, -1)[..., channel, :]
            for array in jax.tree.leaves(self.output)
        )
        return hidden @ weight + bias

    def __call__(
        self, x: Array, covariates: Array | None = None, context: Array | None = None
    ) -> Float[Array, "rows out_size"]:
        require_rows(self, "image_shape", math.prod(self._grid), len(x))
        embeddings = self._embed(x, covariates, context)
        _, _, num_channels, width = embeddings.shape
        conditioning = self.encoder.condition(covariates, context) + jnp.zeros((len(x), width))
        conditioning = self._on_grid(conditioning)
        _, horizontal = self._run_stacks(embeddings.sum(2))
        features = horizontal[-1]
        outputs = []
        for channel in range(num_channels):
            outputs.append(self._channel_outputs(features + conditioning[:, :, channel], channel))
            features = features + embeddings[:, :, channel]  # The later channels see this one.
        return jnp.stack(outputs, 2).reshape(math.prod(self._grid), -1)[: len(x)]

    def prefill(
        self,
        prefix: Array,
        rows: int,
        covariates: Array | None = None,
        context: Array | None = None,
        **_inputs: Array,
    ) -> _Cache:
        require_rows(self, "image_shape", math.prod(self._grid), rows)
        pixels = self._embed(prefix, covariates, context).sum(2)
        if len(prefix) == 0:
            blank_line = jnp.zeros_like(pixels[0])
            stack_size = len(self.layers) + 1
            blank_vertical = jnp.stack([blank_line] * stack_size)
            return _Cache(blank_line, blank_vertical, [blank_line[0]] * stack_size)
        _, num_columns, num_channels = self._grid
        line, column = divmod((len(prefix) - 1) // num_channels, num_columns)  # of the last pixel
        vertical, horizontal = self._run_stacks(pixels)
        line_vertical = jnp.stack([v[line] for v in vertical])
        return _Cache(pixels[line], line_vertical, [h[line, column] for h in horizontal])

    def _column_and_channel(self, t: Row) -> tuple[Array, Array | int]:
        _, num_columns, num_channels = self._grid
        column = t // num_channels % num_columns
        channel = t % num_channels if num_channels > 1 else 0
        return column, channel

    def predict(self, cache: _Cache, t: Row, **inputs: Array) -> tuple[Array, _Cache]:
        column, channel = self._column_and_channel(t)

        def vertical_of_next_line() -> Array:
            stack = [cache.line]
            for layer, v_above in zip(self.layers, cache.vertical):
                stack.append(layer.vertical_layer(v_above, stack[-1]))
            return jnp.stack(stack)

        is_line_start = (column == 0) & (channel == 0)
        vertical = loops.cond(is_line_start, vertical_of_next_line, lambda: cache.vertical)

        def horizontal_of_next_pixel() -> list[Array]:
            stack = [jnp.where(column > 0, cache.line[column - 1], 0)]
            for layer, h_left, v in zip(self.layers, cache.horizontal, vertical[1:, column]):
                stack.append(layer.horizontal_layer(jnp.where(column > 0, h_left, 0), stack[-1], v))
            return stack

        horizontal = loops.cond(channel == 0, horizontal_of_next_pixel, lambda: cache.horizontal)
        earlier_channels = jnp.where(channel > 0, cache.line[column], 0)
        features = horizontal[-1] + earlier_channels + self.encoder.condition(**inputs)
        return self._channel_outputs(features, channel), _Cache(cache.line, vertical, horizontal)

    def absorb(self, cache: _Cache, t: Row, value: Array, **inputs: Array) -> _Cache:
        column, channel = self._column_and_channel(t)
        pixel = self.encoder.embed(value, channel) + self.encoder.condition(**inputs)
        pixel += jnp.where(channel > 0, cache.line[column], 0)
        return cache._replace(line=lax.dynamic_update_index_in_dim(cache.line, pixel, column, 0))
