"""Effect handlers: forecasts, and non-centred latent series."""

import copy
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PyTree
from numpyro.infer.reparam import Reparam
from numpyro.primitives import Messenger

from ._arrays import as_count
from ._event import Event, squeeze_single_output
from ._packing import Packed, Skeleton
from ._probe import trace_dependence
from ._sampling import generate
from ._sites import convert_data, is_observed, rewrap, unwrap
from .heads._base import conditional


class forecast(Messenger):
    """Beside each observed autoregressive site `y`, samples its next steps as `y_forecast`.

    Use it under `Predictive`, and pass the model the data that it was fitted to. Draws have
    shape `(..., horizon, *step_shape)`, and start from each series' own end.

    Args:
        model: A NumPyro model.
        horizon: How many steps to draw.
        covariates: The new rows, `(..., horizon, C)`, or a dict of them by site.
    """

    def __init__(self, model: Callable[..., Any], horizon: int, *, covariates: Any = None) -> None:
        super().__init__(model)
        self.horizon, self.covariates = as_count("horizon", horizon), covariates

    def __enter__(self) -> None:
        self._observed: dict[str, Any] = {}
        super().__enter__()

    def process_message(self, msg: dict[str, Any]) -> None:
        convert_data(msg)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if is_observed(msg) and (d := unwrap(msg["fn"])[0]) is not None:
            self._observed[msg["name"]] = d, msg["value"]

    def __exit__(self, error_type: Any, *details: Any) -> None:
        super().__exit__(error_type, *details)
        observed, self._observed = self._observed, {}
        if error_type is not None:
            return
        if not observed:
            raise ValueError(
                "The model observes no AutoregressiveDistribution, so there is nothing to "
                "continue. Pass it the data, as when it was fitted."
            )
        rows = self.covariates
        if not isinstance(rows, dict):
            takers = [name for name, (d, _) in observed.items() if d.covariates is not None]
            rows = dict.fromkeys(takers or observed, rows)
        if unknown := sorted(rows.keys() - observed.keys()):
            raise ValueError(f"`covariates` names {unknown}, but the sites are {list(observed)}.")
        for name, (d, value) in observed.items():
            future = d.forecast(value, self.horizon, covariates=rows.get(name))
            numpyro.sample(f"{name}_forecast", future)


_LOCATION_SCALE = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.MultivariateNormal,
)


class InnovationReparam(Reparam):
    """Non-centres a latent series, in `numpyro.handlers.reparam`.

    It samples the standardised innovations as `<name>_base`, with the series' shape, and runs
    the recursion on them. The head must be of a location-scale family, with any `df` fixed.
    """

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        if obs is not None:
            return fn, obs
        d, _ = unwrap(fn)
        if d is None:
            raise TypeError(
                f"InnovationReparam needs an AutoregressiveDistribution, but '{name}' is a "
                f"{type(fn).__name__}."
            )
        layout, head = d._events.layout, d._events.aligned()["head"]
        innovations = d._rebuild(
            network=Packed.of(_Blank(layout.outputs)),
            head=Packed.of(_Standardized(head.value), head.ranks),
            expanded=d.batch_shape,
            **dict.fromkeys(("prefix", "covariates", "context", "lengths", "prefix_lengths")),
        )
        base = numpyro.sample(f"{name}_base", rewrap(fn, innovations))
        return None, d._events.map(_from_innovations, (base, d.event_dim))


class _Blank(eqx.Module):
    """A network whose outputs are all zero."""

    outputs: Skeleton = eqx.field(static=True)

    def __call__(self, x: Array) -> PyTree:
        return jax.tree.map(lambda a: jnp.zeros((len(x), *a.shape), a.dtype), self.outputs.tree)


class _Standardized(eqx.Module):
    """The head with location 0 and scale 1."""

    head: Any

    def __call__(self, outputs: PyTree, position: Any) -> dist.Distribution:
        step = conditional(self.head, outputs, position)
        inner = _location_scale(step)
        if isinstance(inner, dist.Normal | dist.MultivariateNormal):
            return dist.Normal(jnp.zeros(step.event_shape)).to_event()
        standard = copy.copy(inner)
        standard.loc, standard.scale = jnp.zeros(step.event_shape), jnp.ones(step.event_shape)
        return standard.to_event(step.event_dim)


def _location_scale(step: Any) -> Any:
    inner = step.base_dist if isinstance(step, dist.Independent) else step
    if not isinstance(inner, _LOCATION_SCALE):
        raise NotImplementedError(
            "InnovationReparam needs a head that gives one of NumPyro's location-scale families "
            f"({', '.join(family.__name__ for family in _LOCATION_SCALE)}), but got "
            f"{type(inner).__name__}. For a positive series, model its log."
        )
    return inner


def _from_innovations(event: Event, innovations: Array) -> Array:
    def shape_parameters(outputs: PyTree) -> list[Array]:
        return jax.tree.leaves(_Standardized(event.head)(squeeze_single_output(outputs), 0))

    if any(jax.tree.leaves(trace_dependence(shape_parameters, event.layout.outputs.tree)[1])):
        raise NotImplementedError(
            "InnovationReparam needs innovations that do not depend on the past, but the network "
            "sets the head's `df`. Fix it in the head, as in `StudentT(df=4.0)`."
        )

    def draw(step: Any, noise: Array) -> Array:
        step = _location_scale(step)
        return step.loc + (step.scale_tril @ noise if step.event_shape else step.scale * noise)

    return event.to_stored(generate(event, draw, event.to_steps(innovations)))
