"""Finds a model that carries later values of its data into earlier steps.

A refit cuts the likelihood, but the model's own code still gets the whole series, and may take a
scale, a prior or a prefix from it. So the later values are changed, and all that a forecast rests
on must stay as it was.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from .._base.containers import as_array, is_instance
from .._numpyro.gaps import Gaps
from .._numpyro.sites import Trace, unwrap
from .refits import Refits

Facts = dict[str, np.ndarray]


def _facts(trace: Trace, refits: Refits, origin: int, horizon: int) -> Facts:
    """All that the posterior and the forecast at `origin` are made of, at one draw."""
    facts, cutoffs = {}, refits.cutoffs(origin)
    for name, site in trace.items():
        if site["type"] != "sample" or isinstance(site["fn"], Gaps):
            continue
        d = unwrap(site["fn"])[0]
        if d is None or name not in cutoffs:
            facts[f"the density of '{name}'"] = site["fn"].log_prob(site["value"])
            continue
        for i, leaf in enumerate(jax.tree.leaves(d.transform)):
            facts[f"parameter {i} of the `transform` of '{name}'"] = leaf
        if d.prefix is not None:
            facts[f"the `prefix` of '{name}'"] = d.prefix
        if d.covariates is not None:
            unused = refits.steps - origin - horizon * (name == refits.name)
            rows = d.covariates[..., : max(d.covariates.shape[-2] - unused, 0), :]
            facts[f"the `covariates` of '{name}'"] = rows
        terms = np.asarray(d.step_log_probs(site["value"]))
        terms = terms.reshape(-1, refits.sizes[name])[:, : int(cutoffs[name])]
        facts[f"the earlier values or terms of '{name}'"] = terms
    return {name: np.asarray(values, float) for name, values in facts.items()}


def _with_other_future(data: Any, axis: int, count: int) -> Any:
    """`data` with each of its last `count` values as the least one before them. Gaps stay."""
    values = np.moveaxis(np.array(as_array("data", data), float), axis, -1)
    least = np.fmin.reduce(values[..., :-count], -1, keepdims=True)
    is_changed = np.zeros(values.shape, bool)
    is_changed[..., -count:] = np.isfinite(values[..., -count:] + least)
    is_changed = np.moveaxis(is_changed, -1, axis)
    sources = np.moveaxis(np.broadcast_to(least, values.shape), -1, axis)
    if is_instance(data, "pandas", "Series") or is_instance(data, "pandas", "DataFrame"):
        return data.astype(float).mask(is_changed, sources)
    if is_instance(data, "xarray", "DataArray"):
        return data.copy(data=np.where(is_changed, sources, data))
    changed = data.copy() if isinstance(data, np.ndarray) else np.array(as_array("data", data))
    changed[is_changed] = sources[is_changed]
    return changed


def _time_axes(data: Any, steps: int) -> list[int]:
    """The axes of an argument that are long enough to hold the series."""
    try:
        return [axis for axis, size in enumerate(as_array("data", data).shape) if size >= steps]
    except (TypeError, ValueError):  # It holds no numbers, or not only those.
        return []


def _columns(data: Any) -> list[tuple[Any, Any]]:
    """The arrays in an argument, each with a function that puts another in its place."""
    if isinstance(data, dict):
        return [(v, lambda new, k=k: data | {k: new}) for k, v in data.items()]
    found = [(data, lambda new: new)]
    if is_instance(data, "pandas", "DataFrame") and data.shape[1] <= len(data):

        def put(name: Any, new: Any) -> Any:
            frame = data.copy()
            frame[name] = new
            return frame

        found += [(v, lambda new, k=k: put(k, new)) for k, v in data.items()]
    return found


def refuse_leaks(refits: Refits, origin: int, horizon: int) -> None:
    posterior, name = refits.posterior, refits.name
    given: dict[Any, Any] = dict(enumerate(posterior.args)) | posterior.kwargs
    expected = _facts(refits.trace, refits, origin, horizon)
    original = np.asarray(refits.trace[name]["value"], float)

    def leak(changes: dict[Any, Any]) -> str | None:
        """What moves with this change, or None if it does not change the series at all."""
        arguments = given | changes
        args = tuple(arguments.pop(i) for i in range(len(posterior.args)))
        try:
            trace = replace(posterior, args=args, kwargs=arguments).first_trace()
            found = _facts(trace, refits, origin, horizon)
        except (TypeError, ValueError):  # The model refuses the change, so this was not its series.
            return None
        if _agree(original, np.asarray(trace[name]["value"], float)):
            return None
        return next((what for what in expected if not _agree(expected[what], found[what])), "")

    for argument, value in given.items():
        # Which part of it is the series, and along which axis, is not known. One reading that
        # changes only the series' future clears it.
        verdicts = (
            leak({argument: put(_with_other_future(data, axis, refits.steps - origin))})
            for data, put in _columns(value)
            for axis in _time_axes(data, refits.steps)
        )
        worst = None
        for verdict in verdicts:
            if verdict == "":
                break
            worst = verdict or worst
        else:
            if worst:
                raise ValueError(
                    f"The forecast from step {origin} would see its future: {worst} changes with "
                    f"the later values of the model's argument {argument!r}. Take scales, priors "
                    "and the prefix from the values before `min_observations` alone."
                )


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(
        a, b, rtol=1e-5, atol=1e-5 * min(1, np.nanmax(np.abs(a), initial=0)), equal_nan=True
    )
