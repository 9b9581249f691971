"""Runs a fitted model again at each posterior draw."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.infer import MCMC, SVI, Predictive
from numpyro.primitives import Messenger

from .._base.compiling import light_jit
from .._base.private_names import has_run, model_arguments, trace_dependence
from .sites import Site, Trace, convert_data


class _WholePlates(Messenger):
    """Turns subsampling off: every observation is scored."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)


class _WithArrays(Messenger):
    def process_message(self, msg: Site) -> None:
        convert_data(msg)


@dataclass(frozen=True)
class Posterior:
    """A model, its arguments, and draws with chain and draw axes."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    draws: dict[str, Any]

    @classmethod
    def of_mcmc(cls, mcmc: Any) -> "Posterior":
        if not isinstance(mcmc, MCMC):
            raise TypeError(f"Expected a NumPyro `MCMC` that has run, but got {mcmc!r:.80}.")
        if not has_run(mcmc):
            raise ValueError("This `MCMC` has no draws yet. Call `mcmc.run(key, ...)` first.")
        if getattr(mcmc.sampler, "model", None) is None:
            raise ValueError("This `MCMC` has no model to replay. Build its kernel from a model.")
        return cls(mcmc.sampler.model, *model_arguments(mcmc), mcmc.get_samples(True))

    @classmethod
    def of_svi(
        cls,
        key: PRNGKeyArray,
        svi: SVI,
        svi_result: Any,
        model_args: tuple[Any, ...] = (),
        model_kwargs: dict[str, Any] | None = None,
        num_samples: int = 1000,
    ) -> "Posterior":
        params, kwargs = svi_result.params, svi.static_kwargs | (model_kwargs or {})
        model = _WholePlates(handlers.substitute(svi.model, params))
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(*model_args, **kwargs)
        latent = [
            name
            for name, site in trace.items()
            if site["type"] == "deterministic"
            or (site["type"] == "sample" and not site["is_observed"])
        ]
        guide = _WholePlates(svi.guide)
        predictive = Predictive(
            model, guide=guide, params=params, num_samples=num_samples, return_sites=latent
        )
        draws = predictive(key, *model_args, **kwargs)
        return cls(model, tuple(model_args), kwargs, {k: v[None] for k, v in draws.items()})

    @property
    def sample_shape(self) -> tuple[int, int]:
        return np.shape(next(iter(self.draws.values())))[:2]

    def trace(self, draw: dict[str, Any], key: PRNGKeyArray) -> Trace:
        def latent_value(site: Site) -> Any:
            return draw.get(site["name"]) if site["type"] == "sample" else None

        model = handlers.substitute(
            handlers.seed(_WithArrays(self.model), key), substitute_fn=latent_value
        )
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def first_trace(self) -> Trace:
        return self.trace({k: v[0, 0] for k, v in self.draws.items()}, jax.random.key(0))

    def require_draws(self, fn: Callable[[Trace], PyTree]) -> None:
        """Raises if `fn` depends on a site without draws, which would come from its prior."""
        trace, draw = self.first_trace(), {k: v[0, 0] for k, v in self.draws.items()}
        absent = {
            name: site["value"]
            for name, site in trace.items()
            if site["type"] == "sample" and not site["is_observed"] and name not in draw
        }
        if not absent:
            return
        key = jax.random.key(0)
        _, (used,) = trace_dependence(lambda absent: fn(self.trace(draw | absent, key)), absent)
        if needed := [name for name in absent if any(jax.tree.leaves(used[name]))]:
            raise ValueError(
                f"The likelihood depends on {needed}, of which the run kept no draws. Do not leave "
                "them out with `extra_fields`, and sample discrete ones with `DiscreteHMCGibbs`."
            )

    def map(self, fn: Callable[[Trace, PRNGKeyArray], Any], key: PRNGKeyArray) -> Any:
        """`fn(trace, key)` at each draw, one at a time so that memory stays bounded."""
        shape = self.sample_shape

        def at_draw(given: tuple[dict[str, Any], PRNGKeyArray]) -> Any:
            model_key, own_key = jax.random.split(given[1])
            return fn(self.trace(given[0], model_key), own_key)

        @light_jit
        def at_all(draws: dict[str, Any], key: PRNGKeyArray) -> Any:
            count = shape[0] * shape[1]
            flat = {name: v.reshape(count, *v.shape[2:]) for name, v in draws.items()}
            results = jax.lax.map(at_draw, (flat, jax.random.split(key, count)))
            return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), results)

        return at_all(self.draws, key)
