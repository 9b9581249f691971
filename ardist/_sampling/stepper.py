"""An event, one step at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution

from .._core.event import Event
from .._util import loops
from ..networks._interface import Cache, inputs_at

# Each stage of a growing cache is compiled apart, so there are few.
_STAGE, _MAX_STAGES = 64, 4


class Stepper:
    """Runs an event one step at a time. A network without a cache makes a full pass for each."""

    def __init__(self, event: Event) -> None:
        self.event = event
        self.network = event.network
        self.cached = event.network.traits.has_cache
        self.inputs = event.inputs(drawing=True)

    def conditional(self, outputs: PyTree, step: Array) -> Distribution:
        return self.event.conditional(outputs, self.event.positions[step])

    def run(
        self, step: Callable[..., tuple[PyTree, PyTree]], given: PyTree, scan: Callable = loops.scan
    ) -> PyTree:
        """Scans `step(cache, (t, given[t]))`, in a few stages if the cache can grow."""
        steps, results = self.event.steps, []
        can_grow = self.cached and self.network.traits.cache_grows
        stages = min(max(steps // _STAGE, 1), _MAX_STAGES) if can_grow else 1
        ends = [steps * i // stages for i in range(stages + 1)]
        cache = self.start(ends[1])
        for first, end in itertools.pairwise(ends):
            if first:
                cache = self.network.reserve(cache, len(self.event.history) + end)
            own = jax.tree.map(operator.itemgetter(slice(first, end)), (jnp.arange(steps), given))
            cache, result = scan(step, cache, own)
            results.append(result)
        return jax.tree.map(lambda *stages: jnp.concatenate(stages), *results)

    def start(self, steps: int) -> PyTree:
        """The cache before step 0, with room for so many steps."""
        event, prefix = self.event, self.event.history
        if not self.cached:
            return event.filler()
        if event.prefix_lengths is None:
            return self.prefill(prefix, steps)
        if self.network.traits.checks_prefix:  # which is told how much of it exists
            return self.prefill(event.rows(prefix, event.filler())[: len(prefix)], steps)

        def read(cache: Cache, row: Array) -> tuple[PyTree, None]:
            _, after = self._predict_row(cache, row)
            exists = row < event.first_row
            value = jnp.where(exists, prefix[row], event.filler()[0])
            after = self._absorb_row(after, row, value)
            return jax.tree.map(lambda new, old: jnp.where(exists, new, old), after, cache), None

        empty = self.prefill(prefix[:0], steps)
        return loops.scan(read, empty, jnp.arange(len(prefix)))[0] if len(prefix) else empty

    def prefill(self, prefix: Array, steps: int) -> PyTree:
        rows = len(self.event.history) + steps
        return self.network.prefill(prefix, rows, **inputs_at(self.inputs, slice(len(prefix))))

    def predict(self, cache: Cache, step: Array) -> tuple[PyTree, PyTree]:
        if self.cached:
            return self._predict_row(cache, self.event.first_row + step)
        outputs = self.event.outputs(cache, drawing=True)
        return jax.tree.map(lambda rows: rows[step], outputs), cache

    def absorb(self, cache: Cache, step: Array, value: Array) -> PyTree:
        if self.cached:
            return self._absorb_row(cache, self.event.first_row + step, value)
        return cache.at[step].set(value)

    def _predict_row(self, cache: Cache, row: Array) -> tuple[PyTree, PyTree]:
        return self.network.predict(cache, row, **inputs_at(self.inputs, row))

    def _absorb_row(self, cache: Cache, row: Array, value: Array) -> PyTree:
        return self.network.absorb(cache, row, value, **inputs_at(self.inputs, row))
