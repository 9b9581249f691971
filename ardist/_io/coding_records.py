"""The classes and the calendar features of a distribution's covariates as JSON, and back."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .. import features
from .._data.timeseries.coding import Coding, Covariate, Feature


def _is_built_in(feature: Feature) -> bool:
    return type(feature) in (getattr(features, name) for name in features.__all__)


def foreign_features(coding: Coding | None) -> list[str]:
    """The user's own functions, which a file cannot hold."""
    return [
        f"the covariate `{getattr(feature, '__name__', type(feature).__name__)}`"
        for feature in (coding.features if coding else ())
        if not _is_built_in(feature)
    ]


def encode_coding(coding: Coding) -> dict[str, Any]:
    return {
        "covariates": [[str(own.name), own.classes, own.feature] for own in coding.covariates],
        "features": [
            [type(own).__name__, asdict(own)] if _is_built_in(own) else None  # type: ignore[call-overload]
            for own in coding.features
        ],
    }


def decode_coding(node: dict[str, Any]) -> Coding:
    """A function of the user's own comes back as None: such a file needs `like=`, which has it."""
    covariates = tuple(
        Covariate(name, classes and tuple(classes), feature)
        for name, classes, feature in node["covariates"]
    )
    return Coding(covariates, tuple(own and _decode_feature(*own) for own in node["features"]))


def _decode_feature(kind: str, arguments: dict[str, Any]) -> Feature:
    if kind not in features.__all__:
        raise ValueError(f"it names the feature {kind!r:.40}")
    if "dates" in arguments:
        arguments = arguments | {"dates": dict(arguments["dates"])}
    return getattr(features, kind)(**arguments)
