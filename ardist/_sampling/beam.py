"""Finds the likeliest events by beam search."""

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

# The most numbers that the beams of a whole batch may hold, including their caches.
MAX_NUMBERS = 2**28


def beam_search(events: Events, support: Constraint, width: int) -> tuple[Array, Array]:
    """Returns the likeliest events found and their log densities, with the beam's axis first."""
    layout = events.layout
    width = as_count("width", width)
    bounds = finite_range(support)
    if bounds is None or layout.step_shape:
        raise NotImplementedError(
            "`beam_search` needs a head with finitely many scalar values, such as `Categorical`, "
            f"but this one's support is {support}. Use `sample(key, temperature=0)` for greedy."
        )
    low, high = int(np.min(bounds[0])), int(np.max(bounds[1]))
    width = min(width, (high - low + 1) ** min(layout.steps, 64))
    batch_size = int(np.prod(events.shape))
    values, log_probs = events.map(_search, width=width, low=low, high=high, batch_size=batch_size)
    return jnp.moveaxis(values, len(events.shape), 0), jnp.moveaxis(log_probs, -1, 0)


def _search(event: Event, width: int, low: int, high: int, batch_size: int) -> tuple[Array, Array]:
    """Runs the search for one event, whose steps take the values from `low` to `high`."""
    if event.steps == 0:
        return event.to_stored(event.filler())[None], jnp.zeros(1)
    stepper = Stepper(event)
    classes = jnp.arange(low, high + 1).astype(event.layout.dtype)
    first_cache = stepper.start(event.steps)
    cache_size = sum(np.size(leaf) for leaf in jax.tree.leaves(first_cache))
    size_per_width = batch_size * (len(classes) + event.steps + cache_size)
    if width * size_per_width > MAX_NUMBERS:
        raise ValueError(
            f"A beam of `width` {width} would hold {width * size_per_width:.2g} numbers, and the "
            f"limit is {MAX_NUMBERS:.2g}. Use a width of at most {MAX_NUMBERS // size_per_width}."
        )

    def score_classes(cache: Cache, t: Array) -> tuple[Cache, Array]:
        """Returns the log probability of each class at step `t` of one sequence in the beam."""
        outputs, cache = stepper.predict(cache, t)
        conditional = stepper.conditional(outputs, t)
        scores = jnp.where(conditional.support(classes), conditional.log_prob(classes), -jnp.inf)
        # Padding scores 0 and does not branch: it continues greedily.
        padding_scores = jnp.where(jnp.arange(len(classes)) == scores.argmax(), 0, -jnp.inf)
        # At a step that is not scored, every possible class scores 0.
        scores = jnp.where(event.counted[t] | (scores == -jnp.inf), scores, 0)
        return cache, jnp.where(event.has_value[t], scores, padding_scores)

    def step(carry: tuple[Cache, Array], t: Array) -> PyTree:
        caches, totals = carry
        caches, scores = jax.vmap(score_classes, (0, None))(caches, t)
        past_totals = totals[:, None]
        candidate_totals = jnp.where(past_totals == -jnp.inf, past_totals, past_totals + scores)
        totals, best_candidates = lax.top_k(candidate_totals.ravel(), width)
        parents = best_candidates // len(classes)
        values = classes[best_candidates % len(classes)]
        caches = jax.tree.map(lambda leaf: leaf[parents], caches)
        caches = jax.vmap(stepper.absorb, (0, None, 0))(caches, t, values)
        return (caches, totals), (values, parents)

    caches = jax.vmap(lambda: first_cache, axis_size=width)()
    totals = jnp.full(width, -jnp.inf).at[0].set(0)  # The beam starts with one empty sequence.
    (_, totals), (values, parents) = loops.scan(step, (caches, totals), jnp.arange(event.steps))
    paths, _ = trace_back(values, parents)
    return jax.vmap(event.to_stored)(paths), event.unless_invalid(totals)
