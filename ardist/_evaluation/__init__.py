"""Backtests and leave-future-out cross-validation, on refits that see only the past."""
