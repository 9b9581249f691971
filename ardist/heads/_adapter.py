"""Adapts any callable to the `AbstractHead` interface. No other module inspects a head."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution

from .._util.parameters import Scalar, defining_classes
from . import _noise
from ._finite import Bit, Classes, logits_of
from ._from_tfp import FromTFP, is_tfp
from ._interface import AbstractHead, Head, Noise, Position, Tempering, Traits, name_of
from ._normals import NormalByLogScale, NormalByScale
from ._plain_families import temper_family

# This is looked up by exact class, because a subclass may sample in another way.
_NOISE_BY_FAMILY = MappingProxyType(
    {
        dist.Normal: _noise.NORMAL,
        NormalByScale: _noise.NORMAL,
        NormalByLogScale: _noise.NORMAL,
        dist.MultivariateNormal: _noise.MULTIVARIATE_NORMAL,
        Bit: _noise.BERNOULLI,
    }
)


class _Adapted(AbstractHead):
    """Gives the whole interface to a callable, or passes a step's covariates to a head."""

    head: Head
    covariates: Array | None = None  # the step's row, if the head asks for it

    @property
    def __name__(self) -> str:
        return name_of(self.head)

    @property
    def _takes_position(self) -> bool:
        # `AbstractHead.__call__` takes a position even if the head ignores it, which does no harm.
        return "position" in inspect.signature(self.head).parameters

    @property
    def traits(self) -> Traits:
        if isinstance(self.head, AbstractHead):
            return replace(self.head.traits, reads_position=self._takes_position)
        # A plain function cannot declare what its outputs mean, so its user is trusted.
        return Traits(tempers=True, reads_position=self._takes_position, is_loc_scale=True)

    @property
    def num_params(self) -> int | None:
        return getattr(self.head, "num_params", None)

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # The callable takes the outputs unchecked.

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        kwargs = {"position": position} if self._takes_position else {}
        if self.covariates is None:
            distribution = self.head(outputs, **kwargs)
        elif isinstance(self.head, AbstractHead) and not _takes_covariates(self.head):
            # `AbstractHead.__call__` takes no covariates, so its work is repeated here.
            if not self.head.traits.reads_position:
                kwargs = {}
            if self.num_params is not None:
                outputs = self.head._as_vector(outputs)
            distribution = self.head.distribution(outputs, covariates=self.covariates, **kwargs)
        else:
            distribution = self.head(outputs, covariates=self.covariates, **kwargs)
        if is_tfp(distribution):
            return FromTFP(distribution)
        if not isinstance(distribution, Distribution):
            raise TypeError(
                f"`head` must return a NumPyro or TFP (JAX) distribution, but returned "
                f"{distribution!r:.80}."
            )
        return distribution

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        if isinstance(self.head, AbstractHead):
            return self.head.temper(distribution, settings)
        return temper_family(distribution, settings)

    def check_temperature(self, temperature: Scalar) -> None:
        if isinstance(self.head, AbstractHead):
            self.head.check_temperature(temperature)

    def noise(self, distribution: Distribution) -> Noise | None:
        # An inherited `noise` was written for the parent's family, so it is not trusted.
        if isinstance(self.head, AbstractHead):
            is_inherited = defining_classes(self.head, "noise")[0] is not type(self.head)
            if not is_inherited:
                return self.head.noise(distribution)
        return _NOISE_BY_FAMILY.get(type(distribution))


def as_head(head: Head) -> AbstractHead:
    """Returns `head` as an `AbstractHead`, and wraps it if necessary.

    A subclass that overrides its parent's `distribution` or `__call__` is wrapped too, so that it
    does not sample with its parent's `noise`.
    """
    if not isinstance(head, AbstractHead | type) and hasattr(head, "temper"):
        raise TypeError(
            f"{name_of(head)} has `temper`, but is no `AbstractHead`, so that would not be used. "
            "Subclass `ardist.heads.AbstractHead`, and set `traits = heads.Traits(tempers=True)`."
        )
    implementers = {*defining_classes(head, "__call__"), *defining_classes(head, "distribution")}
    if isinstance(head, AbstractHead) and len(implementers - {AbstractHead}) == 1:
        return head
    return _Adapted(head)


def _takes_covariates(fn: Callable[..., object]) -> bool:
    with suppress(TypeError, ValueError):  # A leaf may not be callable, or may have no signature.
        return "covariates" in inspect.signature(fn).parameters
    return False


def _asks_for_covariates(node: PyTree) -> bool:
    """Returns True if this node of a head's pytree has a `covariates` argument."""
    if _takes_covariates(node):
        return True
    return isinstance(node, AbstractHead) and _takes_covariates(node.distribution)


def reads_covariates(head: Head) -> bool:
    """Returns True if `head`, or any head inside it, asks for `covariates=`."""
    nodes = jax.tree.leaves(head, is_leaf=_asks_for_covariates)
    return any(map(_asks_for_covariates, nodes))


def with_covariates(head: AbstractHead, row: Array) -> AbstractHead:
    """Binds a step's `row` of covariates to `head`, or to each head inside it that asks for them.

    A wrapper such as `Joint` therefore need not pass the covariates on.
    """

    def bind_row(node: PyTree) -> PyTree:
        return _Adapted(node, row) if _asks_for_covariates(node) else node

    return jax.tree.map(bind_row, head, is_leaf=_asks_for_covariates)


def force_stop_token(distribution: Distribution, stop: Array) -> Distribution:
    """Returns a point mass on the token `stop`, or the finite `distribution` if `stop` is -1."""
    logits = logits_of("`stop_token`", distribution)
    point_mass_logits = jnp.where(jnp.arange(len(logits)) == stop, 0, -jnp.inf)
    family = type(distribution) if isinstance(distribution, Classes) else Classes
    return family(jnp.where(stop >= 0, point_mass_logits, logits))
