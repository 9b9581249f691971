"""Defines how networks and heads declare their parameters, and checks the declared values.

A class declares its parameters in `arg_constraints`, as NumPyro's distributions do. A constraint
gives the valid values, and the unconstrained form that `fit` trains. Its `event_dim` says how many
trailing axes belong to one event. The axes before those are batch axes.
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
# The name of another parameter, and a function from that parameter's value to a constraint.
DependentBound = tuple[str, Callable[[Array], Constraint]]


class Default(float):
    """The value of a parameter that the user left out, which `fit` therefore does not train."""


ZERO, ONE = Default(0), Default(1)


def defining_classes(part: object, method: str) -> list[type]:
    """Returns the classes of `part` that define `method`, in method resolution order."""
    return [cls for cls in type(part).__mro__ if method in vars(cls)]


def declared_constraints(tree: PyTree) -> list[Constraint | None]:
    """Returns, for each leaf of `tree`, the constraint that its module declares, or else None."""

    def has_declarations(node: object) -> bool:
        return isinstance(node, eqx.Module) and hasattr(node, "arg_constraints")

    leaf_constraints: list[Constraint | None] = []
    for node in jax.tree.leaves(tree, is_leaf=has_declarations):
        if not has_declarations(node):
            leaf_constraints.append(None)
            continue
        fields = jax.tree.leaves_with_path(node, is_leaf=lambda child, node=node: child is not node)
        for (field,), child in fields:
            constraint = node.arg_constraints.get(field.name)
            if constraint is None:
                leaf_constraints += declared_constraints(child)
            else:
                leaf_constraints += [constraint] * len(jax.tree.leaves(child))
    return leaf_constraints


def is_number(value: object) -> bool:
    """Returns True for a plain Python int or float, but not for a bool or a NumPy scalar."""
    return type(value) in (int, float, Default)


class Parameterized(eqx.Module):
    """The base class of networks and heads.

    When an instance is built, the parameters in `arg_constraints` are checked, and any labels that
    came with them are set aside.
    """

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

        For example, the entry `"b": ("a", lambda a: constraints.interval(0, 1 - a))` keeps `a + b`
        under 1. Both names must be in `arg_constraints`. While `fit` trains `b`, this constraint
        replaces the one in `arg_constraints`, provided that `a` has the same batch axes as `b`, or
        none. A subclass may define the mapping as a class attribute.
        """
        return {}

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        """Proposes values of the parameters, in the data's units, from which `fit` can start.

        `fit` tries these starts in addition to the values that the part holds. By default a part
        proposes none. The starts are not used for discrete values, for a neural network, or with
        an `optimizer` of your own.

        Args:
            moments: Each series' `level`, `sd`, `change` (the sd of its differences) and `first`
                (the mean of its first few values). Each is a NumPy array of shape
                `(*batch, entries)`, and a scalar step has one entry. They are on the model's
                scale, after any `transform` is undone.
            attempt: 0, 1 or 2. If the likelihood has several maxima, return a different start at
                each attempt.

        Returns:
            A number or an array for some of the parameters, by name. A parameter that the series
            share gets the average over the batch axes. A parameter that is not trained keeps its
            value.
        """
        return {}

    def inner_moments(self, moments: Moments, attempt: int) -> Mapping[str, Moments]:
        """Gives the moments from which the parts inside this one compute their starting values.

        Override it if an inner part sees other values than this part does, such as one column.

        Args:
            moments: The moments of this part's data, as in `starting_values`.
            attempt: 0, 1 or 2, as in `starting_values`.

        Returns:
            The moments for each inner part that should not start from `moments`. A key is the path
            of attributes to that part, such as `"margins[0]"`.
        """
        return {}

    @property
    def _hints(self) -> Hints:
        """The facts that a built-in part declares about itself. Read them with `hints_of`."""
        return Hints()

    def __check_init__(self) -> None:
        labelled_arrays = {
            name: value for name, value in vars(self).items() if isinstance(value, LabelledArray)
        }
        labels = tuple(ParameterLabels(name, array.axes) for name, array in labelled_arrays.items())
        bare_arrays = {name: to_device(array) for name, array in labelled_arrays.items()}
        vars(self).update(bare_arrays, _parameter_labels=labels)  # The module is frozen by now.

        batch_shapes = {}
        for name, constraint in self.arg_constraints.items():
            value = getattr(self, name)
            if value is None:
                continue
            label = f"`{name}` of {type(self).__name__}"
            shape = np.shape(value)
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
    """Raises if `value` breaks `constraint`, or is not finite. Only a logit may be -inf."""
    base_constraint = getattr(constraint, "base_constraint", constraint)
    must_be_finite = base_constraint is not real_or_impossible
    with jax.ensure_compile_time_eval():
        is_inside = np.all(np.asarray(constraint(value)))
    if not is_inside or (must_be_finite and not np.isfinite(value).all()):
        requirement = f"meet the constraint '{base_constraint}'"
        if must_be_finite:
            requirement = f"be finite and {requirement}"
        raise ValueError(f"{label} must {requirement}, but got {value}.")


def require_fields(part: Parameterized, declaration: str, paths: Iterable[str]) -> None:
    """Checks that each of the `paths` in a part's `declaration` starts with a public field.

    A misspelt name would otherwise be ignored silently.
    """
    fields = [field.name for field in dataclasses.fields(part) if not field.name.startswith("_")]
    for path in paths:
        if re.split(r"[.\[]", path)[0] not in fields:
            raise ValueError(
                f"`{declaration}` of {type(part).__name__} names {path!r}, which is not one of its "
                f"fields. Use one of {fields}."
            )


def hints_of(part: object) -> Hints:
    """Returns a part's hints. A plain function or another library's module gets the defaults."""
    return part._hints if isinstance(part, Parameterized) else Hints()


def labels_of_part(part: Parameterized) -> tuple[ParameterLabels, ...]:
    """Returns the labels that came with the part's parameters when it was built."""
    return part._parameter_labels
