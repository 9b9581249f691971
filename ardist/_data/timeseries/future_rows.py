"""The covariates of the steps after each series' end: the data's own, or a scenario's."""

from __future__ import annotations

from collections.abc import Sequence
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
    known: Float[np.ndarray, "series rows C"],
    horizon: int,
    needed: Int[np.ndarray, " series"] | None = None,
) -> Float[np.ndarray, "*batch horizon C"]:
    """`horizon` of the `known` rows, with the values of any functions. It raises if one is missing.

    If only so many are `needed` for each series, the later ones repeat the last of those.
    """
    rows, leads = resized(known, horizon), np.arange(horizon)
    is_needed = leads < (horizon if needed is None else needed[:, None])
    if coding is not None and coding.features:
        times, places = schedule.future_places(horizon)
        rows = coding.with_features(rows, names, times, np.where(is_needed, places, -1))
    if (missing := np.argwhere(~np.isfinite(rows).all(-1) & is_needed)).size:
        series, lead = missing[0].tolist()
        raise ValueError(
            f"A forecast of {horizon} steps needs covariates for "
            f"{schedule.describe(series, schedule.future_rows(horizon)[series, lead])}, but they "
            "are missing. Add rows that hold only covariates for those times, or shorten the "
            "horizon."
        )
    if needed is not None:
        rows = np.take_along_axis(rows, np.minimum(leads, needed[:, None] - 1)[..., None], 1)
        rows = np.nan_to_num(rows, nan=1.0)  # for a series that needs none; 1 has a logarithm
    return schedule.unfolded(rows)


def dated_scenario(
    schedule: Schedule, coding: Coding | None, covariates: Any, horizon: int
) -> tuple[Float[np.ndarray, "series horizon C"], tuple[str, ...]] | None:
    """The rows of a frame after each series' end, and their names. None unless it has times."""
    table = covariate_table(covariates, schedule.times.name, id_argument(schedule.ids))
    if table is None:
        return None
    rows = look_up(table, schedule.ids, *schedule.future_places(horizon))
    return _encoded(schedule, coding, rows, table.columns or [], table.classes)


def undated_scenario(
    schedule: Schedule, coding: Coding, covariates: Any, horizon: int
) -> tuple[Float[np.ndarray, "series horizon C"], tuple[str, ...]] | None:
    """The same for rows in their order. None unless they hold the covariates as given."""
    names = [own.name for own in coding.given]
    classes: Classes = {}
    if is_frame(covariates) and set(column_names(covariates)) == set(names):
        columns, classes = read_covariates(as_pandas(covariates), names)
        covariates = np.stack(columns, 1)
    elif is_frame(covariates) or any(own.classes for own in coding.given):
        return None
    shape = (*schedule.batch_shape, horizon, len(names))
    if np.shape(covariates) not in (shape, shape[-2:]):
        return None
    rows = schedule.flat(np.broadcast_to(as_numbers("`covariates`", covariates), shape))
    return _encoded(schedule, coding, rows.astype(float), names, classes)


def _encoded(
    schedule: Schedule, coding: Coding | None, rows: np.ndarray, names: list[Any], classes: Classes
) -> tuple[np.ndarray, tuple[str, ...]]:
    if coding is None and classes:
        raise TypeError(
            f"The covariate {next(iter(classes))!r} holds classes, but the past had only numbers. "
            "Turn it into numbers, or drop it."
        )
    if coding is None or (not classes and set(names) == set(coding.columns)):
        return rows, tuple(map(str, names))

    def describe(series: int, lead: int) -> str:
        return schedule.describe(series, schedule.future_rows(lead + 1)[series, lead])

    columns = coding.encode(dict(coded_columns(rows, names, classes)), describe)
    all_names, blank = tuple(map(str, coding.columns)), np.full(rows.shape[:2], np.nan)
    return np.stack([columns.get(name, blank) for name in all_names], -1), all_names
