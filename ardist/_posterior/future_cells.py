"""Finds the sites that read cells of a `TimeSeries` which have no value yet.

It runs the model with other values in those cells. A summary such as `nanstd` changes with them
too, and is harmless while they are NaN. Unlike a lag, a summary changes the past's density as well,
and it stays the same if the same values come at other steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._data.timeseries.derived import showing
from .._data.timeseries.record import TimeSeries, unmasked
from .._numpyro.continuation import replayed
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import Ends
from .._numpyro.sites import Model, Trace
from .._util.compat import depends_on
from .laws import Law, Span, differ, laws
from .replay import log_densities

# In nats. Summing the same values in another order changes a scale's last digits.
_SAME_RUN, _REORDERED_RUN = 1e-5, 1e-2


class Cells:
    """The values of a `TimeSeries` as `(series, steps, entries)`, and other forms of them."""

    def __init__(self, data: TimeSeries, visible: Ends) -> None:
        self.data, self.steps = data, np.arange(len(data))[:, None]
        self.lengths = np.reshape(unmasked(data).lengths, (-1, 1, 1))
        self.values = np.asarray(data.values, float).reshape(len(self.lengths), len(data), -1)
        self.visible = np.minimum(np.reshape(visible, (-1, 1, 1)), self.lengths)
        self.known = np.where(self.steps < self.visible, self.values, np.nan)
        self.is_later = (self.steps >= self.visible) & (self.steps < self.lengths)

    def _shown(self, values: Float[np.ndarray, "series steps entries"]) -> TimeSeries:
        return showing(self.data, values.reshape(self.data.shape))

    def _known_at(self, steps: Int[np.ndarray, "series steps entries"]) -> np.ndarray:
        return np.take_along_axis(self.known, steps.clip(0, len(self.data) - 1), 1)

    def _extreme(self, extreme: np.ufunc) -> np.ndarray:
        least, value = (
            np.nan_to_num(f.reduce(self.known, 1, keepdims=True)) for f in (np.fmin, extreme)
        )
        return value + (extreme is np.fmax) * (value == least)  # A constant has no other value.

    def filled(self, extreme: np.ufunc) -> TimeSeries:
        """With each series' greatest or least visible value in its later cells."""
        return self._shown(np.where(self.is_later, self._extreme(extreme), self.values))

    def swapped(self) -> TimeSeries | None:
        """`filled` with the greatest values, which then trade places with the least early ones.

        The latest values stay where they are, for lags that do exist. None if nothing would change.
        """
        greatest = self._extreme(np.fmax)
        early = np.where(self.steps < (self.visible + 1) // 2, self.known, np.nan)
        order, leads = early.argsort(1), np.broadcast_to(self.steps - self.visible, early.shape)
        least = np.take_along_axis(early, np.take_along_axis(order, leads.clip(0), 1), 1)
        takes = self.is_later & np.isfinite(least)
        gives = order.argsort(1) < takes.sum(1, keepdims=True)
        if not (takes & (least != greatest)).any() and self.is_later.any():
            return None
        values = np.where(self.is_later | gives, greatest, self.values)
        return self._shown(np.where(takes, least, values))

    def delayed(self) -> TimeSeries | None:
        """With the visible values at the last steps. None if a lag would not notice that."""
        delay = self.lengths - self.visible
        latest = np.where(self.steps >= self.visible - delay - 1, self.known, np.nan)
        if not (np.fmax.reduce(latest, 1) > np.fmin.reduce(latest, 1)).any() and delay.any():
            return None
        is_kept = (self.steps >= delay) & (self.steps < self.lengths)
        return self._shown(np.where(is_kept, self._known_at(self.steps - delay), np.nan))


def readers_of_the_future(
    model: Model,
    longer: Arguments,
    visible: Sequence[Ends],
    baseline: Trace,
    past: Trace,
    spans: Mapping[str, Span],
) -> list[str]:
    """The sites whose next steps change with the cells after the `visible` ones.

    Args:
        model: A NumPyro model.
        longer: Its arguments, in which each `TimeSeries` reaches over the forecast.
        visible: For each `TimeSeries`, the steps whose values exist.
        baseline: The model's trace on those arguments.
        past: Its trace on the data that were fitted.
        spans: The steps of the observed series whose law must be right.
    """
    cells = list(map(Cells, longer.series, visible))

    def laws_on(series: Iterable[TimeSeries | None]) -> dict[str, Law]:
        """Empty if the model does not take these values."""
        series = list(series)
        if any(data is None for data in series):
            return {}
        try:
            with np.errstate(all="ignore"):
                trace = replayed(model, longer.with_series(series), baseline)
                return laws(trace, baseline, past, spans)
        except ValueError:
            return {}

    def changed(part: Callable, before: dict, after: dict, tolerance: float) -> set[str]:
        names = before.keys() & after.keys()
        return {
            k for k in names if differ(part(before[k]), part(after[k]), tolerance, before[k].unit)
        }

    expected, lags, summaries = laws_on(longer.series), set[str](), set[str]()
    greatest, least = (laws_on(x.filled(extreme) for x in cells) for extreme in (np.fmax, np.fmin))
    for filled in (greatest, least):
        readers = changed(_future, expected, filled, _SAME_RUN)
        with_another_past = changed(_past, expected, filled, _SAME_RUN)
        summaries |= readers & with_another_past
        lags |= readers - with_another_past
    # A summary of the changes needs the delay, and one beside lags that do exist needs the swap.
    for before, reordered in ((expected, Cells.delayed), (greatest, Cells.swapped)):
        if summaries and (after := laws_on(map(reordered, cells))):
            summaries -= before.keys() - changed(_future, before, after, _REORDERED_RUN)
    return [name for name in expected if name in lags | summaries]


def _past(law: Law) -> np.ndarray:
    return law.past


def _future(law: Law) -> np.ndarray:
    return law.future


def reads_values(model: Model, arguments: Arguments, trace: Trace) -> bool:
    """Whether any density depends on what the model's own code reads of a `TimeSeries`' values."""

    def densities(values: list[Array]) -> list[Array]:
        shown = arguments.with_series(map(showing, arguments.series, values))
        return log_densities(replayed(model, shown, trace))

    try:
        values = [jnp.asarray(data.values) for data in arguments.series]
        return depends_on(densities, values)
    except ValueError:  # It needs them in NumPy.
        return True
