"""What a model with a period needs of the data's times."""

import math
from typing import Any

import numpy as np

from .. import filters, networks
from .._data.timelines import Timeline, Uneven
from .._data.timeseries.record import TimeSeries, facts_of
from .._util.weights import modules_of


def _modules(network: Any, kind: Any) -> list[Any]:
    return [module for _, module in modules_of({"": network}) if isinstance(module, kind)]


def _first_seasons(network: Any) -> list[Any]:
    return [own.season for own in _modules(network, networks.ETS) if own.season is not None]


def allowed_uneven(network: Any) -> Uneven:
    """Matrices that read covariates may read the time between rows. Only a period counts days."""
    if any(own.varies for own in _modules(network, filters.StateSpace)):
        return "any"
    periods = [own.period for own in _modules(network, filters.SARIMA | filters.Seasonal)]
    return "none" if any(periods) or _first_seasons(network) else "weekdays"


def refuse_shifted_seasons(network: Any, data: TimeSeries, fitted_to: Timeline | None) -> None:
    """The first seasons of an ETS belong to each series' first rows, whatever their dates.

    `fitted_to` holds the times that the network was given before, with a prefix as long.
    """
    if (schedule := facts_of(data).schedule) is None or schedule.calendar is None:
        return
    timeline = schedule.timeline
    starts = schedule.places[schedule.lengths > 0, schedule.prefix_size]
    for season in _first_seasons(network):
        *batch, period = np.shape(season)
        if math.prod(batch) == 1 and np.ptp(starts % period):
            raise ValueError(
                f"The series share one `season` of ETS, but start at different steps of its period "
                f"of {period}. Give each series its own, or start them a whole period apart."
            )
        if fitted_to is None or not fitted_to.is_time:
            continue
        if found := timeline.first_difference("`data`", fitted_to):
            raise ValueError(
                f"The data put at {found[0]} the step that the `season` of this ETS has at "
                f"{found[1]}. Pass the series from the same start, or fit again."
            )
