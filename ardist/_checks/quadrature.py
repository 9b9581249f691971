"""Integrates the densities of a few conditionals numerically.

Each integration gives the total mass, which should be 1. It also gives the CDF at draws from the
same conditional, which should be uniform if the head's sampler follows its density.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray

from .._core.event import Event
from .._util.arrays import per_row
from .._util.supports import has_mass
from .event_under_test import MAX_OUTCOMES, EventUnderTest

NUM_CONDITIONALS = 24
NUM_DRAWS = 2048  # This many values are drawn from each conditional.
_NUM_DRAW_BATCHES = 16
_NUM_ROUNDS = 12  # The adaptive quadrature adds knots in this many rounds.
_KNOTS_PER_ROUND = 512

# A function from `(conditionals, points, *step_shape)` points to each conditional's density there.
Density = Callable[[np.ndarray], np.ndarray]
# The fields `mass`, `error` and `cdf_at_draws` of `Integrals`.
Estimates = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Integrals:
    """The results of the integration. Each array has a first axis of conditionals.

    Attributes:
        method: The name of the method, for the report.
        steps: The step to which each conditional belongs.
        mass: The total mass.
        error: A bound on the error of `mass` and of `cdf_at_draws`.
        cdf_at_draws: The CDF at `NUM_DRAWS` of the head's draws, randomised within any jump.
    """

    method: str
    steps: np.ndarray
    mass: np.ndarray
    error: np.ndarray
    cdf_at_draws: np.ndarray


def integrate(subject: EventUnderTest) -> Integrals | None:
    """Integrates `NUM_CONDITIONALS` conditionals, or returns None if no method suits the head.

    | a step is | method |
    |-|-|
    | one of at most `MAX_OUTCOMES` values | summation |
    | any other scalar | adaptive quadrature |
    | a vector with no point masses | importance sampling |
    """
    layout, rng = subject.events.layout, subject.rng
    points, _ = subject.points
    steps = np.resize(subject.choose_steps(NUM_CONDITIONALS), NUM_CONDITIONALS)
    # Each conditional is given a past that the model drew. A short series needs several pasts.
    model_draws = points[::2]
    x = model_draws[np.arange(NUM_CONDITIONALS) // subject.steps % len(model_draws)]
    draws = subject.run(_draw, x, steps, subject.keys(NUM_CONDITIONALS, _NUM_DRAW_BATCHES))

    def density(points: np.ndarray) -> np.ndarray:
        return np.exp(subject.run(_score, x, steps, points.astype(draws.dtype)).astype(float))

    if subject.finite_range is not None:
        low, high = subject.finite_range
        entries_per_step = math.prod(layout.step_shape)
        if entries_per_step * math.log2(high - low + 1) <= math.log2(MAX_OUTCOMES):
            return Integrals("summation", steps, *_sum_all_values(density, draws, low, high, rng))
    if not layout.step_shape:
        # A table may have both real and discrete columns. Each rule that is needed runs on all
        # the conditionals, and each conditional then takes the results of its rule.
        has_mass_at_zero, is_discrete = subject.run(_has_masses, x, steps).T
        results: list[tuple] = []
        if not is_discrete.all():
            results.append(_integrate_real(density, draws, rng, has_mass_at_zero))
        if is_discrete.any():
            results.append(_integrate_adaptively(density, draws, rng, is_discrete=True))
        estimates = [
            np.where(per_row(is_discrete, if_real), if_discrete, if_real)
            for if_real, if_discrete in zip(results[0], results[-1])
        ]
        return Integrals("quadrature", steps, *estimates)
    if layout.has_masses:
        return None
    estimates = subject.run(_importance_sample, x, steps, draws, subject.keys(NUM_CONDITIONALS))
    return Integrals("importance sampling", steps, *(array.astype(float) for array in estimates))


def _conditional(event: Event, x: Array, step: Array) -> dist.Distribution:
    outputs = jax.tree.map(lambda rows: rows[step], event.outputs(x))
    return event.conditional(outputs, event.positions[step])


def _has_masses(event: Event, x: Array, step: Array) -> Array:
    """Returns whether the step has a point mass at 0, and whether it has them at other values."""
    return jnp.array([has_mass(_conditional(event, x, step).support, value) for value in (0, 1)])


def _draw(event: Event, x: Array, step: Array, keys: PRNGKeyArray) -> Array:
    conditional = _conditional(event, x, step)
    batch_shape = (NUM_DRAWS // _NUM_DRAW_BATCHES,)
    return jnp.concatenate(jax.lax.map(lambda key: conditional.sample(key, batch_shape), keys))


def _score(event: Event, x: Array, step: Array, points: Array) -> Array:
    conditional = _conditional(event, x, step)
    is_in_support = jax.vmap(conditional.support)(points)
    return jnp.where(is_in_support, jax.vmap(conditional.log_prob)(points), -jnp.inf)


def _sum_all_values(
    density: Density, draws: np.ndarray, low: int, high: int, rng: np.random.Generator
) -> Estimates:
    """Sums the probabilities of all the values of a step, whose entries lie in `low..high`."""
    step_shape = draws.shape[2:]
    grid_shape = (high - low + 1,) * math.prod(step_shape)
    values = low + np.indices(grid_shape).reshape(len(grid_shape), -1).T.reshape(-1, *step_shape)
    probs = density(np.broadcast_to(values, (len(draws), *values.shape)))
    grid_indices = np.moveaxis(draws.reshape(*draws.shape[:2], -1).astype(int) - low, -1, 0)
    draw_indices = np.ravel_multi_index(tuple(grid_indices), grid_shape, mode="clip")
    cdf_at_draws = np.take_along_axis(probs.cumsum(1), draw_indices, 1)
    mass_at_draws = np.take_along_axis(probs, draw_indices, 1)
    randomised_cdf = cdf_at_draws - mass_at_draws * rng.random(mass_at_draws.shape)
    return probs.sum(1), np.zeros(len(draws)), randomised_cdf


def _integrate_real(
    density: Density, draws: np.ndarray, rng: np.random.Generator, has_mass_at_zero: np.ndarray
) -> Estimates:
    """Integrates conditionals of real values, and adds any point mass at 0 separately."""
    has_atom = has_mass_at_zero[:, None]
    # The zeros have the shape of one round of knots, so that `density` is not compiled again.
    mass_at_zero = np.where(has_atom, density(0 * draws[:, :_KNOTS_PER_ROUND])[:, :1], 0)
    is_atom = has_atom & (draws == 0)
    # A zero is no use as a knot, so a random fraction of the largest draw takes its place.
    knots = np.where(is_atom, draws.max(1, keepdims=True) * rng.random(draws.shape), draws)

    def continuous_density(points: np.ndarray) -> np.ndarray:
        return np.where(has_atom & (points == 0), 0, density(points))

    mass, error, cdf = _integrate_adaptively(
        continuous_density, knots.astype(draws.dtype), rng, is_discrete=False
    )
    cdf = np.where(is_atom, mass_at_zero * rng.random(draws.shape), mass_at_zero + cdf)
    return mass + mass_at_zero[:, 0], error, cdf


def _integrate_adaptively(
    density: Density, draws: np.ndarray, rng: np.random.Generator, is_discrete: bool
) -> Estimates:
    """Applies the trapezoid rule, and repeatedly halves the intervals with the largest errors.

    The first knots are the draws, and points that reach far into both tails. For a discrete
    conditional the knots are integers. Where they are consecutive, the rule is the exact sum.
    """
    dtype_info = np.iinfo(draws.dtype) if draws.dtype.kind in "iu" else np.finfo(draws.dtype)
    limit = dtype_info.max / 2

    def representable(points: np.ndarray) -> np.ndarray:
        """Rounds `points` to values that the head's dtype can hold."""
        points = np.clip(np.floor(points) if is_discrete else points, -limit, limit)
        return points.astype(draws.dtype).astype(float)

    min_spacing = 1 if is_discrete else 0
    low = draws.min(1, keepdims=True).astype(float)
    high = draws.max(1, keepdims=True).astype(float)
    multiples = 2.0 ** np.linspace(-10, 14, _KNOTS_PER_ROUND // 2)
    tail_offsets = np.maximum(high - low, min_spacing) * multiples
    tail_knots = representable(np.concatenate([low - tail_offsets, high + tail_offsets], 1))
    knots = np.empty((len(draws), 0))
    heights = np.empty((len(draws), 0))
    new_knots = [tail_knots, *np.split(draws.astype(float), NUM_DRAWS // _KNOTS_PER_ROUND, 1)]
    for _ in range(_NUM_ROUNDS):
        knots = np.concatenate([knots, *new_knots], 1)
        heights = np.concatenate([heights, *map(density, new_knots)], 1)
        order = knots.argsort(1)
        knots = np.take_along_axis(knots, order, 1)
        heights = np.take_along_axis(heights, order, 1)
        widths = np.diff(knots)
        errors = np.abs(np.diff(heights)) * np.maximum(widths - min_spacing, 0) / 2
        worst_intervals = np.argsort(-errors)[:, :_KNOTS_PER_ROUND]
        midpoints = knots[:, :-1] + widths / 2
        new_knots = [representable(np.take_along_axis(midpoints, worst_intervals, 1))]

    areas = (heights[:, 1:] + heights[:, :-1]) / 2 * widths
    cdf_at_knots = np.pad(areas, [(0, 0), (1, 0)]).cumsum(1)
    mass = cdf_at_knots[:, -1]
    draw_indices = np.stack(list(map(np.searchsorted, knots, draws))).clip(max=knots.shape[1] - 1)
    cdf_at_draws = np.take_along_axis(cdf_at_knots, draw_indices, 1)
    if is_discrete:
        # The rule has counted half of the mass at each draw, so the jump is centred on the CDF.
        mass_at_draws = np.take_along_axis(heights, draw_indices, 1)
        jitter = mass_at_draws * (rng.random(mass_at_draws.shape) - 0.5)
        return mass, errors.sum(1), cdf_at_draws + jitter
    # If many draws round to one float, their mass may lie between that float and the next, where
    # no rule can see it. The error allows for that.
    most_repeats = np.array([np.unique(row, return_counts=True)[1].max() - 1 for row in draws])
    return mass, errors.sum(1) + 4 * (most_repeats / NUM_DRAWS), cdf_at_draws


def _importance_sample(
    event: Event, x: Array, step: Array, draws: Array, key: PRNGKeyArray
) -> tuple[Array, Array, Array]:
    """Estimates the mass of a vector step, its error, and a CDF at the draws.

    The proposal is a multivariate t, fitted to the draws in unconstrained space. The CDF is that of
    the proposal's log density, which measures how near a point is to the centre of the draws.
    """
    conditional = _conditional(event, x, step)
    transform = dist.biject_to(conditional.support)
    unconstrained_draws = jax.vmap(transform.inv)(draws)
    flat_draws = unconstrained_draws.reshape(NUM_DRAWS, -1)
    quantiles = jnp.quantile(flat_draws, jnp.array([0.01, 0.99]), axis=0)
    clipped_draws = jnp.clip(flat_draws, *quantiles)
    scale_tril = jnp.linalg.cholesky(jnp.atleast_2d(jnp.cov(clipped_draws.T)))
    proposal = dist.MultivariateStudentT(
        3.0, clipped_draws.mean(0), scale_tril, validate_args=False
    )
    points = proposal.sample(key, (16 * NUM_DRAWS,))

    def log_density(point: Array) -> Array:
        point = point.reshape(unconstrained_draws.shape[1:])
        value = transform(point)
        log_prob = conditional.log_prob(value) + transform.log_abs_det_jacobian(point, value).sum()
        return jnp.where(conditional.support(value) & ~jnp.isnan(log_prob), log_prob, -jnp.inf)

    log_proposal = proposal.log_prob(points)
    weights = jnp.exp(jax.vmap(log_density)(points) - log_proposal) / len(points)
    order = log_proposal.argsort()
    cdf_at_draws = jnp.interp(
        proposal.log_prob(flat_draws), log_proposal[order], weights[order].cumsum()
    )
    return weights.sum(), 6 * jnp.sqrt((weights**2).sum()), cdf_at_draws
