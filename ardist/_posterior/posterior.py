"""Defines `Posterior`, a fitted model that can run again at each of its draws."""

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
from .._numpyro.sites import Model, Trace, is_latent, trace_model, values_of
from .._util.arrays import Mask, Shape, is_concrete
from .._util.compat import is_eager, trace_dependence
from .._util.float64 import as_float64_tree
from .batches import in_batches
from .invalid_draws import refuse_failures
from .origins import Origin
from .plans import Plan
from .scenarios import FutureCovariates
from .soundness import series_made_of_parameters
from .step_axes import StepAxis, step_axes_of

SiteValues = dict[str, PyTree]  # This holds one draw, or all the draws, by the name of each site.
TraceFunction = Callable[[Trace, PRNGKeyArray], PyTree]


class Fit(NamedTuple):
    """The result of a refit. The fields are those of `Posterior`."""

    draws: SiteValues
    fixed: SiteValues
    divergences: int | Array = 0


# A refit fits `posterior.origin.scoring(posterior.model)` to `posterior.fitted_arguments`.
Refit = Callable[[PRNGKeyArray, "Posterior"], Fit]


class Forecasts(NamedTuple):
    """The result of `Posterior.forecast`.

    Attributes:
        draws: The next steps of each site, with chain and draw axes.
        step_axes: The time axis of each of those sites that is not an observed series.
    """

    draws: dict[str, Draws]
    step_axes: dict[str, StepAxis]


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Posterior:
    """A model with its data, its posterior draws, and the values that its fit held fixed.

    Attributes:
        model: A NumPyro model.
        arguments: The model's arguments in the fit to all the data.
        draws: Each site's draws, with chain and draw axes.
        sample_shape: The numbers of chains and of draws.
        fixed: The value of each `param` and `mutable` site.
        refit: The function that fits the model again, or None.
        origin: The origin from which the draws forecast, or None if they have seen all the data.
        divergences: The number of divergences in the refit that gave the draws.
        shows_progress: Whether a slow `map` shows a progress bar.
    """

    model: Model
    arguments: Arguments
    draws: SiteValues
    sample_shape: Shape
    fixed: SiteValues = field(default_factory=dict)
    refit: Refit | None = None
    origin: Origin | None = None
    divergences: int | Array = 0
    shows_progress: bool = False

    def map(self, fn: TraceFunction, key: PRNGKeyArray, what: str = "draws") -> PyTree:
        """Returns `fn(trace, key)` for the model's trace at each draw, with chain and draw axes.

        The draws are taken one at a time, so that memory stays bounded. Outside `jit` the results
        are NumPy arrays. `what` names them in the progress bar.
        """
        return self.over_draws(partial(self.at_draw, fn), key, what)

    def at_draw(self, fn: TraceFunction, draw: SiteValues, key: PRNGKeyArray) -> PyTree:
        """Returns `fn(trace, key)` for the model's trace at one draw."""
        model_key, fn_key = jax.random.split(key)
        return fn(self.trace(draw, model_key), fn_key)

    def over_draws(
        self, fn: Callable[[SiteValues, PRNGKeyArray], PyTree], key: PRNGKeyArray, what: str
    ) -> PyTree:
        """Works like `map`, but passes `fn` the draw itself in place of the trace."""
        count = math.prod(self.sample_shape)
        numpy: Any = np if is_eager() else jnp
        flat_draws = {
            name: numpy.asarray(values).reshape(count, *values.shape[2:])
            for name, values in self.draws.items()
        }

        def map_batch(draws: SiteValues, indices: Array, key: PRNGKeyArray) -> PyTree:
            keys = jax.random.split(key, count)[indices]
            return jax.lax.map(lambda draw_and_key: fn(*draw_and_key), (draws, keys))

        if is_eager():
            title = f"to_arviz, {what}" if self.shows_progress else None
            results = in_batches(map_batch, flat_draws, count, key, title)
        else:
            results = map_batch(flat_draws, jnp.arange(count), key)
        return jax.tree.map(lambda x: x.reshape(self.sample_shape + x.shape[1:]), results)

    def forecast(
        self, key: PRNGKeyArray, horizon: int, covariates: FutureCovariates = None, paths: int = 1
    ) -> Forecasts:
        """Draws the steps after the origin, or if there is none, after the end of the data.

        Each posterior draw gives `paths` paths, which are consecutive on the axis of draws.
        """
        if self.origin is not None:
            draw_path = partial(self.draw_from_origin, horizon)
            step_axes = {}
        else:
            past = self.first_trace()
            plan = Plan.of(self.model, self.arguments, past, horizon, covariates).checked(past)
            draw_path = partial(plan.draw)
            step_axes = plan.step_axes
        draws = self.map(partial(several_paths, draw_path, paths), key, "forecasts")
        return Forecasts(with_paths_as_draws(draws, 2), step_axes)

    def draw_from_origin(self, horizon: int, past: Trace, key: PRNGKeyArray) -> dict[str, Draws]:
        """Draws one path of the origin's series, at the draw whose trace is `past`."""
        assert self.origin is not None
        draws = self.origin.forecast(key, self.model, self.arguments, past, horizon)
        return {self.origin.site: draws}

    def checked(
        self,
        what: str,
        name: str,
        values: Array | np.ndarray,
        has_failed: Mask | None = None,
        *,
        counts: Mask | bool = True,
    ) -> np.ndarray:
        """Returns a result of `map` or `forecast` in NumPy, after `refuse_failures` checks it."""
        return refuse_failures(what, name, values, has_failed, counts=counts)

    @property
    def representative(self) -> Posterior:
        """A posterior whose model can run directly on its arguments, for the checks that run it.

        That is this posterior, except in a `PanelPosterior`.
        """
        return self

    def series_made_of_parameters(self, trace: Trace) -> list[str]:
        """Returns the names of the observed series whose values depend on a parameter."""
        return series_made_of_parameters(self.model, self.arguments, trace)

    def step_axes(self, trace: Trace) -> dict[str, StepAxis]:
        """Returns the time axis of each latent or deterministic site that has one."""
        return step_axes_of(self.model, self.arguments, trace)

    def before(self, key: PRNGKeyArray, origin: Origin) -> Posterior:
        """Refits the model, and returns the posterior given only the data before `origin`."""
        assert self.refit is not None
        fit = self.refit(key, replace(self, draws={}, origin=origin.for_refit()))
        sample_shape = next((np.shape(x)[:2] for x in fit.draws.values()), self.sample_shape)
        return replace(self, **fit._asdict(), sample_shape=sample_shape, origin=origin)

    def at(self, origin: Origin) -> Posterior:
        """Returns the same draws at another origin, without a refit."""
        return replace(self, origin=origin)

    @property
    def fitted_arguments(self) -> Arguments:
        """The arguments that the model had in the fit or refit which gave the draws."""
        return (
            self.arguments if self.origin is None else self.origin.refit_arguments(self.arguments)
        )

    @property
    def first_draw(self) -> SiteValues:
        def first(values: Array | np.ndarray) -> Array | np.ndarray:
            # Indexing in NumPy saves JAX from compiling two programs for each shape.
            return jax.device_put(np.asarray(values)[0, 0]) if is_concrete(values) else values[0, 0]

        return {name: first(values) for name, values in self.draws.items()}

    def trace(self, draw: SiteValues, key: PRNGKeyArray) -> Trace:
        """Returns the model's trace at `draw`. A site that `draw` lacks is sampled with `key`."""
        if jax.config.jax_enable_x64:
            draw = as_float64_tree(draw)
        return trace_model(self.model, self.fitted_arguments, self.fixed | draw, key)

    def first_trace(self) -> Trace:
        return self.trace(self.first_draw, jax.random.key(0))

    def sites_needed_by(self, values: SiteValues, fn: Callable[[Trace], PyTree]) -> list[str]:
        """Returns the names of the sites in `values` on which `fn(trace)` depends."""
        if not values:
            return []
        draw = self.first_draw
        key = jax.random.key(0)
        _, (is_used,) = trace_dependence(lambda values: fn(self.trace(draw | values, key)), values)
        return [name for name in values if any(jax.tree.leaves(is_used[name]))]

    def require_draws(self, fn: Callable[[Trace], PyTree]) -> None:
        """Raises an error if `fn(trace)` depends on a latent site that has no posterior draws.

        Such a site would silently be drawn from its prior.
        """
        trace = self.first_trace()
        prior_values = values_of(
            trace, lambda site: is_latent(site) and site["name"] not in self.draws
        )
        if names := self.sites_needed_by(prior_values, fn):
            raise ValueError(
                f"The likelihood depends on {names}, of which the run kept no draws. Do not leave "
                "them out of the guide or with `extra_fields`, and do not enumerate them: sample "
                "discrete ones with `DiscreteHMCGibbs`."
            )

    def tree_flatten(self) -> tuple[tuple, tuple]:
        # The arguments are static, so even under `jit` the model may read them with NumPy.
        static = _ComparedByIdentity(self.model, self.arguments, self.refit), self.sample_shape
        return (self.draws, self.fixed, self.origin, self.divergences), static

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: tuple) -> Posterior:
        untraced, sample_shape = static
        model, arguments, refit = untraced.objects
        draws, fixed_values, origin, divergences = leaves
        return cls(model, arguments, draws, sample_shape, fixed_values, refit, origin, divergences)


def several_paths(draw_path: TraceFunction, count: int, past: Trace, key: PRNGKeyArray) -> PyTree:
    """Stacks `count` results of `draw_path`. Under `vmap`, the paths share the work on the past."""
    if count == 1:
        return jax.tree.map(lambda array: array[None], draw_path(past, key))
    return jax.vmap(partial(draw_path, past))(jax.random.split(key, count))


def with_paths_as_draws(draws: PyTree, path_axis: int) -> PyTree:
    """Merges the axis of paths into the axis of draws, which is axis 1."""

    def merge(array: Array | np.ndarray) -> Array | np.ndarray:
        other_axes = [axis for axis in range(2, array.ndim) if axis != path_axis]
        array = array.transpose(0, 1, path_axis, *other_axes)
        return array.reshape(len(array), -1, *array.shape[3:])

    return jax.tree.map(merge, draws)


class _ComparedByIdentity:
    """Holds objects as static data of a pytree, even if they cannot be hashed or compared."""

    def __init__(self, *objects: object) -> None:
        self.objects = objects

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ComparedByIdentity):
            return False
        return all(map(operator.is_, self.objects, other.objects))

    def __hash__(self) -> int:
        return 0
