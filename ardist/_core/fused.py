"""The registry of pairs of a network and a head that have a faster density than a sum of terms."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array

from ..heads._adapter import as_head
from ..heads._interface import Head
from ..networks._adapter import as_network
from ..networks._interface import Network
from .event import Density

# Asked outside `jit`, with batch axes on the head and the values, which may still be concrete.
Condition = Callable[[Any, Array], bool]


class _Entry(NamedTuple):
    network: type
    head: type
    when: Condition
    density: Density


REGISTRY: list[_Entry] = []


def fuses(
    network: type, head: type, when: Condition = lambda head, values: True
) -> Callable[[Density], Density]:
    """Registers a density for these classes. A subclass that computes otherwise gets none."""

    def register(density: Density) -> Density:
        REGISTRY.append(_Entry(network, head, when, density))
        return density

    return register


def find_fused(network: Network, head: Head, values: Array) -> Density | None:
    network, head = as_network(network), as_head(head)
    for kind in type(network).__mro__:  # so that the entry for the narrowest class wins
        for entry in REGISTRY:
            if entry.network is kind and isinstance(head, entry.head) and entry.when(head, values):
                return entry.density
    return None
