import gc
import os
from collections import Counter

from tests import cache

# Nearly all of the suite's time is spent compiling small programs that run once.
# `test_as_users_run.py` runs a few tests again with the optimiser on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Many of those recur, within a run and in the next one.
os.environ.update(cache.settings())
# Lowering would record pytest's deep stack for each operation.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import numpy as np
import numpyro  # noqa: F401  (before any test file imports ArviZ: see docs/reference/limits.md)
import pytest
from hypothesis import HealthCheck, Phase, settings

# Each example compiles for seconds, so there are few, and failures are not shrunk.
QUIET = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
PHASES = Phase.explicit, Phase.generate
settings.register_profile("quick", max_examples=8, derandomize=True, phases=PHASES, **QUIET)
settings.register_profile("thorough", max_examples=150, phases=PHASES, **QUIET)
settings.load_profile("quick")

# Tracing makes so many objects that collecting at Python's usual rate slows the suite.
gc.set_threshold(100_000)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def bounded_memory_maps():
    """Each compiled program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    if len(jax.devices()[0].client.live_executables()) > 700:
        jax.clear_caches()
        gc.collect()


def reseed(item):
    """So that what a test draws from its module's `RNG` does not depend on the tests before it."""
    if (rng := getattr(item.module, "RNG", None)) is not None:
        rng.bit_generator.state = np.random.default_rng(2).bit_generator.state


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    reseed(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    reseed(item)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`slow(after=n)` keeps the first `n` cases of a test in the quick tier."""
    seen = Counter()
    for item in items:
        for mark in list(item.own_markers):
            if mark.name == "slow" and seen[item.function] < mark.kwargs.get("after", 0):
                item.own_markers.remove(mark)
        seen[item.function] += 1


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):  # so once, after all the workers have ended
        cache.trim()
