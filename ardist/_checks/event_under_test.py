"""The one event under test, and what the checks share about it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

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

MAX_OUTCOMES = 2**16


def flatten_rows(outputs: PyTree) -> Array:
    """A pytree of outputs as one `(rows, outputs)` matrix."""
    leaves = jax.tree.leaves(outputs)
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], 1).astype(float)


def unpadded(events: Events) -> Events:
    """The event with every step counted, as `sample` draws it."""
    covariates = events.covariates
    if events.lengths is not None:
        covariates = jax.tree.map(partial(jnp.nan_to_num, posinf=0, neginf=0), covariates)
    return replace(events, observed=None, lengths=None, scored=None, covariates=covariates)


@dataclass(frozen=True)
class Subject:
    events: Events
    distribution: Distribution
    rng: np.random.Generator  # JAX's own would double the time spent compiling
    examples: Array | None = None  # events in generation order, to use in place of draws

    @property
    def steps(self) -> int:
        return self.events.layout.steps

    @property
    def eps(self) -> float:
        """The precision of the least precise float among the outputs and the values."""
        leaves = self.events.layout.outputs.leaves
        dtypes = [leaf.dtype for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return max(float(jnp.finfo(dtype).eps) for dtype in [jnp.result_type(float), *dtypes])

    @property
    def output_size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.events.layout.outputs.leaves)

    def keys(self, *shape: int) -> PRNGKeyArray:
        bits = self.rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
        return jax.random.wrap_key_data(jax.device_put(bits), impl="threefry2x32")

    def run(self, fn: Callable[..., PyTree], *args: PyTree, **options: Any) -> PyTree:
        """`fn(event, *args)` for each entry of the first axis of the arguments, in turn."""
        return jax.device_get(_run(self.events, args, fn, tuple(options.items())))

    def some_steps(self, limit: int) -> np.ndarray:
        """All the steps, or both ends and a random choice of the rest."""
        if self.steps <= limit:
            return np.arange(self.steps)
        ends = limit // 4
        middle = self.rng.choice(self.steps - 2 * ends, limit - 2 * ends, False)
        return np.sort(np.r_[:ends, middle + ends, self.steps - ends : self.steps])

    def coverage(self, steps: np.ndarray) -> str:
        return f"{'all' if len(steps) == self.steps else f'{len(steps)} of'} {self.steps} steps"

    @cached_property
    def draws(self) -> np.ndarray:
        """Whole events from the public sampler, in generation order."""
        count = max(min(2**16, 2**24 // self.output_size) // self.steps, 2)
        values = self.distribution.sample(self.keys(), (min(count, 8192),))
        return self.run(Event.to_steps, values)

    @cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of finite values in the support that differ at every step."""
        count = int(np.clip(256 // self.steps, 2, 16))
        draws = self.draws if self.examples is None else np.asarray(self.examples)
        draws = draws[np.arange(count) % len(draws)]
        noise = self.rng.normal(size=(count, 2, *draws.shape[1:]))
        return self.run(_vary, draws, noise, np.arange(count) % 2 == 0)

    @cached_property
    def finite_range(self) -> tuple[int, int] | None:
        layout = self.events.layout
        support = self.events.map(Event.supports) if layout.support is None else layout.support.tree
        bounds = finite_range(support)
        return None if bounds is None else (int(np.min(bounds[0])), int(np.max(bounds[1])))

    @cached_property
    def enumeration(self) -> tuple[np.ndarray, np.ndarray] | None:
        """On a small space, the log of the joint and of its terms, with one axis per step."""
        layout = self.events.layout
        if self.finite_range is None:
            return None
        low, high = self.finite_range
        size, per_step = high - low + 1, math.prod(layout.step_shape)
        if self.steps * per_step * math.log2(max(size, 2)) > math.log2(MAX_OUTCOMES):
            return None
        grid = low + np.indices((size,) * (self.steps * per_step), layout.dtype)
        values = self.run(
            Event.to_stored,
            grid.reshape(len(grid), -1).T.reshape(-1, self.steps, *layout.step_shape),
        )
        chunks = np.array_split(values, max(len(values) * self.output_size // 2**20, 1))
        joint = np.concatenate([self.distribution.log_prob(chunk) for chunk in chunks])
        terms = np.concatenate([self.distribution.step_log_probs(chunk) for chunk in chunks])
        shape = (size**per_step,) * self.steps
        return joint.astype(float).reshape(shape), self.run(Event.to_steps, terms).reshape(
            *shape, -1
        )


@partial(quick_jit, static_argnums=(2, 3))
def _run(
    events: Events, args: tuple[Array, ...], fn: Callable[..., PyTree], options: tuple
) -> PyTree:
    return events.map(
        _map_sequentially, *((arg, arg.ndim) for arg in args), each=fn, **dict(options)
    )


def _map_sequentially(
    event: Event, *args: Array, each: Callable[..., PyTree], **options: Any
) -> PyTree:
    return jax.lax.map(lambda row: each(event, *row, **options), args)


def _vary(event: Event, x: Array, noise: Array, keep: Array) -> tuple[Array, Array]:
    """Half of the points are the model's own draws. The rest are perturbed, to cover its tails."""
    x = event.clean(x)[0]
    x = jnp.where(per_row(jnp.all(jnp.abs(x) < 1e9, range(1, x.ndim)), x), x, event.filler())
    spread = jnp.maximum(x.astype(float).std(0), 1.0)

    def move(support: constraints.Constraint, value: Array, noise: Array) -> Array:
        if (bounds := finite_range(support)) is not None:
            low, size = bounds[0], bounds[1] - bounds[0] + 1
            jump = 1 + (1e6 * jnp.abs(noise)).astype(int) % jnp.maximum(size - 1, 1)
            return low + (value - low + jump) % size
        if support.is_discrete:
            return value + 1 + (2 * jnp.abs(noise)).astype(int)
        transform = biject_to(constraints.positive if has_mass_at_zero(support) else support)
        free = jnp.nan_to_num(transform.inv(value), posinf=0, neginf=0)
        scale = spread if getattr(support, "base_constraint", support) == constraints.real else 1.0
        return transform(free + scale * noise.ravel()[: free.size].reshape(free.shape))

    def move_column(support: constraints.Constraint, value: Array, noise: Array) -> Array:
        return of_member(support, lambda member: move(member, value, noise))

    def moved(x: Array, noise: Array) -> Array:
        return event.clean(event.each_support(move_column, x, noise))[0]

    x = jnp.where(keep, x, moved(x, noise[0]))
    return x, moved(x, noise[1])
