"""Summarises the draws of a forecast as a long pandas frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.frames import frame_of, is_instance, with_plain_dtype
from .._data.result_axes import VARIABLE, ResultAxes
from .._posterior.saved_draws import group_of
from .._util.arrays import as_key
from ..distribution import AutoregressiveDistribution
from .groups import arviz_name
from .predictions import sample_forecast

if TYPE_CHECKING:
    from arviz import InferenceData
    from pandas import DataFrame, Index
    from xarray import DataArray, DataTree


def forecast_table(
    data: DataTree | InferenceData | DataArray | AutoregressiveDistribution,
    quantiles: Sequence[float] = (0.1, 0.5, 0.9),
    site: str | None = None,
    *,
    key: PRNGKeyArray | None = None,
) -> DataFrame:
    """Summarises a forecast as a table, with one row for each series and time.

    The mean and the quantiles are taken over all the chains, draws and paths.

    Args:
        data: The forecast, in one of these forms:

            - What `to_arviz` returned with a `horizon` or `until`, or the same read from netCDF.
            - A `DataArray` of its `predictions`, which may be selected, transformed, or summed by
              `totals`.
            - The distribution that `d.forecast` returned. The table then summarises 1,000 draws.
        quantiles: The levels of the quantiles, each from 0 to 1.
        site: The name of the site to tabulate, such as a latent series. It may be left out if the
            model observes one series, which is then the default.
        key: Seeds the draws, if `data` is a distribution. By default the seed is fixed. The other
            forms of `data` hold their draws already, and take no key.

    Returns:
        A pandas frame with these columns:

        - The ids and the time, under the names that they have in your data. A forecast without
          times has `lead`, the number of steps ahead, in place of the time.
        - `variable`, if each step is a vector.
        - `mean`, and one column for each quantile, such as `q0.1`.

    Examples:
        A random walk that rises by 10 each month, with very little noise:

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> months = pd.date_range("2024-01", periods=4, freq="MS", name="month")
        >>> sales = ardist.TimeSeries(pd.Series([10.0, 20, 30, 40], months), condition_on=1)
        >>> walk = networks.AR([1.0], 10.0)
        >>> d = AutoregressiveDistribution(walk, heads.Gaussian(0.1), data=sales)
        >>> table = ardist.forecast_table(d.forecast(sales, 2), quantiles=[0.05, 0.95])
        >>> table.set_index("month").round()
                    mean  q0.05  q0.95
        month
        2024-05-01  50.0   50.0   50.0
        2024-06-01  60.0   60.0   60.0
    """
    if key is not None and not isinstance(data, AutoregressiveDistribution):
        raise TypeError(
            f"`key` seeds the draws of a distribution, but `data` has the type "
            f"{type(data).__name__} and holds its draws already. Pass the key to `to_arviz`."
        )
    draws = predictions_in(data, site, key)
    if np.ndim(quantiles) != 1 or not all(0 <= level <= 1 for level in quantiles):
        raise ValueError(f"`quantiles` must list numbers from 0 to 1, but got {quantiles}.")
    axes = ResultAxes.of(draws)
    pooled = axes.pooled()
    values = pooled.to_numpy()
    columns = _label_columns(axes, pooled.isel(draw=0))
    columns.append(("mean", values.mean(0, float).ravel()))
    levels = list(dict.fromkeys(quantiles))  # without repeats
    by_level = np.quantile(values.astype(float), levels, 0, overwrite_input=True)
    columns += [(f"q{level:g}", quantile.ravel()) for level, quantile in zip(levels, by_level)]
    names = [name for name, _ in columns]
    if clashes := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The table would have two columns named {clashes[0]!r}. Rename your column of that "
            "name, and convert the fit again."
        )
    return frame_of(dict(columns))


def predictions_in(data: Any, site: str | None, key: PRNGKeyArray | None = None) -> DataArray:
    """Returns the draws of one site's forecast, from any `data` that `forecast_table` takes.

    If `site` is None, it is the only site that is observed. `key` seeds the draws of a
    distribution.
    """
    if is_instance(data, "xarray", "DataArray") and site in (None, data.name):
        return data
    forecasts: Any
    if isinstance(data, AutoregressiveDistribution):
        key = jax.random.key(0) if key is None else as_key(key)
        forecasts = {"y": sample_forecast(key, data)}
    else:
        forecasts = group_of(data, "predictions")
    if not forecasts:
        raise ValueError(
            "`data` has no forecast. Pass what `to_arviz(..., horizon=n)` or `d.forecast` returned."
        )
    observed_names = [name for name, array in forecasts.items() if "observed" in array.attrs]
    name = None
    if site:
        name = arviz_name(site)
    elif site is None and len(observed_names) == 1:
        name = observed_names[0]
    if name not in forecasts:
        raise ValueError(
            f"`site` must be one of {list(forecasts)}, but got {site!r}. Or pass one array of "
            "`predictions`."
        )
    return forecasts[name]


def _label_columns(axes: ResultAxes, one_draw: DataArray) -> list[tuple[str, Index | np.ndarray]]:
    """Returns the named columns that identify each row: the ids, then the other dims in order."""

    def label_of_each_row(coord: str) -> Index:
        labels = one_draw[coord].broadcast_like(one_draw).transpose(*one_draw.dims)
        return with_plain_dtype(labels.to_numpy().ravel())

    columns = [(column, label_of_each_row(coord)) for column, coord in axes.ids.items()]
    id_dims = {dim for coord in axes.ids.values() for dim in one_draw[coord].dims}
    coords = [str(dim) for dim in one_draw.dims if dim not in id_dims]
    if axes.time is not None and axes.time not in coords:  # The times then stand in for `lead`.
        coords.insert(coords.index("lead") if "lead" in coords else 0, axes.time)
        coords = [coord for coord in coords if coord != "lead"]
    for coord in coords:
        attributes = one_draw[coord].attrs
        labels = label_of_each_row(coord)
        if coord == axes.time:
            columns.append((attributes.get("column", coord), axes.local_times(labels)))
        elif attributes.get("role") == VARIABLE:
            columns.append(("variable", labels))
        else:
            columns.append((coord, labels))
    return columns
