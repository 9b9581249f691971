"""Names and labels the axes of an observed series, for the arrays of a result."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from .._core.layout import ValueLayout
from .._data.frames import is_range_from_zero
from .._data.ids import is_named, is_named_multiindex
from .._data.result_axes import SERIES, VARIABLE, series_dim_for, with_attributes, with_columns_of
from .._data.timelines import Timeline
from .._data.times import for_results
from .._numpyro.series_sites import SeriesSite
from .groups import Coords, Options, arviz_name

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray, Dataset

Result = TypeVar("Result", "DataArray", "Dataset")


@dataclass(frozen=True)
class SiteAxes:
    """The axes of an observed site: first the batch's, then the positions', then one step's.

    Attributes:
        site: The observed series.
        labels: The labels of each dim, in the order of the axes. If the series of a panel have
            different times, the dim of time only counts steps.
        timeline: The time of each step. It is None if the data have no times, or if the user's
            `coords` replace them.
    """

    site: SeriesSite
    labels: dict[str, Index]
    timeline: Timeline | None

    @classmethod
    def of(cls, site: SeriesSite, options: Options) -> SiteAxes:
        """Labels each axis from the user's `coords`, or else from the data, or else by a count."""
        shape = site.shape
        event_dim = site.d.event_dim
        user_coords = options.coords or {}
        dims = _dim_names(site, options)
        site_name = arviz_name(site.name)
        reserved = "chain", "draw", f"{site_name}_time", f"{site_name}_step"
        for i, dim in enumerate(dims):
            refuse_taken_names([dim], [*reserved, *dims[i + 1 :]], "A result")

        labels = {dim: for_results(options.labels(dim, size)) for dim, size in zip(dims, shape)}
        time_dim, steps = dims[-event_dim], shape[-event_dim]
        if len(labels[time_dim]) == site.prefix_size + steps and site.prefix_lengths is None:
            labels[time_dim] = labels[time_dim][-steps:]  # The user labelled the prefix too.
        for dim, size in zip(dims, shape):
            if len(labels[dim]) != size:
                raise ValueError(
                    f"`coords` must have {size} labels for '{dim}', but has {len(labels[dim])}."
                )

        ids = site.labels.ids
        labels_in_data = {dims[-1]: site.labels.names.get("columns")}
        if len(dims) > event_dim and not (
            ids is None or (is_range_from_zero(ids) and not ids.name)
        ):
            labels_in_data[dims[-event_dim - 1]] = ids  # type: ignore[assignment]
        for dim, data_labels in labels_in_data.items():
            if data_labels is None or len(data_labels) != len(labels[dim]):
                continue
            if dim in user_coords:
                labels[dim] = _in_order_of_data(labels[dim], data_labels)
            else:
                labels[dim] = for_results(data_labels)

        timeline = None if time_dim in user_coords else site.labels.timeline
        if timeline is not None and timeline.is_shared:
            labels[time_dim] = for_results(timeline.time)[timeline.index]
        axes = cls(site, labels, timeline)
        other_dims = [dim for dim in dims if dim not in axes.batch_dims[-1:]]
        refuse_taken_names(axes.id_columns, [*reserved, *other_dims, "lead", "path"], "A result")
        return axes

    @property
    def mask(self) -> np.ndarray:
        """True for each series that NumPyro's `mask` leaves in the likelihood."""
        return np.asarray(self.site.mask)

    @property
    def has_shared_times(self) -> bool:
        return self.timeline is None or self.timeline.is_shared

    @property
    def dims(self) -> list[str]:
        return list(self.labels)

    @property
    def time_dim(self) -> str:
        """The dim of the positions, if they have one axis."""
        return self.dims[-self.site.d.event_dim]

    @property
    def batch_dims(self) -> list[str]:
        return self.dims[: -self.site.d.event_dim]

    @property
    def ends_differ(self) -> bool:
        """True if the series end at different times or, without times, at different steps."""
        last_steps = np.broadcast_to(self.site.ends - 1, self.site.shape[: len(self.batch_dims)])
        if self.timeline is None:
            return bool(np.ptp(last_steps))
        shape = (*last_steps.shape, self.site.layout.steps)
        time_indices = np.broadcast_to(self.timeline.index, shape)
        return bool(np.ptp(np.take_along_axis(time_indices, last_steps[..., None], -1)))

    def with_roles(self, result: Result) -> Result:
        """Marks, in their attributes, the coordinates that count series and variables."""
        variable_dims = self.dims[len(self.batch_dims) + 1 :]
        roles = dict.fromkeys(self.batch_dims, SERIES) | dict.fromkeys(variable_dims[-1:], VARIABLE)
        for dim in roles.keys() & result.coords.keys():
            result = with_attributes(result, dim, role=roles[dim])
        ids = self.site.labels.ids
        if self.batch_dims and ids is not None and not is_named_multiindex(ids):
            series_dim = self.batch_dims[-1]
            if series_dim in result.coords:
                column = series_dim if ids.name is None else str(ids.name)
                result = with_attributes(result, series_dim, column=column)
        return result

    def with_id_columns(self, result: Result) -> Result:
        """Adds a coordinate for each column of ids, if several columns identify a series."""
        ids = self.site.labels.ids
        if not (self.batch_dims and is_named_multiindex(ids)):
            return result
        series_dim = self.batch_dims[-1]
        return with_columns_of(result, series_dim, self.labels[series_dim], ids)  # type: ignore[arg-type]

    @property
    def id_columns(self) -> list[str]:
        """The names of the columns of ids, if several columns identify a series."""
        ids = self.site.labels.ids
        return list(map(str, ids.names)) if ids is not None and is_named_multiindex(ids) else []

    @property
    def is_before_end(self) -> np.ndarray:
        """A mask of shape `(..., steps)` that is False in the padding after each series."""
        return np.asarray(self.site.is_before(self.site.ends))


def refuse_taken_names(names: Iterable[str], taken: Collection[str], needed_by: str) -> None:
    """Raises if one of the user's `names`, of plates or of columns of ids, is in `taken`.

    `needed_by` starts the error message.
    """
    if clashes := [name for name in names if name in taken]:
        raise ValueError(
            f"{needed_by} needs the name {clashes[0]!r} for something else, but a site, a plate or "
            "the column of ids has it. Rename that site, plate or column."
        )


def labelled_draws(draws: np.ndarray, labels: Coords) -> DataArray:
    """Returns `draws` as a `DataArray`, with `labels` for the axes after the chain and the draw."""
    import xarray as xr

    return xr.DataArray(draws, labels, ["chain", "draw", *labels])


def with_dim_replaced(labels: Coords, old_dim: str, new_dim: str, new_labels: np.ndarray) -> Coords:
    """Returns `labels` with `new_dim` in the position of `old_dim`."""
    return dict(
        (new_dim, new_labels) if dim == old_dim else (dim, dim_labels)
        for dim, dim_labels in labels.items()
    )


def select_steps(
    name: str, axes: SiteAxes, is_selected: np.ndarray, array: np.ndarray, *, has_draws: bool
) -> DataArray:
    """Returns the selected steps of an array that has the site's axes, with their labels.

    If the selected steps form a rectangle of series and times, the array keeps its dims. Otherwise
    the steps are flattened into the dim `<name>_step`, and the old dims become coordinates.
    With `has_draws`, the array has chain and draw axes in front.
    """
    import xarray as xr

    sample_dims = ["chain", "draw"] if has_draws else []
    dims = axes.dims[: array.ndim - len(sample_dims)]
    all_steps = xr.DataArray(array, {dim: axes.labels[dim] for dim in dims}, sample_dims + dims)

    # For each axis, the entries at which any step is selected.
    mask_axes = range(is_selected.ndim)
    is_used = [is_selected.any(tuple(set(mask_axes) - {axis})) for axis in mask_axes]
    is_rectangle = is_selected[np.ix_(*is_used)].all()
    if is_rectangle and axes.has_shared_times:
        return all_steps.isel(dict(zip(dims, is_used)))

    step_dim = f"{name}_step"
    flattened = all_steps.isel(
        {dim: xr.Variable(step_dim, indices) for dim, indices in zip(dims, is_selected.nonzero())}
    )
    if axes.timeline is None or axes.has_shared_times:
        return flattened
    dates = np.broadcast_to(axes.timeline.dates, is_selected.shape)[is_selected]
    return flattened.assign_coords({axes.time_dim: (step_dim, dates)})


def _in_order_of_data(user_labels: Index, data_labels: Index) -> Index:
    """Sorts the user's labels into the data's order, if both hold the same labels."""
    if is_named_multiindex(data_labels):
        data_labels = for_results(data_labels)
    user_texts = list(map(str, user_labels))
    data_texts = list(map(str, data_labels))
    if sorted(user_texts) != sorted(set(data_texts)):
        return user_labels
    return user_labels[[user_texts.index(text) for text in data_texts]]


def with_series_coords(all_axes: Iterable[SiteAxes], options: Options) -> Options:
    """Adds the ids of the series to `coords`, so that every site in their plate gets the ids."""
    series_coords = {dim: axes.labels[dim] for axes in all_axes for dim in axes.batch_dims}
    return replace(options, coords=(options.coords or {}) | series_coords)


def with_id_columns(groups: dict[str, Dataset], all_axes: Iterable[SiteAxes]) -> dict[str, Dataset]:
    """Adds the columns of ids of every observed site to every group, as coordinates."""
    for axes in all_axes:
        groups = {name: axes.with_id_columns(group) for name, group in groups.items()}
    return groups


def _dim_names(site: SeriesSite, options: Options) -> list[str]:
    """Names each axis of a site. Each source of names below overrides the sources above it."""
    name = arviz_name(site.name)
    message = site.message
    dims = [f"{name}_dim_{i}" for i in range(len(site.shape))]
    batch_rank = len(dims) - site.d.event_dim
    if len(site.layout.position_shape) == 1:
        dims[batch_rank] = "time"
    ids = site.labels.ids
    if batch_rank and ids is not None and is_named(ids):
        dims[batch_rank - 1] = arviz_name(series_dim_for(ids))

    first_event_axis = len(dims) - message["fn"].event_dim
    for frame in message["cond_indep_stack"]:
        dims[first_event_axis + frame.dim] = arviz_name(frame.name)

    event_dims = (options.extra_event_dims or {}).get(name)
    if not event_dims:
        event_dims = message["infer"].get("event_dims", [])
    dims[first_event_axis : first_event_axis + len(event_dims)] = event_dims

    user_dims = list((options.dims or {}).get(name, []))
    return user_dims + dims[len(user_dims) :]


def require_one_time_axis(needed_by: str, layout: ValueLayout) -> None:
    """Raises if the positions have several axes, as the pixels of an image do."""
    shape = layout.position_shape
    if len(shape) != 1:
        raise NotImplementedError(
            f"{needed_by} needs a series with one axis of positions, but has {shape}."
        )
