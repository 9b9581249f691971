"""Scores a test event, so that `load` can notice when a user's functions have changed."""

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
    """Returns the first steps of a test event, and their log densities under `events`.

    The steps are `x` if it is passed, and are otherwise made up. Under a head that has no density,
    the sums of the network's outputs stand in for the log densities.
    """
    layout = events.layout
    if 0 in (*events.shape, layout.steps):
        return np.zeros(0), np.zeros(0)
    member = unpadded(events.member((0,) * len(events.shape)))
    if x is None:
        # The noise is positive, because the network may read the logs of the values.
        noise = np.random.default_rng(0).uniform(size=(_STEPS, *layout.step_shape))
        x = np.asarray(member.map(_synthetic_steps, (noise, noise.ndim)), float)
    return x, np.asarray(member.map(_first_terms, (x, x.ndim)), float)


def _synthetic_steps(event: Event, noise: Array) -> Array:
    """Returns varied values that are in the support.

    It tries a few shifts of the event's filler value, and each step keeps the last valid one.
    """
    x = filler = event.filler()
    noise = jnp.resize(noise, filler.shape)
    for shift in (jnp.round(noise), jnp.round(3 * noise), noise / 2, 3 * noise):
        shifted, is_valid = event.clean(filler + shift)
        x = jnp.where(per_row(is_valid, x), shifted, x)
    return x[:_STEPS]


def _first_terms(event: Event, first_steps: Array) -> Array:
    x = event.filler().at[: len(first_steps)].set(first_steps.astype(event.layout.dtype))
    terms = event.terms(x) if event.layout.has_density else flatten_rows(event.outputs(x)).sum(1)
    return terms[: len(first_steps)]
