"""Runs the network of an event one step at a time, whether or not the network has a cache."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution

from .._core.event import Event
from .._util import loops
from ..networks._interface import Cache, inputs_at

# A cache that grows is run in stages. Each stage is compiled separately, so there are only a few.
_MIN_STEPS_PER_STAGE = 64
_MAX_STAGES = 4


class Stepper:
    """Runs an event one step at a time: `start`, and then `predict` and `absorb` for each step.

    These methods count in steps, and translate them to the network's rows, which include the
    prefix. If the network has no cache, the values drawn so far serve as the cache, and each
    `predict` makes a full pass over them.
    """

    def __init__(self, event: Event) -> None:
        self.event = event
        self.network = event.network
        self.has_cache = event.network.traits.has_cache
        self.inputs = event.inputs(drawing=True)

    def conditional(self, outputs: PyTree, step: Array) -> Distribution:
        return self.event.conditional(outputs, self.event.positions[step])

    def run(
        self,
        step_fn: Callable[..., tuple[Cache, PyTree]],
        step_inputs: PyTree,
        scan: Callable = loops.scan,
    ) -> PyTree:
        """Scans `step_fn(cache, (t, step_inputs[t]))` over the steps, and returns its results.

        A cache that can grow starts small and is enlarged between a few stages, because a step
        costs more in a larger cache.
        """
        steps = self.event.steps
        num_stages = 1
        if self.has_cache and self.network.traits.cache_grows:
            num_stages = min(max(steps // _MIN_STEPS_PER_STAGE, 1), _MAX_STAGES)
        boundaries = [steps * i // num_stages for i in range(num_stages + 1)]
        cache = self.start(boundaries[1])
        stage_results = []
        for start, end in itertools.pairwise(boundaries):
            if start > 0:
                cache = self.network.reserve(cache, len(self.event.history) + end)
            select_stage = operator.itemgetter(slice(start, end))
            stage_inputs = jax.tree.map(select_stage, (jnp.arange(steps), step_inputs))
            cache, result = scan(step_fn, cache, stage_inputs)
            stage_results.append(result)
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *stage_results)

    def start(self, steps: int) -> Cache:
        """Returns the cache before step 0, with room for `steps` steps."""
        event = self.event
        prefix = event.history
        if not self.has_cache:
            return event.filler()
        if event.prefix_lengths is None:
            return self.prefill(prefix, steps)
        if self.network.traits.checks_prefix:  # Such a network is told the length of the prefix.
            return self.prefill(event.rows(prefix, event.filler())[: len(prefix)], steps)

        # Any other network reads a padded prefix row by row, and the padding's updates are dropped.
        def read_row(cache: Cache, row: Array) -> tuple[Cache, None]:
            _, updated_cache = self._predict_row(cache, row)
            is_in_prefix = row < event.first_row
            value = jnp.where(is_in_prefix, prefix[row], event.filler()[0])
            updated_cache = self._absorb_row(updated_cache, row, value)
            return jax.tree.map(partial(jnp.where, is_in_prefix), updated_cache, cache), None

        cache = self.prefill(prefix[:0], steps)
        if len(prefix):
            cache, _ = loops.scan(read_row, cache, jnp.arange(len(prefix)))
        return cache

    def prefill(self, prefix: Array, steps: int) -> Cache:
        """Returns the cache after the rows `prefix`, with room for the prefix and `steps` steps."""
        num_rows = len(self.event.history) + steps
        return self.network.prefill(prefix, num_rows, **inputs_at(self.inputs, slice(len(prefix))))

    def predict(self, cache: Cache, step: Array) -> tuple[PyTree, Cache]:
        """Returns the network's outputs for `step`, and the cache."""
        if self.has_cache:
            return self._predict_row(cache, self.event.first_row + step)
        outputs = self.event.outputs(cache, drawing=True)
        return jax.tree.map(lambda rows: rows[step], outputs), cache

    def absorb(self, cache: Cache, step: Array, value: Array) -> Cache:
        """Returns the cache after `step` has taken `value`."""
        if self.has_cache:
            return self._absorb_row(cache, self.event.first_row + step, value)
        return cache.at[step].set(value)

    def _predict_row(self, cache: Cache, row: Array) -> tuple[PyTree, Cache]:
        return self.network.predict(cache, row, **inputs_at(self.inputs, row))

    def _absorb_row(self, cache: Cache, row: Array, value: Array) -> Cache:
        return self.network.absorb(cache, row, value, **inputs_at(self.inputs, row))
