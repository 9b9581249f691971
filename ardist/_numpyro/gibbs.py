"""Defines `GapGibbs`, the MCMC kernel that samples the gaps in discrete data."""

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
from ..heads._cells import table_scales_of
from .latent_gaps import DiscreteGaps, initial_discrete_gaps
from .sites import Model, Site, Trace, series_of_gaps, unwrap


class GapGibbs(HMCGibbs):
    """An MCMC kernel that samples the gaps in counts or classes, between the steps of NUTS.

    `observe` makes the gaps and the censored values of a discrete autoregressive series the latent
    site `<name>_missing`, which NUTS alone cannot sample. In each iteration this kernel gives every
    gap two Metropolis updates. The first proposes a draw given the gap's past, and is skipped for
    vector steps. The second proposes a small symmetric jump.

    Gaps that cannot affect each other are updated together: those in different series, and those
    further apart than the network's lags. If another site reads the filled series, the gaps are
    updated one by one, which is far slower. Each proposal changes a single value, so the chain
    mixes slowly where neighbouring gaps almost determine each other.

    Args:
        kernel: A `NUTS` or an `HMC` of the model, which samples all the other sites.

    Examples:
        >>> from numpyro.infer import MCMC, NUTS
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(cases):
        ...     coef = numpyro.sample("coef", dist.Normal(0, 0.5))
        ...     network = networks.Transformed(networks.AR(coef, 0.6), jnp.log1p)
        ...     d = AutoregressiveDistribution(network, heads.Poisson(), len(cases))
        ...     ardist.observe("cases", d, cases)
        >>> kernel = ardist.GapGibbs(NUTS(model))
        >>> mcmc = MCMC(kernel, num_warmup=50, num_samples=100, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), np.array([3, 5, np.nan, np.nan, 2, 1]))
        >>> mcmc.get_samples()["cases_missing"].shape  # 100 draws of the 2 gaps
        (100, 2)
    """

    def __init__(self, kernel: HMC) -> None:
        if not isinstance(kernel, HMC) or kernel.model is None:
            raise TypeError(f"`kernel` must be a NUTS or HMC of a model, but got {kernel!r:.80}.")
        Gibbs.__init__(self, [(_GapUpdates(kernel.model), _gap_sites), (kernel, None)])

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "hmc_state.diverging"

    # NumPyro's Gibbs kernels refuse vectorised chains, so `init` and `sample` map over the chains.
    def init(
        self, rng_key: PRNGKeyArray, num_warmup: int, params: PyTree, *args: Any, **kwargs: Any
    ) -> PyTree:
        def init_chain(key: PRNGKeyArray, params: PyTree) -> PyTree:
            with handlers.substitute(substitute_fn=initial_discrete_gaps):
                return HMCGibbs.init(self, key, num_warmup, params, *args, **kwargs)

        if is_prng_key(rng_key):
            return init_chain(rng_key, params)
        return jax.vmap(init_chain)(rng_key, params)

    def sample(self, state: PyTree, model_args: tuple, model_kwargs: dict) -> PyTree:
        def step_chain(state: PyTree) -> PyTree:
            return HMCGibbs.sample(self, state, model_args, model_kwargs)

        if is_prng_key(state.rng_key):
            return step_chain(state)
        return jax.vmap(step_chain)(state)


def _gap_sites(trace: Trace) -> list[str]:
    """Returns the names of the sites of discrete gaps, and raises an error if there are none."""
    if names := [name for name, site in trace.items() if isinstance(site.get("fn"), DiscreteGaps)]:
        return names
    raise ValueError(
        "GapGibbs found no discrete gap. Pass the data to `ardist.observe`, with NaN at the gaps. "
        "For real values, a filter or data without gaps, use NUTS alone."
    )


class _State(NamedTuple):
    """The state of `_GapUpdates`, in which `z` holds the values of the gaps by site."""

    z: dict[str, Array]
    rng_key: PRNGKeyArray


class _GapUpdates(MCMCKernel):
    """The Gibbs block that updates the gaps.

    NumPyro passes the values of the other sites among the model's keyword arguments.
    """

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
        """Returns a sweep for each site of gaps, which holds the other such sites at `values`."""

        def sweep(name: str) -> _Sweep:
            def trace_at(gap_values: Array) -> Trace:
                seeded_model = handlers.seed(self.model, 0)
                model = handlers.substitute(seeded_model, values | {name: gap_values})
                return handlers.trace(model).get_trace(*args, **kwargs)

            return _Sweep(trace_at, name, values[name])

        return {name: sweep(name) for name in values}

    def init(
        self, rng_key: PRNGKeyArray, num_warmup: int, params: PyTree, args: tuple, kwargs: dict
    ) -> _State:
        sweeps = self._sweeps(params, args, kwargs)
        return _State({name: sweep.start(params[name]) for name, sweep in sweeps.items()}, rng_key)

    def sample(self, state: _State, model_args: tuple, model_kwargs: dict) -> _State:
        values = dict(state.z)
        rng_key, *keys = jax.random.split(state.rng_key, len(state.z) + 1)
        for name, key in zip(state.z, keys):
            sweep = self._sweeps(values, model_args, model_kwargs)[name]
            values[name] = sweep(key, values[name])
        return _State(values, rng_key)


def _scaled_log_prob(site: Site) -> Array:
    log_prob = site["fn"].log_prob(site["value"])
    return jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)


def _colouring(series: np.ndarray, steps: np.ndarray, memory: float) -> np.ndarray:
    """Colours the gaps, so that two of one series within `memory` steps never share a colour.

    `series` and `steps` give the series and the step of each gap.
    """
    colours = np.zeros(len(steps), int)
    # For each series, this lists the step of the latest gap of each colour.
    last_steps_by_series: dict[int, list[int]] = {}
    for gap in np.argsort(steps, kind="stable"):
        last_steps = last_steps_by_series.setdefault(series[gap], [])
        free_colours = [c for c, step in enumerate(last_steps) if steps[gap] - step > memory]
        if free_colours:
            colours[gap] = free_colours[0]
            last_steps[free_colours[0]] = steps[gap]
        else:
            colours[gap] = len(last_steps)
            last_steps.append(steps[gap])
    return colours


class _Sweep:
    """Gives every gap of one site its Metropolis updates.

    Args:
        trace_at: Returns the model's trace at given values of the gaps.
        name: The name of the site of gaps.
        values: The current values of the gaps.

    Attributes:
        series_name: The name of the observed site that the gaps fill.
        prior: The distribution at the site of gaps.
        d: The distribution of the observed series.
        order: The order of generation, `(series, steps)`, with all the batch axes flattened.
        gap_series: For each gap, its row in `order`.
        gap_steps: For each gap, the step at which it is generated.
        has_separable_terms: Whether the gaps affect only the terms of the series that they are in.
        can_propose_from_past: Whether `d.conditionals` gives one distribution for each gap.
        colours: For each gap, the group with which it is updated.
    """

    def __init__(self, trace_at: Callable[[Array], Trace], name: str, values: Array) -> None:
        self.trace_at = trace_at
        trace = trace_at(values)
        self.series_name = series_of_gaps(trace)[name]
        self.prior: DiscreteGaps = trace[name]["fn"]
        is_gap = self.prior.gaps
        d, _ = unwrap(trace[self.series_name]["fn"])
        assert isinstance(d, AutoregressiveDistribution)
        self.d = d
        self.steps = layout_of(d).steps
        self.batch_shape = is_gap.shape[: -d.event_dim]

        order = np.arange(self.steps) if d.order is None else np.asarray(d.order)
        self.order = np.broadcast_to(order, (*self.batch_shape, self.steps)).reshape(-1, self.steps)
        flat_positions = np.flatnonzero(is_gap) // math.prod(d.step_shape)
        self.gap_series, gap_positions = np.divmod(flat_positions, self.steps)
        self.gap_steps = self.order.argsort(1)[self.gap_series, gap_positions]

        # If anything else reads the gaps, such as another site, they are updated one at a time.
        is_scored_once = np.broadcast_shapes(d.batch_shape, self.batch_shape) == self.batch_shape
        self.can_propose_from_past = is_scored_once and not d.step_shape
        # `_log_densities` reads this flag, so the flag needs a value before the test below.
        self.has_separable_terms = is_scored_once
        self.has_separable_terms &= not depends_on(lambda x: self._log_densities(x)[1], values)
        memory = events_of(d).memory
        if self.has_separable_terms:
            self.colours = _colouring(
                self.gap_series, self.gap_steps, math.inf if memory is None else memory
            )
        else:
            self.colours = np.arange(len(self.gap_steps))

    def _log_densities(self, values: Array) -> tuple[Array, Array]:
        """Returns the series' terms in the order of generation, and the rest of the log density.

        Unless the terms are separable, they are all 0 and the rest includes the series.
        """
        trace = self.trace_at(values)
        other_sites = [
            site
            for name, site in trace.items()
            if site["type"] == "sample"
            and name != self.series_name
            and not isinstance(site["fn"], DiscreteGaps)
        ]
        other_log_prob = sum(map(_scaled_log_prob, other_sites), jnp.zeros(()))
        site = trace[self.series_name]
        if not self.has_separable_terms:
            return jnp.zeros(self.order.shape), other_log_prob + _scaled_log_prob(site)
        d, mask = unwrap(site["fn"])
        assert d is not None
        scale = 1.0 if site["scale"] is None else site["scale"]
        weights = jnp.broadcast_to(mask * scale, self.batch_shape)
        terms = d.step_log_probs(site["value"]).reshape(self.order.shape)
        terms = jnp.where(weights.reshape(-1, 1) == 0, 0, weights.reshape(-1, 1) * terms)
        return jnp.take_along_axis(terms, self.order, 1), other_log_prob

    def start(self, draws: Array) -> Array:
        """Returns the nearest observed values, or `draws` in a series where those have no mass."""
        guess = jnp.asarray(self.prior.guess[self.prior.gaps], draws.dtype)
        terms, other_log_prob = self._log_densities(guess)
        is_possible = jnp.isfinite(terms.sum(1) + other_log_prob)
        return jnp.where(is_possible[self.gap_series], guess, draws)

    def _changes_by_gap(self, term_changes: Array, is_active: Array) -> Array:
        """Sums, for each active gap, the `term_changes` from its step up to the next active gap."""
        gap_cells = self.gap_series, self.gap_steps
        active_steps = (
            jnp.zeros(self.order.shape, int).at[gap_cells].max(is_active * self.gap_steps)
        )
        rows = np.arange(len(self.order))[:, None]
        sums = jnp.zeros_like(term_changes)
        # The running maximum is the step of the latest active gap, which caused the change.
        return sums.at[rows, lax.cummax(active_steps, 1)].add(term_changes)[gap_cells]

    def _propose_from_past(self, key: PRNGKeyArray) -> tuple[Array, Callable[[Array], Array]]:
        """Returns a draw of each gap given its past, and the log density function of the proposal.

        Earlier gaps are held at their first guess, so that one draw serves a whole sweep.
        """
        prior = self.prior
        conditionals = self.d.conditionals(prior.guess)

        def log_prob(values: Array) -> Array:
            return conditionals.log_prob(prior.filled(values))[prior.gaps]

        return conditionals.sample(key)[prior.gaps], log_prob

    def _propose_jumps(self, key: PRNGKeyArray, values: Array) -> Array:
        """Returns symmetric proposals: any class, or a jump of the size of the series' changes."""
        if (bounds := finite_range(self.d.support)) is not None:
            is_gap = self.prior.gaps
            low, high = (jnp.broadcast_to(bound, is_gap.shape)[is_gap] for bound in bounds)
            return jax.random.randint(key, values.shape, low, high + 1, values.dtype)
        size_key, key = jax.random.split(key)
        if (column_scales := table_scales_of(self.d.head)) is None:
            sizes = jnp.asarray(self._typical_changes())
        else:
            # Given the rest of its row, a table's cell may keep any share of its column's spread.
            spreads = self._column_spreads(column_scales)
            sizes = spreads ** jax.random.uniform(size_key, values.shape)
        jump = jax.random.normal(key, values.shape) * sizes
        return values + (jnp.sign(jump) * jnp.ceil(jnp.abs(jump))).astype(values.dtype)

    def _typical_changes(self) -> np.ndarray:
        """Returns, for each gap, the root mean square change between its series' steps, or 1.

        Each entry of a vector step is measured separately, since entries may differ in units.
        """
        by_series = self.prior.guess.reshape(len(self.order), self.steps, -1).astype(float)
        sizes = np.sqrt((np.diff(by_series, axis=1) ** 2).sum(1) / self.steps)
        gap_entries = np.flatnonzero(self.prior.gaps) % sizes.shape[1]
        return np.maximum(sizes[self.gap_series, gap_entries], 1)

    def _column_spreads(self, column_scales: Rows) -> Array:
        """Returns, for each gap in a table, the spread of its column, which is at least 2."""
        scale = Scale.of(jnp.array(column_scales))
        numeric_spreads = scale.value(jnp.ones(())) - scale.value(-jnp.ones(()))
        spreads = jnp.where(scale.kind == CLASS, scale.high, numeric_spreads)
        return jnp.maximum(spreads, 2)[np.flatnonzero(self.prior.gaps) % self.steps]

    def _metropolis_step(
        self, key: PRNGKeyArray, values: Array, proposals: Array, log_proposal_ratios: Array
    ) -> Array:
        """Accepts or rejects the proposal for every gap, one colour at a time.

        `log_proposal_ratios` is Hastings' correction, log q(values) - log q(proposals).
        """
        support = self.d.support.base_constraint
        is_gap = self.prior.gaps
        is_in_support = jnp.broadcast_to(support(self.prior.filled(proposals)), is_gap.shape)
        is_possible = is_in_support[is_gap] & self.prior.respects_bounds(proposals)
        proposals = jnp.where(is_possible, proposals, values)
        thresholds = jnp.log(jax.random.uniform(key, values.shape)) - log_proposal_ratios

        def update_colour(colour: Array, values: Array) -> Array:
            is_active = self.colours == colour
            candidates = jnp.stack([values, jnp.where(is_active, proposals, values)])
            (old_terms, new_terms), other_log_probs = lax.map(self._log_densities, candidates)
            term_changes = jnp.where(new_terms == old_terms, 0, new_terms - old_terms)
            changes = self._changes_by_gap(term_changes, is_active)
            log_ratios = changes + other_log_probs[1] - other_log_probs[0]
            return jnp.where(is_active & (log_ratios > thresholds), proposals, values)

        return lax.fori_loop(0, int(self.colours.max()) + 1, update_colour, values)

    def __call__(self, key: PRNGKeyArray, values: Array) -> Array:
        keys = jax.random.split(key, 4)
        if self.can_propose_from_past:
            proposals, log_prob = self._propose_from_past(keys[0])
            log_proposal_ratios = log_prob(values) - log_prob(proposals)
            values = self._metropolis_step(keys[1], values, proposals, log_proposal_ratios)
        proposals = self._propose_jumps(keys[2], values)
        return self._metropolis_step(keys[3], values, proposals, jnp.zeros(()))
