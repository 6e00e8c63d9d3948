from arith import primes


def test_gcd():
    assert primes.gcd(12, 18) == 6
    assert primes.gcd(7, 5) == 1
    assert primes.gcd(0, 9) == 9
    assert primes.gcd(40, 8) == 8


def test_is_prime():
    assert primes.is_prime(2) is True
    assert primes.is_prime(97) is True
    assert primes.is_prime(1) is False
    assert primes.is_prime(49) is False
    assert primes.is_prime(91) is False


def test_factors():
    assert primes.factors(12) == [2, 2, 3]
    assert primes.factors(1) == []
    assert primes.factors(97) == [97]
    assert primes.factors(350) == [2, 5, 5, 7]
