import re
from pathlib import Path

import arviz as az
import pytest

from tests.catalog import slow_unless_oldest

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {
    page.name: blocks
    for page in sorted(DOCS.glob("*.md"))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


# NNX imports only on the older Python.
MARKS = {
    p: slow_unless_oldest if "import nnx" in "".join(PAGES[p]) else pytest.mark.slow for p in PAGES
}


@pytest.mark.parametrize("page", [pytest.param(page, marks=MARKS[page]) for page in PAGES])
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(PAGES[page], 1):
        if "ardist.lfo(" in code and not hasattr(az, "lfo_cv"):
            continue
        if "from flax import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(code, f"{page}, block {number}", "exec"), namespace)
