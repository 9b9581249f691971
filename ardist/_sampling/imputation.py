"""Draws the unobserved steps of events given the observed ones, exactly or with particles."""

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
    batch_shape_of,
    broadcast_batch_shapes,
    is_concrete,
    is_float,
    per_row,
)
from .._util.packing import Packed
from .ancestral import fill, write_keeping_known
from .particles import Particles, filter_given, filter_given_acceptance

_DEFAULT_PARTICLES = 1024
# Particles have collapsed if they are worth fewer independent draws than this.
_MIN_EFFECTIVE_DRAWS = 32


class Imputation(NamedTuple):
    """The result of a distribution's `impute` or `sample_given`: a named tuple of three arrays.

    The leading axes `...` below are the batch axes.

    Attributes:
        draws: Whole events, of shape `(num_draws, ..., *event_shape)`. The draws of `impute` equal
            `x` wherever `x` is observed.
        log_marginal: An array of shape `(...)`. For `impute` it is the log density of the observed
            values, and for `sample_given` the log probability that the automaton accepts. It is an
            estimate if the draws come from sequential Monte Carlo.
        effective_draws: An array of shape `(...)`: the number of independent draws that the
            particles are worth at the first step, where resampling has thinned them most. It equals
            `num_draws` if the draws are exact.

    Examples:
        The gap comes last, so the draws are exact. A standard normal has a density of 0.399 at 0.

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 2)
        >>> result = d.impute(jax.random.key(0), [0.0, np.nan], num_draws=100)
        >>> result.draws.shape, float(result.effective_draws)
        ((100, 2), 100.0)
        >>> round(float(np.exp(result.log_marginal)), 3)
        0.399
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
    """Imputes `x` for a network that cannot integrate gaps out.

    If the observed steps all come first, ancestral sampling of the rest is exact. Otherwise the
    draws come from a particle filter. If its particles collapse and `refuses_collapse` is true, an
    error is raised.
    """
    layout = events.layout
    event_rank = len(layout.event_shape)
    num_draws = as_count("num_draws", num_draws)
    num_particles = _count_particles(num_draws, num_particles)
    is_observed, has_partial_steps = _flags_by_entry(observed, x, events)
    ranked_x, ranked_observed = (x, event_rank), (is_observed, event_rank)
    batch_shape = broadcast_batch_shapes(
        {
            "the distribution": events.shape,
            "x": batch_shape_of(*ranked_x),
            "observed": batch_shape_of(*ranked_observed),
        }
    )
    has_observed_nan, has_gaps_last = events.map(_inspect_observed, ranked_x, ranked_observed)
    if is_concrete(has_observed_nan) and np.any(has_observed_nan):
        raise ValueError("`x` holds NaN where `observed` is true. Pass `observed=~np.isnan(x)`.")
    is_fully_observed = is_observed.all(layout.step_axes)
    check_values("x", x, events, is_read=is_fully_observed, allows_nan=True)

    if has_partial_steps is False and is_concrete(has_gaps_last) and np.all(has_gaps_last):
        ranked_known = is_fully_observed, len(layout.position_shape)
        log_marginal = events.map(_log_prob_of_observed, ranked_x, ranked_known)
        draws = events.map(fill, ranked_x, ranked_known, keys_for(key, (num_draws, *batch_shape)))
        return Imputation(draws, log_marginal, jnp.full(batch_shape, float(num_draws)))

    no_censoring = None, 0
    particles = events.map(
        filter_given,
        ranked_x,
        ranked_observed,
        no_censoring,
        keys_for(key, batch_shape),
        num_particles=num_particles,
        num_draws=num_draws,
        has_partial_steps=has_partial_steps,
    )
    if has_partial_steps:
        # The filter has now accepted the head, so its support is known to bound each entry
        # separately, and the entries of partly observed steps can be checked.
        packed_observed = Packed.of(is_observed, [event_rank])
        check_values("x", x, replace(events.aligned(), observed=packed_observed))
    return _as_imputation(particles, num_particles, refuses_collapse)


def sample_given(
    events: Events,
    key: PRNGKeyArray,
    num_draws: int,
    num_particles: int | None,
    refuses_collapse: bool,
) -> Imputation:
    """Draws from the model given that an automaton accepts. `events` must hold that automaton."""
    num_draws = as_count("num_draws", num_draws)
    num_particles = _count_particles(num_draws, num_particles)
    particles = events.map(
        filter_given_acceptance,
        keys_for(key, events.shape),
        num_particles=num_particles,
        num_draws=num_draws,
    )
    if is_concrete(particles) and not np.isfinite(particles.log_marginal).all():
        raise ValueError(
            f"None of the {num_particles} particles was accepted. The model gives the automaton's "
            "sequences no mass, or too little: leave out any `top_k`, or raise `num_particles`."
        )
    return _as_imputation(particles, num_particles, refuses_collapse)


def _count_particles(num_draws: int, num_particles: int | None) -> int:
    if num_particles is None:
        return max(num_draws, _DEFAULT_PARTICLES)
    return as_count("num_particles", num_particles)


def draws_of_latent_entries(
    events: Events,
    key: PRNGKeyArray,
    x: np.ndarray,
    is_latent: np.ndarray,
    sides: np.ndarray,
    num_draws: int,
) -> tuple[Shaped[Array, "draws ..."], Bool[Array, "*batch"]]:
    """Draws the latent entries of `x`, given its other entries and any censoring bounds.

    `sides` is 1 or -1 for an entry that is known to be at least or at most its value in `x`, and 0
    for the others.

    Returns:
        The draws, and a mask of the series whose draws are reliable. The caller takes few draws
        from each run, so it matters little if the particles share their first values. Reliability
        is therefore judged by the evenness of the weights alone.
    """
    event_rank = len(events.layout.event_shape)
    step_axes = events.layout.step_axes
    batch_shape = np.broadcast_shapes(events.shape, batch_shape_of(x, event_rank))
    particles = events.map(
        filter_given,
        (x, event_rank),
        (~is_latent, event_rank),
        (sides if sides.any() else None, event_rank),
        keys_for(key, batch_shape),
        num_particles=_count_particles(num_draws, None),
        num_draws=num_draws,
        has_partial_steps=bool((is_latent.any(step_axes) != is_latent.all(step_axes)).any()),
    )
    is_reliable = particles.effective_weights >= _MIN_EFFECTIVE_DRAWS / 4
    return jnp.moveaxis(particles.draws, len(batch_shape), 0), is_reliable


def fill_from_past(events: Events, key: PRNGKeyArray, x: Array, is_known: Mask) -> Array:
    """Returns `x` with a draw at each unknown position, given only the steps before it."""
    ranked_x = x, len(events.layout.event_shape)
    ranked_known = is_known, len(events.layout.position_shape)
    batch_shape = np.broadcast_shapes(
        events.shape, batch_shape_of(*ranked_x), batch_shape_of(*ranked_known)
    )
    return events.map(fill, ranked_x, ranked_known, keys_for(key, batch_shape))


def impute_exactly(events: Events, key: PRNGKeyArray, x: Array, num_draws: int) -> Imputation:
    """Imputes `x` for a network that integrates gaps out. `events.observed` marks the gaps."""
    ranked_x = x, len(events.layout.event_shape)
    log_marginal = events.map(Event.log_prob, ranked_x)
    keys = keys_for(key, (as_count("num_draws", num_draws), *log_marginal.shape))
    draws = events.map(_draw_exactly, ranked_x, keys)
    return Imputation(draws, log_marginal, jnp.full(log_marginal.shape, float(num_draws)))


def _draw_exactly(event: Event, value: Array, key: PRNGKeyArray) -> Array:
    if event.network.traits.reads_positions:
        # The event has moved its gaps to the end of the order, so ancestral draws are exact.
        draw = fill(event, value, jnp.ones(event.layout.position_shape, bool), key)
        _, is_valid = event.clean(event.read(value))
        return jnp.where(is_valid.all(), draw, jnp.nan if is_float(draw) else -1)

    def impute_rows(rows: Array, **inputs: Array) -> Array:
        drawn_rows = event.network.impute(key, rows, **inputs).astype(rows.dtype)
        return jnp.where(inputs["observed"], rows, drawn_rows)

    if event.steps == 0:
        return event.to_stored(event.filler())
    x = event.steps_of(event.given_all_observations(impute_rows, value))
    return write_keeping_known(event, x, value, event.exists)


def _flags_by_entry(observed: Data, x: Array, events: Events) -> tuple[Mask, bool | None]:
    """Reads `observed`, which may have a flag for each entry or for each position.

    Returns:
        A flag for each entry, and whether any step is partly observed. The latter is None if it
        depends on traced values.
    """
    layout = events.layout
    flags = as_flags("observed", observed)
    flags = np.asarray(flags) if is_concrete(flags) else flags  # type: ignore[assignment]
    fits_entries = flags.shape[-len(layout.event_shape) :] == layout.event_shape
    fits_positions = flags.shape[-len(layout.position_shape) :] == layout.position_shape
    # If both readings fit, the flags are for entries only if they have as many axes as `x`.
    if layout.step_shape and fits_entries and (flags.ndim >= x.ndim or not fits_positions):
        has_value = events.has_value
        if not is_concrete(flags, has_value):
            return flags, None
        is_partial = flags.any(layout.step_axes) & ~flags.all(layout.step_axes)
        return flags, bool((is_partial & has_value).any())
    if not fits_positions:
        raise ValueError(
            f"`observed` must end in the event shape {layout.event_shape} or in the positions' "
            f"shape {layout.position_shape}, but has shape {flags.shape}."
        )
    return flags[(..., *[None] * len(layout.step_shape))] & np.ones(layout.step_shape, bool), False


def _as_imputation(particles: Particles, num_particles: int, refuses_collapse: bool) -> Imputation:
    """Converts the filter's result to an `Imputation`.

    Particles that have collapsed raise an error. Under `jit`, or if `refuses_collapse` is false,
    they give NaN (for integers, -1) instead.
    """
    log_marginal = particles.log_marginal
    effective_draws = particles.effective_roots
    draws = jnp.moveaxis(particles.draws, log_marginal.ndim, 0)
    # The threshold is lower for a user who asks for few particles, and so expects few draws.
    threshold = max(min(_MIN_EFFECTIVE_DRAWS, num_particles / 8), len(draws) / 100)
    if refuses_collapse and is_concrete(effective_draws) and np.min(effective_draws) < threshold:
        raise ValueError(
            f"The {num_particles:,} particles collapsed: at their first draw they are worth "
            f"{np.min(effective_draws):.1f} independent draws, and {threshold:.0f} are needed. "
            "Raise `num_particles`. For real values, a filter is exact, and so is NUTS with "
            "`ardist.observe`."
        )
    has_collapsed = effective_draws < threshold
    event_rank = draws.ndim - 1 - effective_draws.ndim
    is_failed_draw = has_collapsed[(..., *[None] * event_rank)]
    draws = jnp.where(is_failed_draw, jnp.nan if is_float(draws) else -1, draws)
    # If no particle has any weight, the observed values are impossible, and -inf is the answer.
    log_marginal = jnp.where(has_collapsed & (effective_draws > 0), jnp.nan, log_marginal)
    return Imputation(draws, log_marginal, effective_draws)


def _inspect_observed(event: Event, value: Array, observed: Array) -> tuple[Array, Array]:
    """Returns whether an observed entry is NaN, and whether the observed steps all come first."""
    is_observed_entry = event.to_steps(observed) & event.exists
    is_observed_step = is_observed_entry.any(event.layout.step_axes)
    has_observed_nan = (jnp.isnan(event.to_steps(value)) & is_observed_entry).any()
    has_gaps_last = (is_observed_step[:-1] | ~is_observed_step[1:]).all()
    return has_observed_nan, has_gaps_last


def _log_prob_of_observed(event: Event, value: Array, observed: Array) -> Array:
    """Returns the log density of the observed steps, which must all come before the gaps."""
    x = event.read(value)
    is_observed = event.to_steps(observed)
    terms = event.terms(jnp.where(per_row(is_observed, x), x, event.filler()))
    return (terms + event.log_det_jacobian(value)).sum(where=is_observed)
