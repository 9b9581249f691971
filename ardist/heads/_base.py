"""What a head is, and what the built-in ones share."""

import abc
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpyro.distributions import Distribution

from .._arrays import as_floats
from .._parameters import Parameterized
from ._from_tfp import FromTFP, is_tfp

Head = Callable[..., Any]


def conditional(head: Head, outputs: PyTree, position: Any) -> Distribution:
    """The distribution that `head` gives for one step."""
    asks = "position" in inspect.signature(head).parameters
    distribution = head(outputs, position=position) if asks else head(outputs)
    if is_tfp(distribution):
        return FromTFP(distribution)
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"`head` must return a NumPyro or TFP (JAX) distribution, but returned "
            f"{distribution!r:.80}."
        )
    return distribution


def name_of(part: Any) -> str:
    return getattr(part, "__name__", type(part).__name__)


class AbstractHead(Parameterized):
    """A head that reads `num_params` outputs on the link scale."""

    @property
    @abc.abstractmethod
    def num_params(self) -> int:
        """How many outputs the network must give for each step."""

    @abc.abstractmethod
    def _distribution(self, outputs: Float[Array, "*batch params"]) -> Distribution: ...

    def __call__(self, outputs: Any) -> Distribution:
        if isinstance(outputs, dict):
            raise TypeError(
                f"{name_of(self)} reads its outputs in order, from an array or a tuple, but the "
                f"network gives a dict with the keys {list(outputs)}."
            )
        pieces = outputs if isinstance(outputs, tuple | list) else [outputs]
        outputs = jnp.concatenate([jnp.atleast_1d(as_floats(piece)) for piece in pieces], -1)
        if outputs.shape[-1] != self.num_params:
            raise ValueError(
                f"{name_of(self)} needs {self.num_params} output(s) per step, but the network "
                f"gives {outputs.shape[-1]}. Give the network `head.num_params` outputs, or fix "
                "a parameter in the head, as in `Gaussian(scale=1.0)`."
            )
        # Half-precision networks are common, but densities need more digits than they have.
        return self._distribution(outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)))


def floored(log_value: Array) -> Array:
    """A log whose `exp` is not zero, so that a density is never 0 / 0."""
    floor = np.log(jnp.finfo(log_value.dtype).tiny) + 1
    return jnp.where(log_value < floor, floor, log_value)


def positive(log_value: Array) -> Array:
    return jnp.exp(floored(log_value))
