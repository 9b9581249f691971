import gc
import itertools
import os

# Nearly all of the suite's time is spent compiling small programs that run once.
# `test_as_users_run.py` runs a few tests again with the optimiser on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Many of those recur, within a run and in the next one.
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.dirname(__file__) + "/../.jax_cache"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import numpyro  # noqa: F401  (before any test file imports ArviZ: see docs/arviz.md)
import pytest
from hypothesis import HealthCheck, Phase, settings

# Each example compiles for seconds, so there are few, and failures are not shrunk.
QUIET = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
PHASES = Phase.explicit, Phase.generate
settings.register_profile("quick", max_examples=16, derandomize=True, phases=PHASES, **QUIET)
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


FINISHED = itertools.count(1)


@pytest.fixture(autouse=True)
def bounded_memory_maps():
    """Each compiled program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    if next(FINISHED) % 40 == 0:
        jax.clear_caches()
        gc.collect()
