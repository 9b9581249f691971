"""Tail probabilities in 60-digit arithmetic, from textbook formulas.

The function of each family returns the pair `(P(X <= x), P(X > x))`.
"""

from mpmath import mp


def swapped(tails):
    return tails[::-1]


def of_upper(above):
    """Returns both tails, given the upper one."""
    return 1 - above, above


def of_hazard(hazard):
    """Returns both tails, given the cumulative hazard."""
    return -mp.expm1(-hazard), mp.exp(-hazard)


def symmetric(z, tail):
    """Returns both tails at `z` of a symmetric distribution, whose upper tail is `tail`."""
    return of_upper(tail(z)) if z > 0 else swapped(of_upper(tail(-z)))


def normal(z):
    return mp.ncdf(z), mp.ncdf(-z)


def logistic(z):
    return 1 / (1 + mp.exp(-z)), 1 / (1 + mp.exp(z))


def cauchy(z):
    return symmetric(z, lambda z: mp.acot(z) / mp.pi)


def laplace(z, mass_below=0.5, left=1, right=1):
    if z < 0:
        return swapped(of_upper(mass_below * mp.exp(z / left)))
    return of_upper((1 - mass_below) * mp.exp(-z / right))


def _continued_fraction(term):
    """Returns `1 / (1 + term(1) / (1 + term(2) / ...))`, by Lentz's method."""
    value, c, d, n = mp.one, mp.one, mp.zero, 0
    while n < 3 or abs(c * d - 1) > 1e-45:
        n += 1
        d, c = 1 / (1 + term(n) * d), 1 + term(n) / c
        value *= c * d
    return 1 / value


def gamma(shape, x):
    if x > shape:
        return of_upper(mp.gammainc(shape, x, mp.inf, regularized=True))
    series = mp.hyp1f1(1, shape + 1, x, maxterms=10**6)
    return swapped(of_upper(x**shape * mp.exp(-x) / mp.gamma(shape + 1) * series))


def beta(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return swapped(beta(b, a, 1 - x))

    def term(n):
        m = n // 2
        top = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        return top * x / ((a + n - 1) * (a + n))

    return swapped(of_upper(x**a * (1 - x) ** b / a / mp.beta(a, b) * _continued_fraction(term)))


def student(df, z):
    return symmetric(z, lambda z: beta(df / 2, mp.mpf(0.5), df / (df + z**2))[0] / 2)


def poisson(mean, k):
    return swapped(gamma(k + 1, mean))


def negative_binomial(mean, concentration, k):
    return beta(concentration, k + 1, concentration / (concentration + mean))


def classes(masses, k):
    return sum(masses[: int(k) + 1]) / sum(masses), sum(masses[int(k) + 1 :]) / sum(masses)


def mixture(weights, *components):
    return tuple(mp.fdot(weights, tails) / sum(weights) for tails in zip(*components))


def _mass(at_low, at_high):
    """Returns the mass between two points from their tails, using the pair that does not cancel."""
    return at_high[0] - at_low[0] if at_high[0] < 0.5 else at_low[1] - at_high[1]


def truncated(tails, low, high, x):
    at_low = (0, 1) if low is None else tails(low)
    at_high = (1, 0) if high is None else tails(high)
    total = _mass(at_low, at_high)
    return _mass(at_low, tails(x)) / total, _mass(tails(x), at_high) / total


def folded(tails, x):
    return _mass(tails(-x), tails(x)), tails(-x)[0] + tails(x)[1]


def with_zeros(logit, tails):
    return mixture([mp.exp(logit), 1], (1, 0), tails)
