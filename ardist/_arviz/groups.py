"""Builds ArviZ's groups as xarray datasets, in the same way on ArviZ 0.x and 1.x."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro
from jaxtyping import Array, PyTree

from .._data.result_axes import with_attributes
from .._data.times import for_results
from .._numpyro.sites import Trace
from .._posterior.posterior import Posterior

if TYPE_CHECKING:
    from arviz import InferenceData
    from xarray import DataArray, Dataset, DataTree

Arrays = dict[str, Any]  # an array of any library for each name
Dims = dict[str, list[str]]  # the names of each array's dims
Coords = dict[str, Any]  # the labels of each dim: a list, a range, an array or a pandas index

_ARVIZ_STAT_NAMES = MappingProxyType(
    {
        "accept_prob": "acceptance_rate",
        "adapt_state.step_size": "step_size",
        "num_steps": "n_steps",
    }
)


def is_old_arviz() -> bool:
    import arviz as az

    return az.__version__.startswith("0.")


def arviz_name(name: str) -> str:
    """Returns the name that a site or a plate has in ArviZ data.

    NumPyro's module helpers and `scope` put slashes in names, which ArviZ 1.x forbids.
    """
    return name if is_old_arviz() else name.replace("/", ".")


@dataclass(kw_only=True)
class Options:
    """The keywords that `to_arviz` shares with `az.from_numpyro`, and that mean the same."""

    prior: Arrays | None = None
    posterior_predictive: Arrays | None = None
    predictions: Arrays | None = None
    constant_data: Arrays | None = None
    predictions_constant_data: Arrays | None = None
    log_likelihood: bool = True
    index_origin: int | None = None
    coords: Coords | None = None
    dims: Dims | None = None
    pred_dims: Dims | None = None
    extra_event_dims: Dims | None = None

    def dataset(self, arrays: Arrays, dims: Dims, has_draws: bool = True) -> Dataset:
        """Returns `arrays` as a group. With `has_draws`, each starts with chain and draw axes."""
        import arviz as az

        sample_dims = ["chain", "draw"] if has_draws else []
        keywords: dict[str, Any]
        if is_old_arviz():
            keywords = {"library": numpyro, "default_dims": sample_dims}
        else:
            keywords = {"inference_library": numpyro, "sample_dims": sample_dims}
        coords = self.coords
        if coords:
            coords = {dim: for_results(labels) for dim, labels in coords.items()}
        dataset = az.dict_to_dataset(
            {arviz_name(name): array for name, array in jax.device_get(list(arrays.items()))},
            coords=coords,
            dims={arviz_name(name): list(names) for name, names in dims.items()},
            index_origin=self.index_origin,
            **keywords,
        )
        # ArviZ 0.x does not apply `index_origin` to chains and draws.
        sizes = {dim: dataset.sizes[dim] for dim in ("chain", "draw") if dim in dataset.dims}
        return dataset.assign_coords(
            {dim: np.asarray(self.labels(dim, size)) for dim, size in sizes.items()}
        )

    def labels(self, dim: str, size: int) -> Any:
        """Returns the labels of `dim` in `coords`, or else a count from the index origin."""
        import arviz as az

        first = az.rcParams["data.index_origin"] if self.index_origin is None else self.index_origin
        return (self.coords or {}).get(dim, range(first, first + size))

    def site_dims(self, trace: Trace) -> Dims:
        """Returns each site's dims: its plates, its `event_dims`, then any `extra_event_dims`."""
        extra_dims = self.extra_event_dims or {}
        dims = {arviz_name(name): list(names) for name, names in extra_dims.items()}
        for name, site in trace.items():
            if site["type"] in ("sample", "deterministic"):
                plates = sorted(site["cond_indep_stack"], key=lambda frame: frame.dim)
                declared_dims = [arviz_name(frame.name) for frame in plates]
                declared_dims += site.get("infer", {}).get("event_dims", [])
                dims[arviz_name(name)] = declared_dims + dims.get(arviz_name(name), [])
        return dims


def sample_stats(
    extra_fields: Mapping[str, PyTree], max_tree_depth: int | None
) -> dict[str, np.ndarray]:
    """Returns a run's extra fields under ArviZ's names, less any that holds several arrays."""
    stats = {}
    for name, values in extra_fields.items():
        if not isinstance(values, jax.Array | np.ndarray):
            continue
        values = np.asarray(values)
        name = name.removeprefix("hmc_state.")  # A Gibbs kernel adds this prefix.
        if name == "potential_energy":
            name = "lp"
            values = -values
        stats[_ARVIZ_STAT_NAMES.get(name, name)] = values
    if "n_steps" in stats:
        # The binary exponent of n is floor(log2(n)) + 1.
        stats["tree_depth"] = np.frexp(stats["n_steps"])[1].astype(int)
        if max_tree_depth is not None:
            stats["reached_max_tree_depth"] = stats["tree_depth"] >= max_tree_depth
    return stats


def _with_chain_axis(draws: Array, sample_shape: tuple[int, ...]) -> Array:
    """Returns `draws` with chain and draw axes. `Predictive` puts all chains along one axis."""
    if draws.shape[:2] == sample_shape:
        return draws
    if len(draws) == np.prod(sample_shape):
        return draws.reshape(*sample_shape, *draws.shape[1:])
    return draws[None]


def posterior_and_user_groups(
    options: Options, trace: Trace, posterior: Posterior
) -> dict[str, Dataset]:
    """Returns the group `posterior`, and a group for each dict of arrays that the user passed."""
    inferred_dims = options.site_dims(trace)
    dims = inferred_dims if options.dims is None else options.dims
    pred_dims = inferred_dims if options.pred_dims is None else options.pred_dims
    groups = {"posterior": options.dataset(posterior.draws, dims)}

    for group, group_dims in [("posterior_predictive", dims), ("predictions", pred_dims)]:
        if arrays := getattr(options, group):
            by_chain = {
                name: _with_chain_axis(values, posterior.sample_shape)
                for name, values in arrays.items()
            }
            groups[group] = options.dataset(by_chain, group_dims)

    priors: dict[str, Arrays] = {"prior": {}, "prior_predictive": {}}
    for name, values in (options.prior or {}).items():
        has_chains = name in trace and np.ndim(values) == 2 + np.ndim(trace[name]["value"])
        group = "prior" if name in posterior.draws else "prior_predictive"
        priors[group][name] = values if has_chains else values[None]
    groups |= {group: options.dataset(arrays, dims) for group, arrays in priors.items() if arrays}

    for group, group_dims in [("constant_data", dims), ("predictions_constant_data", pred_dims)]:
        if arrays := getattr(options, group):
            groups[group] = options.dataset(arrays, group_dims, has_draws=False)
    return groups


def as_arviz(groups: dict[str, Dataset]) -> DataTree | InferenceData:
    """Returns the groups as an `InferenceData` on ArviZ 0.x, and as a `DataTree` on 1.x."""
    import arviz as az
    import xarray as xr

    if is_old_arviz():
        return az.InferenceData(**groups)  # type: ignore[arg-type]
    return xr.DataTree.from_dict(groups)


def with_all_dims_labelled(array: DataArray, options: Options) -> DataArray:
    """Gives each dim that has no coordinate the labels that ArviZ would give it."""
    unlabelled = {str(dim): size for dim, size in array.sizes.items() if dim not in array.coords}
    return array.assign_coords(
        {dim: np.asarray(options.labels(dim, size)) for dim, size in unlabelled.items()}
    )


def with_arrays(
    group: Dataset | None, arrays: dict[str, DataArray], attrs: Mapping[Hashable, object]
) -> Dataset:
    """Returns `group` with `arrays` added. If `group` is None, a new one is made with `attrs`.

    xarray would pad two arrays whose coordinates have the same name and different labels. To avoid
    that, the later array's coordinate is renamed `<array>_<coordinate>`.
    """
    import xarray as xr

    dataset = xr.Dataset(attrs=attrs) if group is None else group.copy()
    for name, array in arrays.items():
        if name in dataset:
            raise ValueError(
                f"'{name}' is the name of two arrays in one group: `to_arviz` makes one, and the "
                "other is a site or an array that you passed. Rename your own."
            )
        shared = [coord for coord in array.coords if coord in dataset.coords]
        clashes = [
            coord for coord in shared if not array[coord].variable.equals(dataset[coord].variable)
        ]
        dataset[name] = array.rename({coord: f"{name}_{coord}" for coord in clashes})
        for coord in set(shared) - set(clashes):
            dataset = with_attributes(dataset, str(coord), **array[coord].attrs)
    return dataset
