"""Whether a network takes the inputs that a distribution has for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable


class UnreadInput(ValueError):
    """The network has no use for this input. If it is the covariates, a head may have."""

    def __init__(self, message: str, name: str = "covariates") -> None:
        super().__init__(message)
        self.name = name


def _takes(fn: Callable, name: str) -> bool:
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:  # It has no signature, so only a call can tell.
        return True
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def require_takers(inputs: Iterable[str], *functions: Callable) -> None:
    """Raises unless each of these functions has a keyword for each of the `inputs`."""
    for name in inputs:
        if lacking := [fn for fn in functions if not _takes(fn, name)]:
            owner = getattr(lacking[0], "__name__", type(lacking[0]).__name__)
            message = (
                f"The distribution has `{name}`, but {owner} takes no argument of that name. Leave "
                f"`{name}` out, or use a network that reads it."
            )
            raise (
                UnreadInput(message, name) if len(lacking) == len(functions) else TypeError(message)
            )
