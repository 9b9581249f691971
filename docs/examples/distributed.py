"""Trains one network on rows that are split over processes. Start it once per process:

python docs/examples/distributed.py COORDINATOR_HOST:PORT PROCESSES INDEX
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import ardist
from ardist import AutoregressiveDistribution, heads, networks

address, processes, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)

SERIES, STEPS = 512, 16


def read_series(number):
    """Stands in for a file on this machine's disk."""
    return np.random.default_rng(number).normal(size=STEPS).cumsum() / 4


own = np.stack([read_series(number) for number in np.split(np.arange(SERIES), processes)[index]])
mesh = jax.make_mesh((jax.device_count(),), ("series",))
data = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("series")), own)

# Every process builds the same weights from the same key.
key = jax.random.key(0)
d = AutoregressiveDistribution(networks.GRU(2, width=16, key=key), heads.Gaussian(), STEPS)
fitted, history = ardist.fit(key, d, data, progress=index == 0)
loss = min(history["validation"])
print(f"Process {index} holds {len(own)} of {len(data)} series; loss {loss:.5f}")

# The true model has normal steps with an sd of 1 / 4, and its expected loss is their entropy.
entropy = STEPS * np.log(2 * np.pi * np.e / 16) / 2
assert abs(loss - entropy) < 1
