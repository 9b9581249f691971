"""Evaluates forecasts: backtests, leave-future-out cross-validation, and totals.

An *origin* is a time from which a forecast starts. Origin `k` has seen the first `k` steps.
A *refit* fits the model again to only the data before an origin.
"""
