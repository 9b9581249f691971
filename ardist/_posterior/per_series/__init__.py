"""Gives each series of a panel its own chain, under a model that is written for one series."""
