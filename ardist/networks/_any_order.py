"""A neural network with one set of weights for every order.

As in orderless NADE (Uria et al., 2014), a row starts from a sum of the earlier values' embeddings.
Here each pair of positions has a weight in that sum, so a row can single out the values that matter
to it. The full pass works on the values in stored position, so no weight has to be gathered.
"""

from __future__ import annotations

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._util.arrays import as_count
from .._util.hints import Hints
from ._interface import AbstractNetwork, Row, Traits
from ._neural import Dense, Encoder, Sizes, normal_weights, require_rows

# This factor raises the learning rate of the pairwise weights, which must move further than the
# other weights during training.
_PAIR_RATE = 3.0


class AnyOrder(AbstractNetwork):
    """A neural network for the rows of a table, which works in every `order`.

    The network maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. It reads each
    earlier value together with its position, and `fit` trains it in fresh random orders. It takes
    `observed=` under any head, so missing cells are integrated out, and any marginal or conditional
    density costs one `log_prob`.

    Each order gives an exactly normalised distribution, but two orders give slightly different
    ones. Time and memory grow with the square of `size`.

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
        The marginal probabilities of the two values of the last column sum to 1.

        >>> from ardist import heads, networks
        >>> network = networks.AnyOrder(3, 2, width=8, depth=1, vocab_size=2, key=jax.random.key(0))
        >>> d = ardist.AutoregressiveDistribution(network, heads.Categorical(2), 3)
        >>> marginal = d.replace(observed=[False, False, True])
        >>> log_probs = marginal.log_prob([[np.nan, np.nan, 0], [np.nan, np.nan, 1]])
        >>> round(float(jnp.exp(log_probs).sum()), 3)
        1.0
    """

    encoder: Encoder
    presence: Float[Array, "size width"]  # embeds the fact that a position is known
    pairs: Float[Array, "size size"]  # `pairs[i, j]` sets the weight of position `j` in sum `i`
    gains: Float[Array, "size width"]  # rescales the sum at each position
    queries: Float[Array, "size width"]  # embeds the position that is being predicted
    layers: list[Dense]
    output: Float[Array, "size width out_size"]
    output_bias: Float[Array, "size out_size"]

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
        size = as_count("size", size)
        out_size = as_count("out_size", out_size)
        width = as_count("width", width)
        keys = jax.random.split(key, 2 + as_count("depth", depth))
        input_sizes = Sizes(vocab_size, in_size, covariate_size, context_size)
        encoder = Encoder(input_sizes, width, keys[0], channels=size)
        self.encoder = eqx.tree_at(lambda e: e.values, encoder, encoder.values / math.sqrt(size))
        self.presence = self.gains = jnp.zeros((size, width))
        self.pairs = jnp.zeros((size, size))
        self.queries = normal_weights(keys[1], (size, width), 1 / 0.3)
        self.layers = [Dense(width, width, key) for key in keys[3:]]
        self.output = normal_weights(keys[2], (size, width, out_size), 10 * math.sqrt(width))
        self.output_bias = jnp.zeros((size, out_size))

    @property
    def size(self) -> int:
        return len(self.pairs)

    @property
    def vocab_size(self) -> int | None:
        return self.encoder.inputs.vocab_size

    @property
    def traits(self) -> Traits:
        return Traits(
            has_cache=True,
            stays_finite=True,
            vocab_size=self.vocab_size,
            gaps="steps",
            reads_positions=True,
        )

    def _embed(
        self, value: Array, position: Array, covariates: Array | None, observed: Array | None
    ) -> Float[Array, " width"]:
        """Returns what one value adds to the sums of the later rows, which is 0 for a gap."""
        is_observed = True if observed is None else observed.all()
        embedding = self.encoder.embed(jnp.where(is_observed, value, 0), position)
        embedding = embedding + self.presence[position]
        return jnp.where(is_observed, embedding + self.encoder.condition(covariates) / self.size, 0)

    def _outputs_from_sums(
        self, sums: Array, position: Array | slice, covariates: Array | None, context: Array | None
    ) -> Array:
        """Returns the outputs at one position, or at a slice of them, from the weighted sums."""
        h = sums * (1 + self.gains[position]) + self.queries[position]
        h += self.encoder.condition(covariates, context)
        # A quarter of the units stay linear, because in many tables the columns depend on each
        # other almost linearly.
        h = jnp.where(jnp.arange(h.shape[-1]) < h.shape[-1] // 4, h, jax.nn.gelu(h))
        for layer in self.layers:
            h += jax.nn.gelu(layer(h))
        return jnp.einsum("...w,...wo->...o", h, self.output[position]) + self.output_bias[position]

    def _by_position(
        self, x: Array, positions: Array | None, covariates: Array | None, observed: Array | None
    ) -> tuple[Int[Array, " size"], Float[Array, "size width"], Array | None]:
        """Rearranges the rows into stored position.

        Returns:
            For each position, the first row that holds it, its embedding, and its covariates. A
            position that no row holds gets the row `len(x)`, and zeros.
        """
        rows = jnp.arange(len(x))
        first_rows = jnp.full(self.size, len(x))
        first_rows = first_rows.at[rows if positions is None else positions].min(rows)

        def to_positions(array: Array) -> Array:
            zero_row = jnp.zeros((1, *array.shape[1:]), array.dtype)
            return jnp.concatenate([array, zero_row])[first_rows]

        is_observed = jnp.ones(x.shape, bool) if observed is None else observed
        x, covariates, is_observed = jax.tree.map(to_positions, (x, covariates, is_observed))
        embeddings = jax.vmap(self._embed)(x, jnp.arange(self.size), covariates, is_observed)
        return first_rows, embeddings, covariates

    def __call__(
        self,
        x: Array,
        covariates: Array | None = None,
        context: Array | None = None,
        *,
        positions: Int[Array, " rows"] | None = None,
        observed: Bool[Array, "rows *step"] | None = None,
    ) -> Float[Array, "rows out_size"]:
        require_rows(self, "size", self.size, len(x))
        self.encoder.inputs.check(x, covariates, context)
        first_rows, embeddings, covariates = self._by_position(x, positions, covariates, observed)
        is_earlier = first_rows < first_rows[:, None]
        weights = jnp.where(is_earlier, 1 + _PAIR_RATE * self.pairs, 0)
        outputs = self._outputs_from_sums(weights @ embeddings, slice(None), covariates, context)
        return outputs[: len(x)] if positions is None else outputs[positions]

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Float[Array, "size width"]:
        """Caches the embedding at each position, with zeros where the value is not known yet."""
        require_rows(self, "size", self.size, rows)
        _, embeddings, _ = self._by_position(
            prefix, inputs.get("positions"), inputs.get("covariates"), inputs.get("observed")
        )
        return embeddings

    def predict(self, cache: Array, t: Row, **inputs: Array) -> tuple[Array, Array]:
        position = inputs.get("positions", t)
        sums = ((1 + _PAIR_RATE * self.pairs[position])[:, None] * cache).sum(0)
        covariates, context = inputs.get("covariates"), inputs.get("context")
        return self._outputs_from_sums(sums, position, covariates, context), cache

    def absorb(self, cache: Array, t: Row, value: Array, **inputs: Array) -> Array:
        position = inputs.get("positions", t)
        embedding = self._embed(value, position, inputs.get("covariates"), inputs.get("observed"))
        return cache.at[position].set(embedding)
