"""Every call that a release allowed still binds. The releases wrote the fixtures."""

import inspect
import json
from functools import reduce

import pytest

import ardist
from tests.catalog import FIXTURES

# Each exception has its upgrade step in the changelog.
REMOVED = {"networks.Incremental"}
REMOVED_ARGUMENTS = {"networks.Traits": {"is_neural", "fades", "scales_itself"}}
NEW_DEFAULTS = {("compare_backtests", "period")}
NOW_KEYWORD_ONLY = {"networks.EGARCH": {"gamma", "beta", "mean"}}
# The keywords that a released `**kwargs` took, where the function now lists them by name.
SPELLED_OUT = {
    "to_arviz": (
        "svi_result num_samples model model_args model_kwargs coords dims pred_dims "
        "extra_event_dims index_origin log_likelihood prior posterior_predictive predictions "
        "constant_data predictions_constant_data sample_dims num_chains"
    ),
    "backtest": "svi_result num_steps num_samples model_args model_kwargs",
}


def parameters(name):
    declared = inspect.signature(reduce(getattr, name.split("."), ardist)).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in declared
    ]


@pytest.mark.parametrize("file", ["signatures", *(f"signatures_0.{n}" for n in (2, 3, 4))])
def test_every_released_call_still_binds(file):
    """An argument may gain a default, and new ones must have one. Nothing else may change."""
    released = json.loads((FIXTURES / f"released_{file}.json").read_text())
    for name in released.keys() - REMOVED:
        before = [p for p in released[name] if p[0] not in REMOVED_ARGUMENTS.get(name, ())]
        if name in SPELLED_OUT and before[-1][1] == "VAR_KEYWORD":
            before = [p for p in before if p[1] != "VAR_KEYWORD"]
            before += [[keyword, "KEYWORD_ONLY", None] for keyword in SPELLED_OUT[name].split()]
        for parameter in before:
            if parameter[0] in NOW_KEYWORD_ONLY.get(name, ()):
                parameter[1] = "KEYWORD_ONLY"
            if (name, parameter[0]) in NEW_DEFAULTS:
                parameter[2] = None
        now = parameters(name)
        by_name = {argument: (kind, default) for argument, kind, default in now}
        for place, (argument, kind, default) in enumerate(before):
            assert by_name[argument][0] == kind, (name, argument)
            assert default in (None, by_name.pop(argument)[1]), (name, argument)
            assert kind != "POSITIONAL_OR_KEYWORD" or now[place][0] == argument, (name, argument)
        assert all(x is not None or kind == "VAR_KEYWORD" for kind, x in by_name.values()), name
