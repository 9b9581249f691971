"""Finds the time axis of a latent or deterministic site, as the axis that grows with the data."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.timeseries.derived import with_steps_ahead
from .._data.timeseries.record import TimeSeries, facts_of, prefix_size_of
from .._numpyro.continuation import continued_trace
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import series_site, series_sites
from .._numpyro.sites import Model, Site, Trace, role_of
from .._util.arrays import Shape


class StepAxis(NamedTuple):
    """The axis of a site's value that has an entry for each step, or for each time, of `data`.

    Attributes:
        axis: The index of the axis.
        data: The `TimeSeries` that the axis follows.
        is_by_series: True if the axis comes right after the batch axes of `data`, and counts each
            series' steps. False if it follows the calendar `data.time`, which the series share.
    """

    axis: int
    data: TimeSeries
    is_by_series: bool

    @classmethod
    def of(
        cls, past_shape: Shape, longer_shape: Shape, series: list[TimeSeries], horizon: int
    ) -> StepAxis | None:
        """Compares a value's shapes before and after each of `series` gains `horizon` steps.

        Returns None unless exactly one axis grows by `horizon`, and matches one of `series`.
        """
        if len(past_shape) != len(longer_shape):
            return None
        changed_axes = [i for i, (a, b) in enumerate(zip(past_shape, longer_shape)) if a != b]
        if len(changed_axes) != 1:
            return None
        (axis,) = changed_axes
        if longer_shape[axis] - past_shape[axis] != horizon:
            return None
        for data in series:
            batch_shape = facts_of(data).batch_shape
            rank = len(batch_shape)
            has_batch_axes = axis >= rank and past_shape[axis - rank : axis] == batch_shape
            if has_batch_axes and past_shape[axis] - len(data) in (0, prefix_size_of(data)):
                return cls(axis, data, True)
            if past_shape[axis] == len(data.time):
                return cls(axis, data, False)
        return None

    def future(self, value: Array, horizon: int) -> Array:
        """Returns the steps of an extended `value` after each series' end, or the calendar's."""
        # A series that is shorter than the longest has a negative offset.
        offsets = self.data.lengths - len(self.data) if self.is_by_series else np.zeros((), int)
        steps = value.shape[self.axis] - horizon + offsets[..., None] + np.arange(horizon)
        leading_shape = (1,) * (self.axis + 1 - steps.ndim)
        trailing_shape = (1,) * (value.ndim - 1 - self.axis)
        index = steps.reshape(leading_shape + steps.shape + trailing_shape)
        return jnp.take_along_axis(value, index, self.axis)


def find_step_axes(
    past: Trace, longer: Trace, series: list[TimeSeries], horizon: int
) -> dict[str, StepAxis]:
    """Returns the time axis of each site that grows with `series`, other than an observed series.

    `longer` is the model's trace after each of `series` has gained `horizon` steps.
    """
    axes = {
        name: StepAxis.of(np.shape(past[name]["value"]), np.shape(site["value"]), series, horizon)
        for name, site in longer.items()
        if name in past and _may_have_step_axis(site)
    }
    return {name: axis for name, axis in axes.items() if axis is not None}


def step_axes_of(model: Model, arguments: Arguments, past: Trace) -> dict[str, StepAxis]:
    """Finds the time axes without a forecast, by tracing the model on data with one more step.

    The result is empty if the model cannot run on longer data.
    """
    series = arguments.series
    sites = series_sites(past).values()
    if not (series and any(site.has_inputs_by_step or not site.is_observed for site in sites)):
        return {}
    longer = arguments.with_series(with_steps_ahead(data, 1) for data in series)
    axes: dict[str, StepAxis] = {}

    def collect_axes() -> None:
        trace = continued_trace(jax.random.key(0), model, longer, past, {})
        axes.update(find_step_axes(past, trace, series, 1))

    with suppress(ValueError, NotImplementedError):
        jax.eval_shape(collect_axes)
    return axes


def _may_have_step_axis(site: Site) -> bool:
    """Returns True for a deterministic site, or a user's sample site that is no observed series."""
    if site["type"] != "sample":
        return site["type"] == "deterministic"
    return role_of(site) is None and not (site["is_observed"] and series_site(site))
