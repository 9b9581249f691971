"""The network that `tabular` builds: it reads each cell as its column's kind requires."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._util.arrays import per_row
from .._util.columns import CLASS, REAL, Rows, Scale
from .._util.hints import Hints
from ._adapter import Wrapper, as_network
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, rows_from

FEATURES = 12
_LARGEST = 6.0  # A cell further out than so many sds is read as if it were there.


class Encoded(Wrapper):
    """A class is read as a learnt vector, and a number as its standard value and steps in that.

    Args:
        network: It reads vector steps of the size `FEATURES`.
        embedding: A row for each class of each column.
        scales: Each column's `Scale`.
    """

    network: Network
    embedding: Float[Array, "classes features"]
    scales: Rows = eqx.field(static=True, repr=False)

    _hints = Hints(reads="encoded")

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

    def _read_rows(self, x: Array, inputs: dict[str, Array]) -> Array:
        return self._features(x, inputs.get("positions", jnp.arange(len(x))))

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        return rows_from(self._inner, self._read_rows(x, inputs), from_row, inputs)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        return self._inner.prefill(self._read_rows(prefix, inputs), rows, **inputs)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        features = self._features(value, inputs.get("positions", t))
        return self._inner.absorb(cache, t, features, **inputs)
