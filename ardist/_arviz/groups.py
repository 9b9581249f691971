"""ArviZ's groups, from a run's draws and statistics and a trace of its model."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro
from jaxtyping import Array

from .._data.result_axes import with_attributes
from .._data.times import for_results
from .._numpyro.sites import Trace
from .._posterior.posterior import Posterior

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

Arrays = dict[str, Any]
Dims = dict[str, list[str]]

_STAT_NAMES = MappingProxyType(
    {
        "accept_prob": "acceptance_rate",
        "adapt_state.step_size": "step_size",
        "num_steps": "n_steps",
    }
)


def is_old_arviz() -> bool:
    import arviz as az

    return az.__version__.startswith("0.")


def label(name: str) -> str:
    """NumPyro's module helpers and `scope` put slashes in names, which ArviZ 1.x forbids."""
    return name if is_old_arviz() else name.replace("/", ".")


@dataclass(kw_only=True)
class Options:
    """The keywords of `az.from_numpyro`, which mean the same here."""

    prior: Arrays | None = None
    posterior_predictive: Arrays | None = None
    predictions: Arrays | None = None
    constant_data: Arrays | None = None
    predictions_constant_data: Arrays | None = None
    log_likelihood: bool = True
    index_origin: int | None = None
    coords: dict[str, Any] | None = None
    dims: Dims | None = None
    pred_dims: Dims | None = None
    extra_event_dims: Dims | None = None
    sample_dims: list[str] | None = field(default=None, repr=False)  # The run itself says these.
    num_chains: int | None = field(default=None, repr=False)

    def dataset(self, arrays: Arrays, dims: Dims, has_draws: bool = True) -> Dataset:
        import arviz as az

        library, first = (
            ("library", "default_dims") if is_old_arviz() else ("inference_library", "sample_dims")
        )
        dataset = az.dict_to_dataset(
            {label(name): array for name, array in jax.device_get(list(arrays.items()))},
            coords=self.coords and {dim: for_results(own) for dim, own in self.coords.items()},
            dims={label(name): list(names) for name, names in dims.items()},
            index_origin=self.index_origin,
            **{library: numpyro, first: ["chain", "draw"] if has_draws else []},
        )
        # ArviZ 0.x does not apply `index_origin` to these.
        sizes = {dim: dataset.sizes[dim] for dim in ("chain", "draw") if dim in dataset.dims}
        return dataset.assign_coords({d: np.asarray(self.labels(d, n)) for d, n in sizes.items()})

    def labels(self, dim: str, size: int) -> Any:
        """Those that ArviZ gives a dim."""
        import arviz as az

        first = az.rcParams["data.index_origin"] if self.index_origin is None else self.index_origin
        return (self.coords or {}).get(dim, range(first, first + size))

    def site_dims(self, trace: Trace) -> Dims:
        """Each site's plates, and then its `event_dims`."""
        dims = {label(name): list(names) for name, names in (self.extra_event_dims or {}).items()}
        for name, site in trace.items():
            if site["type"] in ("sample", "deterministic"):
                plates = sorted(site["cond_indep_stack"], key=lambda frame: frame.dim)
                own = [label(frame.name) for frame in plates]
                own += site.get("infer", {}).get("event_dims", [])
                dims[label(name)] = own + dims.get(label(name), [])
        return dims


def sample_stats(fields: Arrays, max_tree_depth: int | None) -> dict[str, np.ndarray]:
    """A run's extra fields, under ArviZ's names. One that holds several arrays is left out."""
    stats = {}
    for name, values in fields.items():
        if not isinstance(values, jax.Array | np.ndarray):
            continue
        values = np.asarray(values)
        name = name.removeprefix("hmc_state.")  # under a Gibbs kernel
        if name == "potential_energy":
            name, values = "lp", -values
        stats[_STAT_NAMES.get(name, name)] = values
    if "n_steps" in stats:
        stats["tree_depth"] = np.frexp(stats["n_steps"])[1].astype(int)
        if max_tree_depth is not None:
            stats["reached_max_tree_depth"] = stats["tree_depth"] >= max_tree_depth
    return stats


def _by_chain(draws: Array, shape: tuple[int, ...]) -> Array:
    """`Predictive` gives the draws of all chains along one axis."""
    if draws.shape[:2] == shape:
        return draws
    return draws.reshape(*shape, *draws.shape[1:]) if len(draws) == np.prod(shape) else draws[None]


def given_groups(options: Options, trace: Trace, posterior: Posterior) -> dict[str, Dataset]:
    """The groups of the posterior's draws, and of the arrays that the user passed."""
    inferred, draws, shape = options.site_dims(trace), posterior.draws, posterior.sample_shape
    dims, future_dims = (inferred if d is None else d for d in (options.dims, options.pred_dims))
    groups = {"posterior": options.dataset(draws, dims)}
    for group, own_dims in {"posterior_predictive": dims, "predictions": future_dims}.items():
        if arrays := getattr(options, group):
            by_chain = {name: _by_chain(values, shape) for name, values in arrays.items()}
            groups[group] = options.dataset(by_chain, own_dims)
    priors: dict[str, Arrays] = {"prior": {}, "prior_predictive": {}}
    for name, values in (options.prior or {}).items():
        has_chains = name in trace and np.ndim(values) == 2 + np.ndim(trace[name]["value"])
        group = "prior" if name in draws else "prior_predictive"
        priors[group][name] = values if has_chains else values[None]
    groups |= {group: options.dataset(arrays, dims) for group, arrays in priors.items() if arrays}
    for group, own_dims in {
        "constant_data": dims,
        "predictions_constant_data": future_dims,
    }.items():
        if arrays := getattr(options, group):
            groups[group] = options.dataset(arrays, own_dims, has_draws=False)
    return groups


def as_arviz(groups: dict[str, Dataset]) -> Any:
    """An `InferenceData` on ArviZ 0.x, and a `DataTree` on 1.x."""
    import arviz as az
    import xarray as xr

    if is_old_arviz():
        return az.InferenceData(**groups)  # type: ignore[arg-type]
    return xr.DataTree.from_dict(groups)


def labelled(array: DataArray, options: Options) -> DataArray:
    bare = {str(dim): size for dim, size in array.sizes.items() if dim not in array.coords}
    return array.assign_coords({dim: np.asarray(options.labels(dim, n)) for dim, n in bare.items()})


def merged(given: Dataset | None, arrays: dict[str, DataArray], attrs: dict) -> Dataset:
    """A coordinate that two arrays fill differently gets the later one's name: xarray would pad."""
    import xarray as xr

    dataset = xr.Dataset(attrs=attrs) if given is None else given.copy()
    for name, array in arrays.items():
        if name in dataset:
            raise ValueError(f"'{name}' is the name of two arrays in one group. Rename your own.")
        shared = [c for c in array.coords if c in dataset.coords]
        clashes = [c for c in shared if not array[c].variable.equals(dataset[c].variable)]
        dataset[name] = array.rename({c: f"{name}_{c}" for c in clashes})
        for c in set(shared) - set(clashes):
            dataset = with_attributes(dataset, str(c), **array[c].attrs)
    return dataset
