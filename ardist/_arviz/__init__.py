"""Fitted models as ArviZ data, and their cross-validation."""
