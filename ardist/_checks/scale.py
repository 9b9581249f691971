"""Checks the inverse and the Jacobian of `transform=`. The other checks run without a transform."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.batch import Events
from .._core.event import Event
from .event_under_test import EventUnderTest
from .report import Result


def on_the_models_scale(events: Events) -> Events:
    """Returns one event without its transform, and with its prefix on the model's scale."""
    if events.transform is None or events.prefix is None:
        return replace(events, transform=None)
    prefix = events.prefix.with_arrays([events.map(_untransformed_prefix)])
    return replace(events, transform=None, prefix=prefix)


def _untransformed_prefix(event: Event) -> Array:
    """Returns the prefix on the model's scale, with its gaps still NaN."""
    assert event.prefix is not None
    return jnp.where(jnp.isnan(event.prefix), jnp.nan, event.history)


def _round_trip(event: Event, x: Array) -> tuple[Array, ...]:
    """Maps `x` to the data's scale and back.

    Returns:
        The recovered `x`, the error in it that rounding on the data's scale can explain, and each
        step's log Jacobian determinant of the inverse: first as the transform claims it, and then
        by automatic differentiation.
    """
    value, derivatives = jax.jvp(event.write, (x,), (jnp.ones_like(x),))
    forward_log_det = jnp.log(jnp.abs(event.to_steps(derivatives))).sum(event.layout.step_axes)
    rounding_error = jnp.finfo(x.dtype).eps * event.to_steps(jnp.abs(value / derivatives))
    return (
        event.read(value),
        rounding_error,
        jnp.asarray(event.log_det_jacobian(value)),
        -forward_log_det,
    )


def find_transform_fault(events: Events, subject: EventUnderTest) -> Result | None:
    """Returns a failure if the transform of `events` has a wrong inverse or Jacobian, or else None.

    `subject` is the same event without its transform, and supplies the draws to test.
    """
    x = subject.draws
    tolerance = subject.eps**0.5
    recovered_x, rounding_error, claimed_log_det, true_log_det = jax.device_get(
        events.map(_round_trip, (x, x.ndim - 1))
    )
    is_lost = ~(np.abs(recovered_x - x) <= tolerance * (1 + np.abs(x)) + 16 * rounding_error)
    if is_lost.any():
        return Result(
            False,
            f"the transform does not give {is_lost.mean():.2%} of the drawn values back, such as "
            f"{x[is_lost][0]:.6g}: they are outside its domain or overflow, or its inverse is "
            "wrong",
        )
    # The Jacobians are compared only at steps where rounding has hardly changed any entry.
    is_accurate_entry = rounding_error < tolerance / 16 * (1 + np.abs(x))
    is_accurate_step = is_accurate_entry.reshape(*claimed_log_det.shape, -1).all(-1)
    is_close = np.abs(claimed_log_det - true_log_det) <= 4 * tolerance * (1 + np.abs(true_log_det))
    is_wrong = is_accurate_step & ~is_close
    if is_wrong.any():
        return Result(
            False,
            f"the transform's `log_abs_det_jacobian` is {-claimed_log_det[is_wrong][0]:.6g} where "
            f"the log of its derivative is {-true_log_det[is_wrong][0]:.6g}",
        )
    return None
