"""Continues a series' index into the future."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.containers import is_instance

if TYPE_CHECKING:
    from pandas import Index


def as_index(labels: Any) -> "Index":
    import pandas as pd

    values = labels.to_index() if is_instance(labels, "xarray", "DataArray") else labels
    # xarray would take the index's own name for that of its dim.
    index = pd.Index(values, tupleize_cols=False).to_flat_index().rename(None)
    return pd.DatetimeIndex(index) if index.inferred_type in ("date", "datetime") else index


def extended(index: "Index", horizon: int, dim: str) -> "Index":
    """`index`, and then `horizon` more labels at its own spacing."""
    import pandas as pd

    where = f"The forecast cannot continue the labels of '{dim}'"
    if index.dtype.kind not in "iufmM" and not isinstance(index, pd.PeriodIndex):
        raise TypeError(
            f"{where}: they must be dates, periods or numbers, but start with {index[0]!r}. For "
            "text, use `pd.to_datetime`."
        )
    if index.has_duplicates:
        raise ValueError(
            f"{where}: {index[index.duplicated()][0]} is repeated. Merge such rows before fitting. "
            "If clocks changed, give the times their zone, with `tz_localize`."
        )
    if not index.is_monotonic_increasing:
        order = "newest first" if index.is_monotonic_decreasing else "out of order"
        raise ValueError(
            f"{where}: they are {order}. Call `sort_index()` on the data, and fit again."
        )
    future = (
        _later_dates(index, horizon) if index.dtype.kind == "M" else _later_steps(index, horizon)
    )
    if future is None:
        raise ValueError(
            f"{where}: they are irregular, or too few to show their spacing: {index[:3].tolist()} "
            "and so on. Give the data a row for each step, with NaN where it has no value, as with "
            "`asfreq`, and fit again."
        )
    return index.append(future)


def _later_dates(index: Any, horizon: int) -> "Index | None":
    import pandas as pd

    def candidates(count: int) -> Iterator[Any]:
        first, spacings = index[0], [index.freq]
        if len(index) >= 3:
            spacings.append(pd.infer_freq(index))
        yield from (pd.date_range(first, periods=count, freq=s) for s in spacings if s is not None)
        if len(index) < 3:
            return
        # pandas infers none of these. Months count from the first date, so that a February does
        # not turn each later 30th into a 28th.
        if months := 12 * (index[1].year - first.year) + index[1].month - first.month:
            yield pd.DatetimeIndex([first + pd.DateOffset(months=months * i) for i in range(count)])
        if days := np.busday_count(first.date(), index[1].date()):
            yield from (
                pd.date_range(first, periods=count, freq=s) for s in ("SMS", "SME", f"{days}B")
            )

    for dates in candidates(len(index) + horizon):
        if (dates[: len(index)] == index).all():
            return dates[len(index) :].as_unit(index.unit)
    return None


def _later_steps(index: Any, horizon: int) -> "Index | None":
    import pandas as pd

    leads, is_period = np.arange(1, horizon + 1), isinstance(index, pd.PeriodIndex)
    if isinstance(index, pd.RangeIndex):
        return pd.Index(index[-1] + index.step * leads)
    values = index.asi8 if is_period or index.dtype.kind == "m" else index.to_numpy()
    if len(values) < 2:
        return pd.period_range(index[0], periods=horizon + 1)[1:] if is_period else None
    if values.dtype.kind == "f":
        step = (float(values[-1]) - float(values[0])) / (len(values) - 1)
        is_even = np.allclose(np.diff(values), step, rtol=0.01, atol=0)
        return pd.Index(float(values[-1]) + step * leads) if is_even else None
    if len(steps := np.unique(np.diff(values))) > 1:
        return None
    future = int(values[-1]) + int(steps[0]) * leads
    if is_period:
        return pd.PeriodIndex.from_ordinals(future, freq=index.freq)
    return pd.Index(future.astype(index.dtype) if index.dtype.kind == "m" else future)
