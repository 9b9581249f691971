"""Defines `TimeSeries`: one series or a panel of them, with their dates, ids and covariates."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import DTypeLike

from ..._util.arrays import Shape, as_count, gap_bound
from ..._util.labelled_arrays import ComparedByValue
from ..._util.precision import LostNoise, lost_noise
from ..containers import Data
from ..labels import Names
from ..times import as_times, show_time
from . import sources
from .coding import Coding, Feature
from .future_rows import future_rows
from .schedules import Schedule, resized

if TYPE_CHECKING:
    from pandas import DateOffset, Index


@dataclass(frozen=True, eq=False, kw_only=True)
class Facts(ComparedByValue):
    """Everything that a `TimeSeries` holds apart from its arrays. It is static under `jit`.

    Attributes:
        schedule: The time of each row, or None if the times were removed so that several
            `TimeSeries` can share a compiled program.
        ids: The names of the series, or None.
        batch_shape: The shape of the axes that count series, which is `()` for one series.
        time_count: The length of `TimeSeries.time`.
        shared_time: What `TimeSeries.time` returns without a schedule. It is set only if all the
            data that share the compiled program have the same times.
        seasons: The number of steps in each cycle of the calendar.
        columns: The names of the variables of vector steps, or None.
        covariate_names: The names of the covariates, or None.
        coding: How classes and functions became covariates, or None if there are neither.
        is_ragged: Whether the series differ in length.
        has_gaps: Whether any step lacks a value.
        max_gaps: An upper bound on the number of gaps in any one series, or None if a series has
            many gaps.
        prefix_gaps: Which rows of each series' prefix lack a value, or None if no row does.
        missing_covariate: A sentence, for an error message, that names the first covariate that is
            missing at a gap. It is None if no covariate is missing.
        is_renumbered: Whether the rows came with unevenly spaced row numbers, which were replaced
            by 0, 1, 2 and so on.
        has_fractions: Whether any value was not a whole number when the data were read.
        lost_noise: The noise in the values, as they were read, that float32 cannot hold, or None.
    """

    schedule: Schedule | None
    ids: Index | None
    batch_shape: Shape
    time_count: int = 0
    shared_time: Index | None = None
    seasons: tuple[int, ...]
    columns: tuple[Hashable, ...] | None
    covariate_names: tuple[Hashable, ...] | None
    coding: Coding | None
    is_ragged: bool = False
    has_gaps: bool = False
    max_gaps: int | None = None
    prefix_gaps: Bool[np.ndarray, "series n"] | None = None
    missing_covariate: str | None = None
    is_renumbered: bool
    has_fractions: bool
    lost_noise: LostNoise | None

    @property
    def names(self) -> dict[str, Names]:
        """The names of the columns and of the covariates, in the form of `Labels.names`."""
        by_role = {"columns": self.columns, "covariates": self.covariate_names}
        return {role: tuple(map(str, names)) for role, names in by_role.items() if names}


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, init=False, repr=False)
class TimeSeries:
    """Holds one time series or a panel of them, with their dates, ids and covariates.

    It reads and checks a frame once, sorts the rows onto a calendar, and pads the series into
    arrays. Pass it as `data=` to an `AutoregressiveDistribution`, which then takes its shape,
    prefix, covariates and lengths from it. It is also accepted wherever values are, as in
    `log_prob`, `observe` and `fit`.

    - The rows may come in any order, but a series may have only one row for each time.
    - Each series starts at its first value and ends at its last. Between those, a skipped time or
      a NaN is a gap. A filter needs no covariates at a gap, but other networks do.
    - Later rows that hold only covariates are the series' future, which forecasts read.
    - The series of a panel are sorted by id. A parameter with a leading axis has one entry for each
      series, in the order of `ids`.

    A `TimeSeries` is immutable, and its arrays are read-only. To change it, change the frame and
    read that again. It is a pytree whose times and ids are static, so under `jit` new values
    compile nothing, but new times do.

    The times may be written in these ways:

    | times | how they are read |
    |-|-|
    | dates, periods, durations or numbers | As they are. Dates keep their local clock and zone. |
    | ISO text (`2024-03`, `2024-03-31`) | As dates. Convert other text with `pd.to_datetime`. |
    | text such as `2024Q1` | As quarters. |
    | integers such as 202403 or 20240331 | As months or days, unless `freq` is a number. |
    | other codes, such as 2024.03 or 240331 | The error message gives the conversion to make. |
    | an index of integers that has no name | As row numbers: the rows are taken in their order. |

    If an index of integers holds years, name it, as with `rename_axis("year")`. If the series of a
    panel are dated on different days, such as different year ends, convert the dates to periods.

    Two public methods each return another `TimeSeries`:

    - `before(time)` returns the data as they stood before `time`.
    - `extended(horizon)` returns the data with `horizon` gaps after the end of each series.

    `len(data)` is the number of scored steps of the longest series, and `np.asarray(data)` is
    `data.values`.

    Args:
        values: A long frame of pandas, polars or pyarrow, with a row for each series and time. It
            may also be a pandas Series, an xarray `DataArray`, or an array `(..., steps)`.
        time: The name of the column or dim that holds the times. By default they are the index.
            If `values` is an array, pass the times themselves.
        id: The name of the column or dim that identifies the series of a panel, or a list of such
            names. If `values` is an array, pass the ids themselves.
        value: The name of the column of values, or a list of names for vector steps. It may be
            left out if the other arguments leave only one column.
        covariates: One of the following.

            - A list of names of columns. A column of text or a categorical becomes a 0-or-1
              indicator for each class but the first, with the classes that occur where there is a
              value. A boolean becomes one column of 0 and 1.
            - A second frame, which is joined on the times and on any id columns that it has. Its
              periods may be longer than the steps, as quarters are longer than months.
            - An array `(..., rows, C)`, with a row for each row of `values`, followed by any rows
              for the future.
            - A list that also holds functions of a `DatetimeIndex`, such as those of
              `ardist.features`, beside names of columns or one frame or array. A function needs no
              future rows. It returns a Series or a frame, each row of which must depend only on
              that row's date.
        condition_on: How many of the first steps of each series become its prefix, which a model
            reads but does not score.
        freq: The spacing of the steps. By default it is the most common distance between
            consecutive times of a series. Pass it if over a third of a series' steps have no row,
            or if the dates are weekdays with some missing. It is one of the following.

            - A pandas frequency, such as `"D"`, `"MS"`, or `"B"` to make holidays gaps.
            - A number, which is the step of times that are numbers.
            - `"rows"`, which makes each row a step whatever its time, as for trading days. A
              forecast then has dates only where future rows give them.

    Attributes:
        values: The scored steps, of shape `(..., steps, *step_shape)`, with NaN at gaps and in the
            padding after a short series. For a panel, `...` is the axis of series.
        prefix: The steps before the scored ones, of shape `(..., condition_on, *step_shape)`.
        covariates: An array of shape `(..., condition_on + steps, C)`, or None.
        lengths: The number of scored steps of each series, gaps included, of shape `(...)`.
        time: A pandas index of the times of all the scored steps, in order.
        time_index: The position in `time` of each step, of shape `(..., steps)`.
        seasons: The number of steps in each cycle of the calendar, shortest first: `(12,)` for
            months, `(7,)` for days and `(24, 168)` for hours. It is empty if the times imply none.
        ids: A sorted pandas index of the names of the series, or None. If `id` is a list, it is a
            `MultiIndex`, so `ids.codes[0]` can index a parameter for each group.
        columns: The names of the variables of vector steps, or None.
        covariate_names: The names of the `C` covariates, or None.
        shape: The shape of `values`.
        ndim: The number of axes of `values`.

    Examples:
        In this panel the north has no row for February, and the south starts a month later.

        >>> frame = pd.DataFrame({
        ...     "shop": ["north", "north", "north", "south", "south"],
        ...     "month": ["2024-01", "2024-03", "2024-04", "2024-02", "2024-03"],
        ...     "sales": [1, 3, 4, 20, 30],
        ... })
        >>> data = ardist.TimeSeries(frame, time="month", id="shop", value="sales")
        >>> data
        TimeSeries of 2 series of up to 4 steps, from 2024-01-01 to 2024-04-01
        >>> data.values.tolist()
        [[1.0, nan, 3.0, 4.0], [20.0, 30.0, nan, nan]]
        >>> list(data.ids), data.lengths.tolist(), data.seasons
        (['north', 'south'], [4, 2], (12,))
    """

    values: Shaped[np.ndarray, "*batch steps"]
    prefix: Shaped[np.ndarray, "*batch n"]
    lengths: Int[np.ndarray, "*batch"]
    time_index: Int[np.ndarray, "*batch steps"]
    _covariate_rows: Float[np.ndarray, "*batch rows C"] | None  # including the future rows
    _facts: Facts

    def __init__(
        self,
        values: Data,
        *,
        time: Hashable | Data | None = None,
        id: Hashable | Data | None = None,
        value: Hashable | list[Hashable] | None = None,
        covariates: Sequence[Hashable | Feature] | Feature | Data | None = None,
        condition_on: int = 0,
        freq: str | float | DateOffset | None = None,
    ) -> None:
        prefix_size = as_count("condition_on", condition_on, minimum=0)
        source = sources.read(values, time, id, value, covariates, freq)
        table, grid = source.table, source.grid
        schedule = Schedule(
            ids=table.ids,
            batch_shape=table.batch_shape,
            prefix_size=prefix_size,
            lengths=grid.lengths - prefix_size,
            places=grid.places,
            times=grid.times,
            calendar=grid.calendar,
            first=int(grid.places[:, prefix_size:].min(initial=len(grid.times))),
            steps_as_read=int(grid.lengths.max()) - prefix_size,
        )
        if (shortest_length := grid.lengths.min()) <= prefix_size:
            raise ValueError(
                f"`condition_on` is {prefix_size}, but {schedule.describe(grid.lengths.argmin())} "
                f"has only {shortest_length} steps, so none is left to score. Drop that series, or "
                "condition on fewer steps."
            )
        past_rows = (slice(None), slice(grid.lengths.max()))
        past_covariates = None if source.covariates is None else source.covariates[past_rows]
        covariate_names = source.covariate_names
        facts = Facts(
            schedule=schedule,
            ids=table.ids,
            batch_shape=table.batch_shape,
            seasons=() if grid.calendar is None else grid.calendar.seasons(),
            columns=None if source.columns is None else tuple(source.columns),
            covariate_names=None if covariate_names is None else tuple(covariate_names),
            coding=source.coding,
            is_renumbered=source.is_renumbered,
            has_fractions=bool((grid.values > np.floor(grid.values)).any()),
            lost_noise=lost_noise(grid.values[past_rows], past_covariates),
        )
        rows = grid.values if source.columns is not None else grid.values[..., 0]
        vars(self).update(vars(assemble(facts, schedule, rows, source.covariates)))
        # A covariate may be missing at a gap, but not where there is a value.
        if self._facts.missing_covariate is not None and source.covariates is not None:
            has_value = ~np.isnan(grid.values).all(-1)
            if problem := _first_missing_covariate(facts, schedule, source.covariates, has_value):
                raise ValueError(
                    f"{problem}, where there is a value. Fill in the covariate, or drop the value."
                )

    @property
    def covariates(self) -> Float[np.ndarray, "*batch rows C"] | None:
        """The covariates of the prefix and of the steps, with NaN in the padding, or None."""
        if self._covariate_rows is None:
            return None
        rows = self._covariate_rows[..., : self._prefix_size + len(self), :]
        if not self._facts.is_ragged:
            return rows
        is_in_series = np.arange(rows.shape[-2]) < self._prefix_size + self.lengths[..., None]
        numpy: Any = np if isinstance(rows, np.ndarray) else jnp
        return _read_only(numpy.where(is_in_series[..., None], rows, np.nan))

    @property
    def time(self) -> Index:
        """The times of all the scored steps, in order."""
        if self._facts.shared_time is not None:
            return self._facts.shared_time
        if self._facts.schedule is None:
            return _TimesWithOnlyALength(self._facts.time_count)  # type: ignore[return-value]
        return self._schedule.timeline.time

    @property
    def seasons(self) -> tuple[int, ...]:
        """The number of steps in each cycle of the calendar, shortest first."""
        return self._facts.seasons

    @property
    def ids(self) -> Index | None:
        """The sorted names of the series, or None."""
        return self._facts.ids

    @property
    def columns(self) -> list[Hashable] | None:
        """The names of the variables of vector steps, or None."""
        return None if self._facts.columns is None else list(self._facts.columns)

    @property
    def covariate_names(self) -> list[Hashable] | None:
        """The name of each column of `covariates`, or None."""
        return None if self._facts.covariate_names is None else list(self._facts.covariate_names)

    @property
    def shape(self) -> Shape:
        """The shape of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """The number of axes of `values`, which NumPyro reads from `obs=`."""
        return self.values.ndim

    def __len__(self) -> int:
        """Returns the number of scored steps of the longest series."""
        return self.values.shape[len(self._facts.batch_shape)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        if (schedule := self._facts.schedule) is None:
            return f"TimeSeries of shape {self.shape}, without its times"
        span = f"from {show_time(self.time[0])} to {show_time(self.time[-1])}"
        steps = f"{schedule.steps:,} steps"
        if self._facts.is_ragged:
            steps = f"up to {steps}"
        return f"TimeSeries of {len(schedule.lengths):,} series of {steps}, {span}"

    def before(self, time: Hashable) -> Self:
        """Returns the data as they stood before a given time.

        The values at `time` and later are removed. Covariates count as known in advance, so the
        later ones stay, as future rows that a forecast can read. Every series of a panel keeps its
        position, and a series that had not begun has a length of 0.

        Args:
            time: The first time to leave out: a date, a period or a number, or text such as
                `"2024-03"`.

        Returns:
            A shorter `TimeSeries`.

        Examples:
            >>> data = ardist.TimeSeries([1, 2, 3], time=["2024-01", "2024-02", "2024-03"])
            >>> data.before("2024-03").values.tolist()
            [1, 2]
        """
        if self._facts.is_renumbered:
            raise ValueError(
                f"The rows were sorted or filtered, so {time!r} may be a row's number or its "
                f"position. {sources.NAME_THE_INDEX} Otherwise call `reset_index(drop=True)`."
            )
        return self._before(time)

    def _before(self, time: Hashable) -> Self:
        row_counts = self._schedule.rows_before(time)
        lengths = np.maximum(row_counts - self._prefix_size, 0)
        if not lengths.any():
            raise ValueError(
                f"No step is before {show_time(as_times('`time`', [time])[0])}: the first scored "
                f"step is at {show_time(self.time[0])}. Pass a later time."
            )
        # NaN is written here only if a prefix is cut, so that counts otherwise stay integers.
        cuts_a_prefix = row_counts.min() < self._prefix_size
        rows = _with_nan_after(self._rows, row_counts) if cuts_a_prefix else self._rows
        return self._with_rows(replace(self._schedule, lengths=lengths), rows)

    def extended(self, horizon: int) -> Self:
        """Returns the data with more steps after the end of each series, all of them gaps.

        The times continue on the calendar. If the data have covariates, those of the added steps
        come from the future rows, which must cover the horizon, and from any functions of dates.

        Args:
            horizon: The number of steps to add to each series.

        Returns:
            A longer `TimeSeries`, whose added values are NaN.

        Examples:
            >>> data = ardist.TimeSeries([1, 2, 3], time=["2024-01", "2024-02", "2024-03"])
            >>> data.extended(2)
            TimeSeries of 1 series of 5 steps, from 2024-01-01 to 2024-05-01
            >>> data.extended(2).values.tolist()
            [1.0, 2.0, 3.0, nan, nan]
        """
        horizon = as_count("horizon", horizon, minimum=0)
        data = self
        if (known_rows := self._future_covariates) is not None:
            names = self._facts.names.get("covariates", ())
            covariates = future_rows(self._schedule, self._facts.coding, names, known_rows, horizon)
            data = self._with_future(covariates)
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
        """The data that a distribution reads. `MaskedSeries` overrides this property."""
        return self

    @property
    def _rows(self) -> Shaped[np.ndarray, "series rows"]:
        """The prefix of each series, followed by its values."""
        schedule = self._schedule
        return np.concatenate([schedule.flat(self.prefix), schedule.flat(self.values)], 1)

    @property
    def _future_covariates(self) -> Float[np.ndarray, "series rows C"] | None:
        """The covariates after the end of each series, as far ahead as any series has them."""
        if self._covariate_rows is None:
            return None
        covariates = self._schedule.flat(self._covariate_rows)
        has_covariates = np.isfinite(covariates).any(-1)
        row_counts = np.where(has_covariates, np.arange(covariates.shape[1]) + 1, 0).max(1)
        horizon = (row_counts - self._prefix_size - self._schedule.lengths).max()
        rows = self._schedule.future_rows(horizon)
        return np.take_along_axis(resized(covariates, rows.max(initial=0) + 1), rows[..., None], 1)

    def _with_future(self, covariates: Float[np.ndarray, "*batch horizon C"]) -> Self:
        """Returns a copy that has `covariates` in the rows after the end of each series."""
        schedule = self._schedule
        rows = schedule.future_rows(covariates.shape[-2])[..., None]
        all_covariates = schedule.flat(self._covariate_rows)
        row_count = max(rows.max(initial=0) + 1, all_covariates.shape[1])
        all_covariates = resized(all_covariates, row_count).copy()
        np.put_along_axis(all_covariates, rows, schedule.flat(covariates), 1)
        return self._with(_covariate_rows=schedule.unfolded(all_covariates))

    def _with_rows(self, schedule: Schedule, rows: Shaped[np.ndarray, "series rows"]) -> Any:
        """Returns a `TimeSeries` with another schedule and other values, and these covariates."""
        covariates = None if self._covariate_rows is None else schedule.flat(self._covariate_rows)
        return assemble(self._facts, schedule, rows, covariates)

    def _with(self, **changes: object) -> Self:
        return self._of(vars(self) | changes)

    @classmethod
    def _of(cls, field_values: dict[str, Any]) -> Self:
        """Makes an instance from its fields, without reading or checking any data."""
        data = object.__new__(cls)
        vars(data).update({name: _read_only(value) for name, value in field_values.items()})
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies of the arrays would be writeable, so `_of` makes them read-only again.
        return self._of, (dict(vars(self)),)

    @classmethod
    def _array_fields(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name != "_facts"]

    def tree_flatten(self) -> tuple[list[Any], Facts]:
        return [getattr(self, name) for name in self._array_fields()], self._facts

    @classmethod
    def tree_unflatten(cls, facts: Facts, arrays: list[Any]) -> Self:
        return cls._of(dict(zip(cls._array_fields(), arrays), _facts=facts))


# Other packages reach the private members of a `TimeSeries` only through the functions below, and
# through those of `derived.py` and `members.py`.


def facts_of(data: TimeSeries) -> Facts:
    return data._facts


def schedule_of(data: TimeSeries) -> Schedule:
    return data._schedule


def prefix_size_of(data: TimeSeries) -> int:
    return data._prefix_size


def rows_of(data: TimeSeries) -> Shaped[np.ndarray, "series rows"]:
    """Returns the prefix of each series, followed by its values."""
    return data._rows


def future_covariates_of(data: TimeSeries) -> Float[np.ndarray, "series rows C"] | None:
    """Returns the covariates after the end of each series, with NaN where a series has none."""
    return data._future_covariates


def cut_before(data: TimeSeries, time: Hashable) -> TimeSeries:
    """Returns `data.before(time)` for a time from `data.time`, which is never ambiguous."""
    return data._before(time)


def unmasked(data: TimeSeries) -> TimeSeries:
    """Returns the data that a distribution reads, of which a refit may hide some from the model."""
    return data._unmasked


def assemble(
    facts: Facts,
    schedule: Schedule,
    rows: Shaped[np.ndarray, "series rows"],
    covariates: Float[np.ndarray, "series rows C"] | None,
) -> TimeSeries:
    """Builds the `TimeSeries` that `schedule` describes, and updates the facts about its gaps.

    `rows` holds the prefix and then the values of each series. It is cut or padded to fit the
    schedule. `covariates` is padded if it is too short, and keeps any further rows as the future.
    """
    prefix_size, steps, lengths = schedule.prefix_size, schedule.steps, schedule.lengths
    prefix = rows[:, :prefix_size]
    values = _with_nan_after(resized(rows[:, prefix_size:], steps), lengths)
    is_in_series = np.arange(prefix_size + steps) < prefix_size + lengths[:, None]
    missing_covariate = None
    if covariates is not None:
        covariates = resized(covariates, max(covariates.shape[1], prefix_size + steps))
        missing_covariate = _first_missing_covariate(facts, schedule, covariates, is_in_series)
    step_axes = tuple(range(2, rows.ndim))
    is_prefix_gap = np.isnan(prefix).any(step_axes)
    is_gap = np.isnan(values).any(step_axes) & is_in_series[:, prefix_size:]
    facts = replace(
        facts,
        schedule=schedule,
        time_count=len(schedule.timeline.time),
        is_ragged=not is_in_series.all(),
        has_gaps=bool(is_gap.any()),
        max_gaps=gap_bound(is_gap.sum(1).max()),
        prefix_gaps=is_prefix_gap if is_prefix_gap.any() else None,
        missing_covariate=missing_covariate,
    )
    return TimeSeries._of(
        {
            "values": schedule.unfolded(values).copy(),
            "prefix": schedule.unfolded(prefix).copy(),
            "lengths": schedule.unfolded(lengths).copy(),
            "time_index": np.broadcast_to(schedule.timeline.index, (*schedule.batch_shape, steps)),
            "_covariate_rows": None if covariates is None else schedule.unfolded(covariates),
            "_facts": facts,
        }
    )


def _first_missing_covariate(
    facts: Facts,
    schedule: Schedule,
    covariates: Float[np.ndarray, "series _ C"],
    is_needed: Bool[np.ndarray, "series rows"],
) -> str | None:
    """Describes the first covariate that is not finite in a needed row, or returns None."""
    covariates = resized(covariates, is_needed.shape[1])
    is_missing = ~np.isfinite(covariates) & is_needed[..., None]
    if not is_missing.any():
        return None
    series, row, column = np.argwhere(is_missing)[0].tolist()
    name = column if facts.covariate_names is None else repr(facts.covariate_names[column])
    fault = "missing" if np.isnan(covariates[series, row, column]) else "infinite"
    return f"The covariate {name} is {fault} for {schedule.describe(series, row)}"


def _with_nan_after(rows: np.ndarray, counts: Int[np.ndarray, " series"]) -> np.ndarray:
    """Keeps the first `counts[i]` rows of series `i`, and sets the others to NaN.

    Integers stay integers if every row is kept.
    """
    is_kept = np.arange(rows.shape[1]) < counts[:, None]
    if is_kept.all():
        return rows
    return np.where(np.expand_dims(is_kept, tuple(range(2, rows.ndim))), rows, np.nan)


def _read_only(value: Any) -> Any:
    """Returns a read-only view of a NumPy array, and any other value unchanged."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


@dataclass(frozen=True, eq=False)
class _TimesWithOnlyALength:
    """Stands for the `time` of a `TimeSeries` whose times were removed.

    A model may take its length. Any other use raises, and such a model must be given the times.
    """

    length: int

    def __len__(self) -> int:
        return self.length

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("The times of this TimeSeries have only a length.")

    __array__ = __eq__ = __ne__ = __hash__ = __str__ = _refuse
