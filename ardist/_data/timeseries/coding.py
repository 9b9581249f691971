"""How the covariates that a user gave become columns of numbers, in the past and in the future."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from ..classes import MOST_CLASSES, Coded, read_column
from ..frames import as_pandas, is_column, is_frame, show
from ..times import show_time

if TYPE_CHECKING:
    from pandas import Index

Feature = Callable[[Any], Any]  # from a `DatetimeIndex` to a frame or a Series
_COLLINEAR = 1e-7  # the share of a column that the others leave unexplained: float32's spacing


class Covariate(NamedTuple):
    """A column that the user gave, or that a function did.

    Attributes:
        name: That of the column.
        classes: Those that the past had, or None for numbers. All but the first have an indicator.
        feature: The place of its function among `Coding.features`, or None.
    """

    name: Any
    classes: tuple[str, ...] | None = None
    feature: int | None = None

    @property
    def columns(self) -> list[Any]:
        if self.classes is None:
            return [self.name]
        return [f"{self.name}_{label}" for label in self.classes[1:]]

    def encode(
        self, column: Coded, describe: Callable[..., str]
    ) -> Float[np.ndarray, "... columns"]:
        """`describe` takes the index of a cell, and says where it is."""
        if (self.classes is None) != (column.classes is None):
            if np.isnan(column.numbers).all():
                return np.full((*column.numbers.shape, len(self.columns)), np.nan)
            kinds = ("numbers", "classes")[:: 1 if self.classes is None else -1]
            raise TypeError(
                f"The covariate {self.name!r} held {kinds[0]}, but now holds {kinds[1]}. Give it "
                "the type that it had."
            )
        if self.classes is None or column.classes is None:
            return column.numbers[..., None]
        known = [self.classes.index(k) if k in self.classes else -1 for k in column.classes]
        is_empty = np.isnan(column.numbers)
        codes = np.where(is_empty, len(known), column.numbers).astype(int)
        if ((places := np.array([*known, 0])[codes]) < 0).any():
            cell = tuple(np.argwhere(places < 0)[0])
            raise self.unseen(column.classes[codes[cell]], f"for {describe(*cell)}")
        indicators = places[..., None] == np.arange(1, len(self.classes))
        return np.where(is_empty[..., None], np.nan, indicators)

    def unseen(self, label: str, where: str) -> ValueError:
        return ValueError(
            f"The covariate {self.name!r} is {label!r} {where}, but the past had only "
            f"{show(self.classes, 12)}, so its effect is unknown. Fit to data that have it, or "
            "merge it with one of those. Events share one effect if their `dates` are a list."
        )


@dataclass(frozen=True)
class Coding:
    """The covariates of a `TimeSeries` that has classes or functions among them."""

    covariates: tuple[Covariate, ...]
    features: tuple[Feature, ...] = ()

    @property
    def columns(self) -> list[Any]:
        return [name for covariate in self.covariates for name in covariate.columns]

    @property
    def given(self) -> list[Covariate]:
        """Those that come from no function."""
        return [covariate for covariate in self.covariates if covariate.feature is None]

    def with_features(
        self,
        rows: Float[np.ndarray, "series horizon C"],
        names: Sequence[str],
        times: Index,
        places: Int[np.ndarray, "series horizon"],
    ) -> Float[np.ndarray, "series horizon C"]:
        """`rows`, with the functions' values at `times[places]` wherever those are missing.

        `names` are those of its columns. A row whose place is -1 stays as it is.
        """
        rows, dates = np.array(rows, float), times.dropna()
        places = np.where(places < len(dates), places, -1)
        tables = [evaluated(feature, dates) for feature in self.features]
        for covariate in self.covariates:
            if covariate.feature is None:
                continue
            columns = [list(names).index(str(name)) for name in covariate.columns]
            is_due = np.isnan(rows[..., columns])
            wanted = np.where(is_due.any(-1), places, -1)
            values = covariate.encode(
                _at(tables[covariate.feature][covariate.name], wanted),
                lambda *cell, wanted=wanted: show_time(dates[wanted[cell]]),
            )
            rows[..., columns] = np.where(is_due, values, rows[..., columns])
        return rows

    def encode(
        self, given: Mapping[Any, Coded], describe: Callable[..., str]
    ) -> dict[str, np.ndarray]:
        """The columns for other values of the `given` covariates, with NaN for the functions'."""
        if Counter(map(str, given)) != Counter(str(own.name) for own in self.given):
            raise ValueError(
                f"`covariates` has the columns {list(given)}, but must have each of "
                f"{[own.name for own in self.given]} once, in any order."
            )
        by_name = {str(name): column for name, column in given.items()}
        columns: dict[str, np.ndarray] = {}
        for own in self.given:
            values = own.encode(by_name[str(own.name)], describe)
            columns |= dict(zip(map(str, own.columns), np.moveaxis(values, -1, 0)))
        return columns

    def with_classes_of(self, fitted: Coding) -> Self:
        """For data that a fitted model is moved to, which may have seen fewer of the classes."""
        known, covariates = {str(own.name): own for own in fitted.covariates}, []
        for own in self.covariates:
            other = known.get(str(own.name))
            if other is not None and other.classes and own.classes:
                if new := [label for label in own.classes if label not in other.classes]:
                    raise other.unseen(new[0], "in these data")
                own = own._replace(classes=other.classes)
            covariates.append(own)
        return replace(self, covariates=tuple(covariates))

    def recoded(self, rows: Any, other: Coding) -> Any:
        """Rows of these columns as rows of those of `other`, which `with_classes_of` gave."""
        columns, start = [], 0
        for own, wanted in zip(self.covariates, other.covariates):
            values = [rows[..., start + i] for i in range(len(own.columns))]
            start += len(values)
            if own.classes is not None and wanted.classes is not None:
                by_class = dict(zip(own.classes, [1 - sum(values), *values]))
                values = [by_class.get(label, 0 * values[0]) for label in wanted.classes[1:]]
            columns += values
        return rows.__array_namespace__().stack(columns, axis=-1)


def _at(column: Coded, places: np.ndarray) -> Coded:
    return column._replace(numbers=np.append(column.numbers.astype(float), np.nan)[places])


def evaluated(feature: Feature, times: Index) -> dict[Any, Coded]:
    """The columns that a function gives at these times. A period stands for its first moment."""
    import pandas as pd

    name = getattr(feature, "__name__", type(feature).__name__)
    if isinstance(feature, type):
        raise TypeError(f"The covariate `{name}` is a class. Call it, as in `features.weekday()`.")
    dates = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    if not isinstance(dates, pd.DatetimeIndex):
        raise TypeError(
            f"The covariate `{name}` is a function of dates, but the times are {show(times, 3)}. "
            "Give `TimeSeries` dates as `time=`."
        )
    found = feature(dates)
    if np.shape(found)[:1] != dates.shape or np.ndim(found) > 2:
        raise ValueError(
            f"The covariate `{name}` must give a frame or a Series with a row for each of the "
            f"{len(dates):,} dates, but gave {found!r:.60}."
        )
    if is_column(found) or np.ndim(found) == 1:
        own = getattr(found, "name", None)
        found = pd.Series(found).to_frame(name if own in (None, "", dates.name) else own)
    frame = as_pandas(found) if is_frame(found) else pd.DataFrame(found).add_prefix(f"{name}_")
    if isinstance(frame.index, pd.DatetimeIndex) and not frame.index.equals(dates):
        raise ValueError(f"The covariate `{name}` must keep its dates, in their order.")
    return {k: read_column(f"The column {k!r} of `{name}`", x) for k, x in frame.items()}


def _refuse_dependence_on_other_dates(
    feature: Feature, times: Index, whole: dict[Any, Coded]
) -> None:
    """A forecast evaluates it on more dates, which must not change what it says of each."""

    def cells(column: Coded) -> np.ndarray:
        codes = np.nan_to_num(column.numbers, nan=-1).astype(int)
        return np.array([*column.classes, ""])[codes] if column.classes else column.numbers

    middle = slice(len(times) // 3, len(times) - len(times) // 3)
    part = evaluated(feature, times[middle])
    for name, column in whole.items():
        own, other = cells(column)[middle], cells(part[name]) if name in part else None
        is_same = other is not None and (
            np.array_equal(own, other)
            if column.classes or part[name].classes
            else np.allclose(own, other, 1e-9, 1e-12, equal_nan=True)
        )
        if not is_same:
            raise ValueError(
                f"The covariate {name!r} changes with the other dates that its function is given, "
                "so a forecast would not continue it. Count from a fixed date, scale by fixed "
                "numbers, and return classes in place of their indicators."
            )


def coded(
    sources: Sequence[tuple[Any, Coded] | Feature],
    times: Index,
    places: Int[np.ndarray, "series rows"],
    has_value: Bool[np.ndarray, "series rows"],
    describe: Callable[[int, int], str],
) -> tuple[Float[np.ndarray, "series rows C"], Coding]:
    """The columns of named covariates and of functions, and how they were made.

    Args:
        sources: In the user's order. A named covariate has a number for each series and row.
        times: Those of all the rows.
        places: Each row's place in `times`.
        has_value: Which rows have a value. Only they show the effect of a class.
        describe: A series and one of its rows, in words.
    """
    features, covariates, columns = list[Feature](), [], []
    is_past = np.logical_or.accumulate(has_value[:, ::-1], 1)[:, ::-1]
    for source in sources:
        if callable(source):
            past = times[: places[is_past].max() + 1]
            _refuse_dependence_on_other_dates(source, past, table := evaluated(source, past))
            own = [(k, _at(x, np.where(is_past, places, -1))) for k, x in table.items()]
            features.append(source)
        else:
            own = [source]
        for name, column in own:
            place = len(features) - 1 if callable(source) else None
            covariates.append(Covariate(name, _seen_classes(name, column, has_value), place))
            is_lone = is_past & ~has_value & ~_is_among(column, covariates[-1].classes)
            # A class that only gaps have, as a holiday on which shops are shut, has no effect.
            numbers = np.where(is_lone, _first_code(column, covariates[-1]), column.numbers)
            columns.append(covariates[-1].encode(column._replace(numbers=numbers), describe))
    coding, rows = Coding(tuple(covariates), tuple(features)), np.concatenate(columns, -1)
    if repeated := [k for k, count in Counter(map(str, coding.columns)).items() if count > 1]:
        raise ValueError(
            f"Two covariates are named {repeated[0]!r}, and if they are the same, they are "
            "collinear. Drop or rename one."
        )
    _refuse_collinear(coding, rows[has_value])
    return rows, coding


def _is_among(column: Coded, classes: tuple[str, ...] | None) -> np.ndarray:
    if classes is None or column.classes is None:
        return np.ones((), bool)
    codes = [column.classes.index(label) for label in classes]
    return np.isin(column.numbers, codes) | np.isnan(column.numbers)


def _first_code(column: Coded, covariate: Covariate) -> int:
    return column.classes.index(covariate.classes[0]) if column.classes and covariate.classes else 0


def _seen_classes(name: Any, column: Coded, has_value: np.ndarray) -> tuple[str, ...] | None:
    if column.classes is None:
        return None
    codes = np.unique(column.numbers[has_value & ~np.isnan(column.numbers)]).astype(int)
    seen = tuple(column.classes[code] for code in codes)
    if len(seen) < 2:
        raise ValueError(
            f"The covariate {name!r} has only {list(seen)} wherever there is a value, so it is "
            "collinear with a constant, and the past never had another class. Drop it, or read "
            "more of the past."
        )
    if len(seen) > MOST_CLASSES:
        raise ValueError(
            f"The covariate {name!r} has {len(seen):,} classes, and the limit is "
            f"{MOST_CLASSES:,}. Merge some, or index a parameter by their codes."
        )
    return seen


def _refuse_collinear(coding: Coding, rows: Float[np.ndarray, "rows C"]) -> None:
    """Only the columns that ardist made are blamed, since the user has not seen those."""
    is_made = [
        own.classes is not None or own.feature is not None
        for own in coding.covariates
        for _ in own.columns
    ]
    order = np.argsort(is_made, kind="stable")
    rows = rows[np.isfinite(rows).all(1)][:, order]
    if not len(rows):
        return
    # The triangle has the rows' inner products, at a size that does not grow with the data.
    triangle = np.linalg.qr(np.column_stack([np.ones(len(rows)), rows]), "r")
    names = ["a constant", *(repr(coding.columns[i]) for i in order)]
    triangle /= np.maximum(np.linalg.norm(triangle, axis=0), np.finfo(float).tiny)
    basis, kept = np.zeros((len(triangle), 0)), list[int]()
    for i, column in enumerate(triangle.T):
        residual = column - basis @ (basis.T @ column)
        residual -= basis @ (basis.T @ residual)
        if (size := np.linalg.norm(residual)) > _COLLINEAR:
            basis, kept = np.column_stack([basis, residual / size]), [*kept, i]
        elif is_made[order[i - 1]]:
            weights = np.linalg.lstsq(triangle[:, kept], column)[0]
            others = [names[k] for k, weight in zip(kept, weights) if abs(weight) > 1e-4]
            raise ValueError(
                f"The covariate {names[i]} is collinear with {', '.join(others[:8] or names[:1])}"
                f"{', ...' * (len(others) > 8)}, so their effects cannot be told apart. Drop one "
                "of those covariates, lower the `order` of `fourier`, or read more of the past."
            )
