"""Which dims of a result count draws, series and steps.

Each coordinate says so in its attributes, which selections, arithmetic and netCDF all keep.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .frames import is_instance, with_plain_dtype
from .ids import as_text, has_columns
from .times import for_results, keeps_local_time
from .zones import localize, zone_name

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray

OF_DRAWS = "chain", "draw", "path", "sample"  # The last is ArviZ's name for stacked draws.
# The values of the attribute "role". "column" holds the user's own name for a time or an id.
SERIES, ID, TIME, VARIABLE = "series", "id", "time", "variable"


def time_attributes(times: Index) -> dict[str, Any]:
    attributes = {"role": TIME, "column": "time" if times.name is None else str(times.name)}
    if (zone := getattr(times, "tz", None)) is not None:
        attributes["local_zone" if keeps_local_time(times) else "zone"] = zone_name(zone) or str(
            zone
        )
    return attributes


def local_times(labels: Any, attributes: dict[str, Any]) -> Any:
    """Undoes `for_results`, for times that had these `time_attributes`."""
    times: Any = with_plain_dtype(labels)
    if "zone" in attributes:
        return times.tz_localize("UTC").tz_convert(attributes["zone"])
    return localize(times, attributes["local_zone"]) if "local_zone" in attributes else times


def with_attributes(result: Any, name: str, **attributes: Any) -> Any:
    """A `DataArray` or a `Dataset`, with more attributes on one of its coordinates."""
    return result.assign_coords({name: result[name].assign_attrs(attributes).variable})


def series_dim_for(ids: Index) -> str:
    """The name of the dim of these series, unless a plate gives it one."""
    if not has_columns(ids):
        return "series" if ids.name is None else str(ids.name)
    return "series_id" if "series" in ids.names else "series"


def with_columns_of(result: Any, dim: str, labels: Index, ids: Index) -> Any:
    """With each column of `ids` as a coordinate, beside any that has their `labels`.

    A column is left out if the result has its name already, as for a plate over regions.
    """
    for name in [str(k) for k in result.coords if k == dim or str(k).endswith(f"_{dim}")]:
        if ((places := labels.get_indexer(np.ravel(result[name]))) < 0).any():
            continue
        prefix = name.removesuffix(dim)
        if dim in ids.names:  # The plate over the series has the name of a column.
            result = result.rename({name: (name := prefix + series_dim_for(ids))})
        for level, column in enumerate(map(str, ids.names)):
            if prefix + column not in (*result.coords, *getattr(result, "data_vars", ())):
                values = np.asarray(for_results(ids.get_level_values(level)))[places]
                coordinate = result[name].dims, values, {"role": ID, "column": column}
                result = result.assign_coords({prefix + column: coordinate})
    return result


def labelled_by(groups: Index) -> dict[str, tuple]:
    """The coordinates of series that have these ids. The first is that of their dim."""
    if groups.nlevels == 1:
        name, labels = str(groups.names[0]), for_results(groups.get_level_values(0))
        return {name: (name, np.asarray(labels), {"role": SERIES, "column": name})}
    dim = series_dim_for(groups)
    return {dim: (dim, np.asarray(as_text(groups)), {"role": SERIES})} | {
        str(k): (dim, np.asarray(groups.get_level_values(k)), {"role": ID, "column": str(k)})
        for k in groups.names
    }


@dataclass(frozen=True)
class ResultAxes:
    """The roles of an array's dims and coordinates.

    Attributes:
        array: Its coordinates say their roles.
        draws: The dims that count draws.
        series: The dims that count series.
        ids: For each of the user's columns of ids, its coordinate. That may be a scalar.
        time: The coordinate of times, or None. It may be a scalar, or differ by series.
        steps: The dim that counts steps, or None.
    """

    array: DataArray
    draws: list[str]
    series: list[str]
    ids: dict[str, str]
    time: str | None
    steps: str | None

    @classmethod
    def of(cls, array: DataArray) -> Self:
        array, dims = _with_roles(array), list(map(str, array.dims))
        attributes = {str(k): own.attrs for k, own in array.coords.items()}
        ids, own_prefix = {}, f"{array.name}_"
        # A coordinate that clashes with another site's has the name of its own site in front.
        for name in sorted(attributes, key=lambda name: name.startswith(own_prefix)):
            if attributes[name].get("role") in (SERIES, ID) and "column" in attributes[name]:
                ids[attributes[name]["column"]] = name
        of_series = [k for k, own in attributes.items() if own.get("role") in (SERIES, ID)]
        times = [k for k, own in attributes.items() if own.get("role") == TIME or k == "time"]
        time = max(
            times, key=lambda k: (k in dims, k.startswith(own_prefix), -len(k)), default=None
        )
        return cls(
            array,
            [dim for dim in dims if dim in OF_DRAWS and "role" not in attributes.get(dim, {})],
            [dim for dim in dims if any(array[k].dims == (dim,) for k in of_series)],
            ids,
            time,
            time if time in dims else "lead" if "lead" in dims else None,
        )

    @property
    def unknown_dims(self) -> list[str]:
        """Those without a role, as when another array's coordinate has replaced the result's."""
        dims = [dim for dim in map(str, self.array.dims) if dim != self.steps]
        others = [dim for dim in dims if dim not in (*self.draws, *self.series)]
        return [dim for dim in others if self.array[dim].attrs.get("role") != VARIABLE]

    def pooled(self) -> DataArray:
        """The array with all its draws along the first dim, `draw`, which has no labels."""
        import xarray as xr

        if not self.draws:
            raise ValueError(
                f"A forecast needs a dim of draws, one of {list(OF_DRAWS)}, but has only "
                f"{list(self.array.dims)}. Pass the draws themselves, and not their summary."
            )
        one = self.array.isel(dict.fromkeys(self.draws, 0))
        one = one.drop_vars([k for k in one.coords if set(self.array[k].dims) & set(self.draws)])
        values = self.array.transpose(*self.draws, *one.dims).to_numpy().reshape(-1, *one.shape)
        return xr.DataArray(values, one.coords, ("draw", *one.dims), self.array.name)

    def local_times(self, labels: Any) -> Any:
        """Values of the coordinate of times, in the zone that the data had."""
        return local_times(labels, self.array[self.time].attrs)


def members_of(axes: ResultAxes) -> str:
    """As JSON: the ids of the series that a total sums, after those of any total before it."""
    earlier = json.loads(axes.array.attrs.get("members", "[]"))
    names = axes.ids or dict(zip([""], axes.series[-1:]))  # Without ids, the labels count.
    own = {k: np.ravel(axes.array[name]).astype(str).tolist() for k, name in names.items()}
    return json.dumps([*earlier, own])


def is_member(array: DataArray, ids: Index | None, count: int) -> np.ndarray:
    """Which of `count` series went into `array`, if `totals` made it. Otherwise all are taken."""
    import pandas as pd

    ids = pd.RangeIndex(count) if ids is None else ids
    columns = {
        "" if name is None else str(name): np.asarray(for_results(ids.get_level_values(level)))
        for level, name in enumerate(ids.names)
    }
    found = np.ones(count, bool)
    for own in json.loads(array.attrs.get("members", "[]")):
        if len(columns) == len(own) == 1:  # One column of ids may have the name of a plate.
            own = dict(zip(columns, own.values()))
        if own and own.keys() <= columns.keys():
            summed = set(zip(*np.broadcast_arrays(*own.values())))
            found &= [row in summed for row in zip(*(columns[k].astype(str) for k in own))]
    return found


def has_draws(value: Any) -> bool:
    return is_instance(value, "xarray", "DataArray") and bool(set(OF_DRAWS) & set(value.dims))


def _with_roles(array: DataArray) -> DataArray:
    """The fits that release 0.3.0 saved say these things in the attributes of each array."""
    if "time_dim" not in (saved := array.attrs):
        return array
    zone = {k: saved[k] for k in ("zone", "local_zone") if k in saved}
    roles = {
        saved["time_dim"]: {"role": TIME, "column": saved.get("time_name", saved["time_dim"])}
        | zone,
        saved.get("id_dim"): {"role": SERIES, "column": saved.get("id_name", saved.get("id_dim"))},
    }
    for name in map(str, list(array.coords)):
        if (role := name.removeprefix(f"{array.name}_")) in roles:
            array = with_attributes(array, name, **roles[role])
    last = str(array.dims[-1])
    if last not in (*OF_DRAWS, "lead") and "role" not in array[last].attrs:
        array = with_attributes(array, last, role=VARIABLE)
    return array
