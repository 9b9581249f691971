"""A masked multilayer perceptron (Germain et al., 2015).

The inputs are arranged in *slots*. Slot `t` holds `x[t-1]` and row `t` of the covariates. Each unit
has a *degree*: a unit of degree `m` reads only the slots and the units up to degree `m`, and the
outputs of row `m` have that degree too. The units of each layer are sorted by degree.

Two groupings of the rows save time:

- Sampling goes through *blocks* of `_BLOCK_ROWS` rows. At the start of a block, one large product
  per layer sums all that its units receive from the earlier blocks.
- A *band* is a run of whole blocks. Its products leave out the units of the later bands, which its
  rows cannot read anyway.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._util.arrays import as_count, lookup
from .._util.hints import Hints
from ._interface import AbstractNetwork, Row, Traits
from ._lags import lagged
from ._neural import Dense, Sizes, normal_weights, require_rows

_MAX_EMBEDDING_SIZE = 16
_MIN_DIRECT_LAGS = 4
_BLOCK_ROWS = 48
_MAX_BANDS = 6

_Index = TypeVar("_Index", int, Array)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class _Cache(NamedTuple):
    last_features: Array  # the features of the last value
    layer_inputs: list[Array]  # the input of each layer, with zeros where it is not known yet
    sums: list[Array]  # what each layer's units in this block of rows have received so far


class MADE(AbstractNetwork):
    """A masked multilayer perceptron, for events of a fixed size such as the rows of a table.

    The network maps `(rows, *step_shape)` values to `(rows, out_size)` outputs, with different
    weights for each row. Masks on the weights let a row read only the earlier values (Germain et
    al., 2015). The last few values also reach each row directly, so that every earlier value
    matters even if `width < size`.

    A `MADE` learns one order. For missing cells and arbitrary conditionals, use `AnyOrder`.

    Args:
        size: The most rows that the network can read, including the prefix. For a table, this is
            the number of columns.
        out_size: The number of outputs per row, which is the head's `num_params`.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        vocab_size: The number of classes, if the values are the integers `0..vocab_size-1`. Each
            class then gets a learnt embedding. Without it, the values are read as floats, and
            should be of about unit size.
        in_size: The number of entries in each step, if the steps are vectors.
        covariate_size: The number of columns of the distribution's `covariates`, if it has any.
        context_size: The size of the distribution's `context`, if it has one.
        key: A JAX random key for the initial weights.

    Examples:
        The probabilities of the four outcomes of two bits sum to 1.

        >>> from ardist import heads, networks
        >>> network = networks.MADE(2, 1, width=8, depth=1, key=jax.random.key(0))
        >>> d = ardist.AutoregressiveDistribution(network, heads.Bernoulli(), 2)
        >>> log_probs = d.log_prob([[0, 0], [0, 1], [1, 0], [1, 1]])
        >>> round(float(jnp.exp(log_probs).sum()), 3)
        1.0
    """

    layers: list[Dense]
    direct: Float[Array, "lags features size out_size"]  # from the latest slots to the outputs
    embedding: Float[Array, "vocab_size embedding"] | None
    context: list[Dense] | None  # maps the context into the first layer, and into the last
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
        self.size = as_count("size", size)
        out_size = as_count("out_size", out_size)
        width = as_count("width", width)
        depth = as_count("depth", depth)
        self.inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        keys = iter(jax.random.split(key, depth + 5))
        embedding_size = min(vocab_size or 1, _MAX_EMBEDDING_SIZE)
        self.embedding = None
        if vocab_size is not None:
            self.embedding = normal_weights(next(keys), (vocab_size, embedding_size))
        slot_size = self.inputs.components * embedding_size + (covariate_size or 0)
        layer_sizes = [size * slot_size, *[width] * depth, size * out_size]
        self.layers = [
            Dense(num_sources, num_units, key=next(keys))
            for num_sources, num_units in pairwise(layer_sizes)
        ]
        # The direct lags must span the distance between the degrees of neighbouring hidden units.
        num_lags = min(max(_ceil_div(size, width), _MIN_DIRECT_LAGS), size)
        direct_shape = num_lags, slot_size, size, out_size
        self.direct = normal_weights(next(keys), direct_shape, 10.0 * num_lags * slot_size)
        self.context = None
        if context_size is not None:
            self.context = [
                Dense(context_size, num_units, use_bias=False, key=next(keys))
                for num_units in (width, size * out_size)
            ]

    @property
    def traits(self) -> Traits:
        return Traits(has_cache=True, stays_finite=True, vocab_size=self.vocab_size)

    @property
    def vocab_size(self) -> int | None:
        return self.inputs.vocab_size

    def _degrees(self, units: Array, num_units: int) -> Array:
        """Returns the degrees of the units with these indices, in a layer of `num_units`.

        Slots, hidden units and outputs are all spread evenly over the rows.
        """
        if num_units % self.size == 0:
            return units // (num_units // self.size)
        return units * self.size // num_units

    def _count_below(self, num_units: int, t: _Index) -> _Index:
        """Returns how many units have a degree below `t`, in a layer of `num_units`."""
        quotient, remainder = divmod(num_units, self.size)
        return t * quotient + ((t * remainder + self.size - 1) // self.size if remainder else 0)

    @property
    def _band_edges(self) -> list[int]:
        """The first row of each band, followed by the end of the last band."""
        num_blocks = _ceil_div(self.size, _BLOCK_ROWS)
        num_bands = min(max(num_blocks // 2, 1), _MAX_BANDS)
        return [
            min(num_blocks * i // num_bands * _BLOCK_ROWS, self.size) for i in range(num_bands + 1)
        ]

    def _unit_slice(self, num_units: int, t: _Index, num_rows: int) -> tuple[Array, int]:
        """Returns the start and size of a slice of units that covers `num_rows` degrees from `t`.

        The size does not depend on `t`, so the slice may include units of other degrees too.
        """
        slice_size = min(_ceil_div(num_rows * num_units, self.size), num_units)
        return jnp.minimum(self._count_below(num_units, t), num_units - slice_size), slice_size

    def _features(self, value: Array) -> Array:
        """Returns the flat vector that stands for one value in its slot."""
        if self.embedding is None:
            return value.reshape(-1).astype(jnp.result_type(value, self.direct))
        return lookup(self.embedding, value.reshape(-1)).reshape(-1)

    def _biases(self, context: Array | None) -> list[Array]:
        """Returns each layer's bias. The first and the last include the effect of the context."""
        biases = [cast(Array, layer.bias) for layer in self.layers]
        if self.context is not None and context is not None:
            biases[0] = biases[0] + self.context[0](context)
            biases[-1] = biases[-1] + self.context[1](context)
        return biases

    def _activations(
        self, x: Array, covariates: Array | None, context: Array | None
    ) -> list[Array]:
        """Returns the slots, each hidden layer and the last layer's outputs, as flat vectors."""
        self.inputs.check(x, covariates, context)
        slots = lagged(jax.vmap(self._features)(x), [1])[:, 0]
        if covariates is not None:
            slots = jnp.concatenate([slots, covariates], 1)
        activations = [jnp.pad(slots, [(0, self.size - len(x)), (0, 0)]).ravel()]
        for layer, bias in zip(self.layers, self._biases(context)):
            h = self._masked_product(activations[-1], layer.weight) + bias
            activations.append(h if layer is self.layers[-1] else jax.nn.gelu(h))
        return activations

    def _masked_product(self, h: Array, weight: Array) -> Array:
        """Returns `h @ weight`, without the weights from a higher degree to a lower one."""
        num_sources, num_units = weight.shape
        source_degrees = self._degrees(jnp.arange(num_sources), num_sources)
        unit_degrees = self._degrees(jnp.arange(num_units), num_units)
        cuts = [self._count_below(num_units, row) for row in self._band_edges[1:-1]]
        bands = zip(self._band_edges[1:], jnp.split(unit_degrees, cuts), jnp.split(weight, cuts, 1))
        products = []
        for end_row, band_degrees, band_weight in bands:
            end = self._count_below(num_sources, end_row)
            sources = h[:end]
            is_readable = source_degrees[:end, None] <= band_degrees
            products.append(sources @ jnp.where(is_readable, band_weight[:end], 0))
        return jnp.concatenate(products)

    def __call__(
        self, x: Array, covariates: Array | None = None, context: Array | None = None
    ) -> Float[Array, "rows out_size"]:
        require_rows(self, "size", self.size, len(x))
        slots, *_, outputs = self._activations(x, covariates, context)
        recent_slots = lagged(slots.reshape(self.size, -1), range(len(self.direct)))
        weights = jnp.unstack(self.direct)  # JAX cannot iterate over a long array while it traces.
        direct_outputs = sum(
            (recent_slots[:, lag].T[..., None] * weight).sum(0)
            for lag, weight in enumerate(weights)
        )
        return (outputs.reshape(self.size, -1) + direct_outputs)[: len(x)]

    def _block_sums(
        self, layer_inputs: list[Array], t: _Index, context: Array | None, end_row: int
    ) -> list[Array]:
        """Returns, for each layer, what its units in the block of row `t` have received so far.

        Only the inputs of a degree below `end_row` are read, so all the later ones must be zero.
        """
        sums = []
        for layer, bias, h in zip(self.layers, self._biases(context), layer_inputs):
            block_start, block_size = self._unit_slice(len(bias), t - t % _BLOCK_ROWS, _BLOCK_ROWS)
            end = self._count_below(len(h), end_row)
            weight = lax.dynamic_slice(layer.weight, (0, block_start), (end, block_size))
            sums.append(h[:end] @ weight + lax.dynamic_slice_in_dim(bias, block_start, block_size))
        return sums

    def prefill(
        self,
        prefix: Array,
        rows: int,
        covariates: Array | None = None,
        context: Array | None = None,
        **_: Array,
    ) -> _Cache:
        def zero_later_units(h: Array) -> Array:
            if len(prefix) == 0:
                return jnp.zeros_like(h)
            return jnp.where(self._degrees(jnp.arange(len(h)), len(h)) < len(prefix), h, 0)

        require_rows(self, "size", self.size, rows)
        activations = self._activations(prefix, covariates, context)
        layer_inputs = [zero_later_units(h) for h in activations[:-1]]
        last_features = jax.vmap(self._features)(prefix)[-1:].sum(0)  # zeros if there is no prefix
        sums = self._block_sums(layer_inputs, len(prefix), context, len(prefix))
        return _Cache(last_features, layer_inputs, sums)

    def predict(
        self,
        cache: _Cache,
        t: Row,
        covariates: Array | None = None,
        context: Array | None = None,
        **_: Array,
    ) -> tuple[Array, _Cache]:
        # `h` holds the activations of degree `t`: first slot `t`, and then those of each layer.
        h = cache.last_features
        if covariates is not None:
            h = jnp.append(h, covariates)
        sums = list(cache.sums)
        layer_inputs = []
        for i, (layer, layer_input) in enumerate(zip(self.layers, cache.layer_inputs)):
            num_sources, num_units = layer.weight.shape
            # Store `h` in this layer's input.
            start, size = self._unit_slice(num_sources, t, 1)
            if num_sources % self.size:  # The slice may then include units of other degrees.
                h = jnp.where(self._degrees(start + jnp.arange(size), num_sources) == t, h, 0)
                input_slice = h + lax.dynamic_slice_in_dim(layer_input, start, size)
            else:
                input_slice = h
            layer_inputs.append(lax.dynamic_update_slice_in_dim(layer_input, input_slice, start, 0))
            # Add the effect of `h` to the sums of all the units in this block.
            block_start, block_size = self._unit_slice(num_units, t - t % _BLOCK_ROWS, _BLOCK_ROWS)
            weight = lax.dynamic_slice(layer.weight, (start, block_start), (size, block_size))
            sums[i] = sums[i] + (h[:, None] * weight).sum(0)
            # The sums of the units of degree `t` are now complete.
            start, size = self._unit_slice(num_units, t, 1)
            h = sums[i][start - block_start + jnp.arange(size)]
            if layer is not self.layers[-1]:
                h = jax.nn.gelu(h)
        # After the last row of a block, compute the sums of the next block. Doing so after the
        # writes above, and not before those of the next row, lets XLA write in place.
        next_block_sums = [
            partial(self._block_sums, layer_inputs, t + 1, context, end_row)
            for end_row in self._band_edges[1:]
        ]
        band = sum(t >= edge for edge in self._band_edges[1:-1])
        branch = jnp.where((t + 1) % _BLOCK_ROWS, 0, 1 + band)
        sums = lax.switch(branch, [lambda: sums, *next_block_sums])
        outputs = h + self._direct_outputs(layer_inputs[0], t)
        return outputs, _Cache(cache.last_features, layer_inputs, sums)

    def _direct_outputs(self, slots: Array, t: Row) -> Array:
        """Returns what the latest slots add directly to the outputs of row `t`."""
        slots = slots.reshape(self.size, -1)
        weights = self.direct[:, :, t]
        # Before the start the index wraps to the last slots, which are still zero.
        return (slots[t - jnp.arange(len(weights)), :, None] * weights).sum((0, 1))

    def absorb(self, cache: _Cache, t: Row, value: Array, **inputs: Array) -> _Cache:
        return cache._replace(last_features=self._features(value))
