"""What a network is, and what it may offer beyond that."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree, Shaped

Network = Callable[..., PyTree]
Row = Int[Array, ""]


class Incremental(Protocol):
    """Three optional methods with which a network samples in about one pass.

    The *cache* is any pytree of arrays whose shapes and dtypes stay fixed. Like the network
    itself, each method is passed `covariates=` and `context=` when the distribution has them:
    `prefill` gets the prefix's `(n, C)` covariates, and the other two row `t`'s `(C,)`.

    If a step costs more the larger the cache is, add `reserve(cache, rows)`, which returns the
    cache with room for `rows` in all. Long runs then start with a small cache and let it grow.
    """

    def prefill(self, prefix: Shaped[Array, "n *step"], rows: int, **inputs: Array) -> PyTree:
        """The cache after reading `prefix`, which may be empty, for a run of `rows` in all."""

    def predict(self, cache: PyTree, t: Row, **inputs: Array) -> tuple[PyTree, PyTree]:
        """Row `t` of the outputs, and the cache."""

    def absorb(
        self, cache: PyTree, t: Row, value: Shaped[Array, "*step"], **inputs: Array
    ) -> PyTree:
        """The cache after reading `value`, which is `x[t]`."""


def is_incremental(network: Any) -> bool:
    if getattr(network, "prefill", None) is None:
        return False
    for method in ("predict", "absorb"):
        if not hasattr(network, method):
            raise TypeError(
                f"{type(network).__name__} has `prefill` but no `{method}`. The incremental "
                "protocol needs all of `prefill`, `predict` and `absorb`."
            )
    return True


def rows_from(network: Network, x: Array, first: int, inputs: dict[str, Array]) -> PyTree:
    """`network(x)[first:]`. A network that takes `from_row=` leaves the other rows out itself."""
    if first and "from_row" in inspect.signature(network).parameters:
        return network(x, from_row=first, **inputs)
    return jax.tree.map(lambda rows: rows[first:], network(x, **inputs))


def inputs_at(inputs: dict[str, Array], rows: Any) -> dict[str, Array]:
    """The keyword inputs of one row, or of a slice of rows."""
    return {name: x[rows] if name == "covariates" else x for name, x in inputs.items()}


def lookup(table: Array, index: Array) -> Array:
    """`table[index]`, but NaN where JAX would wrap or clamp the index."""
    valid = (index >= 0) & (index < len(table)) & (index % 1 == 0)
    index = jnp.where(valid, index.astype(int), len(table))
    return jnp.take(table, index, axis=0, mode="fill", fill_value=jnp.nan)


def scan_rows(step: Callable, state: PyTree, x: Array, inputs: dict[str, Array]) -> Any:
    """Scans `step(state, value, **row_inputs) -> (state, outputs)` over the rows of `x`."""
    shared = {name: value for name, value in inputs.items() if name != "covariates"}
    by_row = {name: value for name, value in inputs.items() if name == "covariates"}
    return jax.lax.scan(lambda s, row: step(s, row[0], **row[1], **shared), state, (x, by_row))
