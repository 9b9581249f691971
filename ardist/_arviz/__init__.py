"""Converts fitted models to ArviZ data, and forecasts to tables."""
