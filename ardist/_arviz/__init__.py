"""Fitted models as ArviZ data."""
