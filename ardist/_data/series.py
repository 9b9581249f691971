"""One series or a panel of them, with their dates, ids and covariates."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from .._base.arrays import Shape, as_count, is_concrete
from . import sources
from .frames import show
from .grids import look_up
from .labels import Names, Untraced, holds_tracers
from .tables import describe_series
from .timelines import Timeline
from .times import as_times, comparable, show_time

if TYPE_CHECKING:
    from pandas import Index


@jax.tree_util.register_pytree_node_class
class TimeSeries:
    """One series or a panel, read and checked once. It stands wherever a distribution takes values.

    Rows may come in any order. A skipped time is a gap, and a repeated one is refused. A series
    starts at its first value and ends at its last. Later rows that hold only covariates are its
    future, which forecasts read.

    Args:
        values: A pandas, polars or pyarrow frame, a pandas Series, an xarray `DataArray`, or an
            array `(..., steps)`.
        time: The column or dim of dates, periods or numbers; by default the index. For an array,
            the labels themselves. Text must be ISO dates, and integers such as 202401 are months.
        id: The column or dim that names the series of a panel. For an array, the names themselves.
        value: The column of values, or a list of columns for vector steps. It may be left out if
            only one column remains.
        covariates: A list of columns; or a frame, which is joined on time and on any ids; or an
            array `(..., rows, C)`, with a row for each row of `values` and then any for the future.
        condition_on: How many of each series' first steps are its prefix.
        freq: A pandas frequency, or `"rows"`: each row is a step, whatever its time. By default it
            is the most common distance between neighbouring times.

    Attributes:
        values: `(..., steps, *step_shape)`: the scored steps, with NaN for gaps and padding.
        prefix: `(..., condition_on, *step_shape)`.
        covariates: `(..., condition_on + steps, C)`, or None.
        lengths: `(...)`: each series' scored steps, gaps included.
        time_index: `(..., steps)`: each step's place in `time`.
        time: The times of all the scored steps, in order.
        seasons: The steps in each cycle of the calendar, shortest first: `(12,)` for months, `(7,)`
            for days and `(24, 168)` for hours. It is empty if the times do not say.
        ids: The series' names, sorted; or None.
        columns: The names of the variables of vector steps, or None.
        covariate_names: Those of the covariates, or None.
    """

    values: Shaped[np.ndarray, "*batch steps"]
    prefix: Shaped[np.ndarray, "*batch n"]
    covariates: Float[np.ndarray, "*batch rows C"] | None
    lengths: Int[np.ndarray, "*batch"]
    time_index: Int[np.ndarray, "*batch steps"]
    time: "Index"
    seasons: tuple[int, ...]
    ids: "Index | None"
    columns: list[Any] | None
    covariate_names: list[Any] | None

    def __init__(
        self,
        values: Any,
        *,
        time: Any = None,
        id: Any = None,
        value: Any = None,
        covariates: Any = None,
        condition_on: int = 0,
        freq: Any = None,
    ) -> None:
        before = as_count("condition_on", condition_on, minimum=0)
        source = sources.read(values, time, id, value, covariates, freq)
        grid, self._batch_shape = source.grid, source.table.batch_shape
        self.ids, self.columns = source.table.ids, source.columns
        self.covariate_names = source.covariate_names
        if (shortest := grid.lengths.min()) <= before:
            raise ValueError(
                f"`condition_on` is {before}, but {self._name(grid.lengths.argmin())} has only "
                f"{shortest} steps, so none is left to score. Drop it, or condition on fewer."
            )
        # These have one flat axis of series, then one of rows that starts with the prefix.
        self._places, self._known_covariates = grid.places, source.covariates
        self._times, self._calendar, self._whole = grid.times, grid.calendar, None
        self.seasons = () if grid.calendar is None else grid.calendar.seasons()
        self._first = int(grid.places[:, before].min())
        rows = grid.values if self.columns is not None else grid.values[..., 0]
        self._set_steps(rows[:, :before], rows[:, before:], grid.lengths - before)
        self._refuse_missing_covariates()
        self._steps_as_read, self._is_lenient = len(self), False

    def _set_steps(self, prefix: np.ndarray, values: np.ndarray, lengths: np.ndarray) -> None:
        """Sets the public arrays. `values` may have more or fewer steps than `lengths` need."""
        before, steps = prefix.shape[1], int(lengths.max())
        exists = np.arange(steps) < lengths[:, None]
        values = _masked(_resized(values, steps), exists)
        places = self._places_up_to(before + steps)[:, before:] - self._first
        count = int(places.max(where=exists, initial=0)) + 1
        self._times = self._times_up_to(self._first + count)
        self.time = self._times[self._first : self._first + count]
        arrays = {"values": values, "prefix": prefix, "lengths": lengths, "covariates": None}
        arrays["time_index"] = np.clip(places, 0, count - 1)
        if self._known_covariates is not None:
            has_row = np.arange(before + steps) < before + lengths[:, None]
            arrays["covariates"] = _masked(
                _resized(self._known_covariates, before + steps), has_row
            )
        for name, array in arrays.items():
            own = (
                None if array is None else array.reshape(self._batch_shape + array.shape[1:]).copy()
            )
            setattr(self, name, own)
        self._is_ragged = not exists.all()
        self._has_gaps = bool(np.isnan(values[exists] if self._is_ragged else values).any())
        self._lacks_covariates = self._first_missing_covariate(with_gaps=True) is not None
        self._timeline = Timeline(self.time, self.time_index, self._calendar, self._first)

    def _places_up_to(self, rows: int) -> Int[np.ndarray, "series rows"]:
        """Without a calendar, rows that were not given get places past the last time."""
        last = self._places[:, -1:]
        last = last if self._calendar is not None else np.maximum(last, len(self._times) - 1)
        later = last + 1 + np.arange(max(rows - self._places.shape[1], 0))
        return np.hstack([self._places[:, :rows], later])

    def _times_up_to(self, count: int) -> "Index":
        """Without a calendar, the times that were not given are missing values."""
        times = self._times
        if count <= len(times):
            return times
        if self._calendar is None:
            import pandas as pd

            return pd.Index(pd.Series(times).reindex(range(count)), name=times.name)
        return times.append(self._calendar.labels(count)[len(times) :]).rename(times.name)

    def _flat(self, array: np.ndarray) -> np.ndarray:
        """With one axis of series."""
        return array.reshape(len(self._places), *array.shape[len(self._batch_shape) :])

    def _name(self, series: Any) -> str:
        return describe_series(self.ids, self._batch_shape, series)

    def _describe(self, series: int, row: int) -> str:
        """A series and a time, for an error. Rows count from the start of the prefix."""
        place = self._places_up_to(row + 1)[series, row]
        if self._calendar is None and place >= len(self._times):
            last = self._places[series].max(
                where=self._places[series] < len(self._times), initial=0
            )
            return f"{self._name(series)} after {show_time(self._times[last])}"
        return f"{self._name(series)} at {show_time(self._times_up_to(place + 1)[place])}"

    @property
    def _prefix_size(self) -> int:
        return self.prefix.shape[len(self._batch_shape)]

    @property
    def _names(self) -> dict[str, Names]:
        given = {"columns": self.columns, "covariates": self.covariate_names}
        return {role: tuple(map(str, names)) for role, names in given.items() if names}

    def _first_missing_covariate(self, with_gaps: bool) -> str | None:
        """In words. Unless `with_gaps`, only rows that have a value count."""
        if self.covariates is None:
            return None
        is_missing = ~np.isfinite(self._flat(self.covariates))
        needs = (
            np.arange(is_missing.shape[1]) < self._prefix_size + self._flat(self.lengths)[:, None]
        )
        if not with_gaps:
            rows = np.concatenate([self._flat(self.prefix), self._flat(self.values)], 1)
            needs = ~np.isnan(rows.reshape(*needs.shape, -1)).all(-1)
        if not (found := np.argwhere(is_missing & needs[..., None])).size:
            return None
        series, row, column = found[0].tolist()
        name = column if self.covariate_names is None else repr(self.covariate_names[column])
        return f"The covariate {name} is missing for {self._describe(series, row)}"

    def _refuse_missing_covariates(self) -> None:
        if self._lacks_covariates and (missing := self._first_missing_covariate(with_gaps=False)):
            raise ValueError(f"{missing}, where there is a value. Fill it in, or drop the value.")

    def __len__(self) -> int:
        """The scored steps of the longest series."""
        return self.values.shape[len(self._batch_shape)]

    @property
    def shape(self) -> Shape:
        """That of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """NumPyro asks this of `obs=`."""
        return self.values.ndim

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        if not is_concrete(self):
            return f"TimeSeries of traced values of shape {self.shape}"
        span = f"from {show_time(self.time[0])} to {show_time(self.time[-1])}"
        steps = f"{'up to ' * self._is_ragged}{len(self):,} steps"
        return f"TimeSeries of {len(self._places):,} series of {steps}, {span}"

    def before(self, time: Any) -> Self:
        """The data as they stood before `time`. Covariates are known ahead, and stay.

        Every series keeps its place. One that had not begun has a length of 0.
        """
        cut, times = comparable("`time`", as_times("`time`", [time]), self._times.dropna())
        is_past = self._places_up_to(self._prefix_size + len(self)) < times.searchsorted(cut[0])
        lengths = np.minimum(is_past[:, self._prefix_size :].sum(1), self._flat(self.lengths))
        if not lengths.any():
            raise ValueError(
                f"No step is before {show_time(cut[0])}: the first that is scored is at "
                f"{show_time(self.time[0])}."
            )
        new = copy.copy(self)
        prefix = _masked(self._flat(self.prefix), is_past[:, : self._prefix_size])
        new._set_steps(prefix, self._flat(self.values), lengths)
        return new

    def extended(self, horizon: int) -> Self:
        """The data with `horizon` more steps after each series' end, all of them gaps."""
        horizon, new = as_count("horizon", horizon, minimum=0), copy.copy(self)
        if (known := self._known_covariates) is not None:
            rows = self._future_rows(horizon)[..., None]
            known = _resized(known, max(rows.max(initial=0) + 1, known.shape[1])).copy()
            np.put_along_axis(known, rows, self._flat(self._future_covariates(horizon)), 1)
            new._known_covariates = known
        lengths = self._flat(self.lengths) + horizon
        new._set_steps(self._flat(self.prefix), self._flat(self.values), lengths)
        return new

    def _lenient(self) -> Self:
        """For a caller that discards the forecasts of series that lack a past or covariates."""
        new = copy.copy(self)
        new._is_lenient = True
        return new

    def _since(self, time: Any) -> Self:
        """Without the steps before `time`, of which the last become the prefix.

        A series keeps more steps if that gives it a prefix without gaps.
        """
        cut, times = comparable("`time`", as_times("`time`", [time]), self._times.dropna())
        before, lengths = self._prefix_size, self._flat(self.lengths)
        places = self._places_up_to(self._places.shape[1] + before + len(self))
        wanted = np.minimum((places[:, before:] < times.searchsorted(cut[0])).sum(1), lengths)
        rows = np.concatenate([self._flat(self.prefix), self._flat(self.values)], 1)
        gaps = np.pad(
            np.isnan(rows).reshape(*rows.shape[:2], -1).any(-1).cumsum(1), [(0, 0), (1, 0)]
        )
        shifts = np.arange(len(self) + 1)
        is_whole = (gaps[:, before:] == gaps[:, : len(self) + 1]) & (shifts <= wanted[:, None])
        shift = (is_whole * shifts).max(1)

        def shifted(array: np.ndarray) -> np.ndarray:
            picks = np.minimum(shift[:, None] + np.arange(array.shape[1]), array.shape[1] - 1)
            return array[np.arange(len(array))[:, None], picks]

        new, rows, lengths = copy.copy(self), shifted(rows), lengths - shift
        new._places = shifted(places)[:, : self._places.shape[1]]
        if self._known_covariates is not None:
            new._known_covariates = shifted(_resized(self._known_covariates, places.shape[1]))
        new._first = int(new._places[lengths > 0, before].min())
        new._steps_as_read = -1  # A bound for the whole no longer fits.
        new._set_steps(rows[:, :before], rows[:, before:], lengths)
        return new

    def _future_rows(self, horizon: int) -> Int[np.ndarray, "series horizon"]:
        return self._prefix_size + self._flat(self.lengths)[:, None] + np.arange(horizon)

    def _future(self, horizon: int) -> Timeline | None:
        """The steps after each series' end, or None if their times are not known."""
        rows = self._future_rows(horizon)
        places = np.take_along_axis(self._places_up_to(rows.max(initial=0) + 1), rows, 1)
        times = self._times_up_to(places.max(initial=0) + 1)
        if times.hasnans and times[places.ravel()].hasnans:
            return None
        index = places.reshape(*self._batch_shape, horizon)
        return replace(self._timeline, time=times, index=index, offset=0)

    def _future_covariates(self, horizon: int, other: Any = None) -> Float[np.ndarray, "..."]:
        """`(..., horizon, C)`: its own rows after each series' end, or those of a table `other`."""
        rows = self._future_rows(horizon)
        if other is None:
            assert self._known_covariates is not None
            known = _resized(self._known_covariates, rows.max(initial=0) + 1)
            found = np.take_along_axis(known, rows[..., None], 1)
        else:
            places = np.take_along_axis(self._places_up_to(rows.max(initial=0) + 1), rows, 1)
            found = look_up(other, self.ids, self._times_up_to(places.max(initial=0) + 1), places)
        if self._is_lenient:
            found = np.nan_to_num(found)
        elif (missing := np.argwhere(~np.isfinite(found).all(-1))).size:
            series, lead = missing[0].tolist()
            raise ValueError(
                f"A forecast of {horizon} steps needs covariates for "
                f"{self._describe(series, rows[series, lead])}, but they are missing. Add rows "
                "that hold only covariates for those times, or shorten the horizon."
            )
        return found.reshape(self._batch_shape + found.shape[1:])

    def _at_own_steps(self, name: str, other: Self) -> Float[np.ndarray, "*batch steps"]:
        """The values of `other` by id and time, with NaN where it has none."""
        if other.ids is not None and (self.ids is None or not other.ids.equals(self.ids)):
            own = "one series" if self.ids is None else show(self.ids)
            raise ValueError(
                f"{name} is for the series {show(other.ids)}, but the data have {own}."
            )
        rows = np.concatenate([other._flat(other.prefix), other._flat(other.values)], 1)
        series, places = np.arange(len(rows))[:, None], other._places_up_to(rows.shape[1])
        times, own = comparable(name, other._times.dropna(), self.time)
        by_time = np.full((len(rows), max(places.max(), len(times)) + 2, *rows.shape[2:]), np.nan)
        by_time[series, places] = rows
        found = by_time[series, times.get_indexer(own)[self._flat(self.time_index)]]
        return found.reshape(self._batch_shape + found.shape[1:])

    def _hiding(self, lengths: Int[Array, "*batch"]) -> Self:
        """What `before` shows a model, with the shapes of the whole and lengths that may be traced.

        A distribution reads `_whole` in its place, and a handler must cut that.
        """
        new, axes = copy.copy(self), (..., *[None] * (self.columns is not None))
        new._whole, new.lengths = self, jnp.minimum(lengths, self.lengths)  # type: ignore[assignment]
        exists = jnp.arange(len(self)) < new.lengths[..., None]
        new.values = jnp.where(exists[axes], self.values, jnp.nan)  # type: ignore[assignment]
        has_begun = new.lengths[..., None] > 0
        new.prefix = jnp.where(has_begun[axes], self.prefix, jnp.nan)  # type: ignore[assignment]
        return new

    def tree_flatten(self) -> tuple[list[Any], Any]:
        rest = {name: x for name, x in vars(self).items() if name not in _ARRAYS + _STATIC}
        sizes = len(self.time), None if self.ids is None else len(self.ids)
        static = [tuple(x) if isinstance(x := getattr(self, k), list) else x for k in _STATIC]
        return [getattr(self, name) for name in _ARRAYS], (tuple(static), sizes, Untraced(rest))

    @classmethod
    def tree_unflatten(cls, aux: Any, arrays: list[Any]) -> Self:
        """Under `jit`, the times and the ids have only a length. So new ones compile nothing."""
        (static, (times, ids), rest), new = aux, object.__new__(cls)
        vars(new).update(zip(_ARRAYS + _STATIC, (*arrays, *static)))
        new.columns, new.covariate_names = (x if x is None else list(x) for x in static[:2])
        if not holds_tracers(arrays):
            vars(new).update(rest.value)
        else:
            vars(new).update(
                _whole=None, _timeline=None, _steps_as_read=None, time=_OnlyLength(times)
            )
            vars(new).update(ids=ids and _OnlyLength(ids))
        return new


_ARRAYS = "values", "prefix", "covariates", "lengths", "time_index"
_STATIC = (
    "columns",
    "covariate_names",
    "seasons",
    "_batch_shape",
    "_is_ragged",
    "_has_gaps",
    "_lacks_covariates",
)


class _OnlyLength:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The times and ids of a traced TimeSeries have a length, but no `{name}`. Pass what "
            "you need of them as covariates, or do not use `jit_model_args`."
        )


def _resized(rows: np.ndarray, count: int) -> np.ndarray:
    """Cut, or padded with NaN, to `count` rows along the second axis."""
    if count <= rows.shape[1]:
        return rows[:, :count]
    blank = np.full((len(rows), count - rows.shape[1], *rows.shape[2:]), np.nan, np.float32)
    return np.concatenate([rows, blank], 1)


def _masked(rows: np.ndarray, exists: np.ndarray) -> np.ndarray:
    """With NaN in the rows that do not exist. Integers stay integers if all do."""
    flags = exists.reshape(exists.shape + (1,) * (rows.ndim - 2))
    return rows if exists.all() else np.where(flags, rows, np.nan)
