"""Declared parameters of networks and heads.

A class declares them as NumPyro's distributions do, in `arg_constraints`. A constraint gives
the valid values, the unconstrained form that `fit` trains, and, through its `event_dim`, how
many trailing axes belong to one event. The axes before those are batch axes.
"""

from collections.abc import Mapping

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpyro.distributions.constraints import Constraint

from .arrays import broadcast_batch_shapes, is_concrete, to_device
from .labelled_arrays import LabelledArray, ParameterLabels

Scalar = Float[Array, "*batch"] | float


class Default(float):
    """The value of a parameter that the user left out, which `fit` therefore does not train."""


ZERO, ONE = Default(0), Default(1)


def defining_classes(part: object, method: str) -> list[type]:
    """The classes of `part` that define `method`, in method resolution order."""
    return [kind for kind in type(part).__mro__ if method in vars(kind)]


def declared_constraints(tree: PyTree) -> list[Constraint | None]:
    """For each leaf of `tree`, the constraint that its owner declares, if any."""

    def declares(node: object) -> bool:
        return isinstance(node, eqx.Module) and hasattr(node, "arg_constraints")

    found: list[Constraint | None] = []
    for node in jax.tree.leaves(tree, is_leaf=declares):
        if not declares(node):
            found.append(None)
            continue
        fields = jax.tree.leaves_with_path(node, is_leaf=lambda child, node=node: child is not node)
        for (field,), child in fields:
            constraint = node.arg_constraints.get(field.name)
            if constraint is None:
                found += declared_constraints(child)
            else:
                found += [constraint] * len(jax.tree.leaves(child))
    return found


def is_number(value: object) -> bool:
    return type(value) in (int, float, Default)


class Parameterized(eqx.Module):
    """Checks the parameters in `arg_constraints` when it is built, and keeps their labels."""

    # A parameter becomes an array before there are data to match it to. Its labels wait here.
    _parameter_labels: tuple[ParameterLabels, ...] = eqx.field(
        default=(), init=False, static=True, repr=False
    )

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        """The constraint of each parameter that has bounds or batch axes, by its field's name."""
        return {}

    def __check_init__(self) -> None:
        labelled = {k: x for k, x in vars(self).items() if isinstance(x, LabelledArray)}
        labels = tuple(ParameterLabels(name, array.axes) for name, array in labelled.items())
        vars(self).update(
            {name: to_device(array) for name, array in labelled.items()}, _parameter_labels=labels
        )
        batch_shapes = {}
        for name, constraint in self.arg_constraints.items():
            value = getattr(self, name)
            if value is None:
                continue
            label, shape = f"`{name}` of {type(self).__name__}", np.shape(value)
            if isinstance(value, float):  # A plain number stands for every entry.
                constraint = getattr(constraint, "base_constraint", constraint)
            if len(shape) < constraint.event_dim:
                raise ValueError(
                    f"{label} needs at least {constraint.event_dim} axes, but has shape {shape}."
                )
            batch_shapes[name] = shape[: len(shape) - constraint.event_dim]
            if is_concrete(value) and np.size(value):
                _check_values(label, np.asarray(value), constraint)
        broadcast_batch_shapes(batch_shapes)


def _check_values(label: str, value: np.ndarray, constraint: Constraint) -> None:
    with jax.ensure_compile_time_eval():
        valid = np.all(np.asarray(constraint(value))) and np.isfinite(value).all()
    if not valid:
        kind = getattr(constraint, "base_constraint", constraint)
        raise ValueError(
            f"{label} must be finite and meet the constraint '{kind}', but got {value}."
        )


def labels_of_part(part: Parameterized) -> tuple[ParameterLabels, ...]:
    return part._parameter_labels
