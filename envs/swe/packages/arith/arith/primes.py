"""Primes and divisors."""


def gcd(a, b):
    """Return the greatest common divisor of two natural numbers."""
    while b:
        a, b = b, a % b
    return a


def is_prime(n):
    """Return whether n is a prime number."""
    if n < 2:
        return False
    return all(n % d for d in range(2, int(n**0.5) + 1))


def factors(n):
    """Return the prime factors of n in rising order, with repeats."""
    found, d = [], 2
    while n > 1:
        if n % d:
            d += 1
        else:
            found.append(d)
            n //= d
    return found
