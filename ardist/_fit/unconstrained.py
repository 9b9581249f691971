"""The weights that `fit` trains, in unconstrained form."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpyro.distributions import biject_to, constraints

from .._util.arrays import Shape, is_concrete, is_float, leading, like_array
from .._util.compiling import quick_jit
from .._util.covariances import covariance
from .._util.parameters import Default, DependentBound, Parameterized, hints_of, is_number
from .._util.supports import real_or_impossible
from .._util.weights import Weight, is_under, modules_of, weights_of, with_weights
from ..distribution import AutoregressiveDistribution

# The unconstrained stand-in for a value on its constraint's boundary. Any further out, its
# gradient would be too flat to bring it back.
_FAR = 4.0


def _parts(d: AutoregressiveDistribution) -> dict[str, PyTree]:
    return {"network": d.network, "head": d.head}


def all_weights(d: AutoregressiveDistribution) -> dict[str, Weight]:
    """A single number stands for every entry, so it has the constraint of one entry."""
    return {
        name: Weight(value, kind if np.ndim(value) else getattr(kind, "base_constraint", kind))
        for name, (value, kind) in weights_of(**_parts(d)).items()
    }


def given_weights(d: AutoregressiveDistribution) -> list[str]:
    """The names of the real parameters, less the defaults and the settings of `tempered`."""
    modules = modules_of(_parts(d))
    settings = {f"{name}.{field}" for name, part in modules for field in hints_of(part).settings}
    return [
        name
        for name, (value, _) in all_weights(d).items()
        if name not in settings
        and not isinstance(value, Default)
        and (is_number(value) or (hasattr(value, "dtype") and is_float(value) and value.size))
    ]


def trained_weights(
    d: AutoregressiveDistribution, trainable: str | Sequence[str] | None
) -> dict[str, Any]:
    if not (names := given_weights(d)):
        raise ValueError(
            "The network and the head hold no parameters to train. A function hides what it closes "
            "over: pass it arrays, in an Equinox module or `jax.tree_util.Partial`."
        )
    if trainable is not None:
        chosen = [trainable] if isinstance(trainable, str) else trainable
        if not isinstance(chosen, list | tuple) or not all(isinstance(x, str) for x in chosen):
            raise TypeError(
                f"`trainable` must be a name or a list of names, but got {trainable!r:.80}."
            )
        unknown = [start for start in chosen if not any(is_under(name, start) for name in names)]
        if unknown or not chosen:
            raise ValueError(f"`trainable` must name some of {names}, but got {unknown}.")
        names = [name for name in names if any(is_under(name, start) for start in chosen)]
    weights = all_weights(d)
    return {name: weights[name].value for name in names}


def _dependent_bounds(d: AutoregressiveDistribution) -> dict[str, DependentBound]:
    """The bounds that the parts declare, with the full names of both weights."""
    bounds: dict[str, DependentBound] = {}
    for name, part in modules_of(_parts(d)):
        if not isinstance(part, Parameterized):
            continue
        _check_dependent_bounds(part)
        for field, (other, constraint_given) in part.dependent_bounds.items():
            if getattr(part, field) is None or getattr(part, other) is None:
                continue
            # A weight that several series share cannot take a bound from each of them.
            if _batch_shape(part, other) in ((), _batch_shape(part, field)):
                bounds[f"{name}.{field}"] = f"{name}.{other}", constraint_given
    return bounds


def bounded_by(
    d: AutoregressiveDistribution, names: list[str], among: Collection[str]
) -> list[str]:
    """The weights whose bounds depend on those in `names`."""
    reached = list(names)
    for name, (other, _) in _dependent_bounds(d).items():
        if name in among and other in reached:
            reached.append(name)
    return reached[len(names) :]


def _batch_shape(part: Parameterized, field: str) -> Shape:
    return leading(getattr(part, field), part.arg_constraints[field].event_dim)


def _check_dependent_bounds(part: Parameterized) -> None:
    label, fields = f"`dependent_bounds` of {type(part).__name__}", list(part.dependent_bounds)
    for i, (field, (other, _)) in enumerate(part.dependent_bounds.items()):
        if field in vars(part) and getattr(part, field) is None:
            continue
        if undeclared := [name for name in (field, other) if name not in part.arg_constraints]:
            raise ValueError(
                f"{label} names {undeclared[0]!r}, which is not in its `arg_constraints`. Add it "
                f"there, or use one of {list(part.arg_constraints)}."
            )
        if other in fields[i:]:  # The weights are constrained in this order.
            raise ValueError(
                f"In {label}, {field!r} depends on {other!r}, which has such a bound too. List "
                "each parameter after the one that it depends on."
            )


def is_bounded(d: AutoregressiveDistribution, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of an unconstrained weight are on a scale such as the log or the logit."""
    value, constraint = all_weights(d)[name]
    if constraint is constraints.lower_cholesky:  # whose diagonal comes last
        return np.broadcast_to(np.arange(shape[-1])[::-1] < np.shape(value)[-1], shape)
    is_linear = _is_any_logit(constraint) or _base(constraint) is constraints.real
    return np.full(
        shape, name in _dependent_bounds(d) or not (is_linear or constraint is covariance)
    )


def _base(constraint: constraints.Constraint | None) -> constraints.Constraint | None:
    return getattr(constraint, "base_constraint", constraint)


def _is_any_logit(constraint: constraints.Constraint | None) -> bool:
    """Whether the weight may be any real, or -inf for something impossible."""
    return _base(constraint) in (None, real_or_impossible)


def _is_finite(array: Array) -> bool:
    """Asked of NumPy, since JAX would compile a program for each shape of weight."""
    return is_concrete(array) and bool(np.isfinite(np.asarray(array)).all())


def unconstrained(d: AutoregressiveDistribution, values: dict[str, Any]) -> dict[str, Array]:
    """The unconstrained form of these values of the weights of `d`."""
    weights = all_weights(d)
    plain = {k: x for k, x in values.items() if weights[k].constraint is None and _is_finite(x)}
    others = {name: x for name, x in values.items() if name not in plain}
    free = jax.device_put(plain) | (_unconstrained(d, others) if others else {})
    return {name: free[name] for name in values}


@quick_jit
def _unconstrained(d: AutoregressiveDistribution, values: dict[str, Any]) -> dict[str, Array]:
    weights, dependent, free = all_weights(d), _dependent_bounds(d), {}
    for name, value in values.items():
        constraint = weights[name].constraint or constraints.real
        if name in dependent:
            other, constraint_given = dependent[name]
            constraint = constraint_given(values.get(other, weights[other].value))
        inverse = biject_to(constraint).inv(value)
        free[name] = jnp.nan_to_num(inverse, posinf=_FAR, neginf=-_FAR).astype(value.dtype)
    return free


def _constrained(d: AutoregressiveDistribution, free: dict[str, Array]) -> dict[str, Array]:
    weights, values = all_weights(d), {}
    for name in free:
        old, constraint = weights[name]
        if not _is_any_logit(constraint):
            values[name] = biject_to(constraint)(free[name])
        elif _is_finite(old):
            values[name] = free[name]
        else:  # A logit of -inf marks something impossible, and stays.
            values[name] = jnp.where(jnp.isinf(old), old, free[name])
    for name, (other, constraint_given) in _dependent_bounds(d).items():
        if name in free:
            constraint = constraint_given(values.get(other, weights[other].value))
            values[name] = biject_to(constraint)(free[name])
    return values


constrained = quick_jit(_constrained)


def _with_values(d: AutoregressiveDistribution, new: dict[str, Any]) -> AutoregressiveDistribution:
    values = [new.get(name, weight.value) for name, weight in all_weights(d).items()]
    return d.replace(**with_weights(values, **_parts(d)))


def with_free_weights(
    d: AutoregressiveDistribution, free: dict[str, Array]
) -> AutoregressiveDistribution:
    return _with_values(d, _constrained(d, free))


def with_fitted(d: AutoregressiveDistribution, new: dict[str, Array]) -> AutoregressiveDistribution:
    """Each weight keeps its type, so a Python number stays one."""

    old = {name: weight.value for name, weight in all_weights(d).items()}
    return _with_values(
        d, {k: float(x) if is_number(old[k]) else like_array(x, old[k]) for k, x in new.items()}
    )
