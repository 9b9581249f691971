"""The interface of a network: what it may offer the distribution, and what it may require."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution

from .._util import loops
from .._util.inputs import require_takers
from .._util.parameters import Parameterized

Network = Callable[..., PyTree]  # an `AbstractNetwork`, or any callable that `as_network` adapts
Cache: TypeAlias = PyTree
Inputs = dict[str, Array]  # the keyword arguments that are passed to a network
Row = Int[Array, ""]  # the index of a row, counted from the start of the prefix

# These inputs have one entry for each row. All other inputs are shared by the rows.
ROW_INPUTS = ("covariates", "observed", "positions")


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Declares what a network offers the distribution, and what the network requires of it.

    A subclass of `AbstractNetwork` sets its `traits` to one of these records. The defaults offer
    nothing and require nothing, so they are always safe.

    Attributes:
        has_cache: The network implements `prefill`, `predict` and `absorb`, so a draw costs about
            one pass.
        cache_grows: A step costs more the larger the cache is, so the network also implements
            `reserve`, and long runs start with a small cache.
        skips_rows: The network's call takes `from_row=`, and returns only the outputs from that
            row on. The outputs of the prefix are then never computed.
        stays_finite: No run of ordinary values makes the network overflow, whatever its
            parameters. With `lengths`, its gradient then needs no guard against overflow in the
            padding, which saves time.
        vocab_size: The network reads only the integers `0..vocab_size-1`. A head or a prefix with
            other values is refused.
        memory: The largest lag that the network reads, or None if there is no limit. With a limit,
            `GapGibbs` updates distant gaps together, and `fit(window=...)` reads no further back.
            A memory of 0 allows exact gaps when the network is a regime of `filters.Switching`.
        gaps: The network's call and `prefill` take `observed=`, an array of booleans shaped like
            the rows, and read only the values that are marked True. With `"entries"` any entry of
            a vector step may be missing, and with `"steps"` only whole steps. A NaN in the prefix
            is then a gap. The network must also implement `impute`, unless it `reads_positions`.
        checks_prefix: The network cannot start from every prefix, so it implements `can_start` and
            `why_not`. When only part of the prefix exists, its call and `prefill` are passed
            `prefix_length=`.
        reads_positions: The network takes `positions=`, the position at which each row is stored.
            The prefix counts from 0, and the event follows it. One set of weights then serves
            every order, `fit` draws fresh orders, and `observed=` is allowed under any head.
            Without `gaps`, only the first gap has a conditional distribution.
        needs_loc_scale: The network's first two outputs are a loc and a log scale, so a head class
            that does not declare `is_loc_scale` is refused.
        needs_float64: The network loses too many digits in float32, so it runs in float64 even
            when JAX's floats are float32.

    Examples:
        >>> from ardist import networks
        >>> networks.Traits(memory=2).has_cache
        False
        >>> traits = networks.AR([0.5, 0.2], lags=[1, 12]).traits
        >>> traits.has_cache, traits.memory
        (True, 12)
    """

    has_cache: bool = False
    cache_grows: bool = False
    skips_rows: bool = False
    stays_finite: bool = False
    vocab_size: int | None = None
    memory: int | None = None
    gaps: Literal["steps", "entries"] | None = None
    checks_prefix: bool = False
    reads_positions: bool = False
    needs_loc_scale: bool = False
    needs_float64: bool = False


class AbstractNetwork(Parameterized):
    """The base class of networks, which map one event's earlier values to outputs for every row.

    A subclass is an Equinox module: its annotated names are its fields and the arguments of its
    constructor. Declare each parameter that has bounds or batch axes in `arg_constraints`, as a
    NumPyro distribution does. A constraint's `event_dim` says how many trailing axes belong to one
    series, and any earlier axes are batch axes. The methods always see a single series.

    Only `__call__` is required. A subclass that declares one of these `traits` also implements the
    methods beside it:

    | trait | methods |
    |-|-|
    | `has_cache` | `prefill`, `predict`, `absorb` |
    | `cache_grows` | `reserve` |
    | `gaps` | `impute`, unless the network `reads_positions` |
    | `checks_prefix` | `can_start`, `why_not` |

    A method with `**inputs` is passed `covariates=` and `context=` when, and only when, the
    distribution has them. The covariates are those of the rows that the method is given.

    A subclass that overrides the `__call__` of a concrete network keeps that network's
    requirements. It loses the network's cache, unless it overrides `predict` too.

    Examples:
        This network predicts a multiple of the mean of all the earlier values. Its cache is their
        sum.

        >>> from ardist import heads, networks
        >>> class RunningMean(networks.AbstractNetwork):
        ...     weight: jax.Array
        ...     arg_constraints = {"weight": dist.constraints.unit_interval}
        ...     traits = networks.Traits(has_cache=True)
        ...
        ...     def __call__(self, x):
        ...         earlier_sums = jnp.pad(jnp.cumsum(x), (1, 0))[:-1]
        ...         return self.weight * earlier_sums / jnp.maximum(jnp.arange(len(x)), 1)
        ...
        ...     def prefill(self, prefix, rows):
        ...         return prefix.sum()
        ...
        ...     def predict(self, cache, t):
        ...         return self.weight * cache / jnp.maximum(t, 1), cache
        ...
        ...     def absorb(self, cache, t, value):
        ...         return cache + value
        >>> network = RunningMean(jnp.array(0.5))
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(1.0), 3)
        >>> d.conditionals([4.0, 8.0, 0.0]).mean.tolist()
        [0.0, 2.0, 3.0]
        >>> d.check(jax.random.key(0)).passed
        True
    """

    # See `counts_gaps`. This flag is not a trait, because a wrapper would forward a trait.
    _counts_gaps: ClassVar[bool] = False

    @property
    def traits(self) -> Traits:
        """What the network offers and requires. A subclass may set a plain class attribute."""
        return Traits()

    @abc.abstractmethod
    def __call__(self, x: Shaped[Array, "rows *step"], *args: Any, **inputs: Any) -> PyTree:
        """Computes the outputs of all the rows at once.

        Row `t` of the outputs must depend only on `x[:t]`. It may also read its own row of the
        covariates, the earlier rows of the covariates, and the context.

        Args:
            x: The values of one event in the order of generation, with the prefix first.
            *args: Never passed by the distribution. A subclass may accept its inputs by position.
            **inputs: `covariates=` of shape `(rows, C)` and `context=` of shape `(C,)`, if the
                distribution has them, and any other keywords that `traits` asks for.

        Returns:
            An array, or a pytree of arrays, with one row for each row of `x`.
        """

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        """Returns the only `order` that the network can be used with, if there is one.

        Args:
            before: The length of the prefix.
            steps: The number of steps after the prefix.

        Returns:
            The flat position that each step must generate. The distribution refuses any other
            `order`. By default None, which allows every order.
        """
        return None

    def start_error(self, before: int) -> float:
        """Returns the error in the predicted mean that comes from starting with lags of zero.

        The distribution uses this to refuse a series that is far from zero when the prefix is too
        short for the network to forget those zeros.

        Args:
            before: The length of the prefix.

        Returns:
            The error that remains after the prefix, as a fraction of the series' level. By default
            0.
        """
        return 0.0

    def with_prefix(self, before: int) -> Self:
        """Fills in any setting that depends on the length of the prefix.

        Args:
            before: The length of the prefix.

        Returns:
            A copy of the network with those settings. By default only the networks inside this one
            are updated, each by its own `with_prefix`.
        """

        def is_inner_network(node: object) -> bool:
            return node is not self and isinstance(node, AbstractNetwork)

        def update_node(node: PyTree) -> PyTree:
            return node.with_prefix(before) if is_inner_network(node) else node

        return jax.tree.map(update_node, self, is_leaf=is_inner_network)

    def prefill(self, prefix: Shaped[Array, "n *step"], rows: int, **inputs: Array) -> Cache:
        """Reads the prefix, and builds the cache from which sampling starts.

        The sampler then calls `predict` and `absorb` in turn for each step. All three methods are
        required by the trait `has_cache`.

        Args:
            prefix: The values before the first step. There may be none.
            rows: How many rows the cache needs room for, including the prefix.
            **inputs: The prefix's rows of `covariates=`, and the `context=`.

        Returns:
            The cache, which is any pytree of arrays. `predict` and `absorb` must keep its shapes
            and dtypes.
        """
        raise self._missing_method_error("prefill")

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        """Computes the outputs of one row from the cache.

        Args:
            cache: The cache after reading `x[:t]`.
            t: The index of the row, counted from the start of the prefix. It may be traced.
            **inputs: Row `t` of `covariates=`, and the `context=`.

        Returns:
            Row `t` of what `__call__` returns, and the cache that `absorb` will be given.
        """
        raise self._missing_method_error("predict")

    def absorb(self, cache: Cache, t: Row, value: Shaped[Array, "*step"], **inputs: Array) -> Cache:
        """Adds the value of one row to the cache.

        Args:
            cache: The cache that `predict` returned for row `t`.
            t: The index of the row, counted from the start of the prefix. It may be traced.
            value: The value `x[t]`.
            **inputs: Row `t` of `covariates=`, and the `context=`.

        Returns:
            The cache after reading `x[: t + 1]`.
        """
        raise self._missing_method_error("absorb")

    def reserve(self, cache: Cache, rows: int) -> Cache:
        """Enlarges the cache, so that a long run can start with a small one.

        This method is required by the trait `cache_grows`.

        Args:
            cache: The cache so far.
            rows: How many rows the cache now needs room for, including the prefix.

        Returns:
            A cache with the same contents and room for `rows` rows.
        """
        raise self._missing_method_error("reserve")

    def is_exact_under(self, head: object) -> bool:
        """Returns True if the network integrates its hidden states and gaps out exactly.

        The distribution allows `smooth` only if this is True. The same goes for `observed=`, unless
        the network `reads_positions`.

        Args:
            head: The distribution's head, on which the answer may depend. A Kalman filter, for
                example, is exact only under a Gaussian head.

        Returns:
            Whether the integration is exact under `head`. By default False.
        """
        return False

    def smooth(self, x: Shaped[Array, "rows *step"], **inputs: Array) -> dict[str, Distribution]:
        """Computes the distribution of each hidden component, given all the observed values.

        A network with hidden states implements this method if `is_exact_under` can be True.

        Args:
            x: The values of one event, with the prefix first.
            **inputs: The same keywords as for `__call__`. `observed=` marks the values that exist.

        Returns:
            A distribution of batch shape `(rows,)` for each component, by the component's name.
        """
        raise self._missing_method_error("smooth")

    def impute(self, key: PRNGKeyArray, x: Shaped[Array, "rows *step"], **inputs: Array) -> Array:
        """Draws the missing values jointly, given the observed values.

        This method is required by the trait `gaps`, unless the network `reads_positions`.

        Args:
            key: A JAX random key.
            x: The values of one event, with the prefix first. Those at the gaps must be ignored.
            **inputs: The same keywords as for `__call__`. `observed=` marks the values that exist.

        Returns:
            One joint draw of all the rows, with the shape of `x`.
        """
        raise self._missing_method_error("impute")

    def can_start(
        self, x: Shaped[Array, "rows *step"], before: int, **inputs: Array
    ) -> Bool[Array, ""]:
        """Returns True if the steps have a density after this prefix.

        This method and `why_not` are required by the trait `checks_prefix`.

        Args:
            x: The prefix, followed by a placeholder for each step. It may be traced.
            before: The length of the prefix.
            **inputs: The same keywords as for `__call__`.

        Returns:
            A scalar boolean array. The distribution refuses a prefix for which it is False.
        """
        raise self._missing_method_error("can_start")

    def why_not(self, x: Shaped[Array, "rows *step"], before: int, **inputs: Array) -> str:
        """Explains to the user why `can_start` is False for this prefix.

        The arguments and the network's parameters are concrete here, never traced.

        Args:
            x: The prefix, followed by a placeholder for each step.
            before: The length of the prefix.
            **inputs: The same keywords as for `__call__`.

        Returns:
            The message of the error that the distribution raises.
        """
        raise self._missing_method_error("why_not")

    def _missing_method_error(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} has no `{method}` method, but declares that it has one. "
            f"Implement `{method}`, or remove the declaration that needs it. The network's traits "
            f"are {self.traits}."
        )


def counts_gaps(network: AbstractNetwork) -> bool:
    """Returns True if the network's call and `can_start` take `max_gaps=`, a Python integer.

    A caller that passes `max_gaps` promises to use no output that follows more gaps than that.
    """
    return network._counts_gaps


def outputs_from_row(network: AbstractNetwork, x: Array, first: int, inputs: Inputs) -> PyTree:
    """Returns `network(x, **inputs)[first:]`, without computing the earlier rows if possible."""
    require_takers(inputs, network)
    if first and network.traits.skips_rows:
        return network(x, from_row=first, **inputs)
    return jax.tree.map(lambda outputs: outputs[first:], network(x, **inputs))


def inputs_at(inputs: Inputs, rows: Row | slice | Int[Array | np.ndarray, " n"]) -> Inputs:
    """Selects `rows` from the inputs that have an entry for each row, and keeps the others."""
    return {name: array[rows] if name in ROW_INPUTS else array for name, array in inputs.items()}


def scan_rows(
    step: Callable[..., tuple[PyTree, PyTree]], state: PyTree, x: Array, inputs: Inputs
) -> tuple[PyTree, PyTree]:
    """Scans `step(state, value, **row_inputs) -> (state, outputs)` over the rows of `x`."""
    shared_inputs = {name: array for name, array in inputs.items() if name not in ROW_INPUTS}
    inputs_by_row = {name: array for name, array in inputs.items() if name in ROW_INPUTS}

    def scan_step(state: PyTree, row: tuple[Array, Inputs]) -> tuple[PyTree, PyTree]:
        value, row_inputs = row
        return step(state, value, **row_inputs, **shared_inputs)

    return loops.scan(scan_step, state, (x, inputs_by_row))
