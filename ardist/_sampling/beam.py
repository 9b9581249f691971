"""Beam search for the likeliest events."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree
from numpyro.distributions.constraints import Constraint

from .._core.batch import Events
from .._core.event import Event
from .._util import loops
from .._util.arrays import as_count
from .._util.supports import finite_range
from ..networks._interface import Cache
from .ancestral import trace_back
from .stepper import Stepper

MAX_NUMBERS = 2**28


def beam_search(events: Events, support: Constraint, width: int) -> tuple[Array, Array]:
    layout, width = events.layout, as_count("width", width)
    if (bounds := finite_range(support)) is None or layout.step_shape:
        raise NotImplementedError(
            "`beam_search` needs a head with finitely many scalar values, such as `Categorical`, "
            f"but this one's support is {support}. Use `sample(key, temperature=0)` for greedy."
        )
    low, high = int(np.min(bounds[0])), int(np.max(bounds[1]))
    width = min(width, (high - low + 1) ** min(layout.steps, 64))
    found = events.map(_search, width=width, low=low, high=high, events=int(np.prod(events.shape)))
    return jnp.moveaxis(found[0], len(events.shape), 0), jnp.moveaxis(found[1], -1, 0)


def _search(event: Event, width: int, low: int, high: int, events: int) -> tuple[Array, Array]:
    if event.steps == 0:
        return event.to_stored(event.filler())[None], jnp.zeros(1)
    stepper, classes = Stepper(event), jnp.arange(low, high + 1).astype(event.layout.dtype)
    start = stepper.start(event.steps)
    each = len(classes) + event.steps + sum(np.size(a) for a in jax.tree.leaves(start))
    if (numbers := events * width * each) > MAX_NUMBERS:
        raise ValueError(
            f"A beam of `width` {width} would hold {numbers:.2g} numbers, and the limit is "
            f"{MAX_NUMBERS:.2g}. Use a width of at most {MAX_NUMBERS // (events * each)}."
        )

    def branch(cache: Cache, t: Array) -> tuple[Cache, Array]:
        outputs, cache = stepper.predict(cache, t)
        distribution = stepper.conditional(outputs, t)
        scores = jnp.where(distribution.support(classes), distribution.log_prob(classes), -jnp.inf)
        # Padding scores 0 and does not branch: it continues greedily.
        padding = jnp.where(jnp.arange(len(classes)) == scores.argmax(), 0, -jnp.inf)
        scores = jnp.where(event.counted[t] | (scores == -jnp.inf), scores, 0)
        return cache, jnp.where(event.has_value[t], scores, padding)

    def step(carry: tuple[Cache, Array], t: Array) -> PyTree:
        caches, scores = jax.vmap(branch, (0, None))(carry[0], t)
        so_far = carry[1][:, None]
        totals, best = lax.top_k(
            jnp.where(so_far == -jnp.inf, so_far, so_far + scores).ravel(), width
        )
        parents, values = best // len(classes), classes[best % len(classes)]
        caches = jax.tree.map(lambda a: a[parents], caches)
        caches = jax.vmap(stepper.absorb, (0, None, 0))(caches, t, values)
        return (caches, totals), (values, parents)

    caches = jax.vmap(lambda: start, axis_size=width)()
    totals = jnp.full(width, -jnp.inf).at[0].set(0)
    (_, totals), history = loops.scan(step, (caches, totals), jnp.arange(event.steps))
    return jax.vmap(event.to_stored)(trace_back(*history)[0]), event.unless_invalid(totals)
