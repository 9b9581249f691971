"""The terms of a test event, by which `load` notices that a user's functions have changed."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks.event_under_test import flatten_rows, unpadded
from .._core.batch import Events
from .._core.event import Event
from .._util.arrays import per_row

_STEPS = 32


def fingerprint(events: Events, x: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The first steps of an event, which are made up unless given, and their terms."""
    layout = events.layout
    if 0 in (*events.shape, layout.steps):
        return np.zeros(0), np.zeros(0)
    member = unpadded(events.member((0,) * len(events.shape)))
    if x is None:
        # Positive, for the sake of a network that reads logs.
        noise = np.random.default_rng(0).uniform(size=(_STEPS, *layout.step_shape))
        x = np.asarray(member.map(_made_up, (noise, noise.ndim)), float)
    return x, np.asarray(member.map(_terms, (x, x.ndim)), float)


def _made_up(event: Event, noise: Array) -> Array:
    """At each step, the last of a few moves from the filler that stays in the support."""
    x = filler = event.filler()
    noise = jnp.resize(noise, filler.shape)
    for move in (jnp.round(noise), jnp.round(3 * noise), noise / 2, 3 * noise):
        moved, is_valid = event.clean(filler + move)
        x = jnp.where(per_row(is_valid, x), moved, x)
    return x[:_STEPS]


def _terms(event: Event, first: Array) -> Array:
    x = event.filler().at[: len(first)].set(first.astype(event.layout.dtype))
    terms = event.terms(x) if event.layout.has_density else flatten_rows(event.outputs(x)).sum(1)
    return terms[: len(first)]
