"""Declared parameters of networks and heads.

A class declares them as NumPyro's distributions do, in `arg_constraints`. A constraint gives
the valid values, the unconstrained form that `fit` trains, and, through its `event_dim`, how
many trailing axes belong to one event. The axes before those are batch axes.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpyro.distributions.constraints import Constraint

from .arrays import broadcast_batch_shapes, is_concrete, to_device
from .hints import Hints
from .labelled_arrays import LabelledArray, ParameterLabels
from .moments import Moments, StartingValues
from .supports import real_or_impossible

Scalar = Float[Array, "*batch"] | float
# The name of another parameter, and a function from its value to a constraint.
DependentBound = tuple[str, Callable[[Array], Constraint]]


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

    @property
    def dependent_bounds(self) -> Mapping[str, DependentBound]:
        """The parameters that `fit` must keep within bounds that depend on another parameter.

        Each entry is like `"b": ("a", lambda a: constraints.interval(0, 1 - a))`. Both names must
        be in `arg_constraints`. While `fit` trains `b`, this constraint replaces the one there,
        provided that `a` has the same batch axes as `b`, or none. A class attribute will do.
        """
        return {}

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        """Values in the data's units from which `fit` starts, besides those that the part holds.

        Args:
            moments: Each series' `level`, `sd`, `change` (the sd of its differences) and `first`
                (the mean of its first few values). Each is a NumPy array of shape
                `(*batch, entries)`, and a scalar step has one entry.
            attempt: 0, 1 or 2. If the likelihood has several maxima, give a start for each.

        Returns:
            A number or an array for some of the parameters, by name. One that the series share
            gets the average over the batch axes. One that is not trained is left as it is.
        """
        return {}

    def inner_moments(self, moments: Moments, attempt: int) -> Mapping[str, Moments]:
        """The moments for those parts inside this one that should not start from `moments`.

        The keys read as the attributes do, such as `"margins[0]"`.
        """
        return {}

    @property
    def _hints(self) -> Hints:
        return Hints()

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
    kind = getattr(constraint, "base_constraint", constraint)
    must_be_finite = kind is not real_or_impossible
    with jax.ensure_compile_time_eval():
        is_inside = np.all(np.asarray(constraint(value)))
    if not is_inside or (must_be_finite and not np.isfinite(value).all()):
        raise ValueError(
            f"{label} must {'be finite and ' * must_be_finite}meet the constraint '{kind}', but "
            f"got {value}."
        )


def require_fields(part: Parameterized, declaration: str, paths: Iterable[str]) -> None:
    """Refuses a misspelt name in what a part declares, which would otherwise be ignored."""
    fields = [field.name for field in dataclasses.fields(part) if not field.name.startswith("_")]
    for path in paths:
        if re.split(r"[.\[]", path)[0] not in fields:
            raise ValueError(
                f"`{declaration}` of {type(part).__name__} names {path!r}, which is not one of its "
                f"fields. Use one of {fields}."
            )


def hints_of(part: object) -> Hints:
    """A plain function, or a module of another library, has the default hints."""
    return part._hints if isinstance(part, Parameterized) else Hints()


def labels_of_part(part: Parameterized) -> tuple[ParameterLabels, ...]:
    return part._parameter_labels
