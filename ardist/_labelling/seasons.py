"""Checks that the times of the data suit a model that has a seasonal period."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from .._data.timelines import Timeline, Uneven
from .._data.timeseries.record import TimeSeries, facts_of, rows_of
from .._util.arrays import is_concrete
from .._util.weights import hints_in
from ..networks._interface import Network


def allowed_uneven(network: Network) -> Uneven:
    """Returns which unevenly spaced times the network may treat as one step for each row.

    A state space whose matrices read covariates may be told the time between rows, so it allows
    any times. A network with a period counts rows to find the season, so it needs even times. Any
    other network allows weekdays with holidays left out.
    """
    all_hints = hints_in(network)
    if any(hints.reads_elapsed_time for hints in all_hints):
        return "any"
    return "none" if any(hints.has_period for hints in all_hints) else "weekdays"


def refuse_shifted_seasons(
    network: Network, data: TimeSeries, old_timeline: Timeline | None
) -> None:
    """Raises if the initial seasons of an ETS would be applied to the wrong dates.

    Those seasons belong to the first rows of each series, whatever their dates. So series that
    share them must start in the same season, and new data must start where the old data did.

    Args:
        network: Any network. Only an ETS, alone or inside another network, is checked.
        data: The new data.
        old_timeline: The times of the steps that the network was last used with, after a prefix of
            the same length, or None.
    """
    schedule = facts_of(data).schedule
    if schedule is None or schedule.calendar is None:
        return
    timeline = schedule.timeline
    first_step_places = schedule.places[schedule.lengths > 0, schedule.prefix_size]
    for hints in hints_in(network):
        if hints.first_seasons_shape is None:
            continue
        *batch_shape, period = hints.first_seasons_shape
        if math.prod(batch_shape) == 1 and np.ptp(first_step_places % period):
            raise ValueError(
                f"The series share one `season` of ETS, but start at different steps of its period "
                f"of {period}. Give each series a `season` of its own, or start them a whole "
                "number of periods apart."
            )
        if old_timeline is None or not old_timeline.is_time:
            continue
        if difference := timeline.first_difference("`data`", old_timeline):
            new_time, old_time = difference
            raise ValueError(
                f"A step of the data is at {new_time}, but the `season` of this ETS was set up for "
                f"that step to be at {old_time}. Pass the series from the same start, or fit again."
            )


def refuse_unseen_season(network: Network, data: TimeSeries) -> None:
    """Raises if a filter must learn a season for which a series never has a value.

    If the starts of the level and of all the harmonics of a period are unknown, then each step of
    the period is a separate unknown. A prefix of any length can fix it only by observing that step.
    """
    schedule = facts_of(data).schedule
    if schedule is None or not is_concrete(data):
        return
    frequencies = frozenset().union(*(hints.diffuse_frequencies for hints in hints_in(network)))
    rows = rows_of(data)
    has_value = ~np.isnan(rows).reshape(*rows.shape[:2], -1).all(-1)
    for period in sorted({frequency.denominator for frequency in frequencies} - {1}):
        if not all(Fraction(k, period) in frequencies for k in range(period // 2 + 1)):
            continue
        is_seen = np.stack([has_value[:, step::period].any(1) for step in range(period)], 1)
        has_two_periods = schedule.prefix_size + schedule.lengths >= 2 * period
        unseen_seasons = np.argwhere(~is_seen & has_two_periods[:, None])
        if len(unseen_seasons):
            series, row = unseen_seasons[0].tolist()
            raise ValueError(
                f"There is no value of {schedule.describe(series, row)}, nor at any multiple of "
                f"{period} steps later, so no prefix can fix that season. If there never is one, "
                'as for a shop that is closed on Sundays, drop those rows, pass `freq="rows"` or '
                "a `pd.offsets.CustomBusinessDay(weekmask=...)`, and shorten the period."
            )
