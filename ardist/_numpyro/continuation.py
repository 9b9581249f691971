"""Runs a model again on extended data, in which every site keeps its past and draws its future."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PyTree
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from .._data.labels import Labels
from .._data.timeseries.record import TimeSeries, facts_of, prefix_size_of
from .._util.arrays import Shape, is_concrete
from ..distribution import AutoregressiveDistribution, events_of, labels_of, layout_of, with_events
from .single_steps import Stepwise
from .sites import Site, Trace, convert_data, is_latent, is_observed, unwrap, up_to


def is_series(node: object) -> bool:
    return isinstance(node, TimeSeries)


def map_series(fn: Callable[[TimeSeries], Any], arguments: PyTree) -> PyTree:
    return jax.tree.map(lambda x: fn(x) if is_series(x) else x, arguments, is_leaf=is_series)


def series_in(arguments: PyTree) -> list[TimeSeries]:
    return list(filter(is_series, jax.tree.leaves(arguments, is_series)))


def has_sites_by_step(trace: Trace) -> bool:
    """Whether the model computes anything for each step outside an observed distribution."""
    for site in trace.values():
        if site["type"] == "sample" and (d := unwrap(site["fn"])[0]) is not None:
            makes_covariates = (
                d.covariates is not None and "covariates" not in labels_of(d).from_data
            )
            if is_latent(site) or isinstance(d, Stepwise) or makes_covariates:
                return True
    return False


class StepAxis(NamedTuple):
    """The axis of a site's value that has an entry for each step, or for each time, of `data`."""

    axis: int
    data: TimeSeries
    is_by_series: bool  # whether the data's batch axes come before it, and it counts their steps

    @classmethod
    def of(
        cls, old: Shape, new: Shape, candidates: list[TimeSeries], horizon: int
    ) -> "StepAxis | None":
        grown = [axis for axis, (a, b) in enumerate(zip(old, new)) if a != b]
        if len(old) != len(new) or len(grown) != 1 or new[axis := grown[0]] - old[axis] != horizon:
            return None
        for data in candidates:
            rank = len(facts_of(data).batch_shape)
            has_batch = axis >= rank and old[axis - rank : axis] == facts_of(data).batch_shape
            if has_batch and old[axis] - len(data) in (0, prefix_size_of(data)):
                return cls(axis, data, True)
            if old[axis] == len(data.time):
                return cls(axis, data, False)
        return None

    def future(self, value: Array, horizon: int) -> Array:
        """The entries of an extended value that come after each series' end, or the calendar's."""
        ends = np.asarray(self.data.lengths - len(self.data) if self.is_by_series else 0)
        steps = value.shape[self.axis] - horizon + ends[..., None] + np.arange(horizon)
        shape = (
            (1,) * (self.axis + 1 - steps.ndim) + steps.shape + (1,) * (value.ndim - 1 - self.axis)
        )
        return jnp.take_along_axis(value, steps.reshape(shape), self.axis)


class Continuation(Messenger):
    """`past` is a trace of the model on its own data. `covariates` holds future rows, by site."""

    def __init__(
        self,
        model: Callable[..., Any],
        past: Trace,
        horizon: int,
        covariates: dict[str, Any],
        forecasts_empty_series: bool,
    ) -> None:
        super().__init__(model)
        self.past, self.horizon, self.covariates = past, horizon, covariates
        self.forecasts_empty_series = forecasts_empty_series

    def run(self, key: Array, args: tuple, kwargs: dict[str, Any]) -> Trace:
        """The trace on the extended data, which no outer handler sees."""
        args, kwargs = map_series(lambda data: data.extended(self.horizon), (args, kwargs))
        tracer, self.is_in_a_site = handlers.trace(handlers.seed(self, key)), False
        try:
            with handlers.block():
                return tracer.get_trace(*args, **kwargs)
        except (TypeError, ValueError, IndexError) as error:
            if self.is_in_a_site:  # which has named itself
                raise
            name = next((k for k in self.past if k not in tracer.trace), list(self.past)[-1])
            raise ValueError(
                f"'{name}' cannot go on: the model fails on data that are {self.horizon} steps "
                "longer. Take each size from `len(data)` or `len(data.time)`, and each array of "
                f"steps from `data.covariates`. The error was: {error}"
            ) from error

    def process_message(self, msg: Site) -> None:
        if msg["type"] not in ("sample", "param"):
            return
        self.is_in_a_site = True
        if (old := self.past.get(name := msg["name"])) is None:
            raise ValueError(
                f"On longer data the model has the site '{name}', which it did not have. Sample "
                "all the steps at one site, as an array."
            )
        convert_data(msg)
        if msg["type"] == "param":
            msg["value"] = old["value"]
        elif (d := unwrap(msg["fn"])[0]) is not None:
            msg["value"] = self._series(name, d, old)
        else:
            msg["value"] = _with_independent_steps(name, msg["fn"], old["value"])
        self.is_in_a_site = False

    def _series(self, name: str, d: AutoregressiveDistribution, old: Site) -> Array:
        past, value, horizon = unwrap(old["fn"])[0], old["value"], self.horizon
        assert past is not None
        if d.event_shape == past.event_shape:
            if is_observed(old) and isinstance(d, Stepwise):
                raise _needs_a_time_series(name)
            return value
        steps, axis = layout_of(past).steps, -d.event_dim
        if d.event_shape != (steps + horizon, *past.event_shape[1:]):
            raise ValueError(
                f"'{name}' cannot go on: {horizon} more steps change its event shape from "
                f"{past.event_shape} to {d.event_shape}. Give it one step for each of the data's."
            )
        lengths = np.asarray(steps if past.lengths is None else past.lengths)
        at = lengths[..., None] + np.arange(horizon)
        if isinstance(d, Stepwise):
            future = take_steps(d.sample(numpyro.prng_key()), at, len(d.step_shape))
        else:
            rows = self.covariates.get(name)
            if (
                rows is None
                and d.covariates is not None
                and "covariates" not in labels_of(past).from_data
            ):
                rows = take_steps(d.covariates, layout_of(d).prefix_size + at, 1)
            past = past.replace(validate_args=False) if self.forecasts_empty_series else past
            try:
                future = past.forecast(value, horizon, covariates=rows).sample(numpyro.prng_key())
            except NotImplementedError as error:
                raise NotImplementedError(f"'{name}' cannot go on. {error}") from error
        # Each series takes its future in place of its padding.
        own, known = np.arange(steps + horizon), lengths[..., None]
        value = jnp.broadcast_to(value, future.shape[:axis] + past.event_shape)
        index = np.where(own < known, own, np.minimum(steps + own - known, steps + horizon - 1))
        return take_steps(jnp.concatenate([value, future], axis), index, len(d.step_shape))


def take_steps(array: Array, steps: Any, step_rank: int) -> Array:
    """`array[..., steps, :]` with `step_rank` last axes, where `steps` has batch axes too."""
    index = jnp.asarray(steps)[(..., *[None] * step_rank)]
    rank = max(array.ndim, index.ndim)
    array, index = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (array, index))
    return jnp.take_along_axis(array, index, -1 - step_rank, mode="clip")


def _needs_a_time_series(name: str) -> ValueError:
    return ValueError(
        f"'{name}' has a distribution for each step, so its forecast needs the model to run on "
        "longer data. Pass the model an `ardist.TimeSeries` as an argument, and observe that."
    )


def _single_steps(fn: Distribution) -> Distribution:
    """`fn` with all its independent axes as batch axes."""
    while isinstance(fn, dist.Independent | dist.MaskedDistribution | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _with_independent_steps(name: str, fn: Distribution, past: Array) -> Array:
    old, new = jnp.shape(past), fn.shape()
    if len(old) != len(new) or all(a >= b for a, b in zip(old, new)):
        return past
    if (rank := _single_steps(fn).event_dim) and old[-rank:] != new[-rank:]:
        raise ValueError(
            f"'{name}' cannot go on: its steps are one draw of a "
            f"{type(_single_steps(fn)).__name__}. Use an AutoregressiveDistribution, as of "
            "`filters.Trend(scale, initial_scale=...)`, or sum independent steps with `jnp.cumsum`."
        )
    return jnp.asarray(fn.sample(numpyro.prng_key())).at[tuple(map(slice, old))].set(past)


def _past_terms(site: Site, old: Site) -> Array:
    """The log densities of those entries of `site` that `old` has."""
    d, past = unwrap(site["fn"])[0], unwrap(old["fn"])[0]
    if d is None or past is None:
        terms, rank = (fn := _single_steps(site["fn"])).log_prob(site["value"]), fn.event_dim
        shape = jnp.shape(old["value"])[: jnp.ndim(old["value"]) - rank]
        return terms[(..., *map(slice, shape))]
    cut = up_to(d, layout_of(past).steps if past.lengths is None else past.lengths)
    cut = with_events(cut, events_of(cut), Labels()).replace(validate_args=False)
    if isinstance(cut, Stepwise):
        cut.censoring = None  # The extended run has none.
    return cut.step_log_probs(site["value"])[(..., *map(slice, layout_of(past).position_shape))]


def refuse_changed_past(past: Trace, extended: Trace) -> None:
    """The draws are from the posterior only if the horizon leaves the past's density as it was."""
    for name, site in extended.items():
        if site["type"] != "sample":
            continue
        before, after = _past_terms(past[name], past[name]), _past_terms(site, past[name])
        if is_concrete(before, after) and not (
            before.shape == after.shape and np.allclose(before, after, 1e-3, 1e-3, equal_nan=True)
        ):
            raise ValueError(
                f"The density of the past of '{name}' changes with the horizon, so the draws do "
                "not hold for the longer data. Do not scale by `len(data)` or by a mean over all "
                "steps, and use `nanmean` and the like on `data.values`."
            )
