"""Ranks backtests, beside the seasonal naive forecast (Hyndman and Athanasopoulos, 2021)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import stats

from .._data.frames import as_table, is_instance
from .._util.arrays import as_count
from .results import require_origins_and_leads

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

_MASSES = 0.8, 0.95
Scores = dict[str, np.ndarray]  # each by origin and lead, and then by series and variable


def compare_backtests(results: Mapping[str, Dataset], period: int | None = None) -> DataFrame:
    """One row for each model and one for the seasonal naive forecast, with the lowest CRPS first.

    The naive forecast is normal round the value one period before, with the variance of such
    changes so far. All rows are scored on the same values.

    Args:
        results: What `backtest` returned for each model, by name, on the same origins.
        period: The steps in a season. By default it is the shortest season of the data's calendar.
            If they have none, or the first origin has not seen one, the row is called `"naive"`.

    Returns:
        The mean `crps`; `crps_diff`, from the best model, and its standard error `dse`, which
        allows for overlapping horizons; the `mase` of the median; and `coverage_80` and
        `coverage_95`, the shares of values in the central intervals.
    """
    if not (isinstance(results, Mapping) and results) or not all(
        is_instance(own, "xarray", "Dataset") and "history" in own for own in results.values()
    ):
        raise TypeError(
            f"`results` must map names to results of `backtest`, but got {results!r:.80}."
        )
    for result in results.values():
        require_origins_and_leads(result)
    (name, first), *others = results.items()
    for other, own in others:
        _require_same_origins(name, first, other, own)
    season = _own_season(first) if period is None else as_count("period", period)
    baseline = "naive" if period is None and season == 1 else "seasonal naive"
    naive, scale = _seasonal_naive(first, season)
    scores = {name: _scores(result) for name, result in results.items()} | {baseline: naive}
    counts = np.all([np.isfinite(own["crps"]) for own in scores.values()], 0)
    if not counts.any():
        raise ValueError(
            f"No origin has two values {season} steps apart before it, and one after it."
        )
    if not (is_scaled := counts & (scale > 0)).any():
        raise ValueError(f"The data repeat every {season} steps, so MASE has no scale.")
    best = min(scores.values(), key=lambda own: own["crps"][counts].mean())["crps"]
    horizon = first.attrs.get("horizon", int(first["lead"].max()))  # in steps, as the origins are
    stride = np.diff(first["origin"]).min(initial=horizon)
    rows = {
        name: {
            "crps": own["crps"][counts].mean(),
            "crps_diff": (own["crps"] - best)[counts].mean(),
            "dse": _standard_error(own["crps"] - best, counts, math.ceil(horizon / stride)),
            "mase": (own["error"] / np.where(is_scaled, scale, 1))[is_scaled].mean(),
            **{f"coverage_{100 * mass:.0f}": own[f"{mass}"][counts].mean() for mass in _MASSES},
        }
        for name, own in scores.items()
    }
    return as_table(rows).sort_values("crps", kind="stable")


def _own_season(result: Dataset) -> int:
    season = int(result.attrs.get("season", 1))
    return season if result["rows_seen"].isel(origin=0).max() > season else 1


def _require_same_origins(name: str, first: Dataset, other: str, own: Dataset) -> None:
    """Models with different prefixes count their origins differently, so times come first."""
    key = "time" if "time" in first.coords and "time" in own.coords else "origin"
    a, b = first["observed"].values, own["observed"].values
    if a.shape != b.shape or not first[key].variable.equals(own[key].variable):
        raise ValueError(
            f"'{name}' and '{other}' were backtested on different origins or series: their scores "
            f"have the shapes {a.shape} and {b.shape}, from {first[key].values.flat[0]} and from "
            f"{own[key].values.flat[0]}. Use one `start`, `horizon` and `stride` for both."
        )
    if not np.all(np.isclose(a, b, rtol=1e-6, atol=0) | np.isnan(a - b)):
        raise ValueError(
            f"'{name}' and '{other}' forecast different values. Model the same data, with "
            "`transform=` for logs."
        )


def _scores(result: Dataset) -> Scores:
    draws, observed = result["draws"].values, result["observed"].values
    found = {"crps": result["crps"].values, "error": np.abs(np.median(draws, 0) - observed)}
    for mass in _MASSES:
        low, high = np.quantile(draws, [(1 - mass) / 2, (1 + mass) / 2], axis=0)
        found[f"{mass}"] = (low <= observed) & (observed <= high)
    return found


def _seasonal_naive(result: Dataset, period: int) -> tuple[Scores, np.ndarray]:
    """Its scores, and the mean absolute error of its past, which is the scale of MASE."""
    histories, observed = result["history"], result["observed"].values
    history = histories.isel(origin=0, missing_dims="ignore")  # Totals over time have one for each.
    seen = result["rows_seen"].broadcast_like(result["observed"].isel(lead=0))
    rows = np.arange(len(history)).reshape(-1, *[1] * (history.ndim - 1))
    means, sds, scales = (np.empty(observed.shape) for _ in range(3))
    for i, end in enumerate(seen.transpose("origin", *history.dims[1:]).values):
        past = np.where(rows < end, histories.isel(origin=i, missing_dims="ignore").values, np.nan)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of empty means
            changes = past[period:] - past[:-period]
            scales[i], sd = np.nanmean(np.abs(changes), 0), np.sqrt(np.nanmean(changes**2, 0))
        for j, lead in enumerate(result["lead"].values - 1):
            is_same_season = ((end + lead - rows) % period == 0) & ~np.isnan(past)
            last = np.where(is_same_season, rows, -1).max(0)
            means[i, j] = np.where(last < 0, np.nan, np.take_along_axis(past, last[None], 0)[0])
            sds[i, j] = sd * np.sqrt((end + lead - last) / period)
    errors, normal = np.abs(observed - means), stats.norm
    z = errors / np.maximum(sds, 1e-30 * errors + 1e-300)
    crps = errors * (2 * normal.cdf(z) - 1) + sds * (2 * normal.pdf(z) - np.pi**-0.5)
    inside = {f"{mass}": z <= normal.ppf((1 + mass) / 2) for mass in _MASSES}
    return {"crps": crps, "error": errors} | inside, scales


def _standard_error(differences: np.ndarray, counts: np.ndarray, overlap: int) -> float:
    """Of their mean, when `overlap` origins in a row share values (Diebold and Mariano, 1995).

    It has the small-sample correction of Harvey, Leybourne and Newbold (1997), and is never below
    the error for independent origins. With one origin it is infinite.
    """
    centred = np.where(counts, differences - differences[counts].mean(), 0)
    by_origin = centred.reshape(len(centred), -1).sum(1) / counts.sum()
    if (n := len(by_origin)) < 2:
        return math.inf if differences[counts].any() else 0.0
    h = min(overlap, n - 1)
    variance = by_origin @ by_origin + 2 * sum(by_origin[k:] @ by_origin[:-k] for k in range(1, h))
    corrected = variance * n / (n + 1 - 2 * h + h * (h - 1) / n)
    return math.sqrt(max(corrected, by_origin @ by_origin * n / (n - 1)))
