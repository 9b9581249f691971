"""Every call that a release allowed still binds. The releases wrote the fixtures."""

import inspect
import json
from functools import reduce

import pytest

import ardist
from tests.catalog import FIXTURES

REMOVED = {"networks.Incremental"}  # Each has its upgrade step in the changelog.
REMOVED_ARGUMENTS = {"networks.Traits": {"is_neural", "fades", "scales_itself"}}


def parameters(name):
    found = inspect.signature(reduce(getattr, name.split("."), ardist)).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


@pytest.mark.parametrize("file", ["signatures", "signatures_0.2"])
def test_every_released_call_still_binds(file):
    """An argument may gain a default, and new ones must have one. Nothing else may change."""
    released = json.loads((FIXTURES / f"released_{file}.json").read_text())
    for name in released.keys() - REMOVED:
        before = [p for p in released[name] if p[0] not in REMOVED_ARGUMENTS.get(name, ())]
        now = parameters(name)
        by_name = {argument: (kind, default) for argument, kind, default in now}
        for place, (argument, kind, default) in enumerate(before):
            assert by_name[argument][0] == kind, (name, argument)
            assert default in (None, by_name.pop(argument)[1]), (name, argument)
            assert kind != "POSITIONAL_OR_KEYWORD" or now[place][0] == argument, (name, argument)
        assert all(x is not None or kind == "VAR_KEYWORD" for kind, x in by_name.values()), name
