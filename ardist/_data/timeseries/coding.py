"""Turns the user's covariates into columns of numbers, in the same way for the past and the future.

A column of classes becomes 0-or-1 indicators. A function of dates, called a *feature*, is evaluated
at the times of the rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from ..classes import MOST_CLASSES, Coded, read_column
from ..frames import as_pandas, is_column, is_frame, show
from ..times import show_time

if TYPE_CHECKING:
    from pandas import Index

Feature = Callable[[Any], Any]  # maps a `DatetimeIndex` to a frame or a Series
# A column is collinear if the others leave less than this share of its norm unexplained. It is
# about the spacing of float32.
_COLLINEARITY_TOLERANCE = 1e-7


class Covariate(NamedTuple):
    """One column that the user gave, or that a feature returned, before it is encoded.

    Attributes:
        name: The name of the column.
        classes: The classes that occurred in the past, or None for a column of numbers. Each class
            but the first has an indicator.
        feature: The position in `Coding.features` of the function that returned the column, or
            None if the user gave it.
    """

    name: Any
    classes: tuple[str, ...] | None = None
    feature: int | None = None

    @property
    def columns(self) -> list[Any]:
        """The names of the columns of numbers that encode this covariate."""
        if self.classes is None:
            return [self.name]
        return [f"{self.name}_{label}" for label in self.classes[1:]]

    def encode(
        self, column: Coded, describe: Callable[..., str]
    ) -> Float[np.ndarray, "... columns"]:
        """Returns the numbers or the indicators for `column`, with NaN where a cell is empty.

        `describe` takes the indices of a cell, and names its series and time for an error message.
        """
        if (self.classes is None) != (column.classes is None):
            if np.isnan(column.numbers).all():  # An empty column may have any type.
                return np.full((*column.numbers.shape, len(self.columns)), np.nan)
            past_kind = "numbers" if self.classes is None else "classes"
            new_kind = "numbers" if column.classes is None else "classes"
            raise TypeError(
                f"The covariate {self.name!r} held {past_kind}, but now holds {new_kind}. Give it "
                "the type that it had."
            )
        if self.classes is None or column.classes is None:
            return column.numbers[..., None]
        # This maps the codes of `column` to positions in `self.classes`, or to -1 for a new class.
        code_map = [
            self.classes.index(label) if label in self.classes else -1 for label in column.classes
        ]
        is_empty = np.isnan(column.numbers)
        column_codes = np.where(is_empty, len(code_map), column.numbers).astype(int)
        codes = np.array([*code_map, 0])[column_codes]  # The added entry is for empty cells.
        if (codes < 0).any():
            cell = tuple(np.argwhere(codes < 0)[0])
            label = column.classes[column_codes[cell]]
            raise self.unseen_class_error(label, f"for {describe(*cell)}")
        indicators = codes[..., None] == np.arange(1, len(self.classes))
        return np.where(is_empty[..., None], np.nan, indicators)

    def unseen_class_error(self, label: str, where: str) -> ValueError:
        return ValueError(
            f"The covariate {self.name!r} is {label!r} {where}, but the past had only "
            f"{show(self.classes, 12)}, so the effect of that class is unknown. Fit to data that "
            "have the class, or merge it with a known one. In `features.events`, all the events "
            "share one effect if `dates` is a list."
        )


@dataclass(frozen=True)
class Coding:
    """Records how the covariates of a `TimeSeries` were made, if any are classes or features."""

    covariates: tuple[Covariate, ...]
    features: tuple[Feature, ...] = ()

    @property
    def columns(self) -> list[Any]:
        """The names of all the encoded columns, in order."""
        return [name for covariate in self.covariates for name in covariate.columns]

    @property
    def user_covariates(self) -> list[Covariate]:
        """The covariates that the user gave as data, and that no feature returned."""
        return [covariate for covariate in self.covariates if covariate.feature is None]

    def with_features(
        self,
        rows: Float[np.ndarray, "series horizon C"],
        names: Sequence[str],
        times: Index,
        places: Int[np.ndarray, "series horizon"],
    ) -> Float[np.ndarray, "series horizon C"]:
        """Fills the NaN in the features' columns of `rows` with their values at `times[places]`.

        `names` are the names of the columns of `rows`. A row whose place is -1 is not filled.
        """
        rows, dates = np.array(rows, float), times.dropna()
        places = np.where(places < len(dates), places, -1)
        feature_tables = [_evaluate_feature(feature, dates) for feature in self.features]
        for covariate in self.covariates:
            if covariate.feature is None:
                continue
            columns = [list(names).index(str(name)) for name in covariate.columns]
            is_missing = np.isnan(rows[..., columns])
            places_to_fill = np.where(is_missing.any(-1), places, -1)
            values = covariate.encode(
                _take(feature_tables[covariate.feature][covariate.name], places_to_fill),
                lambda *cell, places=places_to_fill: show_time(dates[places[cell]]),
            )
            rows[..., columns] = np.where(is_missing, values, rows[..., columns])
        return rows

    def encode(
        self, user_columns: Mapping[Hashable, Coded], describe: Callable[..., str]
    ) -> dict[str, np.ndarray]:
        """Encodes new values of the user's covariates, and returns the encoded columns by name.

        The result has no entries for the columns of features.
        """
        expected_names = [covariate.name for covariate in self.user_covariates]
        if Counter(map(str, user_columns)) != Counter(map(str, expected_names)):
            raise ValueError(
                f"`covariates` has the columns {list(user_columns)}, but must have each of "
                f"{expected_names} once, in any order."
            )
        by_name = {str(name): column for name, column in user_columns.items()}
        encoded_columns: dict[str, np.ndarray] = {}
        for covariate in self.user_covariates:
            values = covariate.encode(by_name[str(covariate.name)], describe)
            encoded_columns |= dict(zip(map(str, covariate.columns), np.moveaxis(values, -1, 0)))
        return encoded_columns

    def with_classes_of(self, fitted_coding: Coding) -> Self:
        """Returns this coding with the classes that a model was fitted to.

        It is for moving the model to other data. Those may have fewer classes, but no new ones.
        """
        fitted_by_name = {str(covariate.name): covariate for covariate in fitted_coding.covariates}
        covariates = []
        for covariate in self.covariates:
            fitted_covariate = fitted_by_name.get(str(covariate.name))
            if fitted_covariate is not None and fitted_covariate.classes and covariate.classes:
                for label in covariate.classes:
                    if label not in fitted_covariate.classes:
                        raise fitted_covariate.unseen_class_error(label, "in these data")
                covariate = covariate._replace(classes=fitted_covariate.classes)
            covariates.append(covariate)
        return replace(self, covariates=tuple(covariates))

    def recoded(self, rows: Any, new_coding: Coding) -> Any:
        """Converts `rows` from this coding to `new_coding`, which `with_classes_of` returned.

        `rows` may be a NumPy or a JAX array, and the result is of the same kind.
        """
        new_columns, start = [], 0
        for covariate, new_covariate in zip(self.covariates, new_coding.covariates):
            columns = [rows[..., start + i] for i in range(len(covariate.columns))]
            start += len(columns)
            if covariate.classes is not None and new_covariate.classes is not None:
                # The first class has no column: its indicator is 1 where all the others are 0.
                indicators = dict(zip(covariate.classes, [1 - sum(columns), *columns]))
                columns = [
                    indicators.get(label, 0 * columns[0]) for label in new_covariate.classes[1:]
                ]
            new_columns += columns
        return rows.__array_namespace__().stack(new_columns, axis=-1)


def _take(column: Coded, places: Int[np.ndarray, "..."]) -> Coded:
    """Selects the cells of `column` at `places`. The place -1 gives an empty cell."""
    return column._replace(numbers=np.append(column.numbers.astype(float), np.nan)[places])


def _evaluate_feature(feature: Feature, times: Index) -> dict[Hashable, Coded]:
    """Returns the columns of `feature` at `times`. A period stands for its first moment."""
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
    output = feature(dates)
    if np.shape(output)[:1] != dates.shape or np.ndim(output) > 2:
        raise ValueError(
            f"The covariate `{name}` must give a frame or a Series with a row for each of the "
            f"{len(dates):,} dates, but gave {output!r:.60}."
        )
    if is_column(output) or np.ndim(output) == 1:
        column_name = getattr(output, "name", None)
        if column_name in (None, "", dates.name):
            column_name = name
        output = pd.Series(output).to_frame(column_name)
    frame = as_pandas(output) if is_frame(output) else pd.DataFrame(output).add_prefix(f"{name}_")
    if isinstance(frame.index, pd.DatetimeIndex) and not frame.index.equals(dates):
        raise ValueError(f"The covariate `{name}` must keep its dates, in their order.")
    return {
        column_name: read_column(f"The column {column_name!r} of `{name}`", cells)
        for column_name, cells in frame.items()
    }


def _refuse_dependence_on_other_dates(
    feature: Feature, times: Index, columns: dict[Hashable, Coded]
) -> None:
    """Raises if the value of `feature` at one date depends on the other dates that it is given.

    A forecast evaluates the feature on more dates, which must not change the past. `columns` holds
    its values at all of `times`, and they are compared with its values on the middle third alone.
    """

    def cells_of(column: Coded) -> np.ndarray:
        codes = np.nan_to_num(column.numbers, nan=-1).astype(int)
        return np.array([*column.classes, ""])[codes] if column.classes else column.numbers

    middle = slice(len(times) // 3, len(times) - len(times) // 3)
    middle_columns = _evaluate_feature(feature, times[middle])
    for name, column in columns.items():
        expected = cells_of(column)[middle]
        if name not in middle_columns:
            is_same = False
        elif column.classes or middle_columns[name].classes:
            is_same = np.array_equal(expected, cells_of(middle_columns[name]))
        else:
            actual = cells_of(middle_columns[name])
            is_same = np.allclose(expected, actual, rtol=1e-9, atol=1e-12, equal_nan=True)
        if not is_same:
            raise ValueError(
                f"The covariate {name!r} changes with the other dates that its function is given, "
                "so a forecast would not continue it. Count from a fixed date, scale by fixed "
                "numbers, and return classes in place of their indicators."
            )


def encode_covariates(
    sources: Sequence[tuple[Hashable, Coded] | Feature],
    times: Index,
    places: Int[np.ndarray, "series rows"],
    has_value: Bool[np.ndarray, "series rows"],
    describe: Callable[[int, int], str],
) -> tuple[Float[np.ndarray, "series rows C"], Coding]:
    """Encodes the covariates of a new `TimeSeries`, and returns the rows and their coding.

    Args:
        sources: The named columns and the features, in the user's order. A named column has a cell
            for each series and row. A feature is evaluated only up to each series' last value.
        times: The times of all the rows.
        places: The position in `times` of each row.
        has_value: Which rows have a value. Only those rows can show the effect of a class.
        describe: Names a series and the time of one of its rows, for an error message.
    """
    features: list[Feature] = []
    covariates, encoded_columns = [], []
    is_past = np.logical_or.accumulate(has_value[:, ::-1], 1)[:, ::-1]  # up to the last value
    for source in sources:
        if callable(source):
            past_times = times[: places[is_past].max() + 1]
            table = _evaluate_feature(source, past_times)
            _refuse_dependence_on_other_dates(source, past_times, table)
            past_places = np.where(is_past, places, -1)
            named_columns = [(name, _take(column, past_places)) for name, column in table.items()]
            feature_index = len(features)
            features.append(source)
        else:
            named_columns, feature_index = [source], None
        for name, column in named_columns:
            covariate = Covariate(name, _seen_classes(name, column, has_value), feature_index)
            covariates.append(covariate)
            # A class that occurs only at gaps, such as a holiday on which the shops are shut, has
            # no effect to estimate. It is encoded as the first class, which has no indicator.
            is_only_at_gaps = is_past & ~has_value & ~_is_known_or_empty(column, covariate.classes)
            numbers = np.where(is_only_at_gaps, _first_code(column, covariate), column.numbers)
            encoded_columns.append(covariate.encode(column._replace(numbers=numbers), describe))
    coding = Coding(tuple(covariates), tuple(features))
    rows = np.concatenate(encoded_columns, -1)
    for name, count in Counter(map(str, coding.columns)).items():
        if count > 1:
            raise ValueError(
                f"Two covariates are named {name!r}. If they hold the same values they are "
                "collinear, so drop one. Otherwise rename one."
            )
    _refuse_collinear(coding, rows[has_value])
    return rows, coding


def _is_known_or_empty(column: Coded, classes: tuple[str, ...] | None) -> Bool[np.ndarray, "..."]:
    """Marks the cells that hold one of `classes` or nothing. All numbers count as known."""
    if classes is None or column.classes is None:
        return np.ones((), bool)
    codes = [column.classes.index(label) for label in classes]
    return np.isin(column.numbers, codes) | np.isnan(column.numbers)


def _first_code(column: Coded, covariate: Covariate) -> int:
    """Returns the code that `column` uses for the first class of `covariate`."""
    return column.classes.index(covariate.classes[0]) if column.classes and covariate.classes else 0


def _seen_classes(
    name: Hashable, column: Coded, has_value: Bool[np.ndarray, "series rows"]
) -> tuple[str, ...] | None:
    """Returns the classes that occur in the rows that have a value, or None for numbers."""
    if column.classes is None:
        return None
    codes = np.unique(column.numbers[has_value & ~np.isnan(column.numbers)]).astype(int)
    classes = tuple(column.classes[code] for code in codes)
    if len(classes) == 1 and (has_value & np.isnan(column.numbers)).any():
        raise ValueError(
            f"The covariate {name!r} holds only {classes[0]!r} and empty cells. If an empty cell "
            'stands for another class, fill it in, as with `fillna("no")`.'
        )
    if len(classes) < 2:
        raise ValueError(
            f"The covariate {name!r} has only {list(classes)} wherever there is a value, so it is "
            "collinear with a constant, and the past never had another class. Drop it, or read "
            "more of the past."
        )
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"The covariate {name!r} has {len(classes):,} classes, and the limit is "
            f"{MOST_CLASSES:,}. Merge some, or index a parameter by their codes."
        )
    return classes


def _refuse_collinear(coding: Coding, rows: Float[np.ndarray, "rows C"]) -> None:
    """Raises if an indicator or a feature is collinear with a constant and the other columns.

    Collinearity among the user's numeric columns is allowed. Only the columns that ardist generated
    are blamed, since the user has not seen those.
    """
    is_generated = [
        covariate.classes is not None or covariate.feature is not None
        for covariate in coding.covariates
        for _ in covariate.columns
    ]
    order = np.argsort(is_generated, kind="stable")  # The user's numeric columns come first.
    rows = rows[np.isfinite(rows).all(1)][:, order]
    if not len(rows):
        return
    # The columns of R have the same inner products as those of the data, and R stays small.
    r_factor = np.linalg.qr(np.column_stack([np.ones(len(rows)), rows]), "r")
    names = ["a constant", *(repr(coding.columns[i]) for i in order)]
    r_factor /= np.maximum(np.linalg.norm(r_factor, axis=0), np.finfo(float).tiny)
    # This is Gram-Schmidt. Each column is projected twice, to remove rounding errors.
    basis = np.zeros((len(r_factor), 0))
    independent_columns: list[int] = []
    for i, column in enumerate(r_factor.T):
        residual = column - basis @ (basis.T @ column)
        residual -= basis @ (basis.T @ residual)
        if (residual_norm := np.linalg.norm(residual)) > _COLLINEARITY_TOLERANCE:
            basis = np.column_stack([basis, residual / residual_norm])
            independent_columns.append(i)
        elif is_generated[order[i - 1]]:  # Column 0 is the constant.
            weights = np.linalg.lstsq(r_factor[:, independent_columns], column)[0]
            partners = [
                names[j] for j, weight in zip(independent_columns, weights) if abs(weight) > 1e-4
            ]
            partner_list = ", ".join(partners[:8]) if partners else "a constant"
            if len(partners) > 8:
                partner_list += ", ..."
            raise ValueError(
                f"The covariate {names[i]} is collinear with {partner_list}, so their effects "
                "cannot be told apart. Drop one of those covariates, lower the `order` of "
                "`fourier`, or read more of the past."
            )
