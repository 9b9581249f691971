"""Runs one program on a few draws at a time, so that a long run can show its progress."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from .._util.compiling import as_one_program

_MAX_BATCHES = 50
QUIET_SECONDS = 3.0  # A run that is shorter than this shows no progress bar.


def in_batches(
    fn: Callable[..., PyTree],
    draws: dict[str, np.ndarray],
    count: int,
    key: PRNGKeyArray,
    title: str | None,
) -> PyTree:
    """Calls `fn(batch, indices, key)` on batches of the `count` draws, and joins the results.

    The results are NumPy arrays. `title` labels the progress bar, and None shows no bar.
    """
    batch_size = -(-count // _MAX_BATCHES)  # This division rounds up.

    def batch_arguments(start: int) -> tuple[PyTree, ...]:
        # The last draw is repeated to fill the last batch, so that all batches have one shape.
        indices = np.minimum(start + np.arange(batch_size), count - 1)
        return {name: values[indices] for name, values in draws.items()}, indices, key

    with tqdm(total=count, desc=title, unit="draw", delay=QUIET_SECONDS, disable=not title) as bar:
        program = as_one_program(fn, *batch_arguments(0))
        results: list[np.ndarray] = []
        for start in range(0, count, batch_size):
            leaves, structure = jax.tree.flatten(jax.device_get(program(*batch_arguments(start))))
            if not results:
                results = [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            for result, leaf in zip(results, leaves):
                result[start : start + batch_size] = leaf[: count - start]
            bar.update(min(batch_size, count - start))
    return jax.tree.unflatten(structure, results)
