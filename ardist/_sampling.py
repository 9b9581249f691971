"""Ancestral sampling: through the network's cache if it has one, else by fixed-point iteration."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped

from ._arrays import is_float
from ._event import Event
from ._fixed_point import differentiable_at, settle
from .heads._finite import Bit
from .heads._normals import ByLogScale, ByScale
from .networks._protocol import inputs_at, is_incremental

# Each stage of a growing cache is compiled apart, so there are few.
_STAGE, _MAX_STAGES = 64, 4

# From a step's distribution and its noise to its value.
Draw = Callable[[Any, PyTree], Array]


def _draw_normal(distribution: Any, noise: Array) -> Array:
    return distribution.loc + distribution.scale * noise


def _draw_bit(distribution: Any, noise: Array) -> Array:
    return jnp.where(jnp.isnan(distribution.logits), -1, noise < distribution.logits)


# Random numbers cost many times less in bulk than step by step inside a loop.
_BULK_NOISE: dict[type, tuple[Callable[..., Array], Draw]] = {
    dist.Normal: (jax.random.normal, _draw_normal),
    ByScale: (jax.random.normal, _draw_normal),
    ByLogScale: (jax.random.normal, _draw_normal),
    dist.MultivariateNormal: (jax.random.normal, lambda d, noise: d.loc + d.scale_tril @ noise),
    Bit: (jax.random.logistic, _draw_bit),
}


def step_noise(event: Event, key: PRNGKeyArray) -> tuple[PyTree, Draw]:
    """Every step's randomness, and how a step turns its own into a value."""
    if event.layout.family not in _BULK_NOISE:
        return jax.random.split(key, event.steps), lambda d, key: d.sample(key)
    sample_noise, draw = _BULK_NOISE[event.layout.family]
    return sample_noise(key, (event.steps, *event.layout.step_shape)), draw


def sample(event: Event, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    noise, draw = step_noise(event, key)
    x = generate(event, draw, noise)
    return event.to_stored(x if event.layout.has_rsample else lax.stop_gradient(x))


def redraw(event: Event, value: Array, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    """A draw of each step given the earlier steps of `value`."""
    noise, draw = step_noise(event, key)
    outputs = event.outputs(event.clean(event.to_steps(value))[0])
    return event.to_stored(event.each_step(draw, outputs, noise).astype(event.layout.dtype))


def fill(event: Event, value: Array, kept: Array, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    """`value` at the `kept` positions, and elsewhere a draw given the steps before."""
    noise, draw = step_noise(event, key)

    def keep_or_draw(distribution: Any, given: tuple[Array, Array, PyTree]) -> Array:
        return jnp.where(given[0], given[1], draw(distribution, given[2]))

    kept = event.to_steps(kept) & event.counted
    x = event.to_steps(value).astype(event.layout.dtype)
    return event.to_stored(generate(event, keep_or_draw, (kept, x, noise)))


def trace_back(values: Array, parents: Array) -> tuple[Shaped[Array, "paths steps *step"], Array]:
    """Whole paths and their first ancestors, from each step's values and their parents' indices."""

    def step(index: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        return given[1][index], given[0][index]

    last = jnp.arange(parents.shape[1], dtype=parents.dtype)
    roots, paths = lax.scan(step, last, (values, parents), reverse=True)
    return paths.swapaxes(0, 1), roots


def generate(event: Event, draw: Draw, noise: PyTree) -> Shaped[Array, "steps *step"]:
    """The values with `x[t] = draw(conditional given x[:t], noise[t])`."""
    if event.steps == 0:
        return event.filler()
    by = _stepping if is_incremental(event.network) else _iterating
    return event.unless_invalid(by(event, draw, noise))


def _stepping(event: Event, draw: Draw, noise: PyTree) -> Array:
    stepper = Stepper(event)

    def step(cache: PyTree, given: tuple[Array, PyTree]) -> tuple[PyTree, Array]:
        t, noise = given
        outputs, cache = stepper.predict(cache, t)
        value = draw(stepper.conditional(outputs, t), noise).astype(event.layout.dtype)
        return stepper.absorb(cache, t, value), value

    return stepper.run(step, noise)


def _iterating(event: Event, draw: Draw, noise: PyTree) -> Array:
    def redraw_all(x: Array) -> Array:
        outputs = event.outputs(x, through_padding=True)
        return event.each_step(draw, outputs, noise).astype(x.dtype)

    def redraw_and_flag(x: Array) -> tuple[Array, Array]:
        outputs = event.outputs(x, through_padding=True)
        spoilt = [jnp.isnan(a).any(range(1, a.ndim)) for a in jax.tree.leaves(outputs)]
        return event.each_step(draw, outputs, noise).astype(x.dtype), jnp.stack(spoilt).any(0)

    x = lax.stop_gradient(settle(redraw_and_flag, event.filler()))
    differentiable = is_float(x) and not event.layout.is_discrete
    return differentiable_at(redraw_all, x) if differentiable else x


class Stepper:
    """Runs an event one step at a time. A network without a cache makes a full pass for each."""

    def __init__(self, event: Event) -> None:
        self.event = event
        self.network: Any = event.network
        self.cached = is_incremental(event.network)
        self.inputs = event.inputs(through_padding=True)

    def conditional(self, outputs: PyTree, step: Array) -> Any:
        return self.event.conditional(outputs, self.event.positions[step])

    def run(self, step: Callable[..., tuple[PyTree, PyTree]], given: PyTree) -> PyTree:
        """Scans `step(cache, (t, given[t]))`, in a few stages if the cache can grow."""
        steps, results = self.event.steps, []
        can_grow = hasattr(self.network, "reserve")
        stages = min(max(steps // _STAGE, 1), _MAX_STAGES) if can_grow else 1
        ends = [steps * i // stages for i in range(stages + 1)]
        cache = self.start(ends[1])
        for first, end in itertools.pairwise(ends):
            if first:
                cache = self.network.reserve(cache, len(self.event.history) + end)
            own = jax.tree.map(operator.itemgetter(slice(first, end)), (jnp.arange(steps), given))
            cache, result = lax.scan(step, cache, own)
            results.append(result)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)

    def start(self, steps: int) -> PyTree:
        """The cache before step 0, with room for so many steps."""
        event, prefix = self.event, self.event.history
        if not self.cached:
            return event.filler()
        if event.prefix_lengths is None:
            return self.prefill(prefix, steps)

        def read(cache: PyTree, row: Array) -> tuple[PyTree, None]:
            _, after = self._predict_row(cache, row)
            exists = row < event.first_row
            value = jnp.where(exists, prefix[row], event.filler()[0])
            after = self._absorb_row(after, row, value)
            return jax.tree.map(lambda new, old: jnp.where(exists, new, old), after, cache), None

        empty = self.prefill(prefix[:0], steps)
        return lax.scan(read, empty, jnp.arange(len(prefix)))[0] if len(prefix) else empty

    def prefill(self, prefix: Array, steps: int) -> PyTree:
        rows = len(self.event.history) + steps
        return self.network.prefill(prefix, rows, **inputs_at(self.inputs, slice(len(prefix))))

    def predict(self, cache: PyTree, step: Array) -> tuple[PyTree, PyTree]:
        if self.cached:
            return self._predict_row(cache, self.event.first_row + step)
        outputs = self.event.outputs(cache, through_padding=True)
        return jax.tree.map(lambda rows: rows[step], outputs), cache

    def absorb(self, cache: PyTree, step: Array, value: Array) -> PyTree:
        if self.cached:
            return self._absorb_row(cache, self.event.first_row + step, value)
        return cache.at[step].set(value)

    def _predict_row(self, cache: PyTree, row: Array) -> tuple[PyTree, PyTree]:
        return self.network.predict(cache, row, **inputs_at(self.inputs, row))

    def _absorb_row(self, cache: PyTree, row: Array, value: Array) -> PyTree:
        return self.network.absorb(cache, row, value, **inputs_at(self.inputs, row))
