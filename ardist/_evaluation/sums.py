"""Sums labelled arrays over groups of series and over blocks of steps. A NaN is never skipped."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Int

from .._data.frames import with_plain_dtype
from .._data.ids import grouped
from .._data.result_axes import ResultAxes, labelled_by
from .._data.times import show_time

if TYPE_CHECKING:
    from xarray import DataArray, Variable


@dataclass(frozen=True)
class SeriesGroups:
    """A partition of the series of a result into the groups that `totals` sums.

    Attributes:
        series_dims: The dims that count the series.
        group_of_series: The index of each series' group, along those dims flattened.
        coords: The coordinates of the groups, the first of which names their dim. It is empty for
            the grand total, which has no such dim.
    """

    series_dims: list[str]
    group_of_series: Int[np.ndarray, " series"]
    coords: dict[str, tuple]

    @classmethod
    def of(cls, axes: ResultAxes, by: str | Sequence[str]) -> Self:
        """Groups the series by their ids in the columns `by`."""
        import xarray as xr

        if isinstance(by, str):
            by = [by]
        names = list(dict.fromkeys(by or ()))  # without repeats
        if unknown_names := [name for name in names if str(name) not in axes.ids]:
            raise ValueError(
                f"`by` names {unknown_names[0]!r}, but the columns of ids are {list(axes.ids)}. To "
                "sum by another column, list it in the `id=` of the `TimeSeries`."
            )
        if unknown_dims := [dim for dim in axes.unknown_dims if dim != "origin"]:
            raise ValueError(
                f"`totals` cannot tell whether the dim {unknown_dims[0]!r} counts series, since "
                "its coordinate is not the forecast's own. Put the forecast first in any "
                "arithmetic, as in `forecast * price`, or use "
                f"`.sum({unknown_dims[0]!r}, skipna=False)`."
            )
        shape = [axes.array.sizes[dim] for dim in axes.series]
        if not names:
            return cls(axes.series, np.zeros(int(np.prod(shape)), int), {})
        template = xr.DataArray(np.zeros(shape), dims=axes.series)
        id_columns = {}
        for name in map(str, names):
            ids = axes.array[axes.ids[name]].broadcast_like(template).transpose(*template.dims)
            id_columns[name] = with_plain_dtype(np.ravel(ids))
        group_of_series, group_ids = grouped(id_columns)
        return cls(axes.series, group_of_series, labelled_by(group_ids))

    @property
    def has_sums(self) -> bool:
        """True if any group has more than one series."""
        return len(self.group_of_series) > self.group_of_series.max() + 1

    def summed(self, array: DataArray, time_coord: str | None = None) -> DataArray:
        """Sums `array` within each group. The dim of the groups replaces the dims of the series.

        If `time_coord` differs by series, the series within each group must agree on it.
        """
        import xarray as xr

        other_dims = [dim for dim in array.dims if dim not in self.series_dims]
        values = self._with_series_last(array)
        dtype = _sum_dtype(values.dtype)
        sums = np.stack([values[..., members].sum(-1, dtype) for members in self._members()], -1)
        coords = {
            name: coord.variable
            for name, coord in array.coords.items()
            if not set(coord.dims) & set(self.series_dims) and name not in self.coords
        }
        group_dim = next(iter(self.coords), None)
        dim_order = list(other_dims)
        if group_dim is not None:
            series_axes = [array.dims.index(dim) for dim in self.series_dims]
            dim_order.insert(min(series_axes, default=len(other_dims)), group_dim)

        def as_variable(by_group: np.ndarray, leading_dims: list[Hashable]) -> Variable:
            if group_dim is None:
                variable = xr.Variable(leading_dims, by_group[..., 0])
            else:
                variable = xr.Variable([*leading_dims, group_dim], by_group)
            return variable.transpose(*dim_order, missing_dims="ignore")

        if time_coord is not None and time_coord not in coords and time_coord in array.coords:
            times = array[time_coord]
            one_per_series = array.isel(dict.fromkeys(other_dims, 0), drop=True)
            group_times = self._times_of_groups(times.broadcast_like(one_per_series))
            time_dims = [dim for dim in times.dims if dim not in self.series_dims]
            coords[time_coord] = as_variable(group_times, time_dims)
            coords[time_coord].attrs = times.attrs
        return xr.DataArray(as_variable(sums, other_dims), coords | self.coords, name=array.name)

    def _with_series_last(self, array: DataArray) -> np.ndarray:
        """Returns the values with the dims of the series flattened into the last axis."""
        values = array.transpose(..., *self.series_dims).to_numpy()
        return values.reshape(*values.shape[: values.ndim - len(self.series_dims)], -1)

    def _members(self) -> list[np.ndarray]:
        """Returns the indices of the series in each group."""
        order = np.argsort(self.group_of_series, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.group_of_series[order])) + 1)

    def _times_of_groups(self, times: DataArray) -> np.ndarray:
        """Returns the times of each group along the last axis. Raises if its series disagree."""
        by_series = self._with_series_last(times)
        by_group = by_series[..., [members[0] for members in self._members()]]
        expected = by_group[..., self.group_of_series]
        differs = by_series != expected
        if differs.any():
            examples = by_series[differs][:1], expected[differs][:1]
            first, second = sorted(show_time(with_plain_dtype(time)[0]) for time in examples)
            raise different_dates_error(f", such as {first} and {second}")
        return by_group


def different_dates_error(examples: str = "") -> ValueError:
    return ValueError(
        f"The series end apart, so a total would add forecasts for different dates{examples}. "
        "Forecast with `until=` in place of `horizon=`."
    )


def _sum_dtype(dtype: np.dtype) -> type:
    """Returns a 64-bit type, since long sums overflow int32 and lose digits in float32."""
    return np.float64 if dtype.kind == "f" else np.int64


def summed_blocks(array: DataArray, dim: str, bounds: Int[np.ndarray, " _"]) -> DataArray:
    """Sums `dim` between neighbouring `bounds`. Each sum has the coordinates of its first step."""
    values = array.isel({dim: slice(bounds[-1])}).to_numpy()
    sums = np.add.reduceat(values, bounds[:-1], array.dims.index(dim), _sum_dtype(values.dtype))
    return array.isel({dim: bounds[:-1]}).copy(data=sums)


def require_dates(over: str, time_attributes: Mapping[Hashable, object]) -> None:
    """Raises unless the attributes of the coordinate of times hold a calendar of dates."""
    if "steps" not in time_attributes:
        raise ValueError(
            f"`over={over!r}` needs a calendar of dates, but these forecasts have none. Pass a "
            "number of steps, or sum what `to_arviz` or `backtest` returned for dated series."
        )


def no_whole_block_error(over: int | str, steps: int) -> ValueError:
    return ValueError(
        f"The forecast's {steps} steps cover no whole block of `over={over!r}`. Forecast further."
    )
