"""Sums of labelled arrays over groups of series and over blocks of steps. A NaN is not skipped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Int

from .._data.frames import with_plain_dtype
from .._data.ids import grouped
from .._data.result_axes import ResultAxes, labelled_by
from .._data.times import show_time

if TYPE_CHECKING:
    from xarray import DataArray

_UNTIL = "Forecast with `until=` in place of `horizon=`."


@dataclass(frozen=True)
class Groups:
    """Which series are summed.

    Attributes:
        dims: Those that count the series.
        members: The group of each series, along those dims flattened.
        coords: The coordinates of the groups, of which there are none for the grand total.
    """

    dims: list[str]
    members: Int[np.ndarray, " series"]
    coords: dict[str, tuple]

    @classmethod
    def of(cls, axes: ResultAxes, by: str | Sequence[str]) -> Self:
        import xarray as xr

        names = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
        if unknown := [name for name in names if str(name) not in axes.ids]:
            raise ValueError(
                f"`by` names {unknown[0]!r}, but the columns of ids are {list(axes.ids)}. To sum "
                "by another column, list it in the `id=` of the `TimeSeries`."
            )
        if unknown := [dim for dim in axes.unknown_dims if dim != "origin"]:
            raise ValueError(
                f"`totals` cannot tell whether the dim {unknown[0]!r} counts series, since its "
                "coordinate is not the forecast's own. Put the forecast first in any arithmetic, "
                f"as in `forecast * price`, or use `.sum({unknown[0]!r}, skipna=False)`."
            )
        shape = [axes.array.sizes[dim] for dim in axes.series]
        if not names:
            return cls(axes.series, np.zeros(int(np.prod(shape)), int), {})
        like = xr.DataArray(np.zeros(shape), dims=axes.series)
        columns = {
            str(name): axes.array[axes.ids[str(name)]].broadcast_like(like).transpose(*like.dims)
            for name in names
        }
        members, ids = grouped({k: with_plain_dtype(np.ravel(x)) for k, x in columns.items()})
        return cls(axes.series, members, labelled_by(ids))

    @property
    def has_sums(self) -> bool:
        return len(self.members) > self.members.max() + 1

    def summed(self, array: DataArray, time: str | None = None) -> DataArray:
        """The groups stand where the series stood. The series in each must agree on `time`."""
        import xarray as xr

        others = [dim for dim in array.dims if dim not in self.dims]
        values = self._by_series(array)
        sums = np.stack([values[..., own].sum(-1, _wide(values.dtype)) for own in self._each()], -1)
        kept = {
            name: own.variable
            for name, own in array.coords.items()
            if not set(own.dims) & set(self.dims) and name not in self.coords
        }
        dim = next(iter(self.coords), None)
        place = min([array.dims.index(own) for own in self.dims], default=len(others))
        order = [*others[:place], *[dim] * (dim is not None), *others[place:]]

        def arranged(values: np.ndarray, dims: list[Any]) -> Any:
            own = xr.Variable([*dims, dim or "total"], values)
            return (own if dim else own[..., 0]).transpose(*order, missing_dims="ignore")

        if time is not None and time not in kept and time in array.coords:
            dims = [own for own in array[time].dims if own not in self.dims]
            kept[time] = arranged(self._shared(array[time].broadcast_like(self._like(array))), dims)
            kept[time].attrs = array[time].attrs
        return xr.DataArray(arranged(sums, others), kept | self.coords, name=array.name)

    def _like(self, array: DataArray) -> DataArray:
        return array.isel({dim: 0 for dim in array.dims if dim not in self.dims}, drop=True)

    def _by_series(self, array: DataArray) -> np.ndarray:
        values = array.transpose(..., *self.dims).to_numpy()
        return values.reshape(*values.shape[: values.ndim - len(self.dims)], -1)

    def _each(self) -> list[np.ndarray]:
        order = np.argsort(self.members, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.members[order])) + 1)

    def _shared(self, times: DataArray) -> np.ndarray:
        by_series = self._by_series(times)
        by_group = by_series[..., [own[0] for own in self._each()]]
        if (differs := by_series != by_group[..., self.members]).any():
            first, second = (x[differs][:1] for x in (by_series, by_group[..., self.members]))
            pair = sorted(show_time(with_plain_dtype(own)[0]) for own in (first, second))
            self.refuse_other_dates(True, f", such as {pair[0]} and {pair[1]}")
        return by_group

    @staticmethod
    def refuse_other_dates(differ: Any, examples: str = "") -> None:
        if differ:
            raise ValueError(
                f"The series end apart, so a total would add forecasts for different dates"
                f"{examples}. {_UNTIL}"
            )


def _wide(dtype: np.dtype) -> type:
    """Sums of many series overflow int32, and lose digits in float32."""
    return np.float64 if dtype.kind == "f" else np.int64


def summed_blocks(array: DataArray, dim: str, bounds: Int[np.ndarray, " _"]) -> DataArray:
    """The sums between neighbouring `bounds`. Each has the coordinates of its first step."""
    values = array.isel({dim: slice(bounds[-1])}).to_numpy()
    sums = np.add.reduceat(values, bounds[:-1], array.dims.index(dim), _wide(values.dtype))
    return array.isel({dim: bounds[:-1]}).copy(data=sums)


def is_number_of_steps(over: Any) -> bool:
    return isinstance(over, int | float | np.number)


def require_dates(over: Any, attributes: Mapping[Any, Any]) -> None:
    """`attributes` are those of the coordinate of times."""
    if "steps" not in attributes:
        raise ValueError(
            f"`over={over!r}` needs a calendar of dates, but these forecasts have none. Pass a "
            "number of steps, or sum what `to_arviz` or `backtest` returned for dated series."
        )


def no_whole_block(over: Any, steps: int) -> ValueError:
    return ValueError(
        f"The forecast's {steps} steps cover no whole block of `over={over!r}`. Forecast further."
    )
