"""Draws the unobserved steps of an event given the observed ones."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from .._core.batch import Events, keys_for
from .._core.event import Event
from .._core.validation import check_values
from .._data.containers import Data, as_flags
from .._util.arrays import (
    Mask,
    as_count,
    broadcast_batch_shapes,
    is_concrete,
    is_float,
    leading,
    per_row,
)
from .._util.packing import Packed
from .ancestral import fill, restored
from .particles import Particles, filter_given, filter_given_acceptance

PARTICLES = 1024
_FEWEST_EFFECTIVE = 32


class Imputation(NamedTuple):
    """What `impute` and `sample_given` return.

    Attributes:
        draws: `(num_draws, ..., *event_shape)`, equal to `x` where that is observed.
        log_marginal: `(...)`: the log density of the observed values, or the log probability that
            the automaton accepts.
        effective_draws: `(...)`: how many independent draws the particles' first values are worth.
    """

    draws: Shaped[Array, "draws ..."]
    log_marginal: Float[Array, "*batch"]
    effective_draws: Float[Array, "*batch"]


def impute(
    events: Events,
    key: PRNGKeyArray,
    x: Array,
    observed: Data,
    num_draws: int,
    num_particles: int | None,
    refuses_collapse: bool,
) -> Imputation:
    layout, num_draws = events.layout, as_count("num_draws", num_draws)
    particles, rank = _count_particles(num_draws, num_particles), len(layout.event_shape)
    observed, has_partial_steps = _flags_by_entry(observed, x, events)
    given = (x, rank), (observed, rank)
    shapes = {"x": leading(*given[0]), "observed": leading(*given[1])}
    shape = broadcast_batch_shapes({"the distribution": events.shape} | shapes)
    holds_nan, comes_first = events.map(_inspect, *given)
    if is_concrete(holds_nan) and np.any(holds_nan):
        raise ValueError("`x` holds NaN where `observed` is true. Pass `observed=~np.isnan(x)`.")
    is_whole = observed.all(layout.step_axes)
    check_values("x", x, events, is_read=is_whole, allows_nan=True)
    if has_partial_steps is False and is_concrete(comes_first) and np.all(comes_first):
        given = (x, rank), (is_whole, len(layout.position_shape))
        log_marginal = events.map(_log_prob_of_observed, *given)
        draws = events.map(fill, *given, keys_for(key, (num_draws, *shape)))
        return Imputation(draws, log_marginal, jnp.full(shape, float(num_draws)))
    options = {"particles": particles, "draws": num_draws, "has_partial_steps": has_partial_steps}
    result = events.map(filter_given, *given, (None, 0), keys_for(key, shape), **options)
    if has_partial_steps:  # Only now is the support known to bound each entry by itself.
        check_values("x", x, replace(events.aligned(), observed=Packed.of(observed, [rank])))
    return _as_imputation(result, particles, refuses_collapse)


def sample_given(
    events: Events,
    key: PRNGKeyArray,
    num_draws: int,
    num_particles: int | None,
    refuses_collapse: bool,
) -> Imputation:
    """`events` are constrained."""
    particles = _count_particles(num_draws := as_count("num_draws", num_draws), num_particles)
    options = {"particles": particles, "draws": num_draws}
    result = events.map(filter_given_acceptance, keys_for(key, events.shape), **options)
    if is_concrete(result) and not np.isfinite(result.log_marginal).all():
        raise ValueError(
            f"None of the {particles} particles was accepted. The model gives the automaton's "
            "sequences no mass, or too little: leave out any `top_k`, or raise `num_particles`."
        )
    return _as_imputation(result, particles, refuses_collapse)


def _count_particles(num_draws: int, given: int | None) -> int:
    return max(num_draws, PARTICLES) if given is None else as_count("num_particles", given)


def draws_of_latent_entries(
    events: Events,
    key: PRNGKeyArray,
    x: np.ndarray,
    is_latent: np.ndarray,
    sides: np.ndarray,
    num_draws: int,
) -> tuple[Shaped[Array, "draws ..."], Bool[Array, "*batch"]]:
    """Draws given the other entries and any bounds, and for which series those are reliable.

    A caller takes few draws of each run, so it matters little if they share their first values.
    """
    rank, axes = len(events.layout.event_shape), events.layout.step_axes
    shape = np.broadcast_shapes(events.shape, leading(x, rank))
    result = events.map(
        filter_given,
        *((array, rank) for array in (x, ~is_latent, sides if sides.any() else None)),
        keys_for(key, shape),
        particles=_count_particles(num_draws, None),
        draws=num_draws,
        has_partial_steps=bool((is_latent.any(axes) != is_latent.all(axes)).any()),
    )
    is_reliable = result.effective_weights >= _FEWEST_EFFECTIVE / 4
    return jnp.moveaxis(result.draws, len(shape), 0), is_reliable


def drawn_given_the_past(events: Events, key: PRNGKeyArray, x: Array, is_known: Mask) -> Array:
    """`x`, with one draw at each position that is not known, given only the steps before it."""
    given = (x, len(events.layout.event_shape)), (is_known, len(events.layout.position_shape))
    shape = np.broadcast_shapes(events.shape, *(leading(*argument) for argument in given))
    return events.map(fill, *given, keys_for(key, shape))


def impute_exactly(events: Events, key: PRNGKeyArray, x: Array, num_draws: int) -> Imputation:
    """For a network that takes gaps, given those in `events`."""
    given = x, len(events.layout.event_shape)
    log_marginal = events.map(Event.log_prob, given)
    keys = keys_for(key, (as_count("num_draws", num_draws), *log_marginal.shape))
    draws = events.map(_draw_exactly, given, keys)
    return Imputation(draws, log_marginal, jnp.full(log_marginal.shape, float(num_draws)))


def _draw_exactly(event: Event, value: Array, key: PRNGKeyArray) -> Array:
    if event.network.traits.reads_positions:  # whose gaps come last
        drawn = fill(event, value, jnp.ones(event.layout.position_shape, bool), key)
        is_valid = event.clean(event.read(value))[1].all()
        return jnp.where(is_valid, drawn, jnp.nan if is_float(drawn) else -1)

    def draw(rows: Array, **inputs: Array) -> Array:
        drawn = event.network.impute(key, rows, **inputs).astype(rows.dtype)
        return jnp.where(inputs["observed"], rows, drawn)

    if event.steps == 0:
        return event.to_stored(event.filler())
    return restored(
        event, event.steps_of(event.given_all_observations(draw, value)), value, event.exists
    )


def _flags_by_entry(observed: Data, x: Array, events: Events) -> tuple[Mask, bool | None]:
    """The flags, and whether any step is partly observed, which is None if that is traced."""
    flags, layout = as_flags("observed", observed), events.layout
    flags = np.asarray(flags) if is_concrete(flags) else flags  # type: ignore[assignment]
    fits_entries, fits_positions = (
        flags.shape[-len(shape) :] == shape for shape in (layout.event_shape, layout.position_shape)
    )
    if layout.step_shape and fits_entries and (flags.ndim >= x.ndim or not fits_positions):
        if not is_concrete(flags, exists := events.has_value):
            return flags, None
        is_partial = flags.any(layout.step_axes) & ~flags.all(layout.step_axes)
        return flags, bool((is_partial & exists).any())
    if not fits_positions:
        raise ValueError(
            f"`observed` must end in the event shape {layout.event_shape} or in the positions' "
            f"shape {layout.position_shape}, but has shape {flags.shape}."
        )
    return flags[(..., *[None] * len(layout.step_shape))] & np.ones(layout.step_shape, bool), False


def _as_imputation(result: Particles, particles: int, refuses_collapse: bool) -> Imputation:
    """Particles that collapsed raise an error, or under `jit` give NaN (for integers, -1)."""
    log_marginal, effective = result.log_marginal, result.effective_roots
    draws = jnp.moveaxis(result.draws, log_marginal.ndim, 0)
    # One who asks for few particles knows that they are worth few draws.
    least = max(min(_FEWEST_EFFECTIVE, particles / 8), len(draws) / 100)
    if refuses_collapse and is_concrete(effective) and np.min(effective) < least:
        raise ValueError(
            f"The {particles:,} particles collapsed: at their first draw they are worth "
            f"{np.min(effective):.1f} independent draws, and {least:.0f} are needed. Raise "
            "`num_particles`. For real values, a filter is exact, and so is NUTS with "
            "`ardist.observe`."
        )
    has_collapsed = effective < least
    failed = has_collapsed[(..., *[None] * (draws.ndim - 1 - effective.ndim))]
    draws = jnp.where(failed, jnp.nan if is_float(draws) else -1, draws)
    return Imputation(
        draws, jnp.where(has_collapsed & (effective > 0), jnp.nan, log_marginal), effective
    )


def _inspect(event: Event, value: Array, observed: Array) -> tuple[Array, Array]:
    """Whether an observed entry is NaN, and whether the observed steps come first."""
    seen = event.to_steps(observed) & event.exists
    is_seen = seen.any(event.layout.step_axes)
    return (jnp.isnan(event.to_steps(value)) & seen).any(), (is_seen[:-1] | ~is_seen[1:]).all()


def _log_prob_of_observed(event: Event, value: Array, observed: Array) -> Array:
    x, fixed = event.read(value), event.to_steps(observed)
    terms = event.terms(jnp.where(per_row(fixed, x), x, event.filler()))
    return (terms + event.log_det_jacobian(value)).sum(where=fixed)
