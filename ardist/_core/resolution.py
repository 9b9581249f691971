"""Whether float32 can hold a series' noise, beside its level.

A series that is far from zero is computed in float64, from the numbers that the user gave. That
cannot help numbers that were float32 already, nor results, which are float32 too.
"""

import math
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform

from .._base.arrays import Mask, is_concrete
from .._base.private_names import is_eager
from .._base.rounding import may_have_lost_digits, original
from .._base.transforms import flatten_chain
from .batching import Events
from .event import Event
from .series import Layout

# A level of so many times the noise costs float32 half of its digits.
_FAR = 2.0**12
# Rounding may move an error by this share of its sd, in the root mean square.
_LARGEST_ROUNDING = 0.17
# Bounds on the mean log mass that a model gives to one float32. Outside them, suspect rounding.
_LEAST_MASS, _MOST_MASS = -200, -7
ADVICE = (
    "Call `numpyro.enable_x64()` before you make any array. Or keep the data in float64, and model "
    "their distance from their level, with `transform=AffineTransform(level, scale)`."
)


def by_series(values: Array, exists: Mask | bool, layout: Layout, rows: int) -> np.ndarray:
    """Concrete values as `(..., rows, entries)`, with NaN where there is none."""
    numbers = np.asarray(original(values), float)
    numbers = np.where(np.asarray(exists) & np.isfinite(numbers), numbers, np.nan)
    return numbers.reshape(-1, rows, math.prod(layout.step_shape))


def root_mean_square(values: np.ndarray) -> np.ndarray:
    """Along the rows, or NaN if none has a value."""
    exists = ~np.isnan(values)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.sqrt(np.square(values).sum(1, where=exists) / exists.sum(1))


def is_far_from_zero(series: np.ndarray) -> bool:
    """The noise is judged by differences, of up to the third order to remove a trend."""
    level = np.fmax.reduce(np.abs(series), 1, initial=0)
    for _ in range(min(3, series.shape[1] - 1)):
        series = np.diff(series, axis=1)
        if (level > _FAR * root_mean_square(series)).any():
            return True
    return False


def _is_float32(layout: Layout) -> bool:
    return layout.dtype == np.float32 and layout.steps > 0


def has_far_arguments(events: Events, prefix: np.ndarray | None) -> bool:
    """Whether the concrete prefix, or a shift in the transform, is far from zero."""
    transform = events.transform
    if not _is_float32(events.layout):
        return False
    for link in () if transform is None else flatten_chain(transform.value):
        if isinstance(link, AffineTransform) and is_concrete(link):
            loc, scale = np.abs(np.asarray(link.loc)), np.abs(np.asarray(link.scale))
            if (loc > _FAR * scale).any():
                return True
    return prefix is not None and prefix.shape[1] > 3 and is_far_from_zero(prefix)


def concrete_series(value: Array, events: Events) -> np.ndarray | None:
    if not (events.layout.steps and is_concrete(value) and is_concrete(exists := events.exists)):
        return None
    return by_series(value, exists, events.layout, events.layout.steps)


def for_values(value: Array, events: Events) -> Events:
    """The events that score `value` accurately."""
    if events.layout.is_far_from_zero or not _is_float32(events.layout):
        return events
    series = concrete_series(value, events)
    return events.far_from_zero() if series is not None and is_far_from_zero(series) else events


def log_mass_per_float(value: Array, log_prob: Array, events: Events) -> float:
    """The largest, over the series, of the mean log mass that the model gives a value's float32."""
    series = concrete_series(value, events) if _is_float32(events.layout) else None
    if series is None or events.layout.has_masses or not is_concrete(log_prob):
        return math.nan
    batch = np.broadcast_shapes(np.shape(value), events.exists.shape)[
        : -len(events.layout.event_shape)
    ]
    sizes = np.abs(series).reshape(*batch, math.prod(series.shape[1:]))
    with np.errstate(invalid="ignore", divide="ignore"):
        logs = np.log(sizes * np.finfo(np.float32).eps)
        typical = logs.sum(-1, where=sizes > 0) / (sizes > 0).sum(-1)
        masses = np.asarray(log_prob) / (sizes >= 0).sum(-1) + typical
    return np.max(masses, where=np.isfinite(masses), initial=-math.inf)


def seems_rounded(value: Array, log_prob: Array, events: Events) -> bool:
    """Whether a `log_prob` in float32 is of the size that rounding errors would give it."""
    if events.layout.is_far_from_zero:
        return False
    mass = log_mass_per_float(value, log_prob, events)
    return mass > _MOST_MASS or -math.inf < mass < _LEAST_MASS


def is_resolved(value: Array, events: Events, is_rounded: bool) -> bool:
    """Moves each float32 input both ways by its rounding, and takes second differences of terms.

    For a normal error, that is `(move / sd) ** 2`, whatever the error itself is.
    With `is_rounded` the value counts as float32, even if its float64 is known.
    """
    if not (events.layout.is_far_from_zero and events.layout.has_density):
        return True
    if not (is_eager() and is_concrete(value, events)):
        return True
    reals = {name: packed for name, packed in events.arguments.items() if name != "order"}
    inputs = reals, np.array(value) if is_rounded else value
    if not any(map(may_have_lost_digits, jax.tree.leaves(inputs))):
        return True

    def terms(direction: int) -> np.ndarray:
        rng = np.random.default_rng(0)

        def move(leaf: Array) -> Array | np.ndarray:
            if not may_have_lost_digits(leaf):
                return leaf
            numbers = np.asarray(leaf)
            errors = np.nan_to_num(np.spacing(numbers)) * rng.choice([-0.5, 0.5], numbers.shape)
            return numbers + direction * errors

        moved, x = jax.tree.map(move, inputs)
        own = replace(events, **moved)
        return own.map_unrounded(Event.step_log_probs, (x, len(events.layout.event_shape)))

    with np.errstate(invalid="ignore"):
        curvatures = np.where(events.counted, np.abs(terms(1) - 2 * terms(0) + terms(-1)), np.nan)
    moves = root_mean_square(np.sqrt(curvatures).reshape(-1, events.layout.steps))
    return not ((moves > _LARGEST_ROUNDING) & np.isfinite(moves)).any()


def unresolved(name: str, value: Array) -> ValueError:
    values = np.abs(np.asarray(value, np.float32))
    level = values.max(where=np.isfinite(values), initial=0)
    return ValueError(
        f"float32 cannot hold the noise of {name}: near {level:.3g}, its numbers are "
        f"{np.spacing(level):.2g} apart, which is too coarse for this model. {ADVICE}"
    )


def refuse_unresolved(name: str, value: Array, events: Events, is_rounded: bool = False) -> None:
    if not is_resolved(value, events, is_rounded):
        raise unresolved(name, value)
