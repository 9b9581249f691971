"""Computes the log cdf and the log survival function of scalar distributions.

The values and their gradients stay accurate far out in both tails, which censoring, residuals and
quantiles rely on.
"""
