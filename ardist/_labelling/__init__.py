"""Matches labelled inputs to a distribution, and hands the core their bare arrays."""
