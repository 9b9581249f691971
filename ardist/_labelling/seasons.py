"""What a model with a period needs of the data's times."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from .._data.timelines import Timeline, Uneven
from .._data.timeseries.record import TimeSeries, facts_of, rows_of
from .._util.arrays import is_concrete
from .._util.weights import hints_in


def allowed_uneven(network: Any) -> Uneven:
    """Matrices that read covariates may read the time between rows. Only a period counts days."""
    all_hints = hints_in(network)
    if any(hints.reads_elapsed_time for hints in all_hints):
        return "any"
    return "none" if any(hints.has_period for hints in all_hints) else "weekdays"


def refuse_shifted_seasons(network: Any, data: TimeSeries, fitted_to: Timeline | None) -> None:
    """The first seasons of an ETS belong to each series' first rows, whatever their dates.

    `fitted_to` holds the times that the network was given before, with a prefix as long.
    """
    if (schedule := facts_of(data).schedule) is None or schedule.calendar is None:
        return
    timeline = schedule.timeline
    starts = schedule.places[schedule.lengths > 0, schedule.prefix_size]
    for hints in hints_in(network):
        if hints.first_seasons_shape is None:
            continue
        *batch, period = hints.first_seasons_shape
        if math.prod(batch) == 1 and np.ptp(starts % period):
            raise ValueError(
                f"The series share one `season` of ETS, but start at different steps of its period "
                f"of {period}. Give each series its own, or start them a whole period apart."
            )
        if fitted_to is None or not fitted_to.is_time:
            continue
        if difference := timeline.first_difference("`data`", fitted_to):
            raise ValueError(
                f"The data put at {difference[0]} the step that the `season` of this ETS has at "
                f"{difference[1]}. Pass the series from the same start, or fit again."
            )


def refuse_unseen_season(network: Any, data: TimeSeries) -> None:
    """With a level and all its harmonics unknown, each step of a period has a value of its own."""
    if (schedule := facts_of(data).schedule) is None or not is_concrete(data):
        return
    unknown = frozenset().union(*(hints.diffuse_frequencies for hints in hints_in(network)))
    rows = rows_of(data)
    has_value = ~np.isnan(rows).reshape(*rows.shape[:2], -1).all(-1)
    for period in sorted({frequency.denominator for frequency in unknown} - {1}):
        if not all(Fraction(k, period) in unknown for k in range(period // 2 + 1)):
            continue
        is_seen = np.stack([has_value[:, step::period].any(1) for step in range(period)], 1)
        has_two_periods = schedule.prefix_size + schedule.lengths >= 2 * period
        for series, row in np.argwhere(~is_seen & has_two_periods[:, None])[:1].tolist():
            raise ValueError(
                f"There is no value of {schedule.describe(series, row)}, nor at any multiple of "
                f"{period} steps later, so no prefix can fix that season. If there never is one, "
                'as for a shop that is closed on Sundays, drop those rows, pass `freq="rows"` or '
                "a `pd.offsets.CustomBusinessDay(weekmask=...)`, and shorten the period."
            )
