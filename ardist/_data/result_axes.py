"""Records and reads which dims of an xarray result count draws, series and steps.

Each coordinate has its role in its attributes, which selections, arithmetic and netCDF all keep.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Bool

from .frames import is_instance, with_plain_dtype
from .ids import as_text, is_named_multiindex
from .times import for_results, keeps_local_time
from .zones import localize, zone_name

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray

DRAW_DIMS = "chain", "draw", "path", "sample"  # "sample" is ArviZ's name for stacked draws.
# These are the values of a coordinate's attribute "role". Its attribute "column" holds the name
# that the user's frame had for the times or the ids.
SERIES = "series"  # the labels of a dim of series
ID = "id"  # one of several id columns, along a dim of series
TIME = "time"
VARIABLE = "variable"  # the variables of vector steps


def time_attributes(times: Index) -> dict[str, Any]:
    """Returns the attributes for a coordinate of `times`, including the zone that it will lose."""
    attributes = {"role": TIME, "column": "time" if times.name is None else str(times.name)}
    if (zone := getattr(times, "tz", None)) is not None:
        key = "local_zone" if keeps_local_time(times) else "zone"
        attributes[key] = zone_name(zone) or str(zone)
    return attributes


def local_times(labels: object, attributes: Mapping[Any, Any]) -> Index:
    """Restores the zone that `for_results` removed, from the coordinate's `time_attributes`."""
    times = with_plain_dtype(labels)
    if "zone" in attributes:
        return times.tz_localize("UTC").tz_convert(attributes["zone"])
    return localize(times, attributes["local_zone"]) if "local_zone" in attributes else times


def with_attributes(result: Any, name: str, **attributes: object) -> Any:
    """Adds attributes to the coordinate `name` of a `DataArray` or a `Dataset`."""
    return result.assign_coords({name: result[name].assign_attrs(attributes).variable})


def series_dim_for(ids: Index) -> str:
    """Returns the name for the dim of these series, for use where no plate names that dim."""
    if not is_named_multiindex(ids):
        return "series" if ids.name is None else str(ids.name)
    return "series_id" if "series" in ids.names else "series"


def with_columns_of(result: Any, dim: str, labels: Index, ids: Index) -> Any:
    """Adds each column of the `MultiIndex` `ids` as a coordinate of a `DataArray` or a `Dataset`.

    The columns go beside each coordinate that is named `dim` or `<site>_<dim>` and holds some of
    `labels`, which label the rows of `ids`. A column is left out if the result already has its
    name, as it does if the model has a plate over regions.
    """
    names = [str(name) for name in result.coords if name == dim or str(name).endswith(f"_{dim}")]
    for name in names:
        positions = labels.get_indexer(np.ravel(result[name]))
        if (positions < 0).any():
            continue
        site_prefix = name.removesuffix(dim)
        if dim in ids.names:  # The plate over the series has the name of an id column.
            new_name = site_prefix + series_dim_for(ids)
            result = result.rename({name: new_name})
            name = new_name
        for level, column in enumerate(map(str, ids.names)):
            if site_prefix + column not in (*result.coords, *getattr(result, "data_vars", ())):
                values = np.asarray(for_results(ids.get_level_values(level)))[positions]
                coordinate = result[name].dims, values, {"role": ID, "column": column}
                result = result.assign_coords({site_prefix + column: coordinate})
    return result


def labelled_by(ids: Index) -> dict[str, tuple]:
    """Returns the coordinates for series that have these ids. The first one labels their dim."""
    if ids.nlevels == 1:
        name, labels = str(ids.names[0]), for_results(ids.get_level_values(0))
        return {name: (name, np.asarray(labels), {"role": SERIES, "column": name})}
    dim = series_dim_for(ids)
    coordinates = {dim: (dim, np.asarray(as_text(ids)), {"role": SERIES})}
    for column in ids.names:
        values = np.asarray(ids.get_level_values(column))
        coordinates[str(column)] = dim, values, {"role": ID, "column": str(column)}
    return coordinates


@dataclass(frozen=True)
class ResultAxes:
    """The roles of an array's dims and coordinates.

    Attributes:
        array: The array, with the roles in the attributes of its coordinates.
        draws: The dims that count draws.
        series: The dims that count series.
        ids: Maps each of the user's id columns to the name of its coordinate, which may be scalar.
        time: The name of the coordinate of times, or None. The coordinate may be a scalar, or
            differ between the series.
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
        dims = list(map(str, array.dims))
        array = _with_roles_from_old_release(array)
        attributes = {str(name): coordinate.attrs for name, coordinate in array.coords.items()}
        roles = {name: attrs.get("role") for name, attrs in attributes.items()}
        series_coordinates = [name for name, role in roles.items() if role in (SERIES, ID)]
        time_coordinates = [name for name, role in roles.items() if role == TIME or name == "time"]

        # A coordinate whose name clashes with another site's has its own site's name in front.
        # Among coordinates for the same thing, the one for this array's site is preferred.
        def is_for_this_site(name: str) -> bool:
            return name.startswith(f"{array.name}_")

        ids = {}
        for name in sorted(series_coordinates, key=is_for_this_site):
            if "column" in attributes[name]:
                ids[attributes[name]["column"]] = name
        time = max(
            time_coordinates,
            key=lambda name: (name in dims, is_for_this_site(name), -len(name)),
            default=None,
        )
        steps = None
        if time in dims:
            steps = time
        elif "lead" in dims:
            steps = "lead"
        draws = [dim for dim in dims if dim in DRAW_DIMS and "role" not in attributes.get(dim, {})]
        dims_of_series_coordinates = [array[name].dims for name in series_coordinates]
        series = [dim for dim in dims if (dim,) in dims_of_series_coordinates]
        return cls(array, draws, series, ids, time, steps)

    @property
    def unknown_dims(self) -> list[str]:
        """The dims without a role, as when another array's coordinate has replaced the result's."""
        known_dims = (self.steps, *self.draws, *self.series)
        other_dims = [dim for dim in map(str, self.array.dims) if dim not in known_dims]
        return [dim for dim in other_dims if self.array[dim].attrs.get("role") != VARIABLE]

    def pooled(self) -> DataArray:
        """Returns the array with all its draws along one first dim, `draw`, which has no labels."""
        import xarray as xr

        if not self.draws:
            raise ValueError(
                f"A forecast needs a dim of draws, one of {list(DRAW_DIMS)}, but has only "
                f"{list(self.array.dims)}. Pass the draws themselves, and not their summary."
            )
        one_draw = self.array.isel(dict.fromkeys(self.draws, 0))
        one_draw = one_draw.drop_vars(
            [name for name in one_draw.coords if set(self.array[name].dims) & set(self.draws)]
        )
        values = self.array.transpose(*self.draws, *one_draw.dims).to_numpy()
        values = values.reshape(-1, *one_draw.shape)
        return xr.DataArray(values, one_draw.coords, ("draw", *one_draw.dims), self.array.name)

    def local_times(self, labels: object) -> Index:
        """Converts values of the coordinate of times back to the zone that the data had."""
        return local_times(labels, self.array[self.time].attrs)


def members_of(axes: ResultAxes) -> str:
    """Returns the attribute "members" for a total of this array, which says what was summed.

    It is a JSON list, with an entry for each time that `totals` was applied. An entry maps each id
    column to the ids of the series that were summed.
    """
    earlier_totals = json.loads(axes.array.attrs.get("members", "[]"))
    coordinate_names = axes.ids
    if not coordinate_names and axes.series:  # The labels of the dim stand for the missing ids.
        coordinate_names = {"": axes.series[-1]}
    summed_ids = {
        column: np.ravel(axes.array[name]).astype(str).tolist()
        for column, name in coordinate_names.items()
    }
    return json.dumps([*earlier_totals, summed_ids])


def is_member(array: DataArray, ids: Index | None, count: int) -> Bool[np.ndarray, " count"]:
    """Marks which of `count` series `totals` summed into `array`, or all if it is not a total."""
    import pandas as pd

    ids = pd.RangeIndex(count) if ids is None else ids
    id_columns = {
        "" if name is None else str(name): np.asarray(for_results(ids.get_level_values(level)))
        for level, name in enumerate(ids.names)
    }
    is_summed = np.ones(count, bool)
    for summed_ids in json.loads(array.attrs.get("members", "[]")):
        if len(id_columns) == len(summed_ids) == 1:  # A single id column may have a plate's name.
            summed_ids = dict(zip(id_columns, summed_ids.values()))
        if summed_ids and summed_ids.keys() <= id_columns.keys():
            summed_rows = set(zip(*np.broadcast_arrays(*summed_ids.values())))
            rows = zip(*(id_columns[name].astype(str) for name in summed_ids))
            is_summed &= [row in summed_rows for row in rows]
    return is_summed


def has_draws(value: Any) -> bool:
    """Returns True if `value` is a `DataArray` with a dim of draws."""
    return is_instance(value, "xarray", "DataArray") and bool(set(DRAW_DIMS) & set(value.dims))


def _with_roles_from_old_release(array: DataArray) -> DataArray:
    """Copies the roles to the coordinates, if the array is from a fit that release 0.3.0 saved.

    That release named the dims of times and ids in the attributes of the array itself.
    """
    attrs = array.attrs
    if "time_dim" not in attrs:
        return array
    time_dim, id_dim = attrs["time_dim"], attrs.get("id_dim")
    zone_attributes = {key: attrs[key] for key in ("zone", "local_zone") if key in attrs}
    attributes_by_dim = {
        time_dim: {"role": TIME, "column": attrs.get("time_name", time_dim)} | zone_attributes,
        id_dim: {"role": SERIES, "column": attrs.get("id_name", id_dim)},
    }
    for name in map(str, list(array.coords)):
        dim = name.removeprefix(f"{array.name}_")
        if dim in attributes_by_dim:
            array = with_attributes(array, name, **attributes_by_dim[dim])
    last_dim = str(array.dims[-1])
    if last_dim not in (*DRAW_DIMS, "lead") and "role" not in array[last_dim].attrs:
        array = with_attributes(array, last_dim, role=VARIABLE)
    return array
