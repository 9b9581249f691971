"""One series or a panel of them, with their dates, ids and covariates."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ..._util.arrays import Shape, as_count, gap_bound
from ..._util.labelled_arrays import ComparedByValue
from ..._util.precision import LostNoise, lost_noise
from ..labels import Names
from ..times import as_times, show_time
from . import sources
from .coding import Coding
from .future_rows import future_rows
from .schedules import Schedule, resized

if TYPE_CHECKING:
    from pandas import Index


@dataclass(frozen=True, eq=False, kw_only=True)
class Facts(ComparedByValue):
    """All that a `TimeSeries` holds but its numbers. It is static under `jit`.

    Attributes:
        schedule: The times of its rows, or None if it is undated.
        ids: The series' names, or None.
        batch_shape: That of the series.
        time_count: The length of `time`.
        shared_time: The `time` of an undated series, if that is the same wherever its program runs.
        seasons: The steps in each cycle of the calendar.
        columns: The names of the variables of vector steps, or None.
        covariate_names: Those of the covariates, or None.
        coding: How classes and functions became covariates, or None if there are none.
        is_ragged: Whether the series differ in length.
        has_gaps: Whether any step lacks a value.
        most_gaps: A bound on such steps in any one series, or None if there are many.
        prefix_gaps: Which rows of each series' prefix lack a value, or None if none does.
        missing_covariate: A sentence on the first covariate that a gap lacks, or None.
        is_renumbered: Whether its times count rows that came with other numbers.
        has_fractions: Whether any value as it was read is no whole number.
        lost_noise: What float32 cannot hold of the values as they were read, or None.
    """

    schedule: Schedule | None
    ids: Index | None
    batch_shape: Shape
    time_count: int = 0
    shared_time: Index | None = None
    seasons: tuple[int, ...]
    columns: tuple[Any, ...] | None
    covariate_names: tuple[Any, ...] | None
    coding: Coding | None
    is_ragged: bool = False
    has_gaps: bool = False
    most_gaps: int | None = None
    prefix_gaps: Bool[np.ndarray, "series n"] | None = None
    missing_covariate: str | None = None
    is_renumbered: bool
    has_fractions: bool
    lost_noise: LostNoise | None

    @property
    def names(self) -> dict[str, Names]:
        by_role = {"columns": self.columns, "covariates": self.covariate_names}
        return {role: tuple(map(str, names)) for role, names in by_role.items() if names}


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, init=False, repr=False)
class TimeSeries:
    """One series or a panel, read and checked once. It stands wherever a distribution takes values.

    Rows may come in any order. A skipped time is a gap, and a repeated one is refused. A series
    starts at its first value and ends at its last. Later rows that hold only covariates are its
    future, which forecasts read. A `TimeSeries` cannot be changed, and its arrays are read-only.

    Args:
        values: A pandas, polars or pyarrow frame, a pandas Series, an xarray `DataArray`, or an
            array `(..., steps)`.
        time: The column or dim of dates, periods or numbers; by default the index. For an array,
            the labels themselves. Text must be ISO dates, and integers such as 202401 are months.
            An index of integers that has no name holds no times: the rows are taken as they stand.
        id: The column or dim that names the series of a panel, or a list of those. For an array,
            the names themselves.
        value: The column of values, or a list of columns for vector steps. It may be left out if
            only one column remains.
        covariates: A list of columns; or a frame, which is joined on time and on any ids; or an
            array `(..., rows, C)`, with a row for each row of `values` and then any for the future.
            A column of text or a categorical becomes an indicator for each class but the first. The
            list may also hold functions of a `DatetimeIndex`, such as those of `ardist.features`,
            which need no future rows.
        condition_on: How many of each series' first steps are its prefix.
        freq: A pandas frequency; for times that are numbers, their step; or `"rows"`: each row is a
            step, whatever its time. By default it is the most common distance between neighbouring
            times of a series, unless that would leave over a third of a series' steps without rows.

    Attributes:
        values: `(..., steps, *step_shape)`: the scored steps, with NaN for gaps and padding.
        prefix: `(..., condition_on, *step_shape)`.
        covariates: `(..., condition_on + steps, C)`, or None.
        lengths: `(...)`: each series' scored steps, gaps included.
        time_index: `(..., steps)`: each step's place in `time`.
        time: The times of all the scored steps, in order.
        seasons: The steps in each cycle of the calendar, shortest first: `(12,)` for months, `(7,)`
            for days and `(24, 168)` for hours. It is empty if the times do not say.
        ids: The series' names, sorted; or None. For a list as `id`, they are a `MultiIndex`.
        columns: The names of the variables of vector steps, or None.
        covariate_names: Those of the covariates, or None.
    """

    values: Shaped[np.ndarray, "*batch steps"]
    prefix: Shaped[np.ndarray, "*batch n"]
    lengths: Int[np.ndarray, "*batch"]
    time_index: Int[np.ndarray, "*batch steps"]
    _covariate_rows: Float[np.ndarray, "*batch rows C"] | None  # with those of the future
    _facts: Facts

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
        table, grid, columns, known_covariates, names, is_renumbered, coding = sources.read(
            values, time, id, value, covariates, freq
        )
        schedule = Schedule(
            ids=table.ids,
            batch_shape=table.batch_shape,
            prefix_size=before,
            lengths=grid.lengths - before,
            places=grid.places,
            times=grid.times,
            calendar=grid.calendar,
            first=int(grid.places[:, before:].min(initial=len(grid.times))),
            steps_as_read=int(grid.lengths.max()) - before,
        )
        if (shortest := grid.lengths.min()) <= before:
            raise ValueError(
                f"`condition_on` is {before}, but {schedule.describe(grid.lengths.argmin())} has "
                f"only {shortest} steps, so none is left to score. Drop it, or condition on fewer."
            )
        rows_read = (slice(None), slice(grid.lengths.max()))
        inputs = None if known_covariates is None else known_covariates[rows_read]
        facts = Facts(
            schedule=schedule,
            ids=table.ids,
            batch_shape=table.batch_shape,
            seasons=() if grid.calendar is None else grid.calendar.seasons(),
            columns=None if columns is None else tuple(columns),
            covariate_names=None if names is None else tuple(names),
            coding=coding,
            is_renumbered=is_renumbered,
            has_fractions=bool((grid.values > np.floor(grid.values)).any()),
            lost_noise=lost_noise(grid.values[rows_read], inputs),
        )
        rows = grid.values if columns is not None else grid.values[..., 0]
        vars(self).update(vars(assembled(facts, schedule, rows, known_covariates)))
        if self._facts.missing_covariate is not None:
            has_value = ~np.isnan(grid.values).all(-1)
            if missing := _first_missing_covariate(facts, schedule, known_covariates, has_value):
                raise ValueError(
                    f"{missing}, where there is a value. Fill it in, or drop the value."
                )

    @property
    def covariates(self) -> Float[np.ndarray, "*batch rows C"] | None:
        if self._covariate_rows is None:
            return None
        rows = self._covariate_rows[..., : self._prefix_size + len(self), :]
        if not self._facts.is_ragged:
            return rows
        exists = np.arange(rows.shape[-2]) < self._prefix_size + self.lengths[..., None]
        numpy: Any = np if isinstance(rows, np.ndarray) else jnp
        return _read_only(numpy.where(exists[..., None], rows, np.nan))

    @property
    def time(self) -> Index:
        if self._facts.shared_time is not None:
            return self._facts.shared_time
        if self._facts.schedule is None:
            return _OnlyLength(self._facts.time_count)  # type: ignore[return-value]
        return self._schedule.timeline.time

    @property
    def seasons(self) -> tuple[int, ...]:
        return self._facts.seasons

    @property
    def ids(self) -> Index | None:
        return self._facts.ids

    @property
    def columns(self) -> list[Any] | None:
        return None if self._facts.columns is None else list(self._facts.columns)

    @property
    def covariate_names(self) -> list[Any] | None:
        return None if self._facts.covariate_names is None else list(self._facts.covariate_names)

    @property
    def shape(self) -> Shape:
        """That of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """NumPyro asks this of `obs=`."""
        return self.values.ndim

    def __len__(self) -> int:
        """The scored steps of the longest series."""
        return self.values.shape[len(self._facts.batch_shape)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        if (schedule := self._facts.schedule) is None:
            return f"TimeSeries of shape {self.shape}, without its times"
        span = f"from {show_time(self.time[0])} to {show_time(self.time[-1])}"
        steps = f"{'up to ' * self._facts.is_ragged}{schedule.steps:,} steps"
        return f"TimeSeries of {len(schedule.lengths):,} series of {steps}, {span}"

    def before(self, time: Any) -> Self:
        """The data as they stood before `time`. Covariates are known ahead, and stay.

        Every series keeps its place. One that had not begun has a length of 0.
        """
        if self._facts.is_renumbered:
            raise ValueError(
                f"The rows were sorted or filtered, so {time!r} may be a row's number or its "
                f"position. {sources.NAME_THE_INDEX} Otherwise call `reset_index(drop=True)`."
            )
        return self._before(time)

    def _before(self, time: Any) -> Self:
        counts, before = self._schedule.rows_before(time), self._prefix_size
        if not (lengths := np.maximum(counts - before, 0)).any():
            raise ValueError(
                f"No step is before {show_time(as_times('`time`', [time])[0])}: the first that is "
                f"scored is at {show_time(self.time[0])}."
            )
        # Only a prefix that is cut becomes floats, so that counts stay integers.
        rows = self._rows if counts.min() >= before else _up_to(self._rows, counts)
        return self._with_rows(replace(self._schedule, lengths=lengths), rows)

    def extended(self, horizon: int) -> Self:
        """The data with `horizon` more steps after each series' end, all of them gaps."""
        horizon = as_count("horizon", horizon, minimum=0)
        data = self
        if (known := self._future_covariates) is not None:
            facts, schedule = self._facts, self._schedule
            names = facts.names.get("covariates", ())
            data = self._with_future(future_rows(schedule, facts.coding, names, known, horizon))
        return data._with_rows(self._schedule.extended(horizon), self._rows)

    @property
    def _schedule(self) -> Schedule:
        if self._facts.schedule is None:
            raise AttributeError("This TimeSeries has no times.")
        return self._facts.schedule

    @property
    def _prefix_size(self) -> int:
        return self.prefix.shape[len(self._facts.batch_shape)]

    @property
    def _unmasked(self) -> TimeSeries:
        """The data that a distribution reads."""
        return self

    @property
    def _rows(self) -> Shaped[np.ndarray, "series rows"]:
        """Each series' prefix, and then its values."""
        return np.concatenate(list(map(self._schedule.flat, (self.prefix, self.values))), 1)

    @property
    def _future_covariates(self) -> Float[np.ndarray, "series rows C"] | None:
        """The rows after each series' end, as far as any series has one."""
        if self._covariate_rows is None:
            return None
        known = self._schedule.flat(self._covariate_rows)
        ends = np.where(np.isfinite(known).any(-1), np.arange(known.shape[1]) + 1, 0).max(1)
        rows = self._schedule.future_rows((ends - self._prefix_size - self._schedule.lengths).max())
        return np.take_along_axis(resized(known, rows.max(initial=0) + 1), rows[..., None], 1)

    def _with_future(self, covariates: Float[np.ndarray, "*batch horizon C"]) -> Self:
        schedule = self._schedule
        rows = schedule.future_rows(covariates.shape[-2])[..., None]
        known = schedule.flat(self._covariate_rows)
        known = resized(known, max(rows.max(initial=0) + 1, known.shape[1])).copy()
        np.put_along_axis(known, rows, schedule.flat(covariates), 1)
        return self._with(_covariate_rows=schedule.unfolded(known))

    def _with_rows(self, schedule: Schedule, rows: np.ndarray) -> Any:
        known = self._covariate_rows
        return assembled(
            self._facts, schedule, rows, None if known is None else schedule.flat(known)
        )

    def _with(self, **changes: Any) -> Self:
        return self._of(vars(self) | changes)

    @classmethod
    def _of(cls, by_field: dict[str, Any]) -> Self:
        data = object.__new__(cls)
        vars(data).update({name: _read_only(value) for name, value in by_field.items()})
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (dict(vars(self)),)  # A copy of an array would be writeable.

    @classmethod
    def _array_fields(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name != "_facts"]

    def tree_flatten(self) -> tuple[list[Any], Facts]:
        return [getattr(self, name) for name in self._array_fields()], self._facts

    @classmethod
    def tree_unflatten(cls, facts: Facts, arrays: list[Any]) -> Self:
        return cls._of(dict(zip(cls._array_fields(), arrays), _facts=facts))


# The other packages reach into a `TimeSeries` only through the functions below, and `derived.py`.


def facts_of(data: TimeSeries) -> Facts:
    return data._facts


def schedule_of(data: TimeSeries) -> Schedule:
    return data._schedule


def prefix_size_of(data: TimeSeries) -> int:
    return data._prefix_size


def rows_of(data: TimeSeries) -> Shaped[np.ndarray, "series rows"]:
    """Each series' prefix, and then its values."""
    return data._rows


def future_covariates_of(data: TimeSeries) -> Float[np.ndarray, "series rows C"] | None:
    return data._future_covariates


def cut_before(data: TimeSeries, time: Any) -> TimeSeries:
    """`data.before`, for one of its own times."""
    return data._before(time)


def unmasked(data: TimeSeries) -> TimeSeries:
    """The data that a distribution reads, which a refit may hide from the model's own code."""
    return data._unmasked


def assembled(
    facts: Facts,
    schedule: Schedule,
    rows: Shaped[np.ndarray, "series rows"],
    covariates: Float[np.ndarray, "series rows C"] | None,
) -> TimeSeries:
    """The series that `schedule` describes. The arrays may be too long or too short for it."""
    before, steps, lengths = schedule.prefix_size, schedule.steps, schedule.lengths
    values = _up_to(resized(rows[:, before:], steps), lengths)
    exists, missing = np.arange(before + steps) < before + lengths[:, None], None
    if covariates is not None:
        covariates = resized(covariates, max(covariates.shape[1], before + steps))
        missing = _first_missing_covariate(facts, schedule, covariates, exists)
    prefix_gaps = np.isnan(rows[:, :before]).any(tuple(range(2, rows.ndim)))
    is_gap = np.isnan(values).any(tuple(range(2, rows.ndim))) & exists[:, before:]
    facts = replace(
        facts,
        schedule=schedule,
        time_count=len(schedule.timeline.time),
        is_ragged=not exists.all(),
        has_gaps=bool(is_gap.any()),
        most_gaps=gap_bound(is_gap.sum(1).max()),
        prefix_gaps=prefix_gaps if prefix_gaps.any() else None,
        missing_covariate=missing,
    )
    arrays = {"values": values, "prefix": rows[:, :before], "lengths": lengths}
    return TimeSeries._of(
        {name: schedule.unfolded(array).copy() for name, array in arrays.items()}
        | {
            "time_index": np.broadcast_to(schedule.timeline.index, (*schedule.batch_shape, steps)),
            "_covariate_rows": None if covariates is None else schedule.unfolded(covariates),
            "_facts": facts,
        }
    )


def _first_missing_covariate(
    facts: Facts, schedule: Schedule, covariates: Any, is_needed: np.ndarray
) -> str | None:
    """In words, for an error. `is_needed` marks the rows that count."""
    covariates = resized(covariates, is_needed.shape[1])
    is_missing = ~np.isfinite(covariates) & is_needed[..., None]
    if not is_missing.any():
        return None
    series, row, column = np.argwhere(is_missing)[0].tolist()
    name = column if facts.covariate_names is None else repr(facts.covariate_names[column])
    fault = "missing" if np.isnan(covariates[series, row, column]) else "infinite"
    return f"The covariate {name} is {fault} for {schedule.describe(series, row)}"


def _up_to(rows: np.ndarray, counts: Int[np.ndarray, " series"]) -> np.ndarray:
    """With NaN after so many rows of each series. Integers stay integers if no row is cut."""
    exists = np.arange(rows.shape[1]) < counts[:, None]
    return (
        rows if exists.all() else np.where(exists[(..., *[None] * (rows.ndim - 2))], rows, np.nan)
    )


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


@dataclass(frozen=True, eq=False)
class _OnlyLength:
    """The `time` of an undated series. A model that reads more of it must get the dated one."""

    length: int

    def __len__(self) -> int:
        return self.length

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("The times of this TimeSeries have only a length.")

    __array__ = __eq__ = __ne__ = __hash__ = __str__ = _refuse
