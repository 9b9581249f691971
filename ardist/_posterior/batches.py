"""Runs one program on a few draws at a time, so that a long run can show its progress."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from .._util.compiling import as_one_program

_BATCHES = 50
QUIET_SECONDS = 3.0  # A run that is shorter shows no bar.


def in_batches(
    fn: Callable[..., PyTree],
    draws: dict[str, np.ndarray],
    count: int,
    key: PRNGKeyArray,
    title: str | None,
) -> PyTree:
    """`fn(draws, indices, key)` for all `count` draws. Without a `title` it shows no progress."""
    size = -(-count // _BATCHES)

    def arguments(start: int) -> tuple[PyTree, ...]:
        indices = np.minimum(start + np.arange(size), count - 1)  # The last batch is filled up.
        return {name: values[indices] for name, values in draws.items()}, indices, key

    with tqdm(total=count, desc=title, unit="draw", delay=QUIET_SECONDS, disable=not title) as bar:
        program, results = as_one_program(fn, *arguments(0)), list[np.ndarray]()
        for start in range(0, count, size):
            batch, structure = jax.tree.flatten(jax.device_get(program(*arguments(start))))
            results = results or [np.empty((count, *a.shape[1:]), a.dtype) for a in batch]
            for whole, part in zip(results, batch):
                whole[start : start + size] = part[: count - start]
            bar.update(min(size, count - start))
    return jax.tree.unflatten(structure, results)
