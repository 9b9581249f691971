"""Times rivals in turn in one process, after a warm-up."""

import math
import os
import time
from pathlib import Path

import jax
import numpy as np

# A short call is repeated for so many seconds, so that it runs from warm caches.
STRETCH = 0.05


def seconds(run, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(run())
    return (time.perf_counter() - start) / repeats


def race(runs, rounds=15, budget=6.0):
    """The median seconds of each run. There are at least 3 rounds, and more within the budget.

    Every run gets the same treatment: a first call that is not timed, and then in each round as
    many calls in a row as fill `STRETCH`.
    """
    for run in runs.values():
        seconds(run)
    repeats = {name: math.ceil(STRETCH / seconds(run)) for name, run in runs.items()}
    times, start = {name: [] for name in runs}, time.perf_counter()
    for done in range(rounds):
        if done >= 3 and time.perf_counter() - start > budget:
            break
        for name, run in runs.items():
            times[name].append(seconds(run, repeats[name]))
    return {name: float(np.median(values)) for name, values in times.items()}


def show(duration):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if duration >= size or unit == "µs":
            return f"{float(f'{duration / size:.3g}'):g} {unit}"


def table(header, rows):
    """Prints Markdown, each row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n|" + "-|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def data_file(name):
    """A public data set, or the end of this benchmark if it is not at hand."""
    path = Path(os.environ.get("ARDIST_DATA", ""), name)
    if not path.exists():
        print(f"\nNot run: needs `{name}` in the folder given as `DATA`.")
        raise SystemExit
    return path
