"""The head in which `AutoregressiveDistribution.tempered` wraps the model's head."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import PyTree
from numpyro.distributions import Distribution, constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._tails.quantiles import Tails
from .._util.arrays import as_count, is_concrete
from .._util.hints import Hints
from .._util.parameters import Scalar
from ._adapter import as_head
from ._finite import Classes, logits_of
from ._interface import AbstractHead, Greedy, Head, Noise, Position, Tempering, Traits, name_of
from ._logits import temper_logits


class Tempered(AbstractHead):
    """A head whose conditionals are those of `head`, passed through `head.temper`."""

    head: Head
    temperature: Scalar
    top_p: Scalar | None
    min_p: Scalar | None
    top_k: int | None = eqx.field(static=True)
    greedy: bool = eqx.field(static=True)

    arg_constraints: ClassVar = {
        "temperature": constraints.nonnegative,
        "top_p": constraints.unit_interval,
        "min_p": constraints.unit_interval,
    }
    _hints = Hints(settings=tuple(arg_constraints))

    def __init__(
        self,
        head: Head,
        temperature: Data,
        top_k: int | None,
        top_p: Data | None,
        min_p: Data | None = None,
    ) -> None:
        require_temper(head)
        self.head = head
        self.temperature = as_parameter("temperature", temperature)
        self.top_k = None if top_k is None else as_count("top_k", top_k)
        self.top_p = as_parameter("top_p", top_p)
        self.min_p = as_parameter("min_p", min_p)
        if temperature is None or any(map(np.ndim, (self.temperature, self.top_p, self.min_p))):
            raise ValueError(
                "`temperature`, `top_p` and `min_p` must be single numbers, but got "
                f"{temperature}, {top_p} and {min_p}. Use `jax.vmap` for several settings."
            )
        if is_concrete(self.temperature) and not 0 <= float(self.temperature) < np.inf:
            raise ValueError(f"`temperature` must be finite and at least 0, but got {temperature}.")
        if self.top_p is not None and is_concrete(self.top_p) and not 0 < float(self.top_p) <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, but got {top_p}.")
        as_head(head).check_temperature(self.temperature)
        self.greedy = is_concrete(self.temperature) and float(self.temperature) == 0

    @property
    def __name__(self) -> str:
        return name_of(self.head)

    @property
    def traits(self) -> Traits:
        return replace(as_head(self.head).traits, reads_position=True)

    @property
    def num_params(self) -> int | None:
        return as_head(self.head).num_params

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # The inner head checks the outputs.

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        settings = Tempering(self.temperature, self.top_k, self.top_p, self.greedy, self.min_p)
        tempered = self.temper(as_head(self.head)(outputs, position), settings)
        if self.min_p is None or self.greedy or isinstance(tempered, Tails):
            return tempered
        # The built-in heads return `Tails`, and have applied min-p. A user's `temper` may not have.
        only_min_p = Tempering(1.0, top_k=None, top_p=None, greedy=False, min_p=self.min_p)
        return Classes(temper_logits(logits_of("`min_p`", tempered), only_min_p))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        if isinstance(distribution, Greedy):
            return distribution
        return as_head(self.head).temper(distribution, settings)

    def noise(self, distribution: Distribution) -> Noise | None:
        return None if isinstance(distribution, Greedy) else as_head(self.head).noise(distribution)


def require_temper(head: Head) -> None:
    """Raises an error unless `head` declares that it can be tempered."""
    if not as_head(head).traits.tempers:
        raise NotImplementedError(
            f"The head {name_of(head)} has no `temper` method, so it cannot do `temperature`, "
            "`top_k` or `top_p`. Use a head from `ardist.heads` that has one, or subclass "
            "`AbstractHead` and add it."
        )
