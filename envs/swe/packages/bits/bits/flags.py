"""Integers as sets of bits. Bit 0 is the lowest."""


def both(a, b):
    """Return the bitwise and of a and b."""
    return a & b


def either(a, b):
    """Return the bitwise or of a and b."""
    return a | b


def shift_left(a, n):
    """Return a shifted left by n bits."""
    return a << n


def set_bit(a, n):
    """Return a with bit n set."""
    return a | (1 << n)


def has_bit(a, n):
    """Return whether bit n of a is set."""
    return bool(a >> n & 1)


def count_ones(a):
    """Return how many bits of a are set."""
    return bin(a).count("1")


def positions(a):
    """Return the numbers of the set bits, lowest first."""
    return [n for n in range(a.bit_length()) if has_bit(a, n)]
