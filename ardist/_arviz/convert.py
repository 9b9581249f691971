"""Conversion to ArviZ, with one log-likelihood for each scored step."""

import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.infer import MCMC, SVI

from .._base.arrays import as_count, as_key
from .._base.containers import Data, as_array
from .._base.private_names import max_tree_depth
from .._numpyro.replay import Posterior
from .._numpyro.sites import Site, Trace, is_observed, observed_series, scored_steps, unwrap
from .axes import Axes
from .groups import Options, as_arviz, given_groups, label, sample_stats
from .predictions import forecasts, hidden_parts

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def to_arviz(
    mcmc: MCMC | SVI,
    *,
    key: PRNGKeyArray | None = None,
    horizon: int | None = None,
    covariates: Data | dict[str, Data] | None = None,
    smooth: bool = False,
    **kwargs: Any,
) -> Any:
    """ArviZ data for `az.loo`, `az.compare` and `az.loo_pit`.

    For each observed autoregressive site, `log_likelihood`, `observed_data` and
    `posterior_predictive` hold one entry per scored step, and none for the prefix, padding or
    gaps. The predictive draws are one step ahead, given the observed past. Dims are named after
    the plates, then `"time"`, unless `dims=` or the site's `infer={"event_dims": ...}` name them.
    In a ragged panel the scored steps share the dim `<site>_step`, and those dims are coordinates.
    On ArviZ 1.x, which forbids it, a `/` in a name becomes a dot.

    LOO on one-step terms compares fits. It is not a test of forecasting, because the value left
    out still feeds the later terms.

    Args:
        mcmc: An `MCMC` that has run. Or an `SVI`, with the keywords `svi_result` and, as needed,
            `model_args`, `model_kwargs` and `num_samples` (1,000 by default).
        key: Seeds the draws. Without it the seed is fixed.
        horizon: Adds the group `predictions`: each series' next steps, under its site's name. Its
            `time` continues `coords["time"]`, or else the data's own index. In a ragged panel each
            series goes on from its own end, so the dim is `lead`, and `time` differs by series.
        covariates: The forecast's rows, `(..., horizon, C)`, or a dict of them by site.
        smooth: Adds a filter's hidden parts to `posterior`, as `<site>_<part>`, on the model's
            scale. Each step is drawn from its own marginal, so the draws are no paths.
        **kwargs: Those of `az.from_numpyro`, such as `coords`, `dims`, `prior` and `predictions`.
    """
    guide_key, key = jax.random.split(jax.random.key(0) if key is None else as_key(key))
    if isinstance(mcmc, SVI):
        if "svi_result" not in kwargs:
            raise TypeError("For an `SVI`, pass what `svi.run` returned as `svi_result=`.")
        names = kwargs.keys() & {"svi_result", "model_args", "model_kwargs", "num_samples"}
        posterior = Posterior.of_svi(guide_key, mcmc, **{name: kwargs.pop(name) for name in names})
        stats = {}
    else:
        posterior = Posterior.of_mcmc(mcmc)
        stats = sample_stats(mcmc.get_extra_fields(group_by_chain=True), max_tree_depth(mcmc))

    options, trace = Options(**kwargs), posterior.first_trace()
    if clash := sorted(observed_series(trace).keys() & (options.posterior_predictive or {}).keys()):
        raise ValueError(
            f"`posterior_predictive` has draws of {clash}, where `az.loo_pit` needs the one-step "
            "draws that `to_arviz` makes. Pass whole series as `predictions=`."
        )
    if horizon is None and covariates is not None:
        raise ValueError(
            "`covariates` are those of a forecast, but `horizon` is None. Pass it too."
        )
    is_dated = horizon is not None or smooth
    axes = {name: Axes.of(trace[name], options, is_dated) for name in observed_series(trace)}
    groups = given_groups(options, trace, posterior.draws)
    groups["sample_stats"] = options.dataset(stats, {})
    posterior.require_draws(lambda trace: _terms_and_draws(trace, key))
    ours: dict[str, dict[str, DataArray]] = {}
    if horizon is not None:
        future_key, horizon = jax.random.fold_in(key, 1), as_count("horizon", horizon)
        ours["predictions"] = forecasts(future_key, posterior, axes, horizon, covariates)
    if smooth:
        ours["posterior"] = hidden_parts(jax.random.fold_in(key, 2), posterior, axes)
    terms, draws = jax.device_get(posterior.map(_terms_and_draws, key))
    ours |= _observed_groups(trace, axes, terms, draws, options)
    if not options.log_likelihood:
        del ours["log_likelihood"]
    for group, arrays in ours.items():
        groups[group] = _merged(groups.get(group), arrays, groups["posterior"].attrs)
    return as_arviz(groups)


def _observed_groups(
    trace: Trace,
    axes: dict[str, Axes],
    terms: dict[str, np.ndarray],
    draws: dict[str, np.ndarray],
    options: Options,
) -> dict[str, dict[str, "DataArray"]]:
    """The other sites come first, so that they keep their coordinates' names."""
    groups: dict[str, dict[str, DataArray]]
    groups = {"log_likelihood": {}, "posterior_predictive": {}, "observed_data": {}}
    named = options.site_dims(trace) if options.dims is None else options.dims
    for name in (name for name in terms if name not in axes):
        values = {name: as_array(name, trace[name]["value"])}
        data = options.dataset(values, named, has_draws=False)[label(name)]
        groups["observed_data"][label(name)] = data
        groups["log_likelihood"][label(name)] = _like(data, terms[name])
    for name, own in axes.items():
        found = _by_step(trace[name], own, terms[name], draws[name])
        for group, array in zip(groups.values(), found):
            group[label(name)] = array
    return groups


def _terms_and_draws(trace: Trace, key: PRNGKeyArray) -> tuple[dict[str, Any], dict[str, Any]]:
    terms, draws = {}, {}
    for i, (name, site) in enumerate(trace.items()):
        if not is_observed(site):
            continue
        d, _ = unwrap(site["fn"])
        if d is None:
            terms[name] = site["fn"].log_prob(site["value"])
            continue
        terms[name] = d.step_log_probs(site["value"])
        one_step = d.conditionals(site["value"])
        draws[name] = one_step.sample(jax.random.fold_in(key, i)).astype(d.dtype)
    return terms, draws


def _by_step(site: Site, axes: Axes, terms: np.ndarray, draws: np.ndarray) -> list["DataArray"]:
    """The log-likelihood, the draws and the data, at the scored steps alone."""
    import xarray as xr

    name, dims, point_dims = label(site["name"]), axes.dims, axes.dims[: terms.ndim - 2]
    keep = np.broadcast_to(scored_steps(site), terms.shape[2:])
    constant = keep & (terms == terms[:1, :1]).all((0, 1)) & (terms.shape[0] * terms.shape[1] > 1)
    if constant.any() and (constant == keep).all():
        warnings.warn(
            f"Every draw gives '{name}' the same likelihood, as a point estimate does, so `az.loo` "
            "cannot use it.",
            stacklevel=4,
        )
        constant[:] = False
    elif constant.any():
        warnings.warn(
            f"{constant.sum()} step(s) of '{name}' do not depend on any parameter, which breaks "
            "`az.loo`, so they are left out. Models are comparable only on the same steps: move "
            "the first values into `prefix=` in each of them.",
            stacklevel=4,
        )
    keep = keep & ~constant
    values = np.broadcast_to(np.asarray(site["value"]), draws.shape[2:])
    labels = {"chain": np.arange(terms.shape[0]), "draw": np.arange(terms.shape[1])}
    labels |= axes.labels
    used = [keep.any(tuple(set(range(keep.ndim)) - {axis})) for axis in range(keep.ndim)]
    if keep[np.ix_(*used)].all():
        selection = dict(zip(point_dims, used))
    else:
        selection = {
            dim: xr.Variable(f"{name}_step", i) for dim, i in zip(point_dims, keep.nonzero())
        }
    arrays = []
    for array, names in zip(
        (terms, draws, values), (["chain", "draw", *point_dims], ["chain", "draw", *dims], dims)
    ):
        labelled = xr.DataArray(array, {dim: labels[dim] for dim in names}, names).isel(selection)
        if (stacked := f"{name}_step") in labelled.dims:
            labelled = labelled.assign_coords({stacked: np.arange(keep.sum())})
        arrays.append(labelled)
    return arrays


def _like(observed: "DataArray", terms: np.ndarray) -> "DataArray":
    """Another site's log-likelihood, with the dims that ArviZ gave its data."""
    import xarray as xr

    shape = terms.shape[2:]
    matches = observed.shape[: len(shape)] == shape
    dims = (
        observed.dims[: len(shape)]
        if matches
        else [f"{observed.name}_term_{i}" for i in range(len(shape))]
    )
    labels = {"chain": np.arange(terms.shape[0]), "draw": np.arange(terms.shape[1])}
    labels |= {str(dim): observed[dim].values for dim in dims if matches}
    return xr.DataArray(terms, labels, ["chain", "draw", *dims])


def _merged(given: "Dataset | None", arrays: dict[str, "DataArray"], attrs: dict) -> "Dataset":
    """A coordinate that two arrays fill differently gets the later one's name: xarray would pad."""
    import xarray as xr

    dataset = xr.Dataset(attrs=attrs) if given is None else given.copy()
    for name, array in arrays.items():
        if name in dataset:
            raise ValueError(f"'{name}' is the name of two arrays in one group. Rename your own.")
        shared = [c for c in array.coords if c in dataset.coords]
        clashes = [c for c in shared if not array[c].variable.equals(dataset[c].variable)]
        dataset[name] = array.rename({c: f"{name}_{c}" for c in clashes})
    return dataset
