"""The posterior of an earlier fit, from its ArviZ data, on data that may have grown since."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpyro.primitives import Messenger

from .._data.frames import show
from .._data.times import for_results
from .._data.timeseries.members import alone
from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import Model, Site, Trace, is_held_fixed, is_latent, values_of
from .._util.arrays import with_new_containers
from .per_series.panel_posterior import PanelPosterior
from .posterior import Posterior
from .replay import FixedKey, WholePlates, log_densities

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

PER_SERIES = "per_series"  # the attribute of a `posterior` that names its dim of separate chains


def group_of(data: Any, name: str) -> Dataset | None:
    """From a `DataTree` of ArviZ 1.x, or an `InferenceData` of 0.x."""
    group = getattr(data, name, None)
    return group.to_dataset() if hasattr(group, "children") else group  # type: ignore[union-attr]


def fixed_arrays(posterior: Posterior, trace: Trace) -> dict[str, Any]:
    """The model's values that have no draws, under the names that they have in `constant_data`."""
    fixed = values_of(
        trace, lambda site: is_held_fixed(site) and site["name"] not in posterior.draws
    )
    return {k: x for name, value in fixed.items() for k, x in _by_leaf(name, value).items()}


def _by_leaf(name: str, value: PyTree) -> dict[str, Any]:
    return {
        name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(value)
    }


def _find(group: Dataset | None, name: str) -> DataArray | None:
    """ArviZ 1.x forbids slashes in names, and 0.x does not."""
    names = [] if group is None else [k for k in (name, name.replace("/", ".")) if k in group]
    return group[names[0]] if names else None  # type: ignore[index]


class _Reader(Messenger):
    """Gives each site its first saved draw, and notes all that was saved under the site's name."""

    def __init__(self, model: Model, posterior: Dataset, constants: Dataset | None) -> None:
        super().__init__(model)
        self.posterior, self.constants = posterior, constants
        self.draws, self.fixed = dict[str, np.ndarray](), dict[str, PyTree]()

    def process_message(self, msg: Site) -> None:
        if not (is_latent(msg) or msg["type"] in ("param", "deterministic")):
            return
        saved = _find(self.posterior, name := msg["name"])
        draws = None if saved is None else saved.transpose("chain", "draw", ...).to_numpy()
        if is_latent(msg):
            msg["value"] = _first_draw(msg, draws)
        elif draws is None or (
            msg["type"] != "param" and draws.shape[2:] != np.shape(msg["value"])
        ):
            return
        self.draws[name] = draws  # type: ignore[assignment]

    def postprocess_message(self, msg: Site) -> None:
        if not is_held_fixed(msg):
            return
        if (name := msg["name"]) in self.draws:
            msg["value"] = jnp.asarray(self.draws[name][0, 0])
            return
        leaves, structure = jax.tree.flatten(msg["value"])
        saved = [_find(self.constants, k) for k in _by_leaf(name, msg["value"])]
        if all(x is not None and x.size == np.size(leaf) for x, leaf in zip(saved, leaves)):
            arrays = (jnp.asarray(x.data).reshape(np.shape(leaf)) for x, leaf in zip(saved, leaves))  # type: ignore[union-attr]
            self.fixed[name] = jax.tree.unflatten(structure, arrays)
            msg["value"] = with_new_containers(self.fixed[name])


def _first_draw(site: Site, draws: np.ndarray | None) -> Array:
    shape = site["fn"].shape()
    if draws is None or draws.shape[2:] != shape:
        saved = "no draws" if draws is None else f"draws of shape {draws.shape[2:]}"
        raise ValueError(
            f"On these data the model needs values of '{site['name']}' of shape {shape}, but the "
            f"fit has {saved}. Pass the same series. New rows that need latent values, as a latent "
            "series or a new gap does, need a posterior of their own: fit again."
        )
    return jnp.asarray(draws[0, 0])


def _of_each_series(saved: Dataset, posterior: PanelPosterior) -> PanelPosterior:
    dim, panel = saved.attrs[PER_SERIES], posterior.panel
    ids = saved.indexes[dim] if panel.ids is None else for_results(panel.ids)
    if len(panel.lengths) != saved.sizes[dim] or not np.array_equal(ids, saved.indexes[dim]):
        raise ValueError(
            f"The fit is for the {saved.sizes[dim]:,} series {show(saved.indexes[dim])}, but the "
            f"data have {len(panel.lengths):,}, {show(ids)}. Pass the same series, or fit again."
        )
    arrays = {
        str(k): x.transpose("chain", "draw", dim, ...).values
        for k, x in saved.items()
        if dim in x.dims
    }
    series = replace(posterior, draws=arrays).longest
    reader = _Reader(posterior.model, saved.isel({dim: series}), None)
    Posterior(reader, posterior.arguments.with_series([alone(panel, series)]), {}, ()).first_trace()
    draws = {name: arrays[str(_find(saved, name).name)] for name in reader.draws}  # type: ignore[union-attr]
    return replace(posterior, draws=draws).without_failed_chains()


def posterior_of_arviz(
    data: Any,
    model: Model | None = None,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Posterior:
    if (saved := group_of(data, "posterior")) is None:
        raise TypeError(
            f"Expected a NumPyro `MCMC` that has run, an `SVI` or ArviZ data, but got {data!r:.80}."
        )
    if model is None:
        raise TypeError("ArviZ data hold no model. Pass it as `model=`, with its `model_args=`.")
    model, shape = FixedKey(WholePlates(model)), (saved.sizes["chain"], saved.sizes["draw"])
    arguments = Arguments(tuple(model_args), model_kwargs or {})
    if PER_SERIES in saved.attrs:
        return _of_each_series(saved, PanelPosterior(model, arguments, {}, shape))
    reader = _Reader(model, saved, group_of(data, "constant_data"))
    posterior = Posterior(reader, arguments, {}, shape)
    trace = posterior.first_trace()
    posterior = replace(posterior, model=model, draws=reader.draws, fixed=reader.fixed)
    known = reader.draws.keys() | reader.fixed.keys()
    absent = values_of(trace, lambda site: is_held_fixed(site) and site["name"] not in known)
    if names := posterior.needed(absent, log_densities):
        raise ValueError(
            f"The model's density depends on the `param` or `mutable` sites {names}, but the fit "
            "does not hold their values. Convert it with `ardist.to_arviz`, which keeps them in "
            "`constant_data`."
        )
    return posterior
