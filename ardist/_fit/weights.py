"""The weights that `fit` trains, in unconstrained form."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import biject_to, constraints

from .._base.arrays import is_concrete, is_float
from .._base.weights import Weight, weights_of, with_weights
from .._distribution import AutoregressiveDistribution

# The unconstrained stand-in for a value on its constraint's boundary. Any further out, its
# gradient would be too flat to bring it back.
_FAR = 4.0


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))


def free_weights(
    d: AutoregressiveDistribution, trainable: str | Sequence[str] | None
) -> dict[str, Array]:
    """The weights to train, in unconstrained form."""
    floats = {
        name: weight
        for name, weight in weights_of(network=d.network, head=d.head).items()
        if hasattr(weight.value, "dtype") and is_float(weight.value)
    }
    if not floats:
        raise ValueError(
            "The network and the head hold no float arrays to train. Python floats stay fixed, "
            "and a function hides what it closes over: use arrays, in an Equinox module or "
            "`jax.tree_util.Partial`."
        )
    chosen = (
        ("network", "head")
        if trainable is None
        else [trainable]
        if isinstance(trainable, str)
        else trainable
    )
    if not isinstance(chosen, list | tuple) or not all(isinstance(name, str) for name in chosen):
        raise TypeError(
            f"`trainable` must be a name or a list of names, but got {trainable!r:.80}."
        )
    unknown = [prefix for prefix in chosen if not any(_is_under(name, prefix) for name in floats)]
    if trainable is not None and (unknown or not chosen):
        raise ValueError(f"`trainable` must name some of {list(floats)}, but got {unknown}.")
    return {
        name: _unconstrain(weight)
        for name, weight in floats.items()
        if any(_is_under(name, prefix) for prefix in chosen)
    }


def _is_finite(array: Array) -> bool:
    """Asked of NumPy, since JAX would compile a program for each shape of weight."""
    return is_concrete(array) and bool(np.isfinite(np.asarray(array)).all())


def _unconstrain(weight: Weight) -> Array:
    if weight.constraint is None and _is_finite(weight.value):
        return jax.device_put(weight.value)
    free = biject_to(weight.constraint or constraints.real).inv(jnp.asarray(weight.value))
    return jnp.nan_to_num(free, posinf=_FAR, neginf=-_FAR).astype(weight.value.dtype)


def with_free_weights(
    d: AutoregressiveDistribution, free: dict[str, Array]
) -> AutoregressiveDistribution:
    def value(name: str, weight: Weight) -> Any:
        if name not in free:
            return weight.value
        if weight.constraint is None and _is_finite(weight.value):
            return free[name]
        if weight.constraint is None:
            # A logit of -inf marks something impossible, and stays.
            return jnp.where(jnp.isinf(weight.value), weight.value, free[name])
        return biject_to(weight.constraint)(free[name])

    parts = {"network": d.network, "head": d.head}
    return d.replace(
        **with_weights([value(*item) for item in weights_of(**parts).items()], **parts)
    )
