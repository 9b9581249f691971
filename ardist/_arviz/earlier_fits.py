"""The posterior of an earlier fit, from its ArviZ data, on data that may have grown since."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpyro.primitives import Messenger

from .._data.frames import show
from .._numpyro.sites import Site, is_latent
from .._posterior.posterior import Posterior, WholePlates
from .groups import label

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def group_of(data: Any, name: str) -> "Dataset | None":
    """From a `DataTree` of ArviZ 1.x, or an `InferenceData` of 0.x."""
    group = getattr(data, name, None)
    return group.to_dataset() if hasattr(group, "children") else group  # type: ignore[union-attr]


class _FirstDraw(Messenger):
    """Gives each site its first draw, and notes all the draws under the site's own name."""

    def __init__(self, model: Callable[..., Any], saved: "Dataset") -> None:
        super().__init__(model)
        self.saved, self.draws = saved, dict[str, np.ndarray]()

    def process_message(self, msg: Site) -> None:
        if not (is_latent(msg) or msg["type"] in ("param", "deterministic")):
            return
        name, is_needed = msg["name"], msg["type"] != "deterministic"
        own = next((k for k in (label(name), name.replace("/", ".")) if k in self.saved), None)
        draws = None if own is None else self.saved[own].transpose("chain", "draw", ...).to_numpy()
        shape = msg["fn"].shape() if is_latent(msg) else np.shape(msg["value"])
        if draws is not None and (draws.shape[2:] == shape or msg["type"] == "param"):
            self.draws[name] = draws
            msg["value"] = draws[0, 0] if is_needed else msg["value"]
        elif is_needed:
            found = "no draws" if draws is None else f"draws of shape {draws.shape[2:]}"
            raise ValueError(
                f"On these data the model needs values of '{name}' of shape {shape}, but the fit "
                f"has {found}. Pass the same series. New rows that need latent values, as a latent "
                "series or a new gap does, need a posterior of their own: fit again."
            )


def posterior_of_arviz(
    data: Any,
    model: Callable[..., Any] | None = None,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Posterior:
    if (saved := group_of(data, "posterior")) is None:
        raise TypeError(
            f"Expected a NumPyro `MCMC` that has run, an `SVI` or ArviZ data, but got {data!r:.80}."
        )
    if model is None:
        raise TypeError("ArviZ data hold no model. Pass it as `model=`, with its `model_args=`.")
    shape = (saved.sizes["chain"], saved.sizes["draw"])
    handler = _FirstDraw(WholePlates(model), saved)
    posterior = Posterior(handler, tuple(model_args), model_kwargs or {}, {}, shape)
    posterior.first_trace()
    return replace(posterior, model=WholePlates(model), draws=handler.draws)


def _by_labels(terms: "DataArray") -> Any:
    """The first draw's terms, by their coordinates, whether or not the steps share one dim."""
    first = terms.isel(chain=0, draw=0, drop=True)
    keys = [k for k in first.coords if not str(k).endswith("_step")]
    return first.to_dataframe("term").reset_index().set_index(sorted(map(str, keys)))["term"]


def refuse_another_past(earlier: Any, groups: dict[str, "Dataset"]) -> None:
    """The draws hold only if the steps that were fitted still have the same terms."""
    old, new = group_of(earlier, "posterior"), groups["posterior"]
    assert old is not None
    for dim in old.indexes.keys() & new.indexes.keys() - {"chain", "draw"}:
        before, now = old.indexes[dim], new.indexes[dim]
        if before.dtype.kind == now.dtype.kind == "O" and not before.equals(now):
            raise ValueError(
                f"The fit is for {show(before)}, but the data have {show(now)}. Fit again."
            )
    for name, terms in (group_of(earlier, "log_likelihood") or {}).items():
        if name not in groups["log_likelihood"] or terms.ndim == 2:
            continue
        before, now = _by_labels(terms), _by_labels(groups["log_likelihood"][name])
        if before.index.nlevels != now.index.nlevels:
            continue  # `az.from_numpyro` has one term for each series.
        if not np.allclose(before, now.reindex(before.index), 1e-3, 1e-3):
            raise ValueError(
                f"The steps of '{name}' that were fitted are missing now, or have other terms: the "
                "earlier values, the model, or a scale that it takes from the data have changed. "
                "Keep those as they were, or fit again."
            )
