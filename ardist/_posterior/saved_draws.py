"""Builds a `Posterior` from the ArviZ data of an earlier fit, on data that may have grown since."""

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
from .._data.timeseries.members import single_series
from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import Model, Site, Trace, is_held_fixed, is_latent, values_of
from .._util.arrays import with_new_containers
from .per_series.panel_posterior import PanelPosterior
from .posterior import Posterior
from .replay import FixedKey, WholePlates, log_densities

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

# After `PerSeries`, this attribute of the group `posterior` names the dim of the series.
PER_SERIES = "per_series"


def group_of(data: object, name: str) -> Dataset | None:
    """Returns a group of a `DataTree` (ArviZ 1.x) or `InferenceData` (0.x), or None if absent."""
    group = getattr(data, name, None)
    return group.to_dataset() if hasattr(group, "children") else group  # type: ignore[union-attr]


def fixed_arrays(posterior: Posterior, trace: Trace) -> dict[str, Any]:
    """Returns the `param` and `mutable` arrays that have no draws, named as in `constant_data`."""
    fixed_values = values_of(
        trace, lambda site: is_held_fixed(site) and site["name"] not in posterior.draws
    )
    arrays: dict[str, Any] = {}
    for name, value in fixed_values.items():
        arrays |= _named_leaves(name, value)
    return arrays


def _named_leaves(name: str, value: PyTree) -> dict[str, Array]:
    """Returns the leaves of a site's value, each named by the site's name and the leaf's path."""
    return {
        name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(value)
    }


def _find_variable(group: Dataset | None, name: str) -> DataArray | None:
    """Looks `name` up as it is, and then with dots for slashes, which ArviZ 1.x forbids."""
    if group is None:
        return None
    for spelling in (name, name.replace("/", ".")):
        if spelling in group:
            return group[spelling]
    return None


class _SavedValuesReader(Messenger):
    """Runs a model at its first saved draw, and collects all that was saved for each site.

    Attributes:
        posterior: The saved group `posterior`.
        constants: The saved group `constant_data`, or None.
        draws: After a run, the saved draws of the model's sites, with chain and draw axes.
        fixed: After a run, the saved values of the `param` and `mutable` sites that have no draws.
    """

    def __init__(self, model: Model, posterior: Dataset, constants: Dataset | None) -> None:
        super().__init__(model)
        self.posterior = posterior
        self.constants = constants
        self.draws: dict[str, np.ndarray] = {}
        self.fixed: dict[str, PyTree] = {}

    def process_message(self, msg: Site) -> None:
        if not (is_latent(msg) or msg["type"] in ("param", "deterministic")):
            return
        name = msg["name"]
        variable = _find_variable(self.posterior, name)
        draws = None if variable is None else variable.transpose("chain", "draw", ...).to_numpy()
        if is_latent(msg):
            msg["value"] = _first_draw(msg, draws)
        if draws is None:
            return
        # A deterministic site may have grown with the data, and its old draws then do not apply.
        if msg["type"] == "deterministic" and draws.shape[2:] != np.shape(msg["value"]):
            return
        self.draws[name] = draws

    def postprocess_message(self, msg: Site) -> None:
        if not is_held_fixed(msg):
            return
        name = msg["name"]
        if name in self.draws:
            msg["value"] = jnp.asarray(self.draws[name][0, 0])
            return
        saved_leaves = []
        for leaf_name, leaf in _named_leaves(name, msg["value"]).items():
            variable = _find_variable(self.constants, leaf_name)
            if variable is None or variable.size != np.size(leaf):
                return
            saved_leaves.append(jnp.asarray(variable.data).reshape(np.shape(leaf)))
        self.fixed[name] = jax.tree.unflatten(jax.tree.structure(msg["value"]), saved_leaves)
        msg["value"] = with_new_containers(self.fixed[name])


def _first_draw(site: Site, draws: np.ndarray | None) -> Array:
    """Returns the first of a latent site's saved `draws`, which must have the site's shape."""
    shape = site["fn"].shape()
    if draws is None or draws.shape[2:] != shape:
        description = "no draws" if draws is None else f"draws of shape {draws.shape[2:]}"
        raise ValueError(
            f"On these data the model needs values of '{site['name']}' of shape {shape}, but the "
            f"fit has {description}. Pass the same series. If the new rows need latent values, as "
            "they do for a latent series or a new gap, fit again."
        )
    return jnp.asarray(draws[0, 0])


def _with_saved_panel_draws(saved_group: Dataset, posterior: PanelPosterior) -> PanelPosterior:
    """Returns `posterior` with the draws that a `PerSeries` fit saved in its group `posterior`."""
    dim = saved_group.attrs[PER_SERIES]
    panel = posterior.panel
    saved_ids = saved_group.indexes[dim]
    ids = saved_ids if panel.ids is None else for_results(panel.ids)
    if len(panel.lengths) != saved_group.sizes[dim] or not np.array_equal(ids, saved_ids):
        raise ValueError(
            f"The fit is for the {saved_group.sizes[dim]:,} series {show(saved_ids)}, but the "
            f"data have {len(panel.lengths):,}, {show(ids)}. Pass the same series, or fit again."
        )
    saved_draws = {
        str(name): variable.transpose("chain", "draw", dim, ...).values
        for name, variable in saved_group.items()
        if dim in variable.dims
    }
    # One run on the longest series finds which of the saved variables are sites of the model.
    longest = replace(posterior, draws=saved_draws).longest
    reader = _SavedValuesReader(posterior.model, saved_group.isel({dim: longest}), None)
    arguments = posterior.arguments.with_series([single_series(panel, longest)])
    Posterior(reader, arguments, {}, ()).first_trace()
    draws = {}
    for name in reader.draws:
        variable = _find_variable(saved_group, name)
        assert variable is not None
        draws[name] = saved_draws[str(variable.name)]
    return replace(posterior, draws=draws).without_failed_chains()


def posterior_of_arviz(
    data: object,
    model: Model | None = None,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Posterior:
    """Returns the posterior of `model` on its arguments, with the draws in the ArviZ `data`."""
    saved_group = group_of(data, "posterior")
    if saved_group is None:
        raise TypeError(
            f"Expected a NumPyro `MCMC` that has run, an `SVI` or ArviZ data, but got {data!r:.80}."
        )
    if model is None:
        raise TypeError("ArviZ data hold no model. Pass it as `model=`, with its `model_args=`.")
    model = FixedKey(WholePlates(model))
    sample_shape = saved_group.sizes["chain"], saved_group.sizes["draw"]
    arguments = Arguments(tuple(model_args), model_kwargs or {})
    if PER_SERIES in saved_group.attrs:
        panel_posterior = PanelPosterior(model, arguments, {}, sample_shape)
        return _with_saved_panel_draws(saved_group, panel_posterior)
    reader = _SavedValuesReader(model, saved_group, group_of(data, "constant_data"))
    posterior = Posterior(reader, arguments, {}, sample_shape)
    trace = posterior.first_trace()
    posterior = replace(posterior, model=model, draws=reader.draws, fixed=reader.fixed)
    saved_names = reader.draws.keys() | reader.fixed.keys()
    unsaved_values = values_of(
        trace, lambda site: is_held_fixed(site) and site["name"] not in saved_names
    )
    if names := posterior.sites_needed_by(unsaved_values, log_densities):
        raise ValueError(
            f"The model's density depends on the `param` or `mutable` sites {names}, but the fit "
            "does not hold their values. Convert the fit with `ardist.to_arviz`, which keeps them "
            "in `constant_data`."
        )
    return posterior
