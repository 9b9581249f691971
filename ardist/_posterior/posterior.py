"""Runs a fitted model again at each posterior draw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.infer import HMCECS, MCMC, Gibbs
from numpyro.primitives import Messenger

from .._core.validation import check_first_values
from .._numpyro.sites import Site, Trace, convert_data, is_latent, observed_series
from .._util.arrays import is_concrete
from .._util.compat import (
    has_array_bounds,
    has_proxy,
    has_run,
    is_known_to_move,
    model_arguments,
    trace_dependence,
)
from .._util.compiling import run_once
from .._util.float64 import widened
from ..distribution import events_of

FIXED_BOUNDS = "Sample a value with fixed bounds, and shift or scale that in the model."


class WholePlates(Messenger):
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
    sample_shape: tuple[int, ...]

    @classmethod
    def of_mcmc(cls, mcmc: Any) -> "Posterior":
        if not isinstance(mcmc, MCMC):
            raise TypeError(f"Expected a NumPyro `MCMC` that has run, but got {mcmc!r:.80}.")
        steps = getattr(getattr(mcmc.last_state, "hmc_state", mcmc.last_state), "i", -1)
        if not has_run(mcmc) or (
            mcmc.last_state is mcmc.post_warmup_state and np.all(steps == mcmc.num_warmup)
        ):
            raise ValueError("This `MCMC` has no draws yet. Call `mcmc.run(key, ...)` first.")
        if getattr(mcmc.sampler, "model", None) is None:
            raise ValueError("This `MCMC` has no model to replay. Build its kernel from a model.")
        model, draws = WholePlates(mcmc.sampler.model), mcmc.get_samples(True)
        shape = np.shape(next(iter(draws.values())))[:2]
        posterior = cls(model, *model_arguments(mcmc), draws, shape)
        if isinstance(mcmc.sampler, HMCECS):
            posterior = _without_subsamples(mcmc.sampler, posterior)
        _refuse_stale_bounds(mcmc.sampler, posterior)
        return posterior

    @property
    def first_draw(self) -> dict[str, Any]:
        def first(values: Any) -> Any:  # JAX would compile two programs for each shape.
            return jax.device_put(np.asarray(values)[0, 0]) if is_concrete(values) else values[0, 0]

        return {name: first(values) for name, values in self.draws.items()}

    def trace(self, draw: dict[str, Any], key: PRNGKeyArray) -> Trace:
        draw = widened(draw) if jax.config.jax_enable_x64 else draw

        def latent_value(site: Site) -> Any:
            return draw.get(site["name"]) if site["type"] in ("sample", "param") else None

        model = handlers.substitute(
            handlers.seed(_WithArrays(self.model), key), substitute_fn=latent_value
        )
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def first_trace(self) -> Trace:
        return self.trace(self.first_draw, jax.random.key(0))

    def require_draws(self, fn: Callable[[Trace], PyTree]) -> None:
        """Raises if `fn` depends on a site without draws, which would come from its prior."""
        trace, draw = self.first_trace(), self.first_draw
        absent = values_of(trace, lambda site: is_latent(site) and site["name"] not in draw)
        if not absent:
            return
        key = jax.random.key(0)
        _, (used,) = trace_dependence(lambda absent: fn(self.trace(draw | absent, key)), absent)
        if needed := [name for name in absent if any(jax.tree.leaves(used[name]))]:
            raise ValueError(
                f"The likelihood depends on {needed}, of which the run kept no draws. Do not leave "
                "them out of the guide or with `extra_fields`, and do not enumerate them: sample "
                "discrete ones with `DiscreteHMCGibbs`."
            )

    def map(self, fn: Callable[[Trace, PRNGKeyArray], Any], key: PRNGKeyArray) -> Any:
        """`fn(trace, key)` at each draw, one at a time so that memory stays bounded."""
        shape = self.sample_shape

        def at_draw(given: tuple[dict[str, Any], PRNGKeyArray]) -> Any:
            model_key, own_key = jax.random.split(given[1])
            return fn(self.trace(given[0], model_key), own_key)

        def at_all(draws: dict[str, Any], key: PRNGKeyArray) -> Any:
            count = shape[0] * shape[1]
            flat = {name: v.reshape(count, *v.shape[2:]) for name, v in draws.items()}
            results = jax.lax.map(at_draw, (flat, jax.random.split(key, count)))
            return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), results)

        return run_once(at_all, self.draws, key)


def check_starts(trace: Trace) -> None:
    """Raises if an observed series starts too far from its network's lags of zero."""
    for name, d in observed_series(trace).items():
        check_first_values(f"'{name}'", trace[name]["value"], events_of(d))


def values_of(trace: Trace, is_wanted: Callable[[Site], bool]) -> dict[str, Any]:
    return {name: site["value"] for name, site in trace.items() if is_wanted(site)}


def moving_bounds(run: Callable[[PyTree], Trace], values: PyTree) -> list[str]:
    """The latent sites whose bounds depend on `values`."""

    def moves(name: str) -> bool:
        _, used = trace_dependence(lambda v: jax.tree.leaves(run(v)[name]["fn"].support), values)
        return any(jax.tree.leaves(used))

    supports = {name: site["fn"].support for name, site in run(values).items() if is_latent(site)}
    return [
        name
        for name, support in supports.items()
        if not support.is_discrete and has_array_bounds(support) and moves(name)
    ]


def _refuse_stale_bounds(kernel: Any, posterior: Posterior) -> None:
    trace = posterior.first_trace()
    is_replayed = any(
        site["type"] == "deterministic"
        or (is_latent(site) and is_known_to_move(site["fn"].support))
        for site in trace.values()
    )
    if is_replayed and not isinstance(kernel, Gibbs):
        return
    key = jax.random.key(0)
    if names := moving_bounds(lambda draw: posterior.trace(draw, key), posterior.first_draw):
        raise ValueError(
            f"The bounds of {names} are latent, but {type(kernel).__name__} mapped every draw "
            f"through the first ones. {FIXED_BOUNDS}"
        )


def _without_subsamples(kernel: HMCECS, posterior: Posterior) -> Posterior:
    """The deterministic sites are computed again, from all the data."""
    if not has_proxy(kernel):
        raise NotImplementedError(
            "HMCECS without a proxy favours the subsamples that fit best, so its draws are not the "
            "posterior's. Pass `proxy=HMCECS.taylor_proxy(...)`, or use NUTS on all the data."
        )
    draws = posterior.map(
        lambda at, _: {n: at[n]["value"] for n in posterior.draws}, jax.random.key(0)
    )
    return replace(posterior, draws=draws)
