"""A transformer's draws and a panel's chains: on one device, and on a device for each core."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.timing import race, show, table

CORES = 2


def main():
    jax.config.update("jax_num_cpu_devices", CORES)
    # Importing the workloads starts JAX's backend, after which the devices are fixed.
    from benchmarks.neural import KEY, transformer

    d, draws = transformer()
    keys = jax.random.split(KEY, draws)
    mesh = jax.make_mesh((CORES,), ("draws",))
    inputs = {
        "one device": (d, keys),
        f"{CORES} devices": (
            jax.device_put(d, NamedSharding(mesh, PartitionSpec())),
            jax.device_put(keys, NamedSharding(mesh, PartitionSpec("draws"))),
        ),
    }
    sample = jax.jit(lambda d, keys: jax.vmap(d.sample)(keys))
    log_prob = jax.jit(lambda d, x: d.log_prob(x))
    runs = {}
    for name, (d, keys) in inputs.items():
        runs[name, "sample"] = jax.tree_util.Partial(sample, d, keys)
        runs[name, "log_prob"] = jax.tree_util.Partial(log_prob, d, sample(d, keys))
    times = race(runs, rounds=101, budget=120)
    pairs = {name: (times[name, "log_prob"], times[name, "sample"]) for name in inputs}
    table(
        (f"JAX {jax.__version__}", "`log_prob`", "`sample`", "passes"),
        ((name, show(a), show(b), f"{b / a:.2f}") for name, (a, b) in pairs.items()),
    )
    times = race({devices: chains_on(devices) for devices in (1, CORES)}, rounds=3)
    table(("devices", "10,000 series under `PerSeries`"), ((n, show(t)) for n, t in times.items()))


def chains_on(devices):
    from benchmarks.memory import series_under_PerSeries

    mesh, job = jax.make_mesh((devices,), ("series",)), series_under_PerSeries(10_000)

    def run():
        with jax.set_mesh(mesh):
            return job()

    return run
