"""The series of a panel, as a model that is written for one series sees them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..._util.arrays import is_concrete
from .record import TimeSeries, assembled

if TYPE_CHECKING:
    from pandas import Index


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, init=False, repr=False)
class Member(TimeSeries):
    """One series of a panel, padded so that all of them share a program.

    `members` gives them stacked, with a first axis that the methods of a `TimeSeries` cannot take.
    """

    @property
    def covariates(self) -> Float[np.ndarray, "rows C"] | None:
        """The padding repeats the last row, since a model for one series does not expect NaN."""
        return self._covariate_rows


def members(panel: TimeSeries, steps: int = 0, whole: TimeSeries | None = None) -> Member:
    """The series of `panel`, stacked, and padded to at least `steps`.

    If `panel` was cut from `whole`, the cuts at all origins get the same static facts.
    """
    schedule, before, steps = panel._schedule, panel._prefix_size, max(steps, len(panel))
    own, known = panel._facts, (panel if whole is None else whole)._facts
    numpy: Any = np if is_concrete(panel) else jnp
    values, covariates = schedule.flat(panel.values), panel._covariate_rows
    if padding := steps - len(panel):
        widths = [(0, 0), (0, padding)] + [(0, 0)] * (values.ndim - 2)
        values = numpy.pad(values * 1.0, widths, constant_values=np.nan)
    if covariates is not None:
        rows = np.minimum(np.arange(before + steps), before + schedule.lengths[:, None] - 1)
        covariates = schedule.flat(covariates)[np.arange(len(rows))[:, None], rows.clip(min=0)]
    bounds = own.most_gaps, known.most_gaps
    facts = replace(
        own,
        schedule=None,
        ids=None,
        batch_shape=(),
        time_count=steps,
        shared_time=_shared_time(panel, steps, panel if whole is None else whole),
        is_ragged=own.is_ragged or padding > 0 or whole is not None,
        has_gaps=own.has_gaps or known.has_gaps,
        most_gaps=None if None in bounds else max(bounds),  # type: ignore[type-var]
        prefix_gaps=_worst_prefix(panel if whole is None else whole),
        missing_covariate=(own.missing_covariate or known.missing_covariate)
        and "A covariate is missing for a step",
    )
    return Member._of(
        {
            "values": values * 1.0 if facts.is_ragged else values,
            "prefix": schedule.flat(panel.prefix) * (1 if whole is None else 1.0),
            "lengths": schedule.lengths,
            "time_index": np.broadcast_to(np.arange(steps), (len(values), steps)),
            "_covariate_rows": covariates,
            "_facts": facts,
        }
    )


def _shared_time(panel: TimeSeries, steps: int, whole: TimeSeries) -> Index | None:
    """One program has one `time`, so there is none if the series or the windows start apart."""
    schedule = panel._schedule
    if not whole._schedule.timeline.is_shared or schedule.steps_as_read is None:
        return None
    return schedule.times_up_to(schedule.first + steps)[schedule.first : schedule.first + steps]


def _worst_prefix(panel: TimeSeries) -> np.ndarray | None:
    """The gaps of the prefix that has the most, of the series that have begun."""
    if (gaps := panel._facts.prefix_gaps) is None:
        return None
    counts = gaps.sum(1) * (panel._schedule.lengths > 0)
    return gaps[[counts.argmax()]] if counts.any() else None


def alone(panel: TimeSeries, series: int) -> TimeSeries:
    """One series, with its dates, as if it had been read by itself."""
    schedule, own = panel._schedule, slice(series, series + 1)
    covariates = panel._covariate_rows
    one = replace(
        schedule,
        ids=None,
        batch_shape=(),
        lengths=schedule.lengths[own],
        places=schedule.places[own],
        first=int(schedule.places_up_to(schedule.prefix_size + 1)[series, -1]),
    )
    facts = replace(panel._facts, ids=None, batch_shape=())
    rows = None if covariates is None else schedule.flat(covariates)[own]
    return assembled(facts, one, panel._rows[own], rows)
