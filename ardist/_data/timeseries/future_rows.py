"""Finds the covariates of the steps after the end of each series.

They come either from the future rows of the data, or from a *scenario*, which is the `covariates=`
that the user passes to a forecast.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ..containers import as_numbers
from ..frames import as_pandas, column_names, is_frame
from ..ids import id_argument
from .coding import Coding
from .grids import look_up
from .long_tables import Classes, coded_columns, read_covariates
from .schedules import Schedule, resized
from .sources import covariate_table


def future_rows(
    schedule: Schedule,
    coding: Coding | None,
    names: Sequence[str],
    known_rows: Float[np.ndarray, "series rows C"],
    horizon: int,
    needed_counts: Int[np.ndarray, " series"] | None = None,
) -> Float[np.ndarray, "*batch horizon C"]:
    """Returns the covariates of the next `horizon` steps, and raises if any is missing.

    Args:
        schedule: The schedule of the data.
        coding: How the covariates were made. Its functions of dates fill their columns.
        names: The names of the columns of `known_rows`.
        known_rows: The covariates after the end of each series, with NaN where they are unknown.
        horizon: The number of rows to return.
        needed_counts: How many of the rows each series needs, if not all. The later rows repeat the
            last needed one.
    """
    rows, leads = resized(known_rows, horizon), np.arange(horizon)
    is_needed = leads < (horizon if needed_counts is None else needed_counts[:, None])
    if coding is not None and coding.features:
        times, places = schedule.future_places(horizon)
        rows = coding.with_features(rows, names, times, np.where(is_needed, places, -1))
    is_missing = ~np.isfinite(rows).all(-1) & is_needed
    if is_missing.any():
        series, lead = np.argwhere(is_missing)[0].tolist()
        raise ValueError(
            f"A forecast of {horizon} steps needs covariates for "
            f"{schedule.describe(series, schedule.future_rows(horizon)[series, lead])}, but they "
            "are missing. Add rows that hold only covariates for those times, or pass such a "
            "frame as `covariates=`, or shorten the horizon."
        )
    if needed_counts is not None:
        source_leads = np.minimum(leads, needed_counts[:, None] - 1)
        rows = np.take_along_axis(rows, source_leads[..., None], 1)
        # A series that needs no rows may have none. It gets ones, of which a model can take logs.
        rows = np.nan_to_num(rows, nan=1.0)
    return schedule.unfolded(rows)


def dated_scenario(
    schedule: Schedule, coding: Coding | None, covariates: object, horizon: int
) -> tuple[Float[np.ndarray, "series horizon C"], tuple[str, ...]] | None:
    """Looks up the next `horizon` steps of each series in a scenario that has times.

    Returns the rows and the names of their columns, or None if `covariates` has no times.
    """
    table = covariate_table(covariates, schedule.times.name, id_argument(schedule.ids))
    if table is None:
        return None
    rows = look_up(table, schedule.ids, *schedule.future_places(horizon))
    return _encode_scenario(schedule, coding, rows, table.columns or [], table.classes)


def undated_scenario(
    schedule: Schedule, coding: Coding, covariates: Any, horizon: int
) -> tuple[Float[np.ndarray, "series horizon C"], tuple[str, ...]] | None:
    """Reads a scenario without times, whose rows are the next `horizon` steps in order.

    Returns the rows and the names of their columns. Returns None unless `covariates` has the
    columns that the user gave to `TimeSeries`, before classes and functions were encoded.
    """
    names = [covariate.name for covariate in coding.user_covariates]
    classes: Classes = {}
    if is_frame(covariates) and set(column_names(covariates)) == set(names):
        columns, classes = read_covariates(as_pandas(covariates), names)
        covariates = np.stack(columns, 1)
    elif is_frame(covariates) or any(covariate.classes for covariate in coding.user_covariates):
        return None
    shape = (*schedule.batch_shape, horizon, len(names))
    if np.shape(covariates) not in (shape, shape[-2:]):
        return None
    rows = schedule.flat(np.broadcast_to(as_numbers("`covariates`", covariates), shape))
    return _encode_scenario(schedule, coding, rows.astype(float), names, classes)


def _encode_scenario(
    schedule: Schedule,
    coding: Coding | None,
    rows: Float[np.ndarray, "series horizon columns"],
    names: list[Hashable],
    classes: Classes,
) -> tuple[Float[np.ndarray, "series horizon C"], tuple[str, ...]]:
    """Encodes a scenario as the past was encoded. The columns of functions are left as NaN."""
    if coding is None and classes:
        raise TypeError(
            f"The covariate {next(iter(classes))!r} holds classes, but the past had only numbers. "
            "Turn it into numbers, or drop it."
        )
    if coding is None or (not classes and set(names) == set(coding.columns)):
        return rows, tuple(map(str, names))  # There is nothing left to encode.

    def describe(series: int, lead: int) -> str:
        return schedule.describe(series, schedule.future_rows(lead + 1)[series, lead])

    columns = coding.encode(dict(coded_columns(rows, names, classes)), describe)
    encoded_names = tuple(map(str, coding.columns))
    blank_column = np.full(rows.shape[:2], np.nan)
    return np.stack([columns.get(name, blank_column) for name in encoded_names], -1), encoded_names
