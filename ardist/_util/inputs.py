"""Checks that a network accepts the inputs, such as covariates, that a distribution passes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable


class UnreadInput(ValueError):
    """Raised if a network does not read the input `name`.

    If that input is the covariates, the caller may catch this error and offer them to the head.
    """

    def __init__(self, message: str, name: str = "covariates") -> None:
        super().__init__(message)
        self.name = name


def _has_keyword(fn: Callable, name: str) -> bool:
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:  # `fn` has no signature, so only a call can tell.
        return True
    kinds = [parameter.kind for parameter in parameters.values()]
    return name in parameters or inspect.Parameter.VAR_KEYWORD in kinds


def require_takers(inputs: Iterable[str], *functions: Callable) -> None:
    """Checks that each of the `functions` has a keyword argument for each name in `inputs`.

    Raises:
        UnreadInput: If none of the functions takes an input.
        TypeError: If only some of the functions take an input.
    """
    for name in inputs:
        fns_without_keyword = [fn for fn in functions if not _has_keyword(fn, name)]
        if not fns_without_keyword:
            continue
        first_fn = fns_without_keyword[0]
        fn_name = getattr(first_fn, "__name__", type(first_fn).__name__)
        message = (
            f"The distribution has `{name}`, but {fn_name} takes no argument of that name. Leave "
            f"`{name}` out, or use a network that reads it."
        )
        if len(fns_without_keyword) == len(functions):
            raise UnreadInput(message, name)
        raise TypeError(message)
