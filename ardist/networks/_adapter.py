"""Adapts any callable to the interface of `AbstractNetwork`. No other code inspects a network."""

from __future__ import annotations

import abc
from dataclasses import replace
from typing import Any

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution

from .._util.parameters import defining_classes
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, outputs_from_row


class Wrapper(AbstractNetwork):
    """A network that wraps another, and forwards the inner network's traits and methods."""

    @property
    @abc.abstractmethod
    def _inner(self) -> AbstractNetwork: ...

    def _read(self, x: Array) -> Array:
        """Returns the values that the inner network reads in place of the rows `x`."""
        return x

    @property
    def traits(self) -> Traits:
        return self._inner.traits

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        return outputs_from_row(self._inner, self._read(x), from_row, inputs)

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
        # A wrapper changes the values or the outputs, so the head no longer scores what the inner
        # network integrates over.
        return False

    def smooth(self, x: Array, **inputs: Array) -> dict[str, Distribution]:
        return self._inner.smooth(self._read(x), **inputs)

    def impute(self, key: PRNGKeyArray, x: Array, **inputs: Array) -> Array:
        return self._inner.impute(key, self._read(x), **inputs)

    def can_start(self, x: Array, before: int, **inputs: Array) -> Array:
        return self._inner.can_start(self._read(x), before, **inputs)

    def why_not(self, x: Array, before: int, **inputs: Array) -> str:
        return self._inner.why_not(self._read(x), before, **inputs)


class _Adapted(Wrapper):
    """Wraps a plain callable, or a subclass whose inherited `traits` cannot all be trusted."""

    network: Any
    trusted_traits: Traits = eqx.field(static=True)

    @property
    def __name__(self) -> str:
        return getattr(self.network, "__name__", type(self.network).__name__)

    @property
    def _inner(self) -> AbstractNetwork:
        # Even a plain callable has every method that `trusted_traits` promises.
        return self.network

    @property
    def traits(self) -> Traits:
        return self.trusted_traits

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        if isinstance(self.network, AbstractNetwork):
            return self.network.required_order(before, steps)
        return None

    def start_error(self, before: int) -> float:
        return 0.0


def as_network(network: Network) -> AbstractNetwork:
    """Returns `network` with the whole interface of `AbstractNetwork`, wrapping it if necessary.

    A subclass that overrides its parent's `__call__` keeps the parent's requirements. It loses the
    parent's cache and other fast paths, because they compute the parent's outputs. The cache stays
    if the subclass overrides `predict` too.
    """
    call_classes = [
        cls
        for cls in defining_classes(network, "__call__")
        if cls not in (AbstractNetwork, Wrapper)
    ]
    overrides_call = len(call_classes) > 1
    if isinstance(network, AbstractNetwork):
        if not overrides_call:
            return network
        declared_traits = network.traits
        traits = Traits(
            has_cache=declared_traits.has_cache,
            cache_grows=declared_traits.cache_grows,
            vocab_size=declared_traits.vocab_size,
            reads_positions=declared_traits.reads_positions,
            needs_float64=declared_traits.needs_float64,
        )
    else:
        _refuse_undeclared_cache(network)
        traits = Traits()
    if overrides_call:
        predict_classes = defining_classes(network, "predict")
        overrides_predict = any(issubclass(cls, call_classes[0]) for cls in predict_classes)
        if not overrides_predict:
            traits = replace(traits, has_cache=False)
    return _Adapted(network, traits)


def _refuse_undeclared_cache(network: Network) -> None:
    if all(hasattr(network, method) for method in ("prefill", "predict", "absorb")):
        raise TypeError(
            f"{type(network).__name__} has the methods of a cache, but they would not be used, "
            "because it is not an `AbstractNetwork`. Subclass `ardist.networks.AbstractNetwork`, "
            "and set `traits = networks.Traits(has_cache=True)`."
        )
