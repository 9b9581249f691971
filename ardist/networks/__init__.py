"""Causal networks: each maps the earlier values of one event to outputs for every row."""

from ._linear import AR
from ._protocol import Incremental
from ._tables import Markov, Table
from ._wrappers import Recurrent, Shifted, Transformed, Window

__all__ = ["AR", "Incremental", "Markov", "Recurrent", "Shifted", "Table", "Transformed", "Window"]
