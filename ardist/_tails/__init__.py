"""Both tails of a scalar distribution, in logs, with values and gradients that hold far out."""
