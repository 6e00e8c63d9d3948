"""Arithmetic as functions, for use with map and reduce."""


def add(a, b):
    """Return a plus b."""
    return a + b


def subtract(a, b):
    """Return a minus b."""
    return a - b


def multiply(a, b):
    """Return a times b."""
    return a * b


def divide(a, b):
    """Return a divided by b."""
    return a / b


def remainder(a, b):
    """Return a modulo b."""
    return a % b


def power(a, b):
    """Return a to the power of b."""
    return a**b


def negate(x):
    """Return minus x."""
    return -x


def double(x):
    """Return x times 2."""
    return x * 2


def triple(x):
    """Return x times 3."""
    return x * 3


def half(x):
    """Return x divided by 2."""
    return x / 2


def square(x):
    """Return x times x."""
    return x * x


def increment(x):
    """Return x plus 1."""
    return x + 1


def decrement(x):
    """Return x minus 1."""
    return x - 1
