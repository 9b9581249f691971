"""The network that `tabular` builds, which encodes each cell according to its column's kind."""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._util import loops
from .._util.arrays import per_row
from .._util.columns import CLASS, REAL, Rows, Scale
from .._util.hints import Hints
from ._adapter import Wrapper, as_network
from ._interface import AbstractNetwork, Cache, Inputs, Network, Row, Traits, outputs_from_row
from ._regression import Belief, linear_component

FEATURES = 12  # the size of the vector that encodes one cell
_MAX_Z = 6.0  # The standardised value of a cell is clipped to this many standard deviations.


class Encoded(Wrapper):
    """Encodes each cell of a table as a vector, and runs a network on those vectors.

    A class is encoded as a learnt embedding. A number is encoded as its standardised value, a flag
    for an exact zero, and a set of smooth step functions of the standardised value.

    The *linear path* regresses each number on the numbers before it. Its three outputs are appended
    to those of the network. A table that was saved in format 3 has no linear path.

    Args:
        network: A network that reads vector steps of size `FEATURES`.
        embedding: A row for each class of each column.
        scales: The fields of each column's `Scale`.
        factor: A square root of the columns' correlation matrix, or None without a linear path.
        readout: For each column, the weights by which the network's outputs and a constant adjust
            the outputs of the linear path.
        moments: The mean and the standard deviation of each column, for the linear path.
        context_moments: The mean and the standard deviation of each column of the context, by which
            the context is standardised.
    """

    network: Network
    embedding: Float[Array, "classes features"]
    scales: Rows = eqx.field(static=True, repr=False)
    factor: Float[Array, "columns columns"] | None = None
    readout: Float[Array, "columns outputs+1 3"] | None = None
    moments: Rows | None = eqx.field(default=None, static=True, repr=False)
    context_moments: Rows | None = eqx.field(default=None, static=True, repr=False)

    _hints = Hints(reads="encoded")

    @property
    def __name__(self) -> str:
        return getattr(self.network, "__name__", type(self.network).__name__)

    @property
    def _inner(self) -> AbstractNetwork:
        return as_network(self.network)

    @property
    def traits(self) -> Traits:
        scales = [Scale(*fields) for fields in self.scales]
        # float32 would round a column whose level dwarfs its spread, and any large count.
        needs_float64 = any(abs(scale.centre) > 2**12 * scale.width * scale.sd for scale in scales)
        return replace(self._inner.traits, needs_float64=needs_float64)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return None if self.traits.reads_positions else tuple(range(steps))

    def _features(self, x: Array, positions: Array) -> Float[Array, "*rows features"]:
        """Encodes the cells `x`, which belong to the columns at `positions`."""
        scale_table = np.array(self.scales)
        all_scales = Scale(*scale_table.T)
        num_classes = np.where(all_scales.kind == CLASS, all_scales.high + 1, 0).astype(np.int32)
        scale = Scale.of(jnp.asarray(scale_table)[positions])
        is_zero = (x == 0) & (scale.kind != REAL)
        z = jnp.clip(jnp.where(is_zero & scale.is_log, 0, scale.standard(x)), -_MAX_Z, _MAX_Z)
        smooth_steps = jnp.tanh(2 * (z[..., None] - np.linspace(-2, 2, FEATURES - 2))) / 2
        number_features = jnp.concatenate([jnp.stack([3 * z, 3.0 * is_zero], -1), smooth_steps], -1)
        embedding_offsets = num_classes.cumsum() - num_classes
        embedding_rows = jnp.asarray(embedding_offsets)[positions] + x.astype(int)
        class_features = jnp.take(self.embedding, embedding_rows, 0, mode="clip")
        is_class = per_row(scale.kind == CLASS, number_features)
        return jnp.where(is_class, class_features, number_features)

    def _inner_inputs(self, inputs: Inputs) -> Inputs:
        """Returns the inputs of the inner network, in which the context is standardised."""
        if self.context_moments is None or "context" not in inputs:
            return inputs
        means, sds = np.array(self.context_moments).T
        if inputs["context"].shape != means.shape:
            raise ValueError(
                f"The table was built with a `context` of {len(means)} column(s), but got "
                f"{inputs['context'].shape[-1]}."
            )
        return inputs | {"context": (inputs["context"] - means) / sds}

    def _column(self, position: Array) -> tuple[Scale, Array, Array]:
        """Returns the scale, the mean and the standard deviation of the column at `position`."""
        scale_fields = jnp.asarray(np.array(self.scales))[position]
        moments = jnp.asarray(np.array(self.moments))[position]
        return Scale.of(scale_fields), moments[0], moments[1]

    def _update_belief(
        self, belief: Belief, position: Array, value: Array, is_observed: Array | bool
    ) -> Belief:
        """Conditions `belief` on one cell, unless that cell is a gap or a class."""
        scale, mean, sd = self._column(position)
        return belief.condition(position, (value - mean) / sd, is_observed & (scale.kind != CLASS))

    def _append_linear_path(
        self, outputs: Array, position: Array, marginal: tuple[Array, Array]
    ) -> Array:
        """Appends the outputs of the linear path to the network's `outputs` for one cell.

        `marginal` is the mean and the variance of the standardised cell, given the earlier cells.
        """
        standard_mean, standard_variance = marginal
        scale, mean, sd = self._column(position)
        sd_ratio = jnp.sqrt(standard_variance)
        assert self.readout is not None
        adjustments = (jnp.append(outputs, 1)[:, None] * self.readout[position]).sum(0)
        component = linear_component(
            adjustments, scale, mean + sd * standard_mean, sd * sd_ratio, sd_ratio
        )
        return jnp.append(outputs, component)

    def _regress(self, x: Array, inputs: Inputs) -> tuple[Belief, tuple[Array, Array]]:
        """Returns the belief after all of `x`, and each row's marginal given the earlier rows."""

        def step(
            belief: Belief, cell: tuple[Array, Array, Array]
        ) -> tuple[Belief, tuple[Array, Array]]:
            position, value, is_observed = cell
            next_belief = self._update_belief(belief, position, value, is_observed)
            return next_belief, belief.marginal(position)

        assert self.factor is not None
        cells = _positions(x, inputs), x, inputs.get("observed", jnp.ones(len(x), bool))
        return loops.scan(step, Belief.prior(self.factor), cells)

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        positions = _positions(x, inputs)
        features = self._features(x, positions)
        outputs = outputs_from_row(self._inner, features, 0, self._inner_inputs(inputs))
        if self.factor is not None:
            _, marginals = self._regress(x, inputs)
            outputs = jax.vmap(self._append_linear_path)(outputs, positions, marginals)
        return outputs[from_row:]

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """Caches the inner network's cache, and the belief if there is a linear path."""
        features = self._features(prefix, _positions(prefix, inputs))
        belief = None
        if self.factor is not None:
            belief, _ = self._regress(prefix, inputs)
        return self._inner.prefill(features, rows, **self._inner_inputs(inputs)), belief

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        inner_cache, belief = cache
        position = inputs.get("positions", t)
        outputs, inner_cache = self._inner.predict(inner_cache, t, **self._inner_inputs(inputs))
        if belief is not None:
            outputs = self._append_linear_path(outputs, position, belief.marginal(position))
        return outputs, (inner_cache, belief)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        inner_cache, belief = cache
        position = inputs.get("positions", t)
        if belief is not None:
            belief = self._update_belief(belief, position, value, inputs.get("observed", True))
        features = self._features(value, position)
        return self._inner.absorb(inner_cache, t, features, **self._inner_inputs(inputs)), belief

    def reserve(self, cache: Cache, rows: int) -> Cache:
        inner_cache, belief = cache
        return self._inner.reserve(inner_cache, rows), belief


def _positions(x: Array, inputs: Inputs) -> Array:
    """Returns the column of each row. Without `positions=`, the rows are in stored order."""
    return inputs.get("positions", jnp.arange(len(x)))
