"""Utilities for arrays, parameters and pytrees, on which every other layer builds."""
