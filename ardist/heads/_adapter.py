"""Any callable as an `AbstractHead`. No other code inspects a head."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any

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

# By exact class, because a subclass may sample in another way.
_NOISE = MappingProxyType(
    {
        dist.Normal: _noise.NORMAL,
        NormalByScale: _noise.NORMAL,
        NormalByLogScale: _noise.NORMAL,
        dist.MultivariateNormal: _noise.MULTIVARIATE_NORMAL,
        Bit: _noise.BERNOULLI,
    }
)


class _Adapted(AbstractHead):
    head: Any
    covariates: Array | None = None  # the step's row, if the head asks for it

    @property
    def __name__(self) -> str:
        return name_of(self.head)

    @property
    def _takes_position(self) -> bool:
        # The inherited `__call__` takes one whether or not the head reads it, which does no harm.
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
        return self.distribution(outputs, position)  # It reads the outputs as they come.

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        given: dict[str, Any] = {"position": position} if self._takes_position else {}
        if self.covariates is None:
            found = self.head(outputs, **given)
        elif isinstance(self.head, AbstractHead) and not _takes_covariates(self.head):
            given = given if self.head.traits.reads_position else {}
            own = outputs if self.num_params is None else self.head._as_vector(outputs)
            found = self.head.distribution(own, covariates=self.covariates, **given)
        else:
            found = self.head(outputs, covariates=self.covariates, **given)
        if is_tfp(found):
            return FromTFP(found)
        if not isinstance(found, Distribution):
            raise TypeError(
                f"`head` must return a NumPyro or TFP (JAX) distribution, but returned "
                f"{found!r:.80}."
            )
        return found

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        if isinstance(self.head, AbstractHead):
            return self.head.temper(distribution, settings)
        return temper_family(distribution, settings)

    def check_temperature(self, temperature: Scalar) -> None:
        if isinstance(self.head, AbstractHead):
            self.head.check_temperature(temperature)

    def noise(self, distribution: Distribution) -> Noise | None:
        if isinstance(self.head, AbstractHead) and defining_classes(self.head, "noise")[0] is type(
            self.head
        ):
            return self.head.noise(distribution)
        return _NOISE.get(type(distribution))


def as_head(head: Head) -> AbstractHead:
    """`head` with the whole interface. A subclass with another distribution loses `noise`."""
    if not isinstance(head, AbstractHead | type) and hasattr(head, "temper"):
        raise TypeError(
            f"{name_of(head)} has `temper`, but is no `AbstractHead`, so that would not be used. "
            "Subclass `ardist.heads.AbstractHead`, and set `traits = heads.Traits(tempers=True)`."
        )
    makers = set(defining_classes(head, "__call__") + defining_classes(head, "distribution")) - {
        AbstractHead
    }
    return head if isinstance(head, AbstractHead) and len(makers) == 1 else _Adapted(head)


def _takes_covariates(fn: Any) -> bool:
    with suppress(TypeError, ValueError):  # It is no function, or has no signature.
        return "covariates" in inspect.signature(fn).parameters
    return False


def _asks_for_covariates(node: Any) -> bool:
    is_class = isinstance(node, AbstractHead)
    return _takes_covariates(node) or (is_class and _takes_covariates(node.distribution))


def reads_covariates(head: Head) -> bool:
    """Whether it asks for `covariates=`, or a head inside it does."""
    return any(map(_asks_for_covariates, jax.tree.leaves(head, _asks_for_covariates)))


def with_covariates(head: AbstractHead, row: Array) -> AbstractHead:
    """Gives a step's row to each head that asks for it, so that no wrapper need pass it on."""

    def given(node: Any) -> Any:
        return _Adapted(node, row) if _asks_for_covariates(node) else node

    return jax.tree.map(given, head, is_leaf=_asks_for_covariates)


def unless_stopped(distribution: Distribution, stop: Array) -> Distribution:
    """A finite `distribution`, or the token `stop` for certain, unless that is -1."""
    logits = logits_of("`stop_token`", distribution)
    certain = jnp.where(jnp.arange(len(logits)) == stop, 0, -jnp.inf)
    kind = type(distribution) if isinstance(distribution, Classes) else Classes
    return kind(jnp.where(stop >= 0, certain, logits))
