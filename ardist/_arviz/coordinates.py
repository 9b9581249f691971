"""The names and labels of an observed series' axes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.layout import ValueLayout
from .._data.frames import only_counts
from .._data.ids import has_columns, is_named
from .._data.result_axes import SERIES, VARIABLE, series_dim_for, with_attributes, with_columns_of
from .._data.timelines import Timeline
from .._data.times import for_results
from .._numpyro.series_sites import SeriesSite
from .groups import Options, label

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray, Dataset


@dataclass(frozen=True)
class Axes:
    """The axes of an observed site: those of the batch, of the positions and of a step."""

    site: SeriesSite
    labels: dict[str, Index]  # If the series have different times, that dim counts steps.
    timeline: Timeline | None  # None if the data have no times, or `coords` gives others

    @classmethod
    def of(cls, site: SeriesSite, options: Options) -> Axes:
        """The labels are the data's own, unless `coords` has others."""
        shape, event_dim, coords = site.shape, site.d.event_dim, options.coords or {}
        dims = _name_dims(site, options)
        taken = "chain", "draw", f"{label(site.name)}_time", f"{label(site.name)}_step"
        for i, dim in enumerate(dims):
            refuse_taken_names([dim], [*taken, *dims[i + 1 :]], "A result")
        labels = {dim: for_results(options.labels(dim, n)) for dim, n in zip(dims, shape)}
        time, steps = dims[-event_dim], shape[-event_dim]
        if len(labels[time]) == site.prefix_size + steps and site.prefix_lengths is None:
            labels[time] = labels[time][-steps:]
        for dim, size in zip(dims, shape):
            if len(labels[dim]) != size:
                raise ValueError(
                    f"`coords` must have {size} labels for '{dim}', but has {len(labels[dim])}."
                )
        ids, of_data = site.labels.ids, {dims[-1]: site.labels.names.get("columns")}
        if len(dims) > event_dim and not (ids is None or (only_counts(ids) and not ids.name)):
            of_data[dims[-event_dim - 1]] = ids  # type: ignore[assignment]
        for dim, names in of_data.items():
            if names is not None and len(names) == len(labels[dim]):
                labels[dim] = _in_order(labels[dim], names) if dim in coords else for_results(names)
        timeline = None if time in coords else site.labels.timeline
        if timeline is not None and timeline.is_shared:
            labels[time] = for_results(timeline.time)[timeline.index]
        axes = cls(site, labels, timeline)
        others = [dim for dim in dims if dim not in axes.batch[-1:]]
        refuse_taken_names(axes.id_columns, [*taken, *others, "lead", "path"], "A result")
        return axes

    @property
    def mask(self) -> np.ndarray:
        """Which series count."""
        return np.asarray(self.site.mask)

    @property
    def has_shared_times(self) -> bool:
        return self.timeline is None or self.timeline.is_shared

    @property
    def dims(self) -> list[str]:
        return list(self.labels)

    @property
    def time(self) -> str:
        """The dim of the positions, if they have one axis."""
        return self.dims[-self.site.d.event_dim]

    @property
    def batch(self) -> list[str]:
        return self.dims[: -self.site.d.event_dim]

    @property
    def ends_differ(self) -> bool:
        """Whether the series end at different times, or if they have none, at different steps."""
        lasts = np.broadcast_to(self.site.ends - 1, self.site.shape[: len(self.batch)])
        if self.timeline is not None:
            places = np.broadcast_to(self.timeline.index, (*lasts.shape, self.site.layout.steps))
            lasts = np.take_along_axis(places, lasts[..., None], -1)
        return bool(np.ptp(lasts))

    def with_roles(self, result: Any) -> Any:
        """A `DataArray` or a `Dataset` whose coordinates say which count series and variables."""
        ids, variables = self.site.labels.ids, self.dims[len(self.batch) + 1 :]
        roles = dict.fromkeys(self.batch, SERIES) | dict.fromkeys(variables[-1:], VARIABLE)
        for dim in roles.keys() & result.coords.keys():
            result = with_attributes(result, dim, role=roles[dim])
        for dim in self.batch[-1:] if ids is not None and not has_columns(ids) else ():
            if dim in result.coords:
                column = dim if ids.name is None else str(ids.name)  # type: ignore[union-attr]
                result = with_attributes(result, dim, column=column)
        return result

    def with_id_columns(self, result: Any) -> Any:
        """A `DataArray` or a `Dataset` with a coordinate for each of several columns of ids."""
        if not (self.batch and has_columns(ids := self.site.labels.ids)):
            return result
        return with_columns_of(result, self.batch[-1], self.labels[self.batch[-1]], ids)  # type: ignore[arg-type]

    @property
    def id_columns(self) -> list[str]:
        ids = self.site.labels.ids
        return list(map(str, ids.names)) if ids is not None and has_columns(ids) else []

    @property
    def in_series(self) -> np.ndarray:
        """`(..., steps)`: which steps come before the end of their series."""
        return np.asarray(self.site.is_before(self.site.ends))


def refuse_taken_names(dims: Iterable[str], taken: Collection[str], user: str) -> None:
    """`dims` have the names of the user's plates and of the column of ids."""
    if clashes := [dim for dim in dims if dim in taken]:
        raise ValueError(
            f"{user} needs the name {clashes[0]!r} for something else, but a site, a plate or "
            "the column of ids has it. Rename that."
        )


def of_draws(draws: np.ndarray, labels: Mapping[str, Any]) -> DataArray:
    """`labels` are those of the axes after the chain and the draw."""
    import xarray as xr

    return xr.DataArray(draws, labels, ["chain", "draw", *labels])


def at_steps(
    name: str, axes: Axes, keep: np.ndarray, array: np.ndarray, has_draws: bool
) -> DataArray:
    """An array at the steps in `keep`. Unless those are a rectangle, they share one dim."""
    import xarray as xr

    dims = axes.dims[: array.ndim - 2 * has_draws]
    whole = xr.DataArray(
        array, {dim: axes.labels[dim] for dim in dims}, ["chain", "draw"] * has_draws + dims
    )
    used = [keep.any(tuple(set(range(keep.ndim)) - {axis})) for axis in range(keep.ndim)]
    if keep[np.ix_(*used)].all() and axes.has_shared_times:
        return whole.isel(dict(zip(dims, used)))
    flat = whole.isel({dim: xr.Variable(f"{name}_step", i) for dim, i in zip(dims, keep.nonzero())})
    if axes.timeline is None or axes.has_shared_times:
        return flat
    dates = np.broadcast_to(axes.timeline.dates, keep.shape)[keep]
    return flat.assign_coords({axes.time: (f"{name}_step", dates)})


def _in_order(labels: Index, names: Any) -> Index:
    """The user's `coords`, in the order of the data's own labels if they are those."""
    names = for_results(names) if has_columns(names) else names
    given, own = list(map(str, labels)), list(map(str, names))
    return labels[list(map(given.index, own))] if sorted(given) == sorted(set(own)) else labels


def with_labels_of(axes: Iterable[Axes], options: Options) -> Options:
    """Options whose `coords` give every site under a plate of series the ids of those series."""
    found = {dim: own.labels[dim] for own in axes for dim in own.batch}
    return replace(options, coords=(options.coords or {}) | found)


def with_id_columns(groups: dict[str, Dataset], axes: Iterable[Axes]) -> dict[str, Dataset]:
    for own in axes:
        groups = {name: own.with_id_columns(group) for name, group in groups.items()}
    return groups


def _name_dims(site: SeriesSite, options: Options) -> list[str]:
    name, message, positions = label(site.name), site.message, len(site.layout.position_shape)
    dims = [f"{name}_dim_{i}" for i in range(len(site.shape))]
    batch_rank = len(dims) - site.d.event_dim
    if positions == 1:
        dims[batch_rank] = "time"
    if batch_rank and (ids := site.labels.ids) is not None and is_named(ids):
        dims[batch_rank - 1] = label(series_dim_for(ids))
    first_event_dim = len(dims) - message["fn"].event_dim
    for frame in message["cond_indep_stack"]:
        dims[first_event_dim + frame.dim] = label(frame.name)
    event_dims = (options.extra_event_dims or {}).get(name) or message["infer"].get(
        "event_dims", []
    )
    dims[first_event_dim : first_event_dim + len(event_dims)] = event_dims
    named = list((options.dims or {}).get(name, []))
    return named + dims[len(named) :]


def require_one_time_axis(what: str, layout: ValueLayout) -> None:
    if len(shape := layout.position_shape) != 1:
        raise NotImplementedError(
            f"{what} needs a series with one axis of positions, but has {shape}."
        )
