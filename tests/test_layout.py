import ast
from pathlib import Path

import pytest

import ardist

ROOT = Path(ardist.__file__).parent
BASE = {"_arrays", "_parameters", "_packing", "_supports", "_sharding"}
PARTS = {"networks", "heads", "orderings", "datasets"}
SHARED = {"_sites", "_replay", "_weights"}
TOOLS = {"plots", "_arviz", "_lfo", "_gaps", "_handlers", "_tfp", "_fit", "_serialization"}


def imports(path):
    """The top-level modules of the package that a file imports."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > len(package):
            yield from [node.module.split(".")[0]] if node.module else (n.name for n in node.names)


def test_imports_run_one_way():
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        name, used = path.relative_to(ROOT).parts[0].removesuffix(".py"), set(imports(path))
        assert not used & TOOLS, path
        if name in BASE | PARTS:
            assert used <= BASE, path
        elif name not in TOOLS | SHARED:
            assert not used & {"_distribution", *SHARED}, path


@pytest.mark.parametrize("module", ["", "networks", "heads", "orderings", "plots", "datasets"])
def test_every_public_name_is_documented(module):
    owner, reference = getattr(ardist, module, ardist), (ROOT.parent / "docs/api.md").read_text()
    for name in set(owner.__all__) - PARTS - {"plots"}:
        assert getattr(owner, name).__doc__
        assert f"::: {owner.__name__}.{name}\n" in reference
