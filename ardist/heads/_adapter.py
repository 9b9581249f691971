"""Any callable as an `AbstractHead`. No other code inspects a head."""

import inspect
from dataclasses import replace
from typing import Any

import numpyro.distributions as dist
from jaxtyping import PyTree
from numpyro.distributions import Distribution

from .._base.parameters import Scalar, definers
from . import _noise
from ._finite import Bit
from ._from_tfp import FromTFP, is_tfp
from ._interface import AbstractHead, Head, Noise, Position, Tempering, Traits, name_of
from ._normals import ByLogScale, ByScale

# By exact class, because a subclass may sample in another way.
_NOISE = {
    dist.Normal: _noise.NORMAL,
    ByScale: _noise.NORMAL,
    ByLogScale: _noise.NORMAL,
    dist.MultivariateNormal: _noise.MULTIVARIATE_NORMAL,
    Bit: _noise.BERNOULLI,
}


class _Adapted(AbstractHead):
    head: Any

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
        return Traits(
            tempers=hasattr(self.head, "temper"),
            reads_position=self._takes_position,
            is_loc_scale=True,  # It cannot say, so its user is trusted.
        )

    @property
    def num_params(self) -> int | None:
        return getattr(self.head, "num_params", None)

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # It reads the outputs as they come.

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        found = (
            self.head(outputs, position=position) if self._takes_position else self.head(outputs)
        )
        if is_tfp(found):
            return FromTFP(found)
        if not isinstance(found, Distribution):
            raise TypeError(
                f"`head` must return a NumPyro or TFP (JAX) distribution, but returned "
                f"{found!r:.80}."
            )
        return found

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return self.head.temper(distribution, settings)

    def check_temperature(self, temperature: Scalar) -> None:
        if hasattr(self.head, "check_temperature"):
            self.head.check_temperature(temperature)

    def noise(self, distribution: Distribution) -> Noise | None:
        if isinstance(self.head, AbstractHead) and definers(self.head, "noise")[0] is type(
            self.head
        ):
            return self.head.noise(distribution)
        return _NOISE.get(type(distribution))


def as_head(head: Head) -> AbstractHead:
    """A class that overrides its parent's distribution loses the parent's ways to speed it up."""
    makers = set(definers(head, "__call__") + definers(head, "distribution")) - {AbstractHead}
    return head if isinstance(head, AbstractHead) and len(makers) == 1 else _Adapted(head)
