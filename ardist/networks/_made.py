"""A masked multilayer perceptron (Germain et al., 2015).

*Slot* `t` holds `x[t-1]` and row `t` of the covariates. A hidden unit of *degree* `m` reads the
slots and the units up to `m`, and so does row `m` of the outputs. Units are sorted by degree.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._util.arrays import as_count, lookup
from .._util.hints import Hints
from ._interface import AbstractNetwork, Row, Traits
from ._lags import lagged
from ._neural import Dense, Sizes, normal, require_rows

_EMBEDDING_SIZE = 16
_DIRECT_LAGS = 4
_BLOCK = 48
_MAX_BANDS = 6


class _Cache(NamedTuple):
    previous: Array  # the features of the last value
    known: list[Array]  # the input of each layer; zero where it is not known yet
    sums: list[Array]  # what each layer's units in this block of rows have received so far


class MADE(AbstractNetwork):
    """A masked perceptron over a fixed number of rows, with other weights for each.

    Maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. The last few values also
    reach each row directly, so that every earlier value matters even if `width < size`.

    Args:
        size: The most rows that it can read, prefix included.
        out_size: Outputs per step: the head's `num_params`.
        width: Units per hidden layer.
        depth: The number of hidden layers.
        vocab_size: Embeds the integers `0..vocab_size-1`. Without it values are read as floats.
        in_size: The size of a vector step.
        covariate_size: `C` of the distribution's `covariates`.
        context_size: `C` of the distribution's `context`.
        key: Seeds the weights.
    """

    layers: list[Dense]
    direct: Float[Array, "lags features size out_size"]
    embedding: Float[Array, "vocab_size embedding"] | None
    context: list[Dense] | None  # into the first layer, and into the last
    inputs: Sizes
    size: int = eqx.field(static=True)

    _hints = Hints(is_neural=True)

    def __init__(
        self,
        size: int,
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
        self.size, out_size = as_count("size", size), as_count("out_size", out_size)
        width, depth = as_count("width", width), as_count("depth", depth)
        self.inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        keys = iter(jax.random.split(key, depth + 5))
        per_value = min(vocab_size or 1, _EMBEDDING_SIZE)
        self.embedding = None if vocab_size is None else normal(next(keys), (vocab_size, per_value))
        features = self.inputs.components * per_value + (covariate_size or 0)
        sizes = [size * features, *[width] * depth, size * out_size]
        self.layers = [Dense(a, b, key=next(keys)) for a, b in pairwise(sizes)]
        lags = min(max(-(-size // width), _DIRECT_LAGS), size)
        shape = lags, features, size, out_size
        self.direct = normal(next(keys), shape, 10.0 * lags * features)
        self.context = None
        if context_size is not None:
            self.context = [
                Dense(context_size, units, use_bias=False, key=next(keys))
                for units in (width, size * out_size)
            ]

    @property
    def traits(self) -> Traits:
        return Traits(has_cache=True, stays_finite=True, vocab_size=self.vocab_size)

    @property
    def vocab_size(self) -> int | None:
        return self.inputs.vocab_size

    def _degrees(self, units: Array, count: int) -> Array:
        """Slots, hidden units and outputs alike are spread evenly over the rows."""
        if count % self.size == 0:
            return units // (count // self.size)
        return units * self.size // count

    def _below(self, count: int, t: Row | int) -> Any:
        """How many of `count` units have a degree below `t`."""
        quotient, rest = divmod(count, self.size)
        return t * quotient + ((t * rest + self.size - 1) // self.size if rest else 0)

    @property
    def _edges(self) -> list[int]:
        """Cuts the rows into bands. Each skips the later bands' units, which it cannot read."""
        blocks = -(-self.size // _BLOCK)
        bands = min(max(blocks // 2, 1), _MAX_BANDS)
        return [min(blocks * i // bands * _BLOCK, self.size) for i in range(bands + 1)]

    def _window(self, count: int, t: Row | int, rows: int) -> tuple[Any, int]:
        """The start and size of a slice of `count` units that covers `rows` degrees from `t`."""
        span = min(-(-rows * count // self.size), count)
        return jnp.minimum(self._below(count, t), count - span), span

    def _features(self, value: Array) -> Array:
        if self.embedding is None:
            return value.reshape(-1).astype(jnp.result_type(value, self.direct))
        return lookup(self.embedding, value.reshape(-1)).reshape(-1)

    def _biases(self, context: Array | None) -> list[Any]:
        biases: list[Any] = [layer.bias for layer in self.layers]
        if self.context is not None and context is not None:
            biases[0] = biases[0] + self.context[0](context)
            biases[-1] = biases[-1] + self.context[1](context)
        return biases

    def _pass(self, x: Array, covariates: Array | None, context: Array | None) -> list[Array]:
        """The slots, each hidden layer, and the last layer's outputs."""
        self.inputs.check(x, covariates, context)
        slots = lagged(jax.vmap(self._features)(x), [1])[:, 0]
        slots = slots if covariates is None else jnp.concatenate([slots, covariates], 1)
        found = [jnp.pad(slots, [(0, self.size - len(x)), (0, 0)]).ravel()]
        for layer, bias in zip(self.layers, self._biases(context)):
            h = self._masked_product(found[-1], layer.weight) + bias
            found.append(h if layer is self.layers[-1] else jax.nn.gelu(h))
        return found

    def _masked_product(self, h: Array, weight: Array) -> Array:
        sources, units = (self._degrees(jnp.arange(n), n) for n in weight.shape)
        cuts, products = [self._below(len(units), row) for row in self._edges[1:-1]], []
        for row, own, band in zip(
            self._edges[1:], jnp.split(units, cuts), jnp.split(weight, cuts, 1)
        ):
            end = self._below(len(sources), row)
            products.append(h[:end] @ jnp.where(sources[:end, None] <= own, band[:end], 0))
        return jnp.concatenate(products)

    def __call__(
        self, x: Array, covariates: Array | None = None, context: Array | None = None
    ) -> Float[Array, "rows out_size"]:
        require_rows(self, "size", self.size, len(x))
        slots, *_, outputs = self._pass(x, covariates, context)
        recent = lagged(slots.reshape(self.size, -1), range(len(self.direct)))
        weights = jnp.unstack(self.direct)  # JAX cannot iterate over a long array while it traces.
        direct = sum((recent[:, k].T[..., None] * w).sum(0) for k, w in enumerate(weights))
        return (outputs.reshape(self.size, -1) + direct)[: len(x)]

    def _block_sums(
        self, known: list[Array], t: Row | int, context: Array | None, end_row: int
    ) -> list[Array]:
        """One large product per block of rows leaves only small ones for each row."""
        sums = []
        for layer, bias, h in zip(self.layers, self._biases(context), known):
            first, span = self._window(len(bias), t - t % _BLOCK, _BLOCK)
            end = self._below(len(h), end_row)
            weight = lax.dynamic_slice(layer.weight, (0, first), (end, span))
            sums.append(h[:end] @ weight + lax.dynamic_slice_in_dim(bias, first, span))
        return sums

    def prefill(
        self,
        prefix: Array,
        rows: int,
        covariates: Array | None = None,
        context: Array | None = None,
        **_: Array,
    ) -> _Cache:
        require_rows(self, "size", self.size, rows)
        known = self._pass(prefix, covariates, context)[:-1]
        known = [
            jnp.where(self._degrees(jnp.arange(len(h)), len(h)) < len(prefix), h, 0)
            if len(prefix)
            else jnp.zeros_like(h)
            for h in known
        ]
        previous = jax.vmap(self._features)(prefix)[-1:].sum(0)
        return _Cache(previous, known, self._block_sums(known, len(prefix), context, len(prefix)))

    def predict(
        self,
        cache: _Cache,
        t: Row,
        covariates: Array | None = None,
        context: Array | None = None,
        **_: Array,
    ) -> tuple[Array, _Cache]:
        new = cache.previous if covariates is None else jnp.append(cache.previous, covariates)
        sums = list(cache.sums)
        known = []
        for i, (layer, h) in enumerate(zip(self.layers, cache.known)):
            sources, units = layer.weight.shape
            first, count = self._window(sources, t, 1)
            if sources % self.size:
                new = jnp.where(self._degrees(first + jnp.arange(count), sources) == t, new, 0)
                stored = new + lax.dynamic_slice_in_dim(h, first, count)
            else:
                stored = new
            known.append(lax.dynamic_update_slice_in_dim(h, stored, first, 0))
            block, span = self._window(units, t - t % _BLOCK, _BLOCK)
            weight = lax.dynamic_slice(layer.weight, (first, block), (count, span))
            sums[i] = sums[i] + (new[:, None] * weight).sum(0)
            first, count = self._window(units, t, 1)
            new = sums[i][first - block + jnp.arange(count)]
            new = new if layer is self.layers[-1] else jax.nn.gelu(new)
        # Starting the next block after the writes, not before them, lets XLA write in place.
        by_band = [partial(self._block_sums, known, t + 1, context, end) for end in self._edges[1:]]
        band = sum(t >= edge for edge in self._edges[1:-1])
        sums = lax.switch(jnp.where((t + 1) % _BLOCK, 0, 1 + band), [lambda: sums, *by_band])
        return new + self._direct_at(known[0], t), _Cache(cache.previous, known, sums)

    def _direct_at(self, slots: Array, t: Row) -> Array:
        slots, weights = slots.reshape(self.size, -1), self.direct[:, :, t]
        # Before the start the index wraps to the last slots, which are still zero.
        return (slots[t - jnp.arange(len(weights)), :, None] * weights).sum((0, 1))

    def absorb(self, cache: _Cache, t: Row, value: Array, **inputs: Array) -> _Cache:
        return cache._replace(previous=self._features(value))
