"""Holds the one event that is being checked, with the draws and test points that checks share."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution, biject_to, constraints

from .._core.batch import Events
from .._core.event import Event
from .._util.arrays import per_row
from .._util.compiling import quick_jit
from .._util.supports import finite_range, has_mass_at_zero, of_member

# The largest number of outcomes that a check will enumerate.
MAX_OUTCOMES = 2**16


def flatten_rows(outputs: PyTree) -> Array:
    """Joins a pytree of outputs into one `(rows, outputs)` matrix of floats."""
    leaves = jax.tree.leaves(outputs)
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], 1).astype(float)


def unpadded(events: Events) -> Events:
    """Returns the events as `sample` draws them: with no padding, gaps or unscored steps."""
    covariates = events.covariates
    if events.lengths is not None:  # The covariates of the padding may hold anything.
        covariates = jax.tree.map(partial(jnp.nan_to_num, posinf=0, neginf=0), covariates)
    return replace(events, observed=None, lengths=None, scored=None, covariates=covariates)


@dataclass(frozen=True)
class EventUnderTest:
    """One event, with the draws and test points that are computed once for all the checks.

    Attributes:
        events: The arguments of the event, which have no batch axes.
        distribution: The same event as a public distribution.
        rng: The source of randomness. JAX's generator would double the time spent compiling.
        examples: Events in the order of generation, from which `points` starts in place of draws.
    """

    events: Events
    distribution: Distribution
    rng: np.random.Generator
    examples: Array | None = None

    @property
    def steps(self) -> int:
        return self.events.layout.steps

    @property
    def eps(self) -> float:
        """The machine epsilon of the least precise float among the outputs and the values."""
        leaves = self.events.layout.outputs.leaves
        dtypes = [leaf.dtype for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return max(float(jnp.finfo(dtype).eps) for dtype in [jnp.result_type(float), *dtypes])

    @property
    def output_size(self) -> int:
        """The number of outputs that the network gives for each step."""
        return sum(math.prod(leaf.shape) for leaf in self.events.layout.outputs.leaves)

    def keys(self, *shape: int) -> PRNGKeyArray:
        """Returns an array of fresh JAX keys."""
        bits = self.rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
        return jax.random.wrap_key_data(jax.device_put(bits), impl="threefry2x32")

    def run(self, fn: Callable[..., PyTree], *args: PyTree, **options: Hashable) -> PyTree:
        """Calls `fn(event, *args, **options)` for each entry of the first axis of `args`, in turn.

        The results are stacked, and returned as NumPy arrays.
        """
        return jax.device_get(_run(self.events, args, fn, tuple(options.items())))

    def choose_steps(self, limit: int) -> np.ndarray:
        """Returns all the steps, or `limit` of them: both ends, and random steps in between."""
        if self.steps <= limit:
            return np.arange(self.steps)
        end_size = limit // 4
        middle = end_size + self.rng.choice(
            self.steps - 2 * end_size, limit - 2 * end_size, replace=False
        )
        return np.sort(np.r_[:end_size, middle, self.steps - end_size : self.steps])

    def describe_coverage(self, steps: np.ndarray) -> str:
        if len(steps) == self.steps:
            return f"all {self.steps} steps"
        return f"{len(steps)} of {self.steps} steps"

    @cached_property
    def draws(self) -> np.ndarray:
        """Whole events from the public sampler, in the order of generation."""
        total_steps = min(2**16, 2**24 // self.output_size)
        num_draws = min(max(total_steps // self.steps, 2), 8192)
        values = self.distribution.sample(self.keys(), (num_draws,))
        return self.run(Event.to_steps, values)

    @cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Test points, and perturbed copies of them that differ at every step.

        All are finite, in the support, and in the order of generation. The points at even indices
        are the model's draws. The others have been perturbed already, to cover the model's tails.
        """
        num_points = int(np.clip(256 // self.steps, 2, 16))
        draws = self.draws if self.examples is None else np.asarray(self.examples)
        draws = draws[np.arange(num_points) % len(draws)]
        noise = self.rng.normal(size=(num_points, 2, *draws.shape[1:]))
        return self.run(_make_point_pair, draws, noise, np.arange(num_points) % 2 == 0)

    @cached_property
    def finite_range(self) -> tuple[int, int] | None:
        """The lowest and the highest value of any step, or None unless the support is finite."""
        layout = self.events.layout
        support = self.events.map(Event.supports) if layout.support is None else layout.support.tree
        bounds = finite_range(support)
        return None if bounds is None else (int(np.min(bounds[0])), int(np.max(bounds[1])))

    @cached_property
    def enumeration(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The log probability of every outcome and its terms, or None if there are too many.

        Both arrays have one axis for each step's value. The terms have a last axis of steps too.
        """
        layout = self.events.layout
        if self.finite_range is None:
            return None
        low, high = self.finite_range
        num_values = high - low + 1
        entries_per_step = math.prod(layout.step_shape)
        num_entries = self.steps * entries_per_step
        if num_entries * math.log2(max(num_values, 2)) > math.log2(MAX_OUTCOMES):
            return None
        grid = low + np.indices((num_values,) * num_entries, layout.dtype)
        outcomes = grid.reshape(len(grid), -1).T.reshape(-1, self.steps, *layout.step_shape)
        values = self.run(Event.to_stored, outcomes)
        chunks = np.array_split(values, max(len(values) * self.output_size // 2**20, 1))
        log_joint = np.concatenate([self.distribution.log_prob(chunk) for chunk in chunks])
        terms = np.concatenate([self.distribution.step_log_probs(chunk) for chunk in chunks])
        terms = self.run(Event.to_steps, terms)
        shape = (num_values**entries_per_step,) * self.steps
        return log_joint.astype(float).reshape(shape), terms.reshape(*shape, -1)


@partial(quick_jit, static_argnums=(2, 3))
def _run(
    events: Events,
    args: tuple[Array, ...],
    fn: Callable[..., PyTree],
    options: tuple[tuple[str, Hashable], ...],
) -> PyTree:
    unbatched_args = [(arg, arg.ndim) for arg in args]
    return events.map(_map_sequentially, *unbatched_args, row_fn=fn, **dict(options))


def _map_sequentially(
    event: Event, *args: Array, row_fn: Callable[..., PyTree], **options: Hashable
) -> PyTree:
    return jax.lax.map(lambda row: row_fn(event, *row, **options), args)


def _make_point_pair(
    event: Event, x: Array, noise: Array, keeps_draw: Array
) -> tuple[Array, Array]:
    """Returns a test point and a perturbed copy. Unless `keeps_draw`, both differ from `x`."""
    x, _ = event.clean(x)
    is_moderate = jnp.all(jnp.abs(x) < 1e9, range(1, x.ndim))
    x = jnp.where(per_row(is_moderate, x), x, event.filler())
    spread = jnp.maximum(x.astype(float).std(0), 1.0)

    def perturb_value(support: constraints.Constraint, value: Array, noise: Array) -> Array:
        """Returns another value in `support`."""
        bounds = finite_range(support)
        if bounds is not None:
            low, high = bounds
            num_values = high - low + 1
            jump = 1 + (1e6 * jnp.abs(noise)).astype(int) % jnp.maximum(num_values - 1, 1)
            return low + (value - low + jump) % num_values
        if support.is_discrete:
            return value + 1 + (2 * jnp.abs(noise)).astype(int)
        transform = biject_to(constraints.positive if has_mass_at_zero(support) else support)
        unconstrained = jnp.nan_to_num(transform.inv(value), posinf=0, neginf=0)
        scale = spread if getattr(support, "base_constraint", support) == constraints.real else 1.0
        noise = noise.ravel()[: unconstrained.size].reshape(unconstrained.shape)
        return transform(unconstrained + scale * noise)

    def perturb_step(support: constraints.Constraint, value: Array, noise: Array) -> Array:
        # Each column of a table may have a different kind of support.
        return of_member(support, lambda member: perturb_value(member, value, noise))

    def perturb(x: Array, noise: Array) -> Array:
        perturbed_x, _ = event.clean(event.each_support(perturb_step, x, noise))
        return perturbed_x

    x = jnp.where(keeps_draw, x, perturb(x, noise[0]))
    return x, perturb(x, noise[1])
