"""An MCMC kernel for gaps in discrete data."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.infer import HMC, Gibbs, HMCGibbs
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from .._util.columns import CLASS, Rows, Scale
from .._util.compat import depends_on
from .._util.supports import finite_range
from ..distribution import AutoregressiveDistribution, events_of, layout_of
from ..heads._cells import scales_in
from .latent_gaps import DiscreteGaps, started_gaps
from .sites import Model, Site, Trace, series_of_gaps, unwrap


class GapGibbs(HMCGibbs):
    """An MCMC kernel that updates the discrete gaps that `observe` declares, between NUTS's steps.

    Each gap takes two Metropolis steps: a draw given its past, and a small jump. Gaps that cannot
    affect each other take theirs together: those in different series, and those further apart than
    the network's lags.

    Args:
        kernel: The `NUTS` or `HMC` for all the other sites.
    """

    def __init__(self, kernel: HMC) -> None:
        if not isinstance(kernel, HMC) or kernel.model is None:
            raise TypeError(f"`kernel` must be a NUTS or HMC of a model, but got {kernel!r:.80}.")
        Gibbs.__init__(self, [(_GapUpdates(kernel.model), _gap_sites), (kernel, None)])

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "hmc_state.diverging"

    # NumPyro's own Gibbs kernels refuse vectorised chains.
    def init(
        self, rng_key: PRNGKeyArray, num_warmup: int, params: PyTree, *model: Any, **given: Any
    ) -> PyTree:
        def start(key: PRNGKeyArray, params: PyTree) -> PyTree:
            with handlers.substitute(substitute_fn=started_gaps):
                return HMCGibbs.init(self, key, num_warmup, params, *model, **given)

        return (start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, params)

    def sample(self, state: PyTree, model_args: tuple, model_kwargs: dict) -> PyTree:
        def step(state: PyTree) -> PyTree:
            return HMCGibbs.sample(self, state, model_args, model_kwargs)

        return (step if is_prng_key(state.rng_key) else jax.vmap(step))(state)


def _gap_sites(trace: Trace) -> list[str]:
    if names := [name for name, site in trace.items() if isinstance(site.get("fn"), DiscreteGaps)]:
        return names
    raise ValueError(
        "GapGibbs found no discrete gap. Pass the data to `ardist.observe`, with NaN at the gaps. "
        "For real values, a filter or data without gaps, use NUTS alone."
    )


class _State(NamedTuple):
    z: dict[str, Array]
    rng_key: PRNGKeyArray


class _GapUpdates(MCMCKernel):
    """The block of the gaps. NumPyro passes the other sites' values among the model's keywords."""

    sample_field = "z"

    def __init__(self, model: Model) -> None:
        self.model = model

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> Self:
        kernel = copy.copy(self)
        kernel.model = wrapper(self.model)
        return kernel

    def refresh(self, state: _State, model_args: tuple, model_kwargs: dict) -> _State:
        return state

    def _sweeps(self, values: dict[str, Array], args: tuple, kwargs: dict) -> dict[str, _Sweep]:
        def sweep(name: str) -> _Sweep:
            def run(own: Array) -> Trace:
                model = handlers.substitute(handlers.seed(self.model, 0), values | {name: own})
                return handlers.trace(model).get_trace(*args, **kwargs)

            return _Sweep(run, name, values[name])

        return {name: sweep(name) for name in values}

    def init(
        self, rng_key: PRNGKeyArray, num_warmup: int, params: PyTree, args: tuple, kwargs: dict
    ) -> _State:
        sweeps = self._sweeps(params, args, kwargs)
        return _State({name: sweep.start(params[name]) for name, sweep in sweeps.items()}, rng_key)

    def sample(self, state: _State, model_args: tuple, model_kwargs: dict) -> _State:
        values, (rng_key, *keys) = dict(state.z), jax.random.split(state.rng_key, len(state.z) + 1)
        for name, key in zip(state.z, keys):
            values[name] = self._sweeps(values, model_args, model_kwargs)[name](key, values[name])
        return _State(values, rng_key)


def _log_prob(site: Site) -> Array:
    log_prob = site["fn"].log_prob(site["value"])
    return jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)


def _colouring(series: np.ndarray, steps: np.ndarray, memory: float) -> np.ndarray:
    """A graph colouring of the gaps: no two of one colour are within `memory` steps."""
    colours = np.zeros(len(steps), int)
    latest: dict[int, list[int]] = {}  # by series, the step at which each colour was last given
    for gap in np.argsort(steps, kind="stable"):
        used = latest.setdefault(series[gap], [])
        free = (colour for colour, step in enumerate(used) if steps[gap] - step > memory)
        colours[gap] = colour = next(free, len(used))
        used[colour : colour + 1] = [steps[gap]]
    return colours


class _Sweep:
    """Updates the gaps of one site. `run` traces the model at given values of them."""

    def __init__(self, run: Callable[[Array], Trace], name: str, values: Array) -> None:
        self.run, trace = run, run(values)
        self.name = series_of_gaps(trace)[name]
        self.prior: DiscreteGaps = trace[name]["fn"]
        d, gaps = unwrap(trace[self.name]["fn"])[0], self.prior.gaps
        assert isinstance(d, AutoregressiveDistribution)
        self.d, self.steps = d, layout_of(d).steps
        self.batch = gaps.shape[: -d.event_dim]
        order = np.arange(self.steps) if d.order is None else np.asarray(d.order)
        self.order = np.broadcast_to(order, (*self.batch, self.steps)).reshape(-1, self.steps)
        self.series, stored = np.divmod(np.flatnonzero(gaps) // math.prod(d.step_shape), self.steps)
        self.at = self.order.argsort(1)[self.series, stored]
        # If anything else reads the gaps, such as another site, they are updated one at a time.
        self.is_only_reader = np.broadcast_shapes(d.batch_shape, self.batch) == self.batch
        self.has_own_conditionals = self.is_only_reader and not d.step_shape
        self.is_only_reader &= not depends_on(lambda v: self._scores(v)[1], values)
        memory = events_of(d).memory
        self.colours = np.arange(len(self.at))
        if self.is_only_reader:
            self.colours = _colouring(self.series, self.at, math.inf if memory is None else memory)

    def _scores(self, values: Array) -> tuple[Array, Array]:
        """The series' terms in the order of generation, and the log density of all else."""
        trace = self.run(values)
        sites = [s for name, s in trace.items() if s["type"] == "sample" and name != self.name]
        rest = sum(
            (_log_prob(s) for s in sites if not isinstance(s["fn"], DiscreteGaps)), jnp.zeros(())
        )
        own = trace[self.name]
        if not self.is_only_reader:
            return jnp.zeros(self.order.shape), rest + _log_prob(own)
        d, mask = unwrap(own["fn"])
        assert d is not None
        weights = jnp.broadcast_to(
            mask * (1.0 if own["scale"] is None else own["scale"]), self.batch
        )
        terms = d.step_log_probs(own["value"]).reshape(self.order.shape)
        terms = jnp.where(weights.reshape(-1, 1) == 0, 0, weights.reshape(-1, 1) * terms)
        return jnp.take_along_axis(terms, self.order, 1), rest

    def start(self, drawn: Array) -> Array:
        """The nearest observed values, in each series where those are possible."""
        guess = jnp.asarray(self.prior.guess[self.prior.gaps], drawn.dtype)
        terms, rest = self._scores(guess)
        return jnp.where(jnp.isfinite(terms.sum(1) + rest)[self.series], guess, drawn)

    def _log_ratios(self, changes: Array, is_active: Array) -> Array:
        """For each active gap, the change of the terms from its step to the next active gap's."""
        marks = jnp.zeros(self.order.shape, int).at[self.series, self.at].max(is_active * self.at)
        rows = np.arange(len(self.order))[:, None]
        return (
            jnp.zeros_like(changes)
            .at[rows, lax.cummax(marks, 1)]
            .add(changes)[self.series, self.at]
        )

    def _proposals(self, key: PRNGKeyArray) -> tuple[Array, Callable[[Array], Array]]:
        """A draw of each gap given its past, and their log density.

        Earlier gaps are held at their first guess, so that one draw serves a whole sweep.
        """
        prior = self.prior
        given = self.d.conditionals(prior.guess)

        def log_prob(values: Array) -> Array:
            return given.log_prob(prior.filled(values))[prior.gaps]

        return given.sample(key)[prior.gaps], log_prob

    def _jumps(self, key: PRNGKeyArray, values: Array) -> Array:
        """Symmetric proposals: any class, or a step of about the size of the series' own."""
        if (bounds := finite_range(self.d.support)) is not None:
            low, high = (
                jnp.broadcast_to(b, self.prior.gaps.shape)[self.prior.gaps] for b in bounds
            )
            return jax.random.randint(key, values.shape, low, high + 1, values.dtype)
        size_key, key = jax.random.split(key)
        if (scales := scales_in(self.d.head)) is None:
            sizes = jnp.asarray(self._sizes_of_changes())
        else:  # The rest of its row may leave a cell any share of its column's spread.
            sizes = self._spreads_of_columns(scales) ** jax.random.uniform(size_key, values.shape)
        jump = jax.random.normal(key, values.shape) * sizes
        return values + (jnp.sign(jump) * jnp.ceil(jnp.abs(jump))).astype(values.dtype)

    def _sizes_of_changes(self) -> np.ndarray:
        """For each gap, that of its own entry from step to step, since entries differ in units."""
        by_series = self.prior.guess.reshape(len(self.order), self.steps, -1).astype(float)
        sizes = np.sqrt((np.diff(by_series, axis=1) ** 2).sum(1) / self.steps)
        return np.maximum(sizes[self.series, np.flatnonzero(self.prior.gaps) % sizes.shape[1]], 1)

    def _spreads_of_columns(self, scales: Rows) -> Array:
        scale = Scale.of(jnp.array(scales))
        of_numbers = scale.value(jnp.ones(())) - scale.value(-jnp.ones(()))
        spreads = jnp.where(scale.kind == CLASS, scale.high, of_numbers)
        return jnp.maximum(spreads, 2)[np.flatnonzero(self.prior.gaps) % self.steps]

    def _step(self, key: PRNGKeyArray, values: Array, proposed: Array, log_odds: Array) -> Array:
        """One Metropolis step for every gap, colour by colour."""
        support = self.d.support.base_constraint
        is_possible = jnp.broadcast_to(support(self.prior.filled(proposed)), self.prior.gaps.shape)
        proposed = jnp.where(
            is_possible[self.prior.gaps] & self.prior.respects_bounds(proposed), proposed, values
        )
        thresholds = jnp.log(jax.random.uniform(key, values.shape)) - log_odds

        def update(colour: Array, values: Array) -> Array:
            is_active = self.colours == colour
            tried = jnp.stack([values, jnp.where(is_active, proposed, values)])
            (old, new), rest = lax.map(self._scores, tried)
            log_ratios = (
                self._log_ratios(jnp.where(new == old, 0, new - old), is_active) + rest[1] - rest[0]
            )
            return jnp.where(is_active & (log_ratios > thresholds), proposed, values)

        return lax.fori_loop(0, int(self.colours.max()) + 1, update, values)

    def __call__(self, key: PRNGKeyArray, values: Array) -> Array:
        keys = jax.random.split(key, 4)
        if self.has_own_conditionals:
            proposed, log_prob = self._proposals(keys[0])
            values = self._step(keys[1], values, proposed, log_prob(values) - log_prob(proposed))
        return self._step(keys[3], values, self._jumps(keys[2], values), jnp.zeros(()))
