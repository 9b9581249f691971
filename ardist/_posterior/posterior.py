"""A fitted model, which runs again at each of its draws."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import Draws
from .._numpyro.sites import Model, Trace, is_latent, traced, values_of
from .._util.arrays import is_concrete
from .._util.compat import is_eager, trace_dependence
from .._util.float64 import widened
from .batches import in_batches
from .invalid_draws import refuse_failures
from .origins import Origin
from .plans import Plan
from .soundness import series_made_of_parameters
from .step_axes import StepAxis, step_axes_of


class Fit(NamedTuple):
    """What a refit gives. The fields are those of `Posterior`."""

    draws: dict[str, Any]
    fixed: dict[str, PyTree]
    divergences: Any = 0


# It fits `posterior.origin.scoring(posterior.model)` to `posterior.fitted_arguments`.
Refit = Callable[[PRNGKeyArray, "Posterior"], Fit]


class Forecasts(NamedTuple):
    draws: dict[str, Draws]  # by site, with chain and draw axes
    step_axes: dict[str, StepAxis]  # of the sites that are no observed series


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Posterior:
    """A model, its data, and all that a fit found or held fixed.

    Attributes:
        model: A NumPyro model.
        arguments: Those of the fit to all the data.
        draws: Each site's draws, with chain and draw axes.
        sample_shape: The numbers of chains and of draws.
        fixed: The value of each `param` and each `mutable` state.
        refit: How to fit the model again, or None.
        origin: Where the data that the draws have seen end, or None if they have seen them all.
        divergences: Those of the refit that gave the draws.
        shows_progress: Whether a slow `map` shows a progress bar.
    """

    model: Model
    arguments: Arguments
    draws: dict[str, Any]
    sample_shape: tuple[int, ...]
    fixed: dict[str, PyTree] = field(default_factory=dict)
    refit: Refit | None = None
    origin: Origin | None = None
    divergences: Any = 0
    shows_progress: bool = False

    def map(
        self, fn: Callable[[Trace, PRNGKeyArray], Any], key: PRNGKeyArray, what: str = "draws"
    ) -> Any:
        """`fn(trace, key)` at each draw, one at a time so that memory stays bounded.

        `what` names the results in the progress bar. Outside `jit` they are NumPy arrays.
        """
        return self.over_draws(partial(self.at_draw, fn), key, what)

    def at_draw(
        self, fn: Callable[[Trace, PRNGKeyArray], Any], draw: dict[str, Any], key: PRNGKeyArray
    ) -> Any:
        model_key, fn_key = jax.random.split(key)
        return fn(self.trace(draw, model_key), fn_key)

    def over_draws(
        self, fn: Callable[[dict[str, Any], PRNGKeyArray], Any], key: PRNGKeyArray, what: str
    ) -> Any:
        """`map`, for a function of the draw itself."""
        shape, count = self.sample_shape, math.prod(self.sample_shape)
        numpy: Any = np if is_eager() else jnp
        flat = {k: numpy.asarray(x).reshape(count, *x.shape[2:]) for k, x in self.draws.items()}

        def at_some(draws: dict[str, Any], indices: Array, key: PRNGKeyArray) -> Any:
            return jax.lax.map(
                lambda pair: fn(*pair), (draws, jax.random.split(key, count)[indices])
            )

        if is_eager():
            title = f"to_arviz, {what}" if self.shows_progress else None
            results = in_batches(at_some, flat, count, key, title)
        else:
            results = at_some(flat, jnp.arange(count), key)
        return jax.tree.map(lambda array: array.reshape(shape + array.shape[1:]), results)

    def forecast(
        self, key: PRNGKeyArray, horizon: int, covariates: Any = None, paths: int = 1
    ) -> Forecasts:
        """The steps after the data's end, or after the origin: `paths` in a row for each draw."""
        if self.origin is not None:
            draw, step_axes = partial(self.from_origin, horizon), {}
        else:
            past = self.first_trace()
            plan = Plan.of(self.model, self.arguments, past, horizon, covariates).checked(past)
            draw, step_axes = partial(plan.draw), plan.step_axes
        draws = self.map(partial(several_paths, draw, paths), key, "forecasts")
        return Forecasts(with_paths_as_draws(draws, 2), step_axes)

    def from_origin(self, horizon: int, past: Trace, key: PRNGKeyArray) -> dict[str, Draws]:
        assert self.origin is not None
        draws = self.origin.forecast(key, self.model, self.arguments, past, horizon)
        return {self.origin.site: draws}

    def checked(
        self, what: str, name: str, values: Any, failed: Any = None, *, counts: Any = True
    ) -> np.ndarray:
        """A result of `map` or `forecast` on the host. It raises for a failure that `counts`."""
        return refuse_failures(what, name, values, failed, counts=counts)

    @property
    def representative(self) -> Posterior:
        """The posterior on whose arguments the model runs as it is, for the checks that run it."""
        return self

    def series_made_of_parameters(self, trace: Trace) -> list[str]:
        return series_made_of_parameters(self.model, self.arguments, trace)

    def step_axes(self, trace: Trace) -> dict[str, StepAxis]:
        return step_axes_of(self.model, self.arguments, trace)

    def before(self, key: PRNGKeyArray, origin: Origin) -> Posterior:
        """The posterior given only the data before `origin`."""
        assert self.refit is not None
        fit = self.refit(key, replace(self, draws={}, origin=origin.for_refit()))
        shape = next((np.shape(x)[:2] for x in fit.draws.values()), self.sample_shape)
        return replace(self, **fit._asdict(), sample_shape=shape, origin=origin)

    def at(self, origin: Origin) -> Posterior:
        """The same draws, at another origin."""
        return replace(self, origin=origin)

    @property
    def fitted_arguments(self) -> Arguments:
        return self.arguments if self.origin is None else self.origin.fitted(self.arguments)

    @property
    def first_draw(self) -> dict[str, Any]:
        def first(values: Any) -> Any:  # JAX would compile two programs for each shape.
            return jax.device_put(np.asarray(values)[0, 0]) if is_concrete(values) else values[0, 0]

        return {name: first(values) for name, values in self.draws.items()}

    def trace(self, draw: dict[str, Any], key: PRNGKeyArray) -> Trace:
        draw = widened(draw) if jax.config.jax_enable_x64 else draw
        return traced(self.model, self.fitted_arguments, self.fixed | draw, key)

    def first_trace(self) -> Trace:
        return self.trace(self.first_draw, jax.random.key(0))

    def needed(self, values: dict[str, PyTree], fn: Callable[[Trace], PyTree]) -> list[str]:
        """Of the sites that have these `values`, those on which `fn` of the trace depends."""
        if not values:
            return []
        draw, key = self.first_draw, jax.random.key(0)
        _, (used,) = trace_dependence(lambda values: fn(self.trace(draw | values, key)), values)
        return [name for name in values if any(jax.tree.leaves(used[name]))]

    def require_draws(self, fn: Callable[[Trace], PyTree]) -> None:
        """Raises if `fn` depends on a site without draws, which would come from its prior."""
        trace = self.first_trace()
        absent = values_of(trace, lambda site: is_latent(site) and site["name"] not in self.draws)
        if names := self.needed(absent, fn):
            raise ValueError(
                f"The likelihood depends on {names}, of which the run kept no draws. Do not leave "
                "them out of the guide or with `extra_fields`, and do not enumerate them: sample "
                "discrete ones with `DiscreteHMCGibbs`."
            )

    def tree_flatten(self) -> tuple[tuple, tuple]:
        """Under `jit` the arguments stay concrete, so the model may read them with NumPy."""
        static = _Untraced(self.model, self.arguments, self.refit), self.sample_shape
        return (self.draws, self.fixed, self.origin, self.divergences), static

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: tuple) -> Posterior:
        (untraced, shape), (draws, fixed, origin, divergences) = static, leaves
        model, arguments, refit = untraced.objects
        return cls(model, arguments, draws, shape, fixed, refit, origin, divergences)


def several_paths(
    draw: Callable[[Trace, PRNGKeyArray], PyTree], count: int, past: Trace, key: PRNGKeyArray
) -> PyTree:
    """Under `vmap`, the paths share the work on the past."""
    if count == 1:
        return jax.tree.map(lambda array: array[None], draw(past, key))
    return jax.vmap(partial(draw, past))(jax.random.split(key, count))


def with_paths_as_draws(draws: PyTree, axis: int) -> PyTree:
    """Merges the `axis` of paths into that of draws."""

    def merged(array: Any) -> Any:
        array = array.transpose(0, 1, axis, *(k for k in range(2, array.ndim) if k != axis))
        return array.reshape(len(array), -1, *array.shape[3:])

    return jax.tree.map(merged, draws)


class _Untraced:
    """Objects that need not be hashable or comparable. Only the very same ones are equal."""

    def __init__(self, *objects: Any) -> None:
        self.objects = objects

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Untraced) and all(map(operator.is_, self.objects, other.objects))

    def __hash__(self) -> int:
        return 0
