"""Finds every array that a model can read, and copies the model with other numbers in some.

Only what leads to a changed array is copied, and nothing of the user's is assigned to.
"""

from __future__ import annotations

import copy
import dataclasses
import dis
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from functools import partial
from inspect import iscode
from numbers import Number
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from .._data.rewriting import Put, columns_of, is_array, numbers_in, with_numbers

Changes = Mapping[int, np.ndarray]  # new numbers, by an array's place in `Inputs.arrays`
_Scalar = str | bytes | Number | np.generic | date | None
_Callable = partial | MethodType | staticmethod | classmethod | property


class FoundArray(NamedTuple):
    where: str  # the variable through which the model first reaches it, for an error
    numbers: np.ndarray


class _Member(NamedTuple):
    value: Any
    put: Put  # It is given a copy of the holder, which it may change or replace.
    where: str | None = None  # if it is a variable of its own
    attributes: frozenset[str] = frozenset()  # those that the code which reads it names


@dataclasses.dataclass(eq=False)
class _Node:
    """An object that the model can reach."""

    value: Any
    where: str
    attributes: frozenset[str]
    parent: _Node | None = None
    members: list[tuple[_Node, Put]] = dataclasses.field(default_factory=list)
    holders: list[_Node] = dataclasses.field(default_factory=list)

    def lineage(self) -> Iterator[_Node]:
        """Itself, and the nodes through which it was first reached."""
        node: _Node | None = self
        while node is not None:
            yield node
            node = node.parent


class Inputs:
    """`copy(changes)` gives the `roots` again, with other numbers in some of the `arrays`.

    It follows the variables of the user's own modules and of the package `home`, and of no library.
    """

    def __init__(self, roots: dict[str, Any], home: str | None) -> None:
        self.home, self.arrays, self._array_nodes = home, list[FoundArray](), list[_Node]()
        self._roots = {where: _Node(root, where, frozenset()) for where, root in roots.items()}
        self._nodes, self._shared = list(self._roots.values()), list(self._roots.values())
        for node in self._nodes:  # The list grows meanwhile.
            with suppress(Exception):  # An object that resists inspection stays as it is.
                self._open(node)

    def _node(self, value: Any, where: str, attributes: frozenset[str], holder: _Node) -> _Node:
        """A plain container is looked for only among its holders, since there may be very many."""
        is_plain = type(value) in (dict, list, tuple)
        for node in holder.lineage() if is_plain else self._shared:
            if node.value is value and attributes <= node.attributes:
                return node
        self._nodes.append(node := _Node(value, where, attributes, holder))
        self._shared += [] if is_plain else [node]
        return node

    def _open(self, node: _Node) -> None:
        if is_array(node.value):
            if (numbers := numbers_in(node.value)) is not None and numbers.size > 1:
                self.arrays.append(FoundArray(node.where, numbers))
                self._array_nodes.append(node)
            return
        for value, put, where, attributes in self._members(node.value, node.attributes):
            if not issubclass(type(value), _Scalar):
                attributes = attributes if issubclass(type(value), ModuleType) else frozenset()
                member = self._node(value, where or node.where, attributes, node)
                node.members.append((member, put))
                member.holders.append(node)

    def copy(self, changes: Changes) -> dict[str, Any]:
        copies = {
            self._array_nodes[place]: with_numbers(self._array_nodes[place].value, numbers)
            for place, numbers in changes.items()
        }
        affected, pending = set(copies), list(copies)
        while pending:
            holders = set(pending.pop().holders) - affected
            affected |= holders
            pending += holders

        def copied(node: _Node) -> Any:
            if node in affected and node not in copies:
                copies[node] = _shallow_copy(node.value)  # first, since a member may lead back here
                for member, put in node.members:
                    if member in affected:
                        copies[node] = put(copies[node], copied(member))
            return copies.get(node, node.value)

        return {where: copied(node) for where, node in self._roots.items()}

    def _is_the_users(self, module_name: str | None) -> bool:
        package = (module_name or "").partition(".")[0]
        if package == "ardist" or _is_standard(package):
            return False
        folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
        is_installed = "site-packages" in folders or "dist-packages" in folders
        return not is_installed or package == (self.home or "").partition(".")[0]

    def _members(self, holder: Any, attributes: frozenset[str]) -> Iterator[_Member]:
        if (columns := columns_of(holder)) is not None:
            yield from (_Member(column, put) for column, put in columns)
        elif isinstance(holder, dict | MappingProxyType | list | tuple):
            items = enumerate(holder) if isinstance(holder, list | tuple) else holder.items()
            yield from (_Member(value, partial(_with_item, key)) for key, value in items)
        elif isinstance(holder, FunctionType):
            yield from _variables(holder, self._is_the_users(holder.__globals__.get("__name__")))
        elif isinstance(holder, ModuleType):
            names = attributes & vars(holder).keys() if self._is_the_users(holder.__name__) else ()
            yield from (_variable("variable", name, holder, attributes) for name in sorted(names))
        elif isinstance(holder, type):
            yield from self._class_members(holder)
        elif isinstance(holder, _Callable):
            yield from _parts_of_callable(holder)
        elif _is_a_cache(holder):
            yield _Member(holder.__wrapped__, lambda _, fn: fn)  # It would hide a change.
        else:
            yield from (_variable("attribute", name, holder) for name in _fields(holder))
            yield _Member(type(holder), partial(_with_attribute, "__class__"))

    def _class_members(self, cls: type) -> Iterator[_Member]:
        bases = [base for base in reversed(cls.__mro__) if self._is_the_users(base.__module__)]
        for name, value in {k: x for base in bases for k, x in vars(base).items()}.items():
            if not name.startswith("__") or isinstance(value, FunctionType):
                yield _Member(value, partial(_with_attribute, name), f"attribute {name!r}")


def _is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names - {"__main__"}


def _fields(instance: Any) -> list[str]:
    """The names in its `__dict__` and in its slots."""
    classes = [base for base in type(instance).__mro__ if "__slots__" in vars(base)]
    slots = [
        k for base in classes for k, x in vars(base).items() if type(x) is MemberDescriptorType
    ]
    return [*getattr(instance, "__dict__", ()), *(k for k in slots if hasattr(instance, k))]


def _is_a_cache(holder: Any) -> bool:
    """Whether it is the result of `jax.jit` or of `functools.cache`."""
    return hasattr(holder, "__wrapped__") and any(
        hasattr(type(holder), method) for method in ("cache_clear", "clear_cache")
    )


def _variable(
    kind: str, name: str, holder: Any, attributes: frozenset[str] = frozenset()
) -> _Member:
    value = getattr(holder, name, None)
    return _Member(value, partial(_with_attribute, name), f"{kind} {name!r}", attributes)


def _variables(fn: FunctionType, with_globals: bool) -> Iterator[_Member]:
    codes = _codes(fn.__code__)
    attributes = frozenset(name for code in codes for name in code.co_names)
    for field in ("__defaults__", "__kwdefaults__"):
        yield _Member(getattr(fn, field), partial(_with_attribute, field), "default arguments")
    for i, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or ())):
        if _is_filled(cell):
            yield _Member(
                cell.cell_contents, partial(_with_cell, i), f"variable {name!r}", attributes
            )
    steps = (step for code in codes if with_globals for step in dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    for name in sorted(names & fn.__globals__.keys()):
        where = f"variable {name!r}"
        yield _Member(fn.__globals__[name], partial(_with_global, name), where, attributes)


def _codes(code: CodeType) -> list[CodeType]:
    """That of a function, and of the functions and comprehensions inside it."""
    return [code, *(inner for const in code.co_consts if iscode(const) for inner in _codes(const))]


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()  # It is empty until its variable is first assigned.


def _parts_of_callable(holder: Any) -> Iterator[_Member]:
    if isinstance(holder, partial):
        where = "bound arguments"
        yield _Member(holder.func, lambda old, new: type(old)(new, *old.args, **old.keywords))
        yield _Member(
            holder.args, lambda old, new: type(old)(old.func, *new, **old.keywords), where
        )
        yield _Member(
            holder.keywords, lambda old, new: type(old)(old.func, *old.args, **new), where
        )
    elif isinstance(holder, MethodType):
        yield _Member(holder.__func__, lambda old, new: MethodType(new, old.__self__))
        yield _Member(holder.__self__, lambda old, new: MethodType(old.__func__, new))
    elif isinstance(holder, property):
        yield _Member(holder.fget, property.getter)
    else:
        yield _Member(holder.__func__, lambda old, new: type(old)(new))


def _shallow_copy(holder: Any) -> Any:
    """A holder whose members can be set. One that cannot be changed is replaced by its `put`."""
    if isinstance(holder, FunctionType):
        cells = (
            CellType(c.cell_contents) if _is_filled(c) else c for c in holder.__closure__ or ()
        )
        code, variables = holder.__code__, dict(holder.__globals__)
        fn = FunctionType(code, variables, holder.__name__, holder.__defaults__, tuple(cells))
        fn.__kwdefaults__ = holder.__kwdefaults__
        vars(fn).update(vars(holder))
        return fn
    if isinstance(holder, ModuleType):
        vars(module := ModuleType(holder.__name__)).update(vars(holder))
        return module
    if isinstance(holder, type):
        namespace = {"__module__": holder.__module__, "__slots__": ()}
        return type(holder)(holder.__name__, (holder,), namespace)  # type: ignore[misc]
    if isinstance(holder, _Callable) or _is_a_cache(holder) or columns_of(holder) is not None:
        return holder
    if isinstance(holder, MappingProxyType):
        return dict(holder)
    if isinstance(holder, dict | list | tuple | SimpleNamespace):
        return copy.copy(holder)
    # A class may define its copy as itself, and the user's object must never be set.
    instance = object.__new__(type(holder))
    for name in _fields(holder):
        _with_attribute(name, instance, getattr(holder, name))
    return instance


def _with_item(key: Any, container: Any, value: Any) -> Any:
    if isinstance(container, tuple):
        items = *container[:key], value, *container[key + 1 :]
        return getattr(container, "_make", type(container))(items)
    container[key] = value
    return container


def _with_attribute(name: str, holder: Any, value: Any) -> Any:
    # The holder may be frozen.
    (type if isinstance(holder, type) else object).__setattr__(holder, name, value)
    return holder


def _with_global(name: str, fn: FunctionType, value: Any) -> FunctionType:
    fn.__globals__[name] = value
    return fn


def _with_cell(place: int, fn: FunctionType, value: Any) -> FunctionType:
    fn.__closure__[place].cell_contents = value  # type: ignore[index]
    return fn
