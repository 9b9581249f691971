"""Finds the weights that `fit` trains, and maps them to and from unconstrained values.

Throughout `_fit`, *free weights* are weights in unconstrained form, such as the log of a scale.
They are what an optimiser sees.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree
from numpyro.distributions import biject_to, constraints

from .._util.arrays import Shape, batch_shape_of, is_concrete, is_float, like_array
from .._util.compiling import quick_jit
from .._util.covariances import covariance
from .._util.parameters import Default, DependentBound, Parameterized, hints_of, is_number
from .._util.supports import real_or_impossible
from .._util.weights import Weight, is_under, modules_of, weights_of, with_weights
from ..distribution import AutoregressiveDistribution

WeightValue = Array | np.ndarray | float
WeightValues = Mapping[str, WeightValue]  # by name, such as `network.coef`

# The unconstrained stand-in for a value on the boundary of its constraint. Any further out, the
# gradient would be too flat to bring the value back.
_BOUNDARY_STAND_IN = 4.0


def _parts(d: AutoregressiveDistribution) -> dict[str, PyTree]:
    return {"network": d.network, "head": d.head}


def all_weights(d: AutoregressiveDistribution) -> dict[str, Weight]:
    """Returns every weight of the network and the head with its constraint, by name."""
    weights = {}
    for name, (value, constraint) in weights_of(**_parts(d)).items():
        # A single number stands for every entry, so it has the constraint of one entry.
        weights[name] = Weight(
            value, constraint if np.ndim(value) else _entry_constraint(constraint)
        )
    return weights


def trainable_names(d: AutoregressiveDistribution) -> list[str]:
    """Returns the names of the real weights, except defaults and the settings of `tempered`."""
    modules = modules_of(_parts(d))
    settings = {f"{name}.{field}" for name, part in modules for field in hints_of(part).settings}
    names = []
    for name, (value, _) in all_weights(d).items():
        if name in settings or isinstance(value, Default):
            continue
        if is_number(value) or (hasattr(value, "dtype") and is_float(value) and value.size):
            names.append(name)
    return names


def weights_to_train(
    d: AutoregressiveDistribution, trainable: str | Sequence[str] | None
) -> dict[str, WeightValue]:
    """Returns the current values of the weights that `trainable` selects, by default all."""
    names = trainable_names(d)
    if not names:
        raise ValueError(
            "The network and the head hold no parameters to train. A function hides what it closes "
            "over: pass it arrays, in an Equinox module or `jax.tree_util.Partial`."
        )
    if trainable is not None:
        prefixes = [trainable] if isinstance(trainable, str) else trainable
        if not isinstance(prefixes, list | tuple) or not all(isinstance(x, str) for x in prefixes):
            raise TypeError(
                f"`trainable` must be a name or a list of names, but got {trainable!r:.80}."
            )
        unknown = [
            prefix for prefix in prefixes if not any(is_under(name, prefix) for name in names)
        ]
        if unknown or not prefixes:
            raise ValueError(f"`trainable` must name some of {names}, but got {unknown}.")
        names = [name for name in names if any(is_under(name, prefix) for prefix in prefixes)]
    weights = all_weights(d)
    return {name: weights[name].value for name in names}


def _dependent_bounds(d: AutoregressiveDistribution) -> dict[str, DependentBound]:
    """Returns the bounds that depend on another weight, by the full name of the bounded weight.

    Each entry holds the full name of the controlling weight, and the function from its value to the
    constraint.
    """
    bounds: dict[str, DependentBound] = {}
    for name, part in modules_of(_parts(d)):
        if not isinstance(part, Parameterized):
            continue
        _check_dependent_bounds(part)
        for field, (controller, make_constraint) in part.dependent_bounds.items():
            if getattr(part, field) is None or getattr(part, controller) is None:
                continue
            # A weight that several series share cannot take a bound from each of them.
            if _batch_shape(part, controller) in ((), _batch_shape(part, field)):
                bounds[f"{name}.{field}"] = f"{name}.{controller}", make_constraint
    return bounds


def bounded_by(
    d: AutoregressiveDistribution, names: list[str], among: Collection[str]
) -> list[str]:
    """Returns the weights in `among` whose bounds depend, even indirectly, on those in `names`."""
    reached = list(names)
    for name, (controller, _) in _dependent_bounds(d).items():
        if name in among and controller in reached:
            reached.append(name)
    return reached[len(names) :]


def _batch_shape(part: Parameterized, field: str) -> Shape:
    return batch_shape_of(getattr(part, field), part.arg_constraints[field].event_dim)


def _check_dependent_bounds(part: Parameterized) -> None:
    """Raises if the `dependent_bounds` of `part` name an undeclared field, or are out of order."""
    label = f"`dependent_bounds` of {type(part).__name__}"
    fields = list(part.dependent_bounds)
    for i, (field, (controller, _)) in enumerate(part.dependent_bounds.items()):
        if field in vars(part) and getattr(part, field) is None:
            continue
        undeclared = [name for name in (field, controller) if name not in part.arg_constraints]
        if undeclared:
            raise ValueError(
                f"{label} names {undeclared[0]!r}, which is not in its `arg_constraints`. Add it "
                f"there, or use one of {list(part.arg_constraints)}."
            )
        if controller in fields[i:]:  # The weights are constrained in this order.
            raise ValueError(
                f"In {label}, {field!r} depends on {controller!r}, which has such a bound too. "
                "List each parameter after the one that it depends on."
            )


def is_bounded(d: AutoregressiveDistribution, name: str, shape: Shape) -> Bool[np.ndarray, "..."]:
    """Returns a mask of the entries of a free weight that are on a scale such as log or logit."""
    value, constraint = all_weights(d)[name]
    if constraint is constraints.lower_cholesky:  # The logs of the diagonal come last.
        return np.broadcast_to(np.arange(shape[-1])[::-1] < np.shape(value)[-1], shape)
    is_linear = (
        _is_real_or_impossible(constraint) or _entry_constraint(constraint) is constraints.real
    )
    is_unbounded = is_linear or constraint is covariance
    return np.full(shape, name in _dependent_bounds(d) or not is_unbounded)


def _entry_constraint(constraint: constraints.Constraint | None) -> constraints.Constraint | None:
    return getattr(constraint, "base_constraint", constraint)


def _is_real_or_impossible(constraint: constraints.Constraint | None) -> bool:
    """Returns True if the weight has no constraint, or is a logit that may also be -inf."""
    return _entry_constraint(constraint) in (None, real_or_impossible)


def _is_finite(array: WeightValue) -> bool:
    """Returns True if `array` is concrete and finite.

    It asks NumPy, because JAX would compile a program for each shape of weight.
    """
    return is_concrete(array) and bool(np.isfinite(np.asarray(array)).all())


def unconstrained(d: AutoregressiveDistribution, values: WeightValues) -> dict[str, Array]:
    """Returns the unconstrained form of `values`, which are values for some weights of `d`."""
    weights = all_weights(d)
    already_free = {
        name: value
        for name, value in values.items()
        if weights[name].constraint is None and _is_finite(value)
    }
    to_transform = {name: value for name, value in values.items() if name not in already_free}
    free_weights = jax.device_put(already_free)
    if to_transform:
        free_weights |= _unconstrained(d, to_transform)
    return {name: free_weights[name] for name in values}


@quick_jit
def _unconstrained(d: AutoregressiveDistribution, values: dict[str, Array]) -> dict[str, Array]:
    weights = all_weights(d)
    dependent_bounds = _dependent_bounds(d)
    free_weights = {}
    for name, value in values.items():
        constraint = weights[name].constraint or constraints.real
        if name in dependent_bounds:
            controller, make_constraint = dependent_bounds[name]
            constraint = make_constraint(values.get(controller, weights[controller].value))
        inverse = biject_to(constraint).inv(value)
        free_weights[name] = jnp.nan_to_num(
            inverse, posinf=_BOUNDARY_STAND_IN, neginf=-_BOUNDARY_STAND_IN
        ).astype(value.dtype)
    return free_weights


def _constrained(d: AutoregressiveDistribution, free_weights: dict[str, Array]) -> dict[str, Array]:
    """Inverts `unconstrained`."""
    weights = all_weights(d)
    values = {}
    for name in free_weights:
        start_value, constraint = weights[name]
        if not _is_real_or_impossible(constraint):
            values[name] = biject_to(constraint)(free_weights[name])
        elif _is_finite(start_value):
            values[name] = free_weights[name]
        else:  # A logit of -inf marks something impossible, and must stay -inf.
            values[name] = jnp.where(jnp.isinf(start_value), start_value, free_weights[name])
    for name, (controller, make_constraint) in _dependent_bounds(d).items():
        if name in free_weights:
            constraint = make_constraint(values.get(controller, weights[controller].value))
            values[name] = biject_to(constraint)(free_weights[name])
    return values


constrained = quick_jit(_constrained)


def _with_values(
    d: AutoregressiveDistribution, new_values: WeightValues
) -> AutoregressiveDistribution:
    values = [new_values.get(name, weight.value) for name, weight in all_weights(d).items()]
    return d.replace(**with_weights(values, **_parts(d)))


def with_free_weights(
    d: AutoregressiveDistribution, free_weights: dict[str, Array]
) -> AutoregressiveDistribution:
    """Returns `d` with the constrained form of `free_weights` in place of its weights."""
    return _with_values(d, _constrained(d, free_weights))


def with_fitted(
    d: AutoregressiveDistribution, fitted: dict[str, Array]
) -> AutoregressiveDistribution:
    """Returns `d` with the `fitted` weights. Each keeps its type: a Python number stays one."""
    weights = all_weights(d)
    values: dict[str, WeightValue] = {}
    for name, value in fitted.items():
        start_value = weights[name].value
        values[name] = float(value) if is_number(start_value) else like_array(value, start_value)
    return _with_values(d, values)
