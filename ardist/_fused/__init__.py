"""Densities that a network and a head work out together, for the speed of NUTS.

Each registers itself with `fuses`. One stays only while it makes a realistic model's gradient
about 1.5 times as fast or more: `make bench ONLY=fused` measures that.
"""

from . import arma, counts, garch, normal, var

__all__ = ["arma", "counts", "garch", "normal", "var"]
