"""Reads the posterior of a fitted model, and runs the model again at each of its draws."""
