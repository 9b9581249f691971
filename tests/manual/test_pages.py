"""The code of each page: with short chains in CI, and as it is written before a release."""

import re

import matplotlib.pyplot as plt
import pytest
from numpyro.infer import MCMC

import ardist
from tests.catalog import slow_unless_oldest
from tests.manual.outputs import STAMP, digest_of_code, printed_outputs, shown_outputs
from tests.manual.programs import PAGES, run


@pytest.fixture
def short_fits(monkeypatch, tmp_path):
    def short_chain(mcmc, kernel, start=MCMC.__init__, **options):
        start(mcmc, kernel, **options | {"num_warmup": 50, "num_samples": 100})

    def few_epochs(*args, fit=ardist.fit, **options):
        return fit(*args, **options | {"max_epochs": 2})

    monkeypatch.setattr(MCMC, "__init__", short_chain)
    monkeypatch.setattr(ardist, "fit", few_epochs)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def in_its_tier(page):
    """NNX imports only on the older Python."""
    marks = slow_unless_oldest if "import nnx" in page.read_text() else pytest.mark.slow
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Such short fits have not converged.
@pytest.mark.parametrize("page", [in_its_tier(page) for page in PAGES])
def test_the_code_of_a_page_runs_from_top_to_bottom(page, short_fits):
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_outputs_of_a_page_are_from_its_present_code(page):
    digests = STAMP.findall(page.read_text())
    assert digests == [digest_of_code(page)], f"Run `make outputs ONLY={page.stem}`."


def outline(output):
    """What an output has on any machine, since its draws and their digits may differ."""
    return re.findall(r"[A-Za-z_]{2,}", output.partition("\n")[0]), output.count("\n")


@pytest.mark.release
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_converges_to_its_references_and_prints_what_it_shows(page, tmp_path):
    printed = printed_outputs(page, tmp_path)
    assert list(map(outline, printed)) == list(map(outline, shown_outputs(page)))
