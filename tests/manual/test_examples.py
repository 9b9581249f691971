"""Every example at full size. Each checks its own answers, and `strict` that its fits converged."""

import ast
import re
import socket

import pytest
from numpy.testing import assert_allclose

from tests.manual.programs import EXAMPLES, ROOT, output_of, start_strictly

# `forecast.py` is the README's code, which `test_readme.py` checks.
WITH_OWN_CHECKS = [example for example in EXAMPLES if example.stem != "forecast"]
ALONE = [example for example in WITH_OWN_CHECKS if example.stem != "distributed"]


def test_every_example_asserts_something_of_its_answers():
    def is_a_check(node):
        return isinstance(node, ast.Assert) or getattr(node, "attr", None) == "assert_allclose"

    trees = {example.name: ast.parse(example.read_text()) for example in WITH_OWN_CHECKS}
    assert [name for name, tree in trees.items() if not any(map(is_a_check, ast.walk(tree)))] == []


@pytest.mark.release
@pytest.mark.parametrize("example", ALONE, ids=lambda example: example.stem)
def test_an_example_converges_to_its_reference(example, tmp_path):
    output_of(start_strictly(example, folder=tmp_path))


@pytest.mark.release
def test_two_distributed_processes_fit_what_one_does(tmp_path):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        shared, own = (f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second))
    workers = [
        start_strictly(ROOT / "docs/examples/distributed.py", *arguments, folder=tmp_path)
        for arguments in ([shared, "2", "0"], [shared, "2", "1"], [own, "1", "0"])
    ]
    try:
        outputs = [output_of(worker) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    found = [re.search(r"holds (\d+) of 512 series; loss (\S+)", text).groups() for text in outputs]
    assert [rows for rows, _ in found] == ["256", "256", "512"]
    assert_allclose([float(loss) for _, loss in found], float(found[2][1]), atol=1e-3)
