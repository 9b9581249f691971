"""Each example runs to its end, with short chains and little training."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from numpyro.infer import MCMC, SVI

import ardist

# The first two have tests of their own, and the last downloads 350 MB.
ELSEWHERE = {"forecast", "distributed", "gpt2"}
SCRIPTS = sorted((Path(__file__).parents[1] / "docs/examples").glob("*.py"))


@pytest.fixture
def small(monkeypatch, tmp_path):
    def short_chain(self, kernel, start=MCMC.__init__, **options):
        start(
            self,
            kernel,
            **options | {"num_warmup": 30, "num_samples": min(options["num_samples"], 60)},
        )

    def few_steps(self, key, steps, *args, run=SVI.run, **options):
        return run(self, key, 20, *args, **options)

    def few_epochs(*args, fit=ardist.fit, **options):
        return fit(*args, **options | {"max_epochs": 2})

    monkeypatch.setattr(MCMC, "__init__", short_chain)
    monkeypatch.setattr(SVI, "run", few_steps)
    monkeypatch.setattr(ardist, "fit", few_epochs)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [s for s in SCRIPTS if s.stem not in ELSEWHERE], ids=lambda s: s.stem
)
def test_an_example_prints_or_draws_its_result(script, small, tmp_path, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out or list(tmp_path.glob("*.png"))
