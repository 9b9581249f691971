"""The layers of docs/design/architecture.md, held against the source."""

import ast
import importlib
import inspect
from collections import Counter
from collections.abc import MutableMapping, MutableSequence, MutableSet
from pathlib import Path

import numpy as np
import pytest

import ardist
from ardist import filters, heads, networks

ROOT = Path(ardist.__file__).parent
# Each may import from the layers before it.
LAYERS = [
    {"_util"},
    {"_data", "_tails"},
    {"networks", "heads", "orderings", "transforms", "datasets", "features"},
    {"filters"},
    {"_core"},
    {"_sampling"},
    {"_checks", "_labelling"},
    {"distribution"},
    {"_numpyro", "_tabular", "_fit", "_io", "_tfp", "plots"},
    {"_posterior"},
    {"_arviz"},
    {"_evaluation"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
CORE = {"_core", "_sampling", "_checks"}
PARTS = {"networks", "heads", "filters"}
INTERFACES = {"AbstractNetwork", "AbstractHead", "Traits"}
PUBLIC = [
    "",
    "networks",
    "filters",
    "heads",
    "orderings",
    "transforms",
    "plots",
    "datasets",
    "features",
]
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
    assert ("_core", "_util") in edges
    assert [(a, b) for a, b in edges if DEPTH[a] <= DEPTH[b]] == []


def test_the_core_names_no_concrete_part():
    concrete = {*networks.__all__, *heads.__all__, *filters.__all__} - INTERFACES
    for path in (path for path in FILES if package(path) in CORE | {"_fit"}):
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


def private_definitions(path):
    """The methods, fields and attributes that a file gives its own classes."""
    for node in FILES[path]:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_package_reads_the_private_members_of_another():
    """`compat.py` reads those of other libraries. The others are public methods of named tuples."""
    for path in FILES.keys() - {Path("_util/compat.py")}:
        siblings = [other for other in FILES if package(other) == package(path)]
        defined = {name for other in siblings for name in private_definitions(other)}
        assert private_attributes(path) <= defined | {"_replace", "_asdict"}, path


def test_only_the_files_of_parts_share_names():
    names = Counter(path.name for path in FILES if package(path) not in PARTS)
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]


def test_only_one_package_reads_frames():
    for path in (path for path in FILES if package(path) not in ("_data", "datasets", "features")):
        imported = {
            n.name for node in FILES[path] if isinstance(node, ast.Import) for n in node.names
        }
        assert not imported & {"narwhals", "pandas"} or path.match("_io/*_records.py"), path


def test_only_the_adapters_inspect_a_part():
    for path, nodes in FILES.items():
        if package(path) in CORE | PARTS and path.name != "_adapter.py":
            names = {node.id for node in nodes if isinstance(node, ast.Name)}
            assert not names & {"hasattr", "inspect"}, path


def is_mutable(value):
    if isinstance(value, tuple):
        return any(map(is_mutable, value))
    is_cache = hasattr(value, "cache_info") and not isinstance(value, type)
    return is_cache or isinstance(value, MutableMapping | MutableSequence | MutableSet | np.ndarray)


def hidden_state(source, namespace):
    """The ways in which a module could make a result depend on identity or on earlier calls."""
    tree = ast.parse(source)
    imported = {
        (name.asname or name.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in node.names
    }
    defined = {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    found = [
        k for k, x in namespace.items() if k not in imported and k[:2] != "__" and is_mutable(x)
    ]
    found += sorted(
        imported & {"weakref", "WeakKeyDictionary", "WeakValueDictionary", "ContextVar"}
    )
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        is_shadowed = "id" in {
            argument.arg for argument in ast.walk(function) if isinstance(argument, ast.arg)
        }
        for node in ast.walk(function):
            if isinstance(node, ast.Global):
                found.append("global")
            elif isinstance(node, ast.Name) and node.id == "id" and not is_shadowed:
                found.append("id")
            elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(
                node.ctx, ast.Store
            ):
                owner = ast.unparse(node).partition(".")[0].partition("[")[0]
                found += [ast.unparse(node)] * (owner in imported | defined | {"cls"})
    return found


def test_no_module_has_mutable_state_or_patches_another():
    for path in FILES:
        name = ".".join(["ardist", *path.with_suffix("").parts]).removesuffix(".__init__")
        source = (ROOT / path).read_text()
        assert hidden_state(source, vars(importlib.import_module(name))) == [], path


@pytest.mark.parametrize(
    "source",
    [
        "TABLE = {}",
        "import numpy as np\nNODES = (np.ones(2),)",
        "from functools import cache\n@cache\ndef f(): ...",
        "def f():\n    global count",
        "def f(x):\n    return sorted(x, key=id)",
        "import weakref",
        "import math\ndef f():\n    math.pi = 3",
        "class A:\n    def f(self):\n        A.seen[self] = 1",
    ],
)
def test_each_kind_of_hidden_state_is_found(source):
    exec(source, namespace := {})
    assert hidden_state(source, namespace)


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_documented(module):
    owner = getattr(ardist, module, ardist)
    pages = (ROOT.parent / "docs/reference/api").glob("*.md")
    reference = "\n".join(page.read_text() for page in pages)
    for name in set(owner.__all__) - set(PUBLIC):
        # Not `__doc__`, which a dataclass fills in with its signature.
        (definition,) = ast.parse(inspect.getsource(getattr(owner, name))).body
        assert ast.get_docstring(definition), name
        assert f"::: {owner.__name__}.{name}\n" in reference
