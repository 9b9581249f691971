"""Encodes the classes and the calendar features of a distribution's covariates as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .. import features
from .._data.timeseries.coding import Coding, Covariate, Feature


def _is_built_in(feature: Feature) -> bool:
    return type(feature) in (getattr(features, name) for name in features.__all__)


def foreign_features(coding: Coding | None) -> list[str]:
    """Describes the covariates that are the user's own functions, which a file cannot hold."""
    return [
        f"the covariate `{getattr(feature, '__name__', type(feature).__name__)}`"
        for feature in (coding.features if coding else ())
        if not _is_built_in(feature)
    ]


def encode_coding(coding: Coding) -> dict[str, Any]:
    covariates = [
        [str(covariate.name), covariate.classes, covariate.feature]
        for covariate in coding.covariates
    ]
    feature_nodes = [_encode_feature(feature) for feature in coding.features]
    return {"covariates": covariates, "features": feature_nodes}


def _encode_feature(feature: Feature) -> list[Any] | None:
    if not _is_built_in(feature):
        return None
    return [type(feature).__name__, asdict(feature)]  # type: ignore[call-overload]


def decode_coding(node: dict[str, Any]) -> Coding:
    """Inverts `encode_coding`.

    A user's own function comes back as None. Such a file needs `like=`, which has the function.
    """
    covariates = tuple(
        Covariate(name, classes and tuple(classes), feature)
        for name, classes, feature in node["covariates"]
    )
    decoded_features = tuple(feature and _decode_feature(*feature) for feature in node["features"])
    return Coding(covariates, decoded_features)


def _decode_feature(kind: str, arguments: dict[str, Any]) -> Feature:
    if kind not in features.__all__:
        raise ValueError(f"it names the feature {kind!r:.40}")
    if "dates" in arguments:
        arguments = arguments | {"dates": dict(arguments["dates"])}
    return getattr(features, kind)(**arguments)
