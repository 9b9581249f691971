import os

# Nearly all of the suite's time is spent compiling small programs that run once.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["MPLBACKEND"] = "agg"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

import jax
import pytest


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
