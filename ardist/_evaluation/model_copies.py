"""The variables from which a model may read its data, each with a way to assign it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import iscode, isfunction, ismethod
from types import CellType, CodeType
from typing import Any, NamedTuple

from numpyro.primitives import Messenger


class Variable(NamedTuple):
    name: str
    value: Any
    assign: Callable[[Any], None]

    @contextmanager
    def holding(self, value: Any) -> Iterator[None]:
        try:
            self.assign(value)
            yield
        finally:
            self.assign(self.value)

    def with_aliases(self, others: Iterable["Variable"]) -> "Variable":
        """Assigns also to those of `others` that hold the same object."""
        aliases = [other for other in others if other.value is self.value]

        def assign(value: Any) -> None:
            for variable in (self, *aliases):
                variable.assign(value)

        return self._replace(assign=assign)


def entries(kind: str, namespace: dict, keys: Iterable | None = None) -> list[Variable]:
    return [
        Variable(f"{kind} {key!r}", namespace[key], partial(namespace.__setitem__, key))
        for key in (namespace if keys is None else keys)
    ]


def closed_over(model: Callable[..., Any]) -> Iterator[Variable]:
    """What the model, its handlers and the functions that it calls read besides their arguments."""
    pending, seen = [model], list[Any]()
    while pending:
        fn = pending.pop()
        if any(fn is other for other in seen):
            continue
        seen.append(fn)
        if isinstance(fn, partial) or ismethod(fn):
            pending.append(fn.func if isinstance(fn, partial) else fn.__func__)
        for variable in _read_by(fn):
            if callable(variable.value):
                pending.append(variable.value)
            else:
                yield variable


def _read_by(fn: Any) -> Iterator[Variable]:
    if isinstance(fn, partial):
        restore = fn.__setstate__  # type: ignore[attr-defined]  # Its `args` are read-only.
        yield Variable(
            "bound arguments", fn.args, lambda args: restore((fn.func, args, fn.keywords, vars(fn)))
        )
        yield from entries("bound argument", fn.keywords)
    elif isinstance(fn, Messenger):
        yield from entries("handler's", vars(fn))
    elif ismethod(fn) and not isinstance(fn.__self__, type):
        yield from entries("attribute", getattr(fn.__self__, "__dict__", {}))
    elif isfunction(fn):
        yield Variable("default arguments", fn.__defaults__, partial(setattr, fn, "__defaults__"))
        yield from entries("default argument", fn.__kwdefaults__ or {})
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            if cell != CellType():  # It is empty until the variable is first assigned.
                assign = partial(setattr, cell, "cell_contents")
                yield Variable(f"variable {name!r}", cell.cell_contents, assign)
        names = sorted(_names(fn.__code__) & fn.__globals__.keys())
        for variable in entries("variable", fn.__globals__, names):
            # An imported function belongs to a library, whose variables are left alone.
            if getattr(variable.value, "__globals__", fn.__globals__) is fn.__globals__:
                yield variable


def _names(code: CodeType) -> set[str]:
    """The names in a function, and in the functions and comprehensions inside it."""
    return set(code.co_names).union(*map(_names, filter(iscode, code.co_consts)))
