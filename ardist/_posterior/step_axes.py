"""Finds the axis of time in the value of a latent or deterministic site."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.timeseries.derived import with_steps_ahead
from .._data.timeseries.record import TimeSeries, facts_of, prefix_size_of
from .._numpyro.continuation import continued
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import series_site, series_sites
from .._numpyro.sites import Model, Site, Trace, role_of
from .._util.arrays import Shape


class StepAxis(NamedTuple):
    """The axis of a site's value that has an entry for each step, or for each time, of `data`."""

    axis: int
    data: TimeSeries
    is_by_series: bool  # whether the data's batch axes come before it, and it counts their steps

    @classmethod
    def of(cls, old: Shape, new: Shape, series: list[TimeSeries], horizon: int) -> StepAxis | None:
        """`old` and `new` are the value's shapes before and after `series` gain `horizon` steps."""
        grown = [axis for axis, (a, b) in enumerate(zip(old, new)) if a != b]
        if len(old) != len(new) or len(grown) != 1 or new[axis := grown[0]] - old[axis] != horizon:
            return None
        for data in series:
            batch_shape = facts_of(data).batch_shape
            rank = len(batch_shape)
            has_batch = axis >= rank and old[axis - rank : axis] == batch_shape
            if has_batch and old[axis] - len(data) in (0, prefix_size_of(data)):
                return cls(axis, data, True)
            if old[axis] == len(data.time):
                return cls(axis, data, False)
        return None

    def future(self, value: Array, horizon: int) -> Array:
        """The entries of an extended value that come after each series' end, or the calendar's."""
        ends = self.data.lengths - len(self.data) if self.is_by_series else np.zeros((), int)
        steps = value.shape[self.axis] - horizon + ends[..., None] + np.arange(horizon)
        shape = (
            (1,) * (self.axis + 1 - steps.ndim) + steps.shape + (1,) * (value.ndim - 1 - self.axis)
        )
        return jnp.take_along_axis(value, steps.reshape(shape), self.axis)


def find_step_axes(
    past: Trace, longer: Trace, series: list[TimeSeries], horizon: int
) -> dict[str, StepAxis]:
    """The sites whose values grow with `series`, other than the observed series themselves."""
    axes = {
        name: StepAxis.of(np.shape(past[name]["value"]), np.shape(site["value"]), series, horizon)
        for name, site in longer.items()
        if name in past and _is_the_users_own(site)
    }
    return {name: axis for name, axis in axes.items() if axis is not None}


def step_axes_of(model: Model, arguments: Arguments, past: Trace) -> dict[str, StepAxis]:
    """`find_step_axes` where there is no forecast. It finds none if the model cannot go on."""
    series, axes = arguments.series, dict[str, StepAxis]()
    sites = series_sites(past).values()
    if not (series and any(site.has_inputs_by_step or not site.is_observed for site in sites)):
        return axes
    longer = arguments.with_series(with_steps_ahead(data, 1) for data in series)

    def find() -> None:
        trace = continued(jax.random.key(0), model, longer, past, {})
        axes.update(find_step_axes(past, trace, series, 1))

    with suppress(ValueError, NotImplementedError):
        jax.eval_shape(find)
    return axes


def _is_the_users_own(site: Site) -> bool:
    if site["type"] != "sample":
        return site["type"] == "deterministic"
    return role_of(site) is None and not (site["is_observed"] and series_site(site))
