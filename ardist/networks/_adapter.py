"""Any callable as an `AbstractNetwork`. No other code inspects a network."""

from __future__ import annotations

import abc
from dataclasses import replace
from typing import Any

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution

from .._util.parameters import defining_classes
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, rows_from


class Wrapper(AbstractNetwork):
    """A network that wraps another, and forwards all that the inner one declares."""

    @property
    @abc.abstractmethod
    def _inner(self) -> AbstractNetwork: ...

    def _read(self, x: Array) -> Array:
        """What the inner network reads in place of the rows `x`."""
        return x

    @property
    def traits(self) -> Traits:
        return self._inner.traits

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        return rows_from(self._inner, self._read(x), from_row, inputs)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return self._inner.required_order(before, steps)

    def start_error(self, before: int) -> float:
        return self._inner.start_error(before)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        return self._inner.prefill(self._read(prefix), rows, **inputs)

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        return self._inner.predict(cache, t, **inputs)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        return self._inner.absorb(cache, t, self._read(value[None])[0], **inputs)

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return self._inner.reserve(cache, rows)

    def is_exact_under(self, head: object) -> bool:
        return False  # The head scores other values, or other outputs, than the inner network's.

    def smooth(self, x: Array, **inputs: Array) -> dict[str, Distribution]:
        return self._inner.smooth(self._read(x), **inputs)

    def impute(self, key: PRNGKeyArray, x: Array, **inputs: Array) -> Array:
        return self._inner.impute(key, self._read(x), **inputs)

    def can_start(self, x: Array, before: int, **inputs: Array) -> Array:
        return self._inner.can_start(self._read(x), before, **inputs)

    def why_not(self, x: Array, before: int, **inputs: Array) -> str:
        return self._inner.why_not(self._read(x), before, **inputs)


class _Adapted(Wrapper):
    """A plain callable, or a subclass whose `traits` are not all to be trusted."""

    network: Any
    found: Traits = eqx.field(static=True)

    @property
    def __name__(self) -> str:
        return getattr(self.network, "__name__", type(self.network).__name__)

    @property
    def _inner(self) -> AbstractNetwork:
        return self.network  # which has every method that `found` promises

    @property
    def traits(self) -> Traits:
        return self.found

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        declares = isinstance(self.network, AbstractNetwork)
        return self.network.required_order(before, steps) if declares else None

    def start_error(self, before: int) -> float:
        return 0.0


def as_network(network: Network) -> AbstractNetwork:
    """`network` with the whole interface.

    A subclass that overrides its parent's `__call__` keeps the parent's requirements. It loses the
    parent's cache and other fast paths, because those compute the parent's outputs.
    """
    bases = AbstractNetwork, Wrapper
    callers = [kind for kind in defining_classes(network, "__call__") if kind not in bases]
    overrides = len(callers) > 1
    if isinstance(network, AbstractNetwork):
        if not overrides:
            return network
        own = network.traits
        traits = Traits(
            has_cache=own.has_cache,
            cache_grows=own.cache_grows,
            vocab_size=own.vocab_size,
            reads_positions=own.reads_positions,
            needs_float64=own.needs_float64,
        )
    else:
        _refuse_undeclared_cache(network)
        traits = Traits()
    if overrides and not any(
        issubclass(kind, callers[0]) for kind in defining_classes(network, "predict")
    ):
        traits = replace(traits, has_cache=False)
    return _Adapted(network, traits)


def _refuse_undeclared_cache(network: Network) -> None:
    if all(hasattr(network, method) for method in ("prefill", "predict", "absorb")):
        raise TypeError(
            f"{type(network).__name__} has the methods of a cache, but is no `AbstractNetwork`, so "
            "they would not be used. Subclass `ardist.networks.AbstractNetwork`, and set "
            "`traits = networks.Traits(has_cache=True)`."
        )
