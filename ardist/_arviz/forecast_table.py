"""Forecasts as a long frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data.frames import frame_of, is_instance, with_plain_dtype
from .._data.result_axes import VARIABLE, ResultAxes
from .._posterior.saved_draws import group_of
from ..distribution import AutoregressiveDistribution
from .groups import label
from .predictions import draws_of

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray


def forecast_table(
    data: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9), site: str | None = None
) -> DataFrame:
    """One row for each series and time of a forecast, with its `mean` and quantiles such as `q0.1`.

    The columns of ids and of times have your data's names. Vector steps add the column `variable`,
    and a forecast without times has `lead`.

    Args:
        data: What `to_arviz` returned with a `horizon` or `until`, or the same from netCDF. Or any
            `DataArray` of its predictions: selected, transformed, or summed by `totals`. Or the
            result of `d.forecast`, of which it takes 1,000 draws with a fixed seed.
        quantiles: Each from 0 to 1.
        site: The site to tabulate, such as a latent series. By default the one that is observed.
    """
    draws = predictions_in(data, site)
    if np.ndim(quantiles) != 1 or not all(0 <= q <= 1 for q in quantiles):
        raise ValueError(f"`quantiles` must list numbers from 0 to 1, but got {quantiles}.")
    axes = ResultAxes.of(draws)
    pooled = axes.pooled()
    values = pooled.to_numpy()
    columns = _labels(axes, pooled.isel(draw=0))
    columns.append(("mean", values.mean(0, float).ravel()))
    levels = list(dict.fromkeys(quantiles))
    found = np.quantile(values.astype(float), levels, 0, overwrite_input=True)
    columns += [(f"q{level:g}", cells.ravel()) for level, cells in zip(levels, found)]
    names = [name for name, _ in columns]
    if clashes := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The table would have two columns named {clashes[0]!r}. Rename your column of that "
            "name, and convert the fit again."
        )
    return frame_of(dict(columns))


def predictions_in(data: Any, site: str | None) -> DataArray:
    """The forecast of one site, which by default is the only one that is observed."""
    if is_instance(data, "xarray", "DataArray") and site in (None, data.name):
        return data
    is_distribution = isinstance(data, AutoregressiveDistribution)
    group: Any = {"y": draws_of(data)} if is_distribution else group_of(data, "predictions")
    if not group:
        raise ValueError(
            "`data` has no forecast. Pass what `to_arviz(..., horizon=n)` or `d.forecast` returned."
        )
    observed = [name for name, array in group.items() if "observed" in array.attrs]
    name = observed[0] if site is None and len(observed) == 1 else site and label(site)
    if name not in group:
        raise ValueError(
            f"`site` must be one of {list(group)}, but got {site!r}. Or pass one array of "
            "`predictions`."
        )
    return group[name]


def _labels(axes: ResultAxes, one_draw: DataArray) -> list[tuple[str, Any]]:
    """The columns that say what each row is for: the ids, and then the other dims in order."""

    def cells(name: str) -> Any:
        labels = one_draw[name].broadcast_like(one_draw).transpose(*one_draw.dims)
        return with_plain_dtype(labels.to_numpy().ravel())

    columns = [(column, cells(name)) for column, name in axes.ids.items()]
    with_ids = {dim for name in axes.ids.values() for dim in one_draw[name].dims}
    names = [str(dim) for dim in one_draw.dims if dim not in with_ids]
    if axes.time is not None and axes.time not in names:
        names.insert(names.index("lead") if "lead" in names else 0, axes.time)
        names = [name for name in names if name != "lead"]
    for name in names:
        attributes = one_draw[name].attrs
        if name == axes.time:
            columns.append((attributes.get("column", name), axes.local_times(cells(name))))
        else:
            columns.append(
                ("variable" if attributes.get("role") == VARIABLE else name, cells(name))
            )
    return columns
