"""What a network is: everything that it may offer the distribution, or require of it."""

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

Network = Callable[..., PyTree]  # an `AbstractNetwork`, or anything that `as_network` adapts
Cache: TypeAlias = PyTree
Inputs = dict[str, Array]  # the keyword arguments that a network is passed
Row = Int[Array, ""]

# The inputs that have one entry for each row. The others are shared by all rows.
ROW_INPUTS = ("covariates", "observed", "positions")


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a network declares. By default it offers nothing, and requires nothing.

    Attributes:
        has_cache: It has `prefill`, `predict` and `absorb`, and so samples in about one pass.
        cache_grows: It has `reserve` too, because a step costs more the larger the cache is.
        skips_rows: Its call takes `from_row=`, and leaves the rows before that one out.
        stays_finite: No run of ordinary values makes it overflow, whatever its parameters. So its
            gradient needs no guard against overflow in the padding, which saves time.
        vocab_size: It reads only the integers below this. Other values and heads are refused.
        memory: It reads no value more than so many rows back. None is no limit.
        gaps: It takes `observed=`, flags of the shape of its rows, and reads only the values that
            they mark. Those may be any `"entries"` of a step, or only whole `"steps"`. It has
            `impute` too, unless it reads positions. A NaN in its prefix is a gap.
        checks_prefix: It cannot start from every prefix, so it has `can_start` and `why_not`. Where
            only some of the prefix exists, it is passed `prefix_length=`, in `prefill` too.
        reads_positions: It takes `positions=`, where each row is stored: the prefix counts from 0,
            and the event follows it. So one set of weights serves every order. `observed=` is then
            allowed under any head. Without `gaps`, only the first gap has a conditional.
        needs_loc_scale: Its first two outputs are a loc and a log scale. A head that declares no
            `is_loc_scale` is refused.
        needs_float64: It loses too many digits in float32, so it runs in float64 even when JAX's
            floats are float32.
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
    """An Equinox module that maps one event's earlier values to outputs for every row.

    Only `__call__` is needed. The other methods are used when `traits` says so. Every method
    that has `**inputs` is passed `covariates=` and `context=` when the distribution has them,
    with the covariates of the rows that it is given. Parameters that have batch axes or bounds
    are declared in `arg_constraints`.
    """

    _counts_gaps: ClassVar[bool] = False  # It is no trait, since a wrapper forwards those.

    @property
    def traits(self) -> Traits:
        """What the network offers and requires. A class attribute will do."""
        return Traits()

    @abc.abstractmethod
    def __call__(self, x: Shaped[Array, "rows *step"], *args: Any, **inputs: Any) -> PyTree:
        """An array or a pytree with one row for each of `x`. Row `t` may read `x[:t]` alone."""

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        """The only `order` that suits it for `steps` after a prefix of `before`, or None."""
        return None

    def start_error(self, before: int) -> float:
        """The error that lags of zero still cause in the mean after a prefix of `before` rows.

        It is a share of the series' level.
        """
        return 0.0

    def with_prefix(self, before: int) -> Self:
        """A copy with any setting filled in that depends on the size of the prefix."""

        def is_inner(node: object) -> bool:
            return node is not self and isinstance(node, AbstractNetwork)

        def of_node(node: Any) -> Any:
            return node.with_prefix(before) if is_inner(node) else node

        return jax.tree.map(of_node, self, is_leaf=is_inner)

    def prefill(self, prefix: Shaped[Array, "n *step"], rows: int, **inputs: Array) -> Cache:
        """The cache after reading `prefix`, which may be empty, for a run of `rows` in all.

        It is any pytree of arrays whose shapes and dtypes then stay fixed.
        """
        raise self._lacks("prefill")

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        """Row `t` of the outputs, and the cache."""
        raise self._lacks("predict")

    def absorb(self, cache: Cache, t: Row, value: Shaped[Array, "*step"], **inputs: Array) -> Cache:
        """The cache after reading `value`, which is `x[t]`."""
        raise self._lacks("absorb")

    def reserve(self, cache: Cache, rows: int) -> Cache:
        """The cache with room for `rows` in all. Long runs start small, and let it grow."""
        raise self._lacks("reserve")

    def is_exact_under(self, head: object) -> bool:
        """Whether its hidden states and gaps are integrated out exactly under `head`.

        Only then is `smooth` allowed, and `observed=` unless it reads positions.
        """
        return False

    def smooth(self, x: Shaped[Array, "rows *step"], **inputs: Array) -> dict[str, Distribution]:
        """Its hidden components given the `observed=` values, each with batch shape `(rows,)`."""
        raise self._lacks("smooth")

    def impute(self, key: PRNGKeyArray, x: Shaped[Array, "rows *step"], **inputs: Array) -> Array:
        """A joint draw of all the rows, given the `observed=` values."""
        raise self._lacks("impute")

    def can_start(
        self, x: Shaped[Array, "rows *step"], before: int, **inputs: Array
    ) -> Bool[Array, ""]:
        """Whether the rows after the first `before` have a density."""
        raise self._lacks("can_start")

    def why_not(self, x: Shaped[Array, "rows *step"], before: int, **inputs: Array) -> str:
        """The error's message where `can_start` is false. All its numbers are concrete."""
        raise self._lacks("why_not")

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} has no `{method}`. Add it, or take what needs it out of "
            f"{self.traits}."
        )


def counts_gaps(network: AbstractNetwork) -> bool:
    """Whether its call and `can_start` take `most_gaps=`, a Python integer.

    No output is then used that follows more gaps than that.
    """
    return network._counts_gaps


def rows_from(network: AbstractNetwork, x: Array, first: int, inputs: Inputs) -> PyTree:
    """`network(x)[first:]`."""
    require_takers(inputs, network)
    if first and network.traits.skips_rows:
        return network(x, from_row=first, **inputs)
    return jax.tree.map(lambda rows: rows[first:], network(x, **inputs))


def inputs_at(inputs: Inputs, rows: Row | slice | Int[Array | np.ndarray, " n"]) -> Inputs:
    """The inputs of one row, or of some rows."""
    return {name: x[rows] if name in ROW_INPUTS else x for name, x in inputs.items()}


def scan_rows(step: Callable, state: PyTree, x: Array, inputs: Inputs) -> tuple[PyTree, PyTree]:
    """Scans `step(state, value, **row_inputs) -> (state, outputs)` over the rows of `x`."""
    shared = {name: value for name, value in inputs.items() if name not in ROW_INPUTS}
    by_row = {name: value for name, value in inputs.items() if name in ROW_INPUTS}
    return loops.scan(lambda s, row: step(s, row[0], **row[1], **shared), state, (x, by_row))
