"""The layers of docs/architecture.md, held against the source."""

import ast
import inspect
from pathlib import Path

import pytest

import ardist
from ardist import filters, heads, networks

ROOT = Path(ardist.__file__).parent
# Each may import from the layers before it.
LAYERS = [
    {"_base"},
    {"_data"},
    {"networks", "heads", "orderings", "transforms", "datasets"},
    {"filters"},
    {"_core"},
    {"_algorithms"},
    {"_checks"},
    {"_distribution"},
    {"_numpyro", "_tabular", "_fit", "_io", "_tfp", "plots"},
    {"_arviz"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
CORE = {"_core", "_algorithms", "_checks"}
OURS = {
    "_events",
    "_labels",
    "_validate_args",
    "_as_vector",
    *vars(ardist.AutoregressiveDistribution),
}
OURS |= {*dir(ardist.TimeSeries([1.0])), "_parameter_labels"}
INTERFACES = {"AbstractNetwork", "AbstractHead", "Traits"}
PUBLIC = ["", "networks", "filters", "heads", "orderings", "transforms", "plots", "datasets"]
FILES = {
    path.relative_to(ROOT): list(ast.walk(ast.parse(path.read_text())))
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def package(path):
    return path.parts[0].removesuffix(".py")


def imports(path):
    """The modules of other packages that a file imports, as lists of names."""
    for node in FILES[path]:
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            yield from [node.module.split(".")] if node.module else ([n.name] for n in node.names)


def test_imports_run_one_way():
    edges = {(package(path), module[0]) for path in FILES for module in imports(path)}
    assert ("_core", "_base") in edges
    assert [(a, b) for a, b in edges if DEPTH[a] <= DEPTH[b]] == []


def test_the_core_names_no_concrete_part():
    concrete = {*networks.__all__, *heads.__all__, *filters.__all__} - INTERFACES
    for path in (path for path in FILES if package(path) in CORE):
        assert not concrete & {node.id for node in FILES[path] if isinstance(node, ast.Name)}, path
        for module in imports(path):
            is_part = DEPTH["_data"] < DEPTH[module[0]] < DEPTH["_core"]
            assert not is_part or module[1:] in (["_interface"], ["_adapter"]), (path, module)


def private_attributes(path):
    """Those that a file reads from an object other than its own."""
    return {
        node.attr
        for node in FILES[path]
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) not in ("self", "other")
    }


def test_private_names_of_others_are_read_in_one_module():
    for path, nodes in FILES.items():
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_replace"}
        if path != Path("_base/private_names.py") and package(path) != "_distribution":
            assert private_attributes(path) <= own | OURS, path


def test_only_one_package_reads_frames():
    for path in (path for path in FILES if package(path) not in ("_data", "datasets")):
        imported = {
            n.name for node in FILES[path] if isinstance(node, ast.Import) for n in node.names
        }
        assert not imported & {"narwhals", "pandas"} or path == Path("_io/labels.py"), path


def test_only_the_adapters_inspect_a_part():
    for path, nodes in FILES.items():
        if package(path) in CORE | {"networks", "filters", "heads"} and path.name != "_adapter.py":
            names = {node.id for node in nodes if isinstance(node, ast.Name)}
            assert not names & {"hasattr", "inspect"}, path


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_documented(module):
    owner, reference = getattr(ardist, module, ardist), (ROOT.parent / "docs/api.md").read_text()
    for name in set(owner.__all__) - set(PUBLIC):
        # Not `__doc__`, which a dataclass fills in with its signature.
        (definition,) = ast.parse(inspect.getsource(getattr(owner, name))).body
        assert ast.get_docstring(definition), name
        assert f"::: {owner.__name__}.{name}\n" in reference
