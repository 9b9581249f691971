"""Ranks backtests, beside the seasonal naive forecast (Hyndman and Athanasopoulos, 2021)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import stats

from .._data.frames import as_table
from .._util.arrays import as_count
from .results import is_backtest, require_origins_and_leads

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

_INTERVAL_MASSES = 0.8, 0.95


class _Scores(NamedTuple):
    """The scores of one model. Each array is by origin and lead, and then by series and variable.

    Attributes:
        crps: The continuous ranked probability score.
        absolute_error: The absolute error of the median.
        is_covered: For each of `_INTERVAL_MASSES`, whether the central interval holds the value.
    """

    crps: np.ndarray
    absolute_error: np.ndarray
    is_covered: dict[float, np.ndarray]


def compare_backtests(results: Mapping[str, Dataset], period: int | None = None) -> DataFrame:
    """Ranks the backtests of several models, beside the seasonal naive forecast.

    The seasonal naive forecast is a normal distribution centred on the value one period earlier.
    Its variance is the mean square of the changes over one period that the origin has seen, times
    the number of periods ahead. All the rows are scored on the same values.

    Args:
        results: What `backtest` returned for each model, by name, or `totals` of that. All must
            have the same data, origins and horizon.
        period: The number of steps in a season. By default it is the shortest season of the data's
            calendar. If the data have no season, or the first origin has not seen a whole one, the
            default is 1, and the baseline's row is called `"naive"`.

    Returns:
        A pandas frame with a row for each model and one for the baseline, the lowest CRPS first:

        | column | holds |
        |-|-|
        | `crps` | The mean continuous ranked probability score, in the data's units. |
        | `crps_diff` | The difference from the best row's `crps`. |
        | `dse` | The standard error of `crps_diff`, which allows for overlapping horizons. |
        | `mase` | The mean absolute error of the median, scaled by the baseline's past error. |
        | `coverage_80`, `coverage_95` | The share of values inside each central interval. |

    Examples:
        Sales rise by 10 each month. A random walk with a drift learns that, while the naive
        forecast is always 10 too low:

        >>> from numpyro.infer import MCMC, NUTS
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(data):
        ...     walk = networks.AR([1.0], numpyro.sample("drift", dist.Normal(0, 20)))
        ...     d = AutoregressiveDistribution(walk, heads.Gaussian(0.1), data=data)
        ...     ardist.observe("sales", d, data)
        >>> months = pd.date_range("2024-01", periods=8, freq="MS")
        >>> sales = ardist.TimeSeries(pd.Series(10.0 * np.arange(8), months), condition_on=1)
        >>> mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=50, progress_bar=False)
        >>> key = jax.random.key(0)
        >>> mcmc.run(key, sales)
        >>> result = ardist.backtest(key, mcmc, start="2024-06-01", progress=False)
        >>> ardist.compare_backtests({"drift": result})[["crps", "mase"]].round(1)
               crps  mase
        drift   0.0   0.0
        naive   6.0   1.0
    """
    if not (isinstance(results, Mapping) and results and all(map(is_backtest, results.values()))):
        raise TypeError(
            f"`results` must map names to results of `backtest`, but got {results!r:.80}."
        )
    for result in results.values():
        require_origins_and_leads(result)
    (first_name, first_result), *other_results = results.items()
    for name, result in other_results:
        _require_same_origins(first_name, first_result, name, result)

    season = _default_season(first_result) if period is None else as_count("period", period)
    baseline_name = "naive" if period is None and season == 1 else "seasonal naive"
    baseline_scores, mase_scale = _seasonal_naive(first_result, season)
    scores_by_name = {name: _scores_of(result) for name, result in results.items()}
    scores_by_name[baseline_name] = baseline_scores
    is_scored = np.all([np.isfinite(scores.crps) for scores in scores_by_name.values()], 0)
    if not is_scored.any():
        raise ValueError(
            f"No origin has two values {season} steps apart before it, and one after it, which the "
            "naive forecast needs. Start the backtest later, or pass a shorter `period`."
        )
    has_scale = is_scored & (mase_scale > 0)
    if not has_scale.any():
        raise ValueError(f"The data repeat every {season} steps, so MASE has no scale.")

    best_crps = min(scores_by_name.values(), key=lambda scores: scores.crps[is_scored].mean()).crps
    # The leads of totals over time count blocks, so an attribute has their horizon in steps.
    horizon = first_result.attrs.get("horizon", int(first_result["lead"].max()))
    stride = np.diff(first_result["origin"]).min(initial=horizon)
    overlap = math.ceil(horizon / stride)
    rows = {}
    for name, scores in scores_by_name.items():
        crps_differences = scores.crps - best_crps
        scaled_errors = scores.absolute_error / np.where(has_scale, mase_scale, 1)
        rows[name] = {
            "crps": scores.crps[is_scored].mean(),
            "crps_diff": crps_differences[is_scored].mean(),
            "dse": _standard_error(crps_differences, is_scored, overlap),
            "mase": scaled_errors[has_scale].mean(),
        }
        for mass, is_covered in scores.is_covered.items():
            rows[name][f"coverage_{100 * mass:.0f}"] = is_covered[is_scored].mean()
    return as_table(rows).sort_values("crps", kind="stable")


def _default_season(result: Dataset) -> int:
    """Returns the calendar's shortest season, or 1 if the first origin has not seen more steps."""
    season = int(result.attrs.get("season", 1))
    return season if result["rows_seen"].isel(origin=0).max() > season else 1


def _require_same_origins(name: str, result: Dataset, other_name: str, other: Dataset) -> None:
    """Raises unless two backtests forecast the same values from the same origins."""
    # Models with different prefixes count their origins differently, so times are preferred.
    coord = "time" if "time" in result.coords and "time" in other.coords else "origin"
    observed, other_observed = result["observed"].values, other["observed"].values
    has_same_origins = result[coord].variable.equals(other[coord].variable)
    if observed.shape != other_observed.shape or not has_same_origins:
        raise ValueError(
            f"'{name}' and '{other_name}' were backtested on different origins or series: their "
            f"scores have the shapes {observed.shape} and {other_observed.shape}, from "
            f"{result[coord].values.flat[0]} and from {other[coord].values.flat[0]}. Use one "
            "`start`, `horizon` and `stride` for both."
        )
    is_close = np.isclose(observed, other_observed, rtol=1e-6, atol=0)
    if not np.all(is_close | np.isnan(observed - other_observed)):
        raise ValueError(
            f"'{name}' and '{other_name}' forecast different values. Model the same data, with "
            "`transform=` for logs."
        )


def _scores_of(result: Dataset) -> _Scores:
    draws, observed = result["draws"].values, result["observed"].values
    is_covered = {}
    for mass in _INTERVAL_MASSES:
        low, high = np.quantile(draws, [(1 - mass) / 2, (1 + mass) / 2], axis=0)
        is_covered[mass] = (low <= observed) & (observed <= high)
    return _Scores(result["crps"].values, np.abs(np.median(draws, 0) - observed), is_covered)


def _seasonal_naive(result: Dataset, period: int) -> tuple[_Scores, np.ndarray]:
    """Scores the seasonal naive forecast at the origins of `result`.

    Returns:
        The scores, and the scale of MASE: the forecast's mean absolute error before each origin.
    """
    observed = result["observed"].values
    histories = result["history"]  # Totals over time have a history for each origin.
    first_history = histories.isel(origin=0, missing_dims="ignore")
    rows_seen = result["rows_seen"].broadcast_like(result["observed"].isel(lead=0))
    rows = np.arange(len(first_history)).reshape(-1, *[1] * (first_history.ndim - 1))
    means, sds, mase_scales = (np.empty(observed.shape) for _ in range(3))
    for i, end in enumerate(rows_seen.transpose("origin", *first_history.dims[1:]).values):
        past = np.where(rows < end, histories.isel(origin=i, missing_dims="ignore").values, np.nan)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of empty means
            changes = past[period:] - past[:-period]
            mase_scales[i] = np.nanmean(np.abs(changes), 0)
            sd = np.sqrt(np.nanmean(changes**2, 0))
        for j, offset in enumerate(result["lead"].values - 1):
            target_row = end + offset
            is_same_season = ((target_row - rows) % period == 0) & ~np.isnan(past)
            last_row = np.where(is_same_season, rows, -1).max(0)
            last_value = np.take_along_axis(past, last_row[None], 0)[0]
            means[i, j] = np.where(last_row < 0, np.nan, last_value)
            sds[i, j] = sd * np.sqrt((target_row - last_row) / period)
    errors = np.abs(observed - means)
    z = errors / np.maximum(sds, 1e-30 * errors + 1e-300)  # The floor keeps z finite if sd is 0.
    # This is the closed form of the CRPS of a normal distribution.
    crps = errors * (2 * stats.norm.cdf(z) - 1) + sds * (2 * stats.norm.pdf(z) - np.pi**-0.5)
    is_covered = {mass: z <= stats.norm.ppf((1 + mass) / 2) for mass in _INTERVAL_MASSES}
    return _Scores(crps, errors, is_covered), mase_scales


def _standard_error(differences: np.ndarray, is_scored: np.ndarray, overlap: int) -> float:
    """Returns the standard error of the mean difference in score (Diebold and Mariano, 1995).

    `overlap` consecutive origins forecast some of the same values, so their differences are
    correlated. The result has the small-sample correction of Harvey, Leybourne and Newbold (1997),
    in which `n` counts the origins and `h` is the overlap. It is never below the error for
    independent origins. With one origin it is infinite, unless every difference is zero.
    """
    centred = np.where(is_scored, differences - differences[is_scored].mean(), 0)
    by_origin = centred.reshape(len(centred), -1).sum(1) / is_scored.sum()
    n = len(by_origin)
    if n < 2:
        return math.inf if differences[is_scored].any() else 0.0
    h = min(overlap, n - 1)
    sum_of_squares = by_origin @ by_origin
    variance = sum_of_squares + 2 * sum(by_origin[lag:] @ by_origin[:-lag] for lag in range(1, h))
    corrected_variance = variance * n / (n + 1 - 2 * h + h * (h - 1) / n)
    independent_variance = sum_of_squares * n / (n - 1)
    return math.sqrt(max(corrected_variance, independent_variance))
