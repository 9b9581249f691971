"""The other checks run on the model's scale. Does the transform carry its mass to the data's?"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.batching import Events
from .._core.event import Event
from .report import Result
from .subject import Subject


def on_the_models_scale(events: Events) -> Events:
    if "transform" not in events.parts or "prefix" not in events.parts:
        return events.without("transform")
    prefix = events.parts["prefix"].with_arrays([events.map(_prefix)])
    return replace(events, parts=events.without("transform").parts | {"prefix": prefix})


def _prefix(event: Event) -> Array:
    assert event.prefix is not None
    return jnp.where(jnp.isnan(event.prefix), jnp.nan, event.history)


def _round_trip(event: Event, x: Array) -> tuple[Array, ...]:
    value, slopes = jax.jvp(event.written, (x,), (jnp.ones_like(x),))
    log_slopes = jnp.log(jnp.abs(event.to_steps(slopes))).sum(event.layout.step_axes)
    # How far the value's own rounding moves it on the model's scale.
    blur = jnp.finfo(x.dtype).eps * event.to_steps(jnp.abs(value / slopes))
    return event.read(value), blur, jnp.asarray(event.log_slopes(value)), -log_slopes


def transform_fault(events: Events, subject: Subject) -> Result | None:
    x, tolerance = subject.draws, subject.eps**0.5
    back, blur, claimed, found = jax.device_get(events.map(_round_trip, (x, x.ndim - 1)))
    if (lost := ~(np.abs(back - x) <= tolerance * (1 + np.abs(x)) + 16 * blur)).any():
        return Result(
            False,
            f"the transform does not give {lost.mean():.2%} of the drawn values back, such as "
            f"{x[lost][0]:.6g}: they are outside its domain or overflow, or its inverse is wrong",
        )
    is_sharp = (blur < tolerance / 16 * (1 + np.abs(x))).reshape(*claimed.shape, -1).all(-1)
    if (
        wrong := is_sharp & ~(np.abs(claimed - found) <= 4 * tolerance * (1 + np.abs(found)))
    ).any():
        return Result(
            False,
            f"the transform's `log_abs_det_jacobian` is {-claimed[wrong][0]:.6g} where the log of "
            f"its slope is {-found[wrong][0]:.6g}",
        )
    return None
