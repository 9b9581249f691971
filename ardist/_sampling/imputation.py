"""Draws the unobserved steps of an event given the observed ones."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped
from numpyro.util import find_stack_level

from .._core.batch import Events, keys_for
from .._core.event import Event
from .._core.validation import check_values
from .._data.containers import Data, as_flags
from .._util.arrays import as_count, broadcast_batch_shapes, is_concrete, is_float, leading, per_row
from ..networks._interface import Cache
from .ancestral import fill, restored, trace_back
from .stepper import Stepper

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
    num_particles: int | None = None,
) -> Imputation:
    layout, num_draws = events.layout, as_count("num_draws", num_draws)
    particles = _count_particles(num_draws, num_particles)
    observed = _as_observed(observed, layout.position_shape)
    given = (x, len(layout.event_shape)), (observed, len(layout.position_shape))
    shapes = {"x": leading(*given[0]), "observed": leading(*given[1])}
    shape = broadcast_batch_shapes({"the distribution": events.shape} | shapes)
    holds_nan, comes_first = events.map(_inspect, *given)
    if is_concrete(holds_nan) and np.any(holds_nan):
        raise ValueError("`x` holds NaN where `observed` is true. Pass `observed=~np.isnan(x)`.")
    check_values("x", x, events, is_read=observed, allows_nan=True)
    if is_concrete(comes_first) and np.all(comes_first):
        log_marginal = events.map(_log_prob_of_observed, *given)
        draws = events.map(fill, *given, keys_for(key, (num_draws, *shape)))
        return Imputation(draws, log_marginal, jnp.full(shape, float(num_draws)))
    options = {"particles": particles, "draws": num_draws}
    return _result(particles, *events.map(_filter, *given, keys_for(key, shape), **options))


def sample_given(
    events: Events, key: PRNGKeyArray, num_draws: int, num_particles: int | None
) -> Imputation:
    """`events` are constrained, and each step's draw is weighed by the mass that the cut kept."""
    particles = _count_particles(num_draws := as_count("num_draws", num_draws), num_particles)
    options = {"particles": particles, "draws": num_draws}
    found = events.map(_filter_given_acceptance, keys_for(key, events.shape), **options)
    if is_concrete(found[1]) and not np.isfinite(found[1]).all():
        raise ValueError(
            f"None of the {particles} particles was accepted. The model gives the automaton's "
            "sequences no mass, or too little: leave out any `top_k`, or raise `num_particles`."
        )
    return _result(particles, *found)


def _count_particles(num_draws: int, given: int | None) -> int:
    return max(num_draws, PARTICLES) if given is None else as_count("num_particles", given)


def _filter_given_acceptance(event: Event, key: PRNGKeyArray, **sizes: int) -> tuple[Array, ...]:
    value, observed = event.to_stored(event.filler()), jnp.zeros(event.layout.position_shape, bool)
    return _filter(event, value, observed, key, **sizes, weighs_cuts=True)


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


def _as_observed(observed: Data, positions: tuple[int, ...]) -> Bool[Array, "..."]:
    observed = as_flags("observed", observed)
    if observed.shape[observed.ndim - len(positions) :] != positions:
        raise ValueError(
            f"`observed` must end in the positions' shape {positions}, but has shape "
            f"{observed.shape}. For partly missing vector steps, use `ardist.observe`."
        )
    return observed


def _result(particles: int, draws: Array, log_marginal: Array, effective: Array) -> Imputation:
    draws = jnp.moveaxis(draws, log_marginal.ndim, 0)
    if is_concrete(effective) and not np.min(effective) >= max(_FEWEST_EFFECTIVE, len(draws) / 100):
        warnings.warn(
            f"The {particles} particles collapsed: at their first draw they are worth "
            f"{np.min(effective):.1f} independent draws, so `draws` and `log_marginal` are "
            "unreliable. Raise `num_particles`, or make continuous gaps latent with "
            "`ardist.observe`.",
            stacklevel=find_stack_level(),
        )
    return Imputation(draws, log_marginal, effective)


def _inspect(event: Event, value: Array, observed: Array) -> tuple[Array, Array]:
    x, fixed = event.to_steps(value), event.to_steps(observed) & event.counted
    return (jnp.isnan(x) & per_row(fixed, x)).any(), (fixed[:-1] | ~fixed[1:]).all()


def _log_prob_of_observed(event: Event, value: Array, observed: Array) -> Array:
    x, fixed = event.read(value), event.to_steps(observed)
    terms = event.terms(jnp.where(per_row(fixed, x), x, event.filler()))
    return (terms + event.log_det_jacobian(value)).sum(where=fixed)


def _resample(key: PRNGKeyArray, log_weights: Array, count: int) -> Int[Array, " count"]:
    """Systematic resampling, which adds the least noise."""
    totals = jnp.cumsum(jnp.exp(log_weights))
    points = (jnp.arange(count) + jax.random.uniform(key)) / count * totals[-1]
    last_possible = jnp.argmax(totals == totals[-1])
    return jnp.minimum(jnp.searchsorted(totals, points, side="right"), last_possible).astype(int)


def _filter(
    event: Event,
    value: Array,
    observed: Array,
    key: PRNGKeyArray,
    particles: int,
    draws: int,
    weighs_cuts: bool = False,
) -> tuple[Array, Array, Array]:
    """Sequential Monte Carlo: gaps are drawn from the model, and observed steps weigh them."""
    stepper, unchanged = Stepper(event), jnp.arange(particles)
    x, inside = event.clean(event.read(value))
    fixed = event.to_steps(observed) & event.counted
    equal_weights = jnp.full(particles, -jnp.log(particles))

    def advance(cache: Cache, t: Array, key: PRNGKeyArray) -> tuple[Cache, Array, Array]:
        outputs, cache = stepper.predict(cache, t)
        distribution = stepper.conditional(outputs, t)
        value = jnp.where(fixed[t], x[t], distribution.sample(key).astype(x.dtype))
        score = jnp.where(inside[t], event.score(distribution, x[t]), -jnp.inf)
        score = logsumexp(distribution.logits) if weighs_cuts else jnp.where(fixed[t], score, 0)
        return stepper.absorb(cache, t, value), value, score

    def step(carry: tuple[Cache, Array], given: tuple[Array, PRNGKeyArray]) -> PyTree:
        (caches, log_weights), (t, key) = carry, given
        keys = jax.random.split(key, particles + 1)

        def resample() -> tuple[Cache, Array, Array]:
            parents = _resample(keys[-1], log_weights, particles)
            return jax.tree.map(lambda a: a[parents], caches), equal_weights, parents

        # Copies of a particle can differ only after a gap, so resampling waits for one.
        is_due = ~fixed[t] & (jnp.exp(2 * log_weights).sum() > 2 / particles)
        caches, log_weights, parents = lax.cond(is_due, resample, lambda: (*carry, unchanged))
        caches, values, scores = jax.vmap(advance, (0, None, 0))(caches, t, keys[:-1])
        log_weights += jnp.where(log_weights == -jnp.inf, 0, scores)
        gain = jnp.where(fixed[t] | weighs_cuts, logsumexp(log_weights), 0)
        return (caches, log_weights - jnp.where(gain == -jnp.inf, 0, gain)), (values, parents, gain)

    keys = jax.random.split(key, event.steps + 2)
    caches = jax.vmap(lambda: stepper.start(event.steps), axis_size=particles)()
    (_, log_weights), (values, parents, gains) = lax.scan(
        step, (caches, equal_weights), (jnp.arange(event.steps), keys[2:])
    )
    paths, roots = trace_back(values, parents)
    chosen = jax.random.permutation(keys[0], _resample(keys[1], log_weights, draws))
    shares = jnp.bincount(roots, jnp.exp(log_weights), length=particles)
    effective = jnp.nan_to_num(shares.sum() ** 2 / (shares**2).sum())
    # An observed value that is invalid has no density, and nothing can be drawn given it.
    paths = jnp.where((inside | ~fixed).all(), paths, jnp.nan if is_float(paths) else -1)
    stored = jax.vmap(lambda path: restored(event, path, value, fixed))(paths[chosen])
    log_marginal = (gains + jnp.where(fixed, event.log_det_jacobian(value), 0)).sum()
    return event.unless_invalid(stored), event.unless_invalid(log_marginal), effective
