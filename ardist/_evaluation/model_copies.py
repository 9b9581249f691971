"""Finds every array that a model can read, and copies the model with other numbers in some.

The objects that the model can reach form a graph, in which each *holder* (a function, a container,
an instance, a class or a module) has *members*. Only the holders that lead to a changed array are
copied, and no object of the user's is ever modified.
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

Changes = Mapping[int, np.ndarray]  # new numbers, by an array's index in `ModelInputs.arrays`
_Scalar = str | bytes | Number | np.generic | date | None
_FunctionWrapper = partial | MethodType | staticmethod | classmethod | property


class FoundArray(NamedTuple):
    """An array that the model can reach.

    Attributes:
        location: The variable through which the model first reaches it, as an error names it.
        numbers: Its values.
    """

    location: str
    numbers: np.ndarray


class _Member(NamedTuple):
    """An object inside a holder.

    Attributes:
        value: The object.
        put: Takes a copy of the holder and a new value, and returns a holder that has the new
            value. It may modify the copy, or build another holder.
        location: How an error names the member, or None if it goes by its holder's location.
        used_attributes: The attribute names in the code that reads the member. If the member is a
            module, only those of its variables are followed.
    """

    value: object
    put: Put
    location: str | None = None
    used_attributes: frozenset[str] = frozenset()


@dataclasses.dataclass(eq=False)
class _Node:
    """An object that the model can reach, with its edges in the graph.

    Attributes:
        value: The object.
        location: How an error names it.
        used_attributes: For a module, the names of the variables to follow.
        parent: The holder through which the object was first reached.
        members: The nodes that it holds, each with the function that replaces it.
        holders: All the nodes that hold it.
    """

    value: Any
    location: str
    used_attributes: frozenset[str]
    parent: _Node | None = None
    members: list[tuple[_Node, Put]] = dataclasses.field(default_factory=list)
    holders: list[_Node] = dataclasses.field(default_factory=list)

    def lineage(self) -> Iterator[_Node]:
        """Yields this node, and then each node through which it was first reached."""
        node: _Node | None = self
        while node is not None:
            yield node
            node = node.parent


class ModelInputs:
    """The arrays that can be reached from some root objects, such as a model and its arguments.

    The search follows global variables only in the user's own code, and in no library.

    Args:
        roots: The objects to start from, each under the name that an error gives it.
        model_module: The name of the module that defines the model. Its package counts as the
            user's own even if it is installed.

    Attributes:
        arrays: Every array of more than one number that was found.
    """

    def __init__(self, roots: dict[str, Any], model_module: str | None) -> None:
        self.model_module = model_module
        self.arrays: list[FoundArray] = []
        self._array_nodes: list[_Node] = []
        self._roots = {
            location: _Node(root, location, frozenset()) for location, root in roots.items()
        }
        self._nodes = list(self._roots.values())
        self._shareable_nodes = list(self._roots.values())
        for node in self._nodes:  # `_visit` appends to the list, which makes this breadth-first.
            with suppress(Exception):  # An object that resists inspection stays as it is.
                self._visit(node)

    def _node_for(
        self, value: object, location: str, used_attributes: frozenset[str], holder: _Node
    ) -> _Node:
        """Returns the node that `value` has already, or else adds one.

        There may be very many plain containers, so one is looked for only in its holder's lineage,
        which is enough to end a cycle.
        """
        is_plain_container = type(value) in (dict, list, tuple)
        candidates = holder.lineage() if is_plain_container else self._shareable_nodes
        for node in candidates:
            if node.value is value and used_attributes <= node.used_attributes:
                return node
        node = _Node(value, location, used_attributes, holder)
        self._nodes.append(node)
        if not is_plain_container:
            self._shareable_nodes.append(node)
        return node

    def _visit(self, node: _Node) -> None:
        """Records the node's array, or else links the node to its members."""
        if is_array(node.value):
            numbers = numbers_in(node.value)
            if numbers is not None and numbers.size > 1:
                self.arrays.append(FoundArray(node.location, numbers))
                self._array_nodes.append(node)
            return
        for member in self._members(node.value, node.used_attributes):
            if issubclass(type(member.value), _Scalar):
                continue
            is_module = issubclass(type(member.value), ModuleType)
            used_attributes = member.used_attributes if is_module else frozenset()
            location = node.location if member.location is None else member.location
            member_node = self._node_for(member.value, location, used_attributes, node)
            node.members.append((member_node, member.put))
            member_node.holders.append(node)

    def copy(self, changes: Changes) -> dict[str, Any]:
        """Returns the roots, copied as far as is needed to give some `arrays` other numbers."""
        copies = {
            self._array_nodes[index]: with_numbers(self._array_nodes[index].value, numbers)
            for index, numbers in changes.items()
        }
        # A node is affected if it leads to a changed array.
        affected = set(copies)
        pending = list(copies)
        while pending:
            holders = set(pending.pop().holders) - affected
            affected |= holders
            pending += holders

        def copy_of(node: _Node) -> object:
            if node in affected and node not in copies:
                # The copy is recorded before its members, since a member may lead back here.
                copies[node] = _shallow_copy(node.value)
                for member, put in node.members:
                    if member in affected:
                        copies[node] = put(copies[node], copy_of(member))
            return copies.get(node, node.value)

        return {location: copy_of(node) for location, node in self._roots.items()}

    def _is_user_module(self, module_name: str | None) -> bool:
        package = _package_of(module_name)
        if package == "ardist" or package in sys.stdlib_module_names - {"__main__"}:
            return False
        folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
        is_installed = "site-packages" in folders or "dist-packages" in folders
        return not is_installed or package == _package_of(self.model_module)

    def _members(self, holder: Any, used_attributes: frozenset[str]) -> Iterator[_Member]:
        """Yields the objects that `holder` refers to directly."""
        columns = columns_of(holder)
        if columns is not None:
            yield from (_Member(column, put) for column, put in columns)
        elif isinstance(holder, dict | MappingProxyType | list | tuple):
            items = enumerate(holder) if isinstance(holder, list | tuple) else holder.items()
            yield from (_Member(value, partial(_with_item, key)) for key, value in items)
        elif isinstance(holder, FunctionType):
            follows_globals = self._is_user_module(holder.__globals__.get("__name__"))
            yield from _function_members(holder, follows_globals)
        elif isinstance(holder, ModuleType):
            if self._is_user_module(holder.__name__):
                for name in sorted(used_attributes & vars(holder).keys()):
                    yield _attribute_member("variable", name, holder, used_attributes)
        elif isinstance(holder, type):
            yield from self._class_members(holder)
        elif isinstance(holder, _FunctionWrapper):
            yield from _wrapper_members(holder)
        elif _is_cached_function(holder):
            # The copy is the bare function, since the cache would hide a change.
            yield _Member(holder.__wrapped__, lambda _, fn: fn)
        else:
            yield from (_attribute_member("attribute", name, holder) for name in _fields(holder))
            yield _Member(type(holder), partial(_with_attribute, "__class__"))

    def _class_members(self, cls: type) -> Iterator[_Member]:
        """Yields the attributes and methods that a class has from the user's own code."""
        attributes: dict[str, object] = {}
        for base in reversed(cls.__mro__):
            if self._is_user_module(base.__module__):
                attributes.update(vars(base))
        for name, value in attributes.items():
            if not name.startswith("__") or isinstance(value, FunctionType):
                yield _Member(value, partial(_with_attribute, name), f"attribute {name!r}")


def _package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _fields(instance: object) -> list[str]:
    """Returns the names in an instance's `__dict__`, and those of its slots that are set."""
    slots = [
        name
        for base in type(instance).__mro__
        if "__slots__" in vars(base)
        for name, descriptor in vars(base).items()
        if type(descriptor) is MemberDescriptorType
    ]
    return [
        *getattr(instance, "__dict__", ()),
        *(name for name in slots if hasattr(instance, name)),
    ]


def _is_cached_function(holder: object) -> bool:
    """Returns True for the result of `jax.jit` or of `functools.cache`."""
    return hasattr(holder, "__wrapped__") and any(
        hasattr(type(holder), method) for method in ("cache_clear", "clear_cache")
    )


def _attribute_member(
    kind: str, name: str, holder: object, used_attributes: frozenset[str] = frozenset()
) -> _Member:
    """Returns the attribute `name` of `holder`. An error calls it a `kind`, such as "variable"."""
    value = getattr(holder, name, None)
    return _Member(value, partial(_with_attribute, name), f"{kind} {name!r}", used_attributes)


def _function_members(fn: FunctionType, follows_globals: bool) -> Iterator[_Member]:
    """Yields a function's defaults, its closure, and if asked, the globals that its code loads."""
    codes = _nested_codes(fn.__code__)
    used_attributes = frozenset(name for code in codes for name in code.co_names)
    for field in ("__defaults__", "__kwdefaults__"):
        yield _Member(getattr(fn, field), partial(_with_attribute, field), "default arguments")
    for i, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or ())):
        if _is_filled(cell):
            put = partial(_with_cell, i)
            yield _Member(cell.cell_contents, put, f"variable {name!r}", used_attributes)
    if not follows_globals:
        return
    global_names = {
        instruction.argval
        for code in codes
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    for name in sorted(global_names & fn.__globals__.keys()):
        put = partial(_with_global, name)
        yield _Member(fn.__globals__[name], put, f"variable {name!r}", used_attributes)


def _nested_codes(code: CodeType) -> list[CodeType]:
    """Returns a function's code, and that of the functions and comprehensions inside it."""
    codes = [code]
    for constant in code.co_consts:
        if iscode(constant):
            codes += _nested_codes(constant)
    return codes


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()  # A cell is empty until its variable is first assigned.


def _wrapper_members(wrapper: Any) -> Iterator[_Member]:
    """Yields the function inside a `_FunctionWrapper`, and whatever the wrapper binds to it."""
    if isinstance(wrapper, partial):
        location = "bound arguments"
        yield _Member(wrapper.func, lambda old, fn: type(old)(fn, *old.args, **old.keywords))
        yield _Member(
            wrapper.args, lambda old, args: type(old)(old.func, *args, **old.keywords), location
        )
        yield _Member(
            wrapper.keywords, lambda old, kwargs: type(old)(old.func, *old.args, **kwargs), location
        )
    elif isinstance(wrapper, MethodType):
        yield _Member(wrapper.__func__, lambda old, fn: MethodType(fn, old.__self__))
        yield _Member(wrapper.__self__, lambda old, instance: MethodType(old.__func__, instance))
    elif isinstance(wrapper, property):
        yield _Member(wrapper.fget, property.getter)
    else:  # a static method or a class method
        yield _Member(wrapper.__func__, lambda old, fn: type(old)(fn))


def _shallow_copy(holder: Any) -> Any:
    """Returns a copy of `holder` whose members can be set.

    A wrapper, a cached function or a frame is returned as it is, since its `put` builds a new one.
    """
    if isinstance(holder, FunctionType):
        cells = tuple(
            CellType(cell.cell_contents) if _is_filled(cell) else cell
            for cell in holder.__closure__ or ()
        )
        fn = FunctionType(
            holder.__code__, dict(holder.__globals__), holder.__name__, holder.__defaults__, cells
        )
        fn.__kwdefaults__ = holder.__kwdefaults__
        vars(fn).update(vars(holder))
        return fn
    if isinstance(holder, ModuleType):
        module = ModuleType(holder.__name__)
        vars(module).update(vars(holder))
        return module
    if isinstance(holder, type):  # A subclass stands in for a copy.
        namespace = {"__module__": holder.__module__, "__slots__": ()}
        return type(holder)(holder.__name__, (holder,), namespace)  # type: ignore[misc]
    if (
        isinstance(holder, _FunctionWrapper)
        or _is_cached_function(holder)
        or columns_of(holder) is not None
    ):
        return holder
    if isinstance(holder, MappingProxyType):
        return dict(holder)
    if isinstance(holder, dict | list | tuple | SimpleNamespace):
        return copy.copy(holder)
    # A class may make `copy.copy` return the instance itself, which must never be modified.
    instance = object.__new__(type(holder))
    for name in _fields(holder):
        _with_attribute(name, instance, getattr(holder, name))
    return instance


def _with_item(key: Any, container: Any, value: object) -> object:
    if isinstance(container, tuple):
        items = *container[:key], value, *container[key + 1 :]
        return getattr(container, "_make", type(container))(items)  # A named tuple has `_make`.
    container[key] = value
    return container


def _with_attribute(name: str, holder: object, value: object) -> object:
    # The holder's own `__setattr__` is bypassed, since the holder may be frozen.
    if isinstance(holder, type):
        type.__setattr__(holder, name, value)
    else:
        object.__setattr__(holder, name, value)
    return holder


def _with_global(name: str, fn: FunctionType, value: object) -> FunctionType:
    fn.__globals__[name] = value
    return fn


def _with_cell(index: int, fn: FunctionType, value: object) -> FunctionType:
    fn.__closure__[index].cell_contents = value  # type: ignore[index]
    return fn
