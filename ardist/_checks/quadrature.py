"""Integrates a few conditionals numerically, and compares each with its own draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray

from .._core.event import Event
from .._util.arrays import per_row
from .._util.supports import has_mass
from .event_under_test import MAX_OUTCOMES, Subject

CONDITIONALS = 24
DRAWS = 2048
_BATCHES = 16
_ROUNDS = 12
_SPLITS = 512


@dataclass(frozen=True)
class Integrals:
    """One entry for each conditional."""

    method: str
    steps: np.ndarray
    mass: np.ndarray
    error: np.ndarray  # a bound on the error of `mass`, and of `levels`
    levels: np.ndarray  # (conditionals, DRAWS): the CDF at the head's own draws


def integrate(subject: Subject) -> Integrals | None:
    x, layout = subject.points[0], subject.events.layout
    steps = np.resize(subject.some_steps(CONDITIONALS), CONDITIONALS)
    # Even points are the model's own draws.
    x = x[::2][np.arange(CONDITIONALS) // subject.steps % len(x[::2])]
    draws, rng = subject.run(_draw, x, steps, subject.keys(CONDITIONALS, _BATCHES)), subject.rng

    def density(points: np.ndarray) -> np.ndarray:
        return np.exp(subject.run(_score, x, steps, points.astype(draws.dtype)).astype(float))

    if subject.finite_range is not None:
        low, high = subject.finite_range
        size = math.prod(layout.step_shape)
        if size * math.log2(high - low + 1) <= math.log2(MAX_OUTCOMES):
            return Integrals("summation", steps, *_sum(density, draws, low, high, rng))
    if not layout.step_shape:
        # A table's columns may be of both kinds, and each kind has its rule.
        at_zero, kinds = subject.run(_has_masses, x, steps).T
        rules = {True: partial(_adaptive, is_discrete=True), False: partial(_beside_zero, at_zero)}
        found = [rules[kind](density, draws, rng) for kind in np.unique(kinds).tolist()]
        chosen = (np.where(per_row(kinds, a), b, a) for a, b in zip(found[0], found[-1]))
        return Integrals("quadrature", steps, *chosen)
    if layout.has_masses:
        return None
    fresh = subject.keys(CONDITIONALS)
    results = subject.run(_importance, x, steps, draws, fresh)
    return Integrals("importance sampling", steps, *(a.astype(float) for a in results))


def _conditional(event: Event, x: Array, step: Array) -> dist.Distribution:
    outputs = jax.tree.map(lambda rows: rows[step], event.outputs(x))
    return event.conditional(outputs, event.positions[step])


def _has_masses(event: Event, x: Array, step: Array) -> Array:
    """Whether 0 has a mass, and whether the other values do."""
    return jnp.array([has_mass(_conditional(event, x, step).support, value) for value in (0, 1)])


def _draw(event: Event, x: Array, step: Array, keys: PRNGKeyArray) -> Array:
    distribution = _conditional(event, x, step)
    return jnp.concatenate(
        jax.lax.map(lambda k: distribution.sample(k, (DRAWS // _BATCHES,)), keys)
    )


def _score(event: Event, x: Array, step: Array, points: Array) -> Array:
    distribution = _conditional(event, x, step)
    inside = jax.vmap(distribution.support)(points)
    return jnp.where(inside, jax.vmap(distribution.log_prob)(points), -jnp.inf)


def _sum(
    density: Callable, draws: np.ndarray, low: int, high: int, rng: np.random.Generator
) -> tuple:
    shape = draws.shape[2:]
    sizes = (high - low + 1,) * math.prod(shape)
    values = low + np.indices(sizes).reshape(len(sizes), -1).T.reshape(-1, *shape)
    probs = density(np.broadcast_to(values, (len(draws), *values.shape)))
    digits = np.moveaxis(draws.reshape(*draws.shape[:2], -1).astype(int) - low, -1, 0)
    index = np.ravel_multi_index(tuple(digits), sizes, mode="clip")
    upto, at = (np.take_along_axis(a, index, 1) for a in (probs.cumsum(1), probs))
    return probs.sum(1), np.zeros(len(draws)), upto - at * rng.random(at.shape)


def _beside_zero(
    has_mass: np.ndarray, density: Callable, draws: np.ndarray, rng: np.random.Generator
) -> tuple:
    """`_adaptive` for real values, of which 0 may have a mass."""
    flags = has_mass[:, None]
    masses = np.where(flags, density(0 * draws[:, :_SPLITS])[:, :1], 0)
    is_zero = flags & (draws == 0)
    # A zero is no use as a knot, so a smaller copy of the largest draw takes its place.
    knots = np.where(is_zero, draws.max(1, keepdims=True) * rng.random(draws.shape), draws)
    mass, error, levels = _adaptive(
        lambda x: np.where(flags & (x == 0), 0, density(x)), knots.astype(draws.dtype), rng, False
    )
    levels = np.where(is_zero, masses * rng.random(draws.shape), masses + levels)
    return mass + masses[:, 0], error, levels


def _adaptive(
    density: Callable, draws: np.ndarray, rng: np.random.Generator, is_discrete: bool
) -> tuple:
    """The trapezoid rule on the draws, refined where the density jumps.

    On whole numbers with no gaps between them, that rule is the sum itself.
    """
    limit = (np.iinfo if draws.dtype.kind in "iu" else np.finfo)(draws.dtype).max / 2  # type: ignore[operator]

    def representable(points: np.ndarray) -> np.ndarray:
        points = np.clip(np.floor(points) if is_discrete else points, -limit, limit)
        return points.astype(draws.dtype).astype(float)

    low, high = (f(draws, axis=1, keepdims=True).astype(float) for f in (np.min, np.max))
    reach = np.maximum(high - low, is_discrete) * 2.0 ** np.linspace(-10, 14, _SPLITS // 2)
    tails = representable(np.concatenate([low - reach, high + reach], 1))
    knots, heights = np.empty((len(draws), 0)), np.empty((len(draws), 0))
    pending = [tails, *np.split(draws.astype(float), DRAWS // _SPLITS, 1)]
    for _ in range(_ROUNDS):
        knots = np.concatenate([knots, *pending], 1)
        heights = np.concatenate([heights, *map(density, pending)], 1)
        order = knots.argsort(1)
        knots, heights = np.take_along_axis(knots, order, 1), np.take_along_axis(heights, order, 1)
        widths = np.diff(knots)
        errors = np.abs(np.diff(heights)) * np.maximum(widths - is_discrete, 0) / 2
        worst = np.argsort(-errors)[:, :_SPLITS]
        pending = [representable(np.take_along_axis(knots[:, :-1] + widths / 2, worst, 1))]
    areas = np.pad((heights[:, 1:] + heights[:, :-1]) / 2 * widths, [(0, 0), (1, 0)]).cumsum(1)
    index = np.stack([np.searchsorted(k, d) for k, d in zip(knots, draws)]).clip(
        max=knots.shape[1] - 1
    )
    levels, at = (np.take_along_axis(a, index, 1) for a in (areas, heights))
    if is_discrete:
        return areas[:, -1], errors.sum(1), levels + at * (rng.random(at.shape) - 0.5)
    # Mass that sits on one float may lie between it and the next, where no rule can see it.
    atoms = np.array([np.unique(row, return_counts=True)[1].max() - 1 for row in draws]) / DRAWS
    return areas[:, -1], errors.sum(1) + 4 * atoms, levels


def _importance(event: Event, x: Array, step: Array, draws: Array, key: PRNGKeyArray) -> tuple:
    """For vector steps. The CDF is that of the distance from the centre of the draws."""
    distribution = _conditional(event, x, step)
    transform = dist.biject_to(distribution.support)
    free = jax.vmap(transform.inv)(draws)
    flat = free.reshape(DRAWS, -1)
    bounds = jnp.quantile(flat, jnp.array([0.01, 0.99]), axis=0)
    core = jnp.clip(flat, *bounds)
    factor = jnp.linalg.cholesky(jnp.atleast_2d(jnp.cov(core.T)))
    proposal = dist.MultivariateStudentT(3.0, core.mean(0), factor, validate_args=False)
    points = proposal.sample(key, (16 * DRAWS,))

    def log_density(point: Array) -> Array:
        point = point.reshape(free.shape[1:])
        value = transform(point)
        log_prob = distribution.log_prob(value) + transform.log_abs_det_jacobian(point, value).sum()
        return jnp.where(distribution.support(value) & ~jnp.isnan(log_prob), log_prob, -jnp.inf)

    log_proposal = proposal.log_prob(points)
    weights = jnp.exp(jax.vmap(log_density)(points) - log_proposal) / len(points)
    order = log_proposal.argsort()
    levels = jnp.interp(proposal.log_prob(flat), log_proposal[order], weights[order].cumsum())
    return weights.sum(), 6 * jnp.sqrt((weights**2).sum()), levels
