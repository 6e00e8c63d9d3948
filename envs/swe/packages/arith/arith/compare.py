"""Signs and order."""


def is_even(n):
    """Return whether n is even."""
    return n % 2 == 0


def is_odd(n):
    """Return whether n is odd."""
    return n % 2 == 1


def is_positive(x):
    """Return whether x is greater than 0."""
    return x > 0


def is_negative(x):
    """Return whether x is less than 0."""
    return x < 0


def is_zero(x):
    """Return whether x equals 0."""
    return x == 0


def larger(a, b):
    """Return the maximum of a and b."""
    return max(a, b)


def smaller(a, b):
    """Return the minimum of a and b."""
    return min(a, b)


def magnitude(x):
    """Return the absolute value of x."""
    return abs(x)


def clamp(x, low, high):
    """Return x, kept between low and high."""
    return max(low, min(x, high))
