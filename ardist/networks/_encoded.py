"""The network that `tabular` builds: it reads each cell as its column's kind requires."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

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
from ._interface import AbstractNetwork, Cache, Inputs, Network, Row, Traits, rows_from
from ._regression import Belief, linear_component

FEATURES = 12
_LARGEST = 6.0  # A cell further out than so many sds is read as if it were there.


class Encoded(Wrapper):
    """A class is read as a learnt vector, and a number as its standard value and steps in that.

    Args:
        network: It reads vector steps of the size `FEATURES`.
        embedding: A row for each class of each column.
        scales: Each column's `Scale`.
        factor: A root of the columns' correlations, for the linear path. A table of format 3 has
            none.
        readout: For each column, how the network's outputs and a constant adjust that path.
        moments: Each column's mean and sd, for that path.
        context_moments: Those of each column of the context, by which it is standardised.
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
        columns = [Scale(*own) for own in self.scales]
        # float32 would round a column whose level dwarfs its spread, and any large count.
        is_far = any(abs(own.centre) > 2**12 * own.width * own.sd for own in columns)
        return replace(self._inner.traits, needs_float64=is_far)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return None if self.traits.reads_positions else tuple(range(steps))

    def _features(self, x: Array, positions: Any) -> Float[Array, "*rows features"]:
        table = np.array(self.scales)
        sizes = np.where(table[:, 0] == CLASS, Scale(*table.T).high + 1, 0).astype(np.int32)
        scale = Scale.of(jnp.asarray(table)[positions])
        is_zero = (x == 0) & (scale.kind != REAL)
        z = jnp.clip(jnp.where(is_zero & scale.is_log, 0, scale.standard(x)), -_LARGEST, _LARGEST)
        steps = jnp.tanh(2 * (z[..., None] - np.linspace(-2, 2, FEATURES - 2))) / 2
        numbers = jnp.concatenate([jnp.stack([3 * z, 3.0 * is_zero], -1), steps], -1)
        rows = jnp.asarray(sizes.cumsum() - sizes)[positions] + x.astype(int)
        classes = jnp.take(self.embedding, rows, 0, mode="clip")
        return jnp.where(per_row(scale.kind == CLASS, numbers), classes, numbers)

    def _for_inner(self, inputs: Inputs) -> Inputs:
        if self.context_moments is None or "context" not in inputs:
            return inputs
        means, sds = np.array(self.context_moments).T
        if inputs["context"].shape != means.shape:
            raise ValueError(
                f"The table was built with a `context` of {len(means)} column(s), but got "
                f"{inputs['context'].shape[-1]}."
            )
        return inputs | {"context": (inputs["context"] - means) / sds}

    def _column(self, position: Any) -> tuple[Scale, Array, Array]:
        """Its scale, its mean and its sd."""
        scale, moments = (jnp.asarray(np.array(x))[position] for x in (self.scales, self.moments))
        return Scale.of(scale), moments[0], moments[1]

    def _after(self, belief: Belief, position: Any, value: Array, observed: Any) -> Belief:
        scale, mean, sd = self._column(position)
        return belief.given(position, (value - mean) / sd, observed & (scale.kind != CLASS))

    def _adjusted(self, outputs: Array, position: Any, predicted: tuple[Array, Array]) -> Array:
        (scale, mean, sd), share = self._column(position), jnp.sqrt(predicted[1])
        assert self.readout is not None
        adjustments = (jnp.append(outputs, 1)[:, None] * self.readout[position]).sum(0)
        component = linear_component(
            adjustments, scale, mean + sd * predicted[0], sd * share, share
        )
        return jnp.append(outputs, component)

    def _regress(self, x: Array, inputs: Inputs) -> tuple[Belief, tuple[Array, Array]]:
        """The belief after the rows `x`, and each row's mean and variance given those before it."""

        def step(belief: Belief, cell: tuple[Array, Array, Array]) -> tuple[Belief, Any]:
            return self._after(belief, *cell), belief.at(cell[0])

        assert self.factor is not None
        cells = _positions(x, inputs), x, inputs.get("observed", jnp.ones(len(x), bool))
        return loops.scan(step, Belief.of(self.factor), cells)

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        positions = _positions(x, inputs)
        outputs = rows_from(self._inner, self._features(x, positions), 0, self._for_inner(inputs))
        if self.factor is not None:
            outputs = jax.vmap(self._adjusted)(outputs, positions, self._regress(x, inputs)[1])
        return outputs[from_row:]

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        features = self._features(prefix, _positions(prefix, inputs))
        belief = None if self.factor is None else self._regress(prefix, inputs)[0]
        return self._inner.prefill(features, rows, **self._for_inner(inputs)), belief

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        (inner, belief), position = cache, inputs.get("positions", t)
        outputs, inner = self._inner.predict(inner, t, **self._for_inner(inputs))
        if belief is not None:
            outputs = self._adjusted(outputs, position, belief.at(position))
        return outputs, (inner, belief)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        (inner, belief), position = cache, inputs.get("positions", t)
        if belief is not None:
            belief = self._after(belief, position, value, inputs.get("observed", True))
        features = self._features(value, position)
        return self._inner.absorb(inner, t, features, **self._for_inner(inputs)), belief

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return self._inner.reserve(cache[0], rows), cache[1]


def _positions(x: Array, inputs: Inputs) -> Array:
    return inputs.get("positions", jnp.arange(len(x)))
