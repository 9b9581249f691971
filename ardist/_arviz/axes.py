"""The names and labels of an observed series' axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.columns import names_of, readable
from .._distribution import AutoregressiveDistribution
from .._distribution.access import column_names, position_shape, prefix_size
from .._numpyro.sites import TIMES, Site, unwrap
from .groups import Options, label
from .times import as_index

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray


@dataclass(frozen=True)
class Axes:
    """Those of the batch, of the positions and of a step."""

    d: AutoregressiveDistribution
    labels: dict[str, "Index"]

    @classmethod
    def of(cls, site: Site, options: Options, with_own_times: bool) -> "Axes":
        """`with_own_times` takes the times from the data's own index, unless `coords` has them."""
        d, _ = unwrap(site["fn"])
        assert d is not None
        shape = np.broadcast_shapes(d.shape(), np.shape(site["value"]))
        dims = _name_dims(site, d, len(shape) - len(d.step_shape), options)
        coords: dict[str, Any] = dict(options.coords or {})
        if with_own_times and TIMES in site["infer"]:
            coords.setdefault(dims[-d.event_dim], site["infer"][TIMES])
        labels = {dim: as_index(coords.get(dim, range(size))) for dim, size in zip(dims, shape)}
        time, steps, before = dims[-d.event_dim], shape[-d.event_dim], prefix_size(d)
        if len(labels[time]) == before + steps and d.prefix_lengths is None:
            labels[time] = labels[time][before:]
        for dim, size in zip(dims, shape):
            if len(labels[dim]) != size:
                raise ValueError(
                    f"`coords` must have {size} labels for '{dim}', but has {len(labels[dim])}."
                )
        if names := column_names(d).get("prefix"):
            labels[dims[-1]] = _in_order(
                labels[dims[-1]], names, with_own_times and dims[-1] not in coords
            )
        return cls(d, labels)

    @property
    def dims(self) -> list[str]:
        return list(self.labels)

    @property
    def time(self) -> str:
        """The dim of the positions, if they have one axis."""
        return self.dims[-self.d.event_dim]

    @property
    def batch(self) -> list[str]:
        return self.dims[: -self.d.event_dim]

    def of_draws(self, draws: np.ndarray, labels: Mapping[str, Any]) -> "DataArray":
        """`labels` are those of the axes after the chain and the draw."""
        import xarray as xr

        own = {"chain": np.arange(len(draws)), "draw": np.arange(draws.shape[1]), **labels}
        return xr.DataArray(draws, own, list(own))


def _in_order(labels: "Index", names: list[str], is_unlabelled: bool) -> "Index":
    """The labels of a step's variables, which follow the order of the prefix's named columns."""
    if is_unlabelled:
        return as_index(names)
    own = readable(names_of(labels.to_series(), len(labels)))
    is_permutation = sorted(own) == sorted(set(names))
    return labels[[own.index(name) for name in names]] if is_permutation else labels


def _name_dims(site: Site, d: AutoregressiveDistribution, rank: int, options: Options) -> list[str]:
    name, positions = label(site["name"]), len(position_shape(d))
    dims = [f"{name}_dim_{i}" for i in range(rank + len(d.step_shape))]
    if positions == 1:
        dims[rank - 1] = "time"
    absorbed = site["fn"].event_dim - d.event_dim
    for frame in site["cond_indep_stack"]:
        dims[rank - positions - absorbed + frame.dim] = label(frame.name)
    event_dims = (options.extra_event_dims or {}).get(name) or site["infer"].get("event_dims", [])
    first = rank - positions - absorbed
    dims[first : first + len(event_dims)] = event_dims
    given = list((options.dims or {}).get(name, []))
    return given + dims[len(given) :]


def require_one_time_axis(what: str, d: AutoregressiveDistribution) -> None:
    if len(position_shape(d)) != 1:
        raise NotImplementedError(
            f"{what} needs a series with one axis of positions, but has {position_shape(d)}."
        )
