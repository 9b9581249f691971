"""The names and labels of an observed series' axes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data.frames import only_counts
from .._data.timelines import Timeline
from .._data.times import for_results
from .._numpyro.sites import Site, unwrap
from ..distribution import AutoregressiveDistribution, labels_of, layout_of
from .groups import Options, label

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray


@dataclass(frozen=True)
class Axes:
    """The axes of an observed site: those of the batch, of the positions and of a step."""

    d: AutoregressiveDistribution
    labels: dict[str, "Index"]  # If the series have different times, that dim counts steps.
    timeline: Timeline | None  # None if the data have no times, or `coords` gives others
    mask: np.ndarray  # of the series

    @classmethod
    def of(cls, site: Site, options: Options) -> "Axes":
        """The labels are the data's own, unless `coords` has others."""
        d, mask = unwrap(site["fn"])
        assert d is not None
        shape = np.broadcast_shapes(d.shape(), np.shape(site["value"]))
        dims = _name_dims(site, d, len(shape) - len(d.step_shape), options)
        labels = {dim: for_results(options.labels(dim, n)) for dim, n in zip(dims, shape)}
        time, steps, given = dims[-d.event_dim], shape[-d.event_dim], options.coords or {}
        if len(labels[time]) == layout_of(d).prefix_size + steps and d.prefix_lengths is None:
            labels[time] = labels[time][-steps:]
        for dim, size in zip(dims, shape):
            if len(labels[dim]) != size:
                raise ValueError(
                    f"`coords` must have {size} labels for '{dim}', but has {len(labels[dim])}."
                )
        ids, own = labels_of(d).ids, {dims[-1]: labels_of(d).names.get("columns")}
        if len(dims) > d.event_dim and not (ids is None or (only_counts(ids) and not ids.name)):
            own[dims[-d.event_dim - 1]] = ids  # type: ignore[assignment]
        for dim, names in own.items():
            if names is not None and len(names) == len(labels[dim]):
                labels[dim] = _in_order(labels[dim], names) if dim in given else for_results(names)
        timeline = None if time in given else labels_of(d).timeline
        if timeline is not None and timeline.is_shared:
            labels[time] = for_results(timeline.time)[timeline.index]
        return cls(d, labels, timeline, np.asarray(mask))

    @property
    def has_shared_times(self) -> bool:
        return self.timeline is None or self.timeline.is_shared

    @property
    def dims(self) -> list[str]:
        return list(self.labels)

    @property
    def time(self) -> str:
        """The dim of the positions, if they have one axis."""
        return self.dims[-self.d.event_dim]

    @property
    def batch(self) -> list[str]:
        return self.dims[: -self.d.event_dim]

    @property
    def in_series(self) -> np.ndarray:
        """`(..., steps)`: which steps come before the end of their series."""
        steps = len(self.labels[self.time])
        lengths = np.asarray(steps if self.d.lengths is None else self.d.lengths)
        return np.arange(steps) < lengths[..., None]


def of_draws(draws: np.ndarray, labels: Mapping[str, Any]) -> "DataArray":
    """`labels` are those of the axes after the chain and the draw."""
    import xarray as xr

    return xr.DataArray(draws, labels, ["chain", "draw", *labels])


def at_steps(
    name: str, axes: Axes, keep: np.ndarray, array: np.ndarray, has_draws: bool
) -> "DataArray":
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


def _in_order(labels: "Index", names: Any) -> "Index":
    """The user's `coords`, in the order of the data's own labels if they are those."""
    given, own = list(map(str, labels)), list(map(str, names))
    return labels[list(map(given.index, own))] if sorted(given) == sorted(set(own)) else labels


def with_labels_of(axes: Iterable[Axes], options: Options) -> Options:
    """Options whose `coords` give every site under a plate of series the ids of those series."""
    found = {dim: own.labels[dim] for own in axes for dim in own.batch}
    return replace(options, coords=(options.coords or {}) | found)


def _name_dims(site: Site, d: AutoregressiveDistribution, rank: int, options: Options) -> list[str]:
    name, positions = label(site["name"]), len(layout_of(d).position_shape)
    dims = [f"{name}_dim_{i}" for i in range(rank + len(d.step_shape))]
    if positions == 1:
        dims[rank - 1] = "time"
    if rank > positions and (ids := labels_of(d).ids) is not None and ids.name is not None:
        dims[rank - positions - 1] = label(str(ids.name))
    absorbed = site["fn"].event_dim - d.event_dim
    for frame in site["cond_indep_stack"]:
        dims[rank - positions - absorbed + frame.dim] = label(frame.name)
    event_dims = (options.extra_event_dims or {}).get(name) or site["infer"].get("event_dims", [])
    first = rank - positions - absorbed
    dims[first : first + len(event_dims)] = event_dims
    given = list((options.dims or {}).get(name, []))
    return given + dims[len(given) :]


def require_one_time_axis(what: str, d: AutoregressiveDistribution) -> None:
    if len(shape := layout_of(d).position_shape) != 1:
        raise NotImplementedError(
            f"{what} needs a series with one axis of positions, but has {shape}."
        )
