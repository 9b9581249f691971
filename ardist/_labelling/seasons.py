"""What a model with a period needs of the data's times."""

import math
from typing import Any

import numpy as np

from .._data.timelines import Timeline, Uneven
from .._data.timeseries.record import TimeSeries, facts_of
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
