"""Checks the inverse and the Jacobian of `transform=`. The other checks run without it."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.batch import Events
from .._core.event import Event
from .event_under_test import Subject
from .report import Result


def on_the_models_scale(events: Events) -> Events:
    if events.transform is None or events.prefix is None:
        return replace(events, transform=None)
    return replace(events, transform=None, prefix=events.prefix.with_arrays([events.map(_prefix)]))


def _prefix(event: Event) -> Array:
    assert event.prefix is not None
    return jnp.where(jnp.isnan(event.prefix), jnp.nan, event.history)


def _round_trip(event: Event, x: Array) -> tuple[Array, ...]:
    value, derivatives = jax.jvp(event.written, (x,), (jnp.ones_like(x),))
    log_det_jacobian = jnp.log(jnp.abs(event.to_steps(derivatives))).sum(event.layout.step_axes)
    # How far the value's own rounding moves it on the model's scale.
    rounding = jnp.finfo(x.dtype).eps * event.to_steps(jnp.abs(value / derivatives))
    return (
        event.read(value),
        rounding,
        jnp.asarray(event.log_det_jacobian(value)),
        -log_det_jacobian,
    )


def transform_fault(events: Events, subject: Subject) -> Result | None:
    x, tolerance = subject.draws, subject.eps**0.5
    back, rounding, claimed, found = jax.device_get(events.map(_round_trip, (x, x.ndim - 1)))
    if (lost := ~(np.abs(back - x) <= tolerance * (1 + np.abs(x)) + 16 * rounding)).any():
        return Result(
            False,
            f"the transform does not give {lost.mean():.2%} of the drawn values back, such as "
            f"{x[lost][0]:.6g}: they are outside its domain or overflow, or its inverse is wrong",
        )
    is_accurate = (rounding < tolerance / 16 * (1 + np.abs(x))).reshape(*claimed.shape, -1).all(-1)
    if (
        wrong := is_accurate & ~(np.abs(claimed - found) <= 4 * tolerance * (1 + np.abs(found)))
    ).any():
        return Result(
            False,
            f"the transform's `log_abs_det_jacobian` is {-claimed[wrong][0]:.6g} where the log of "
            f"its derivative is {-found[wrong][0]:.6g}",
        )
    return None
