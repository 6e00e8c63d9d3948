from arith import compare


def test_is_even():
    assert compare.is_even(4) is True
    assert compare.is_even(7) is False
    assert compare.is_even(0) is True
    assert compare.is_even(-3) is False


def test_is_odd():
    assert compare.is_odd(4) is False
    assert compare.is_odd(7) is True
    assert compare.is_odd(0) is False
    assert compare.is_odd(-3) is True


def test_is_positive():
    assert compare.is_positive(4) is True
    assert compare.is_positive(-1) is False
    assert compare.is_positive(0) is False


def test_is_negative():
    assert compare.is_negative(4) is False
    assert compare.is_negative(-1) is True
    assert compare.is_negative(0) is False


def test_is_zero():
    assert compare.is_zero(0) is True
    assert compare.is_zero(2) is False
    assert compare.is_zero(-1) is False


def test_larger():
    assert compare.larger(2, 9) == 9
    assert compare.larger(5, -1) == 5
    assert compare.larger(3, 3) == 3


def test_smaller():
    assert compare.smaller(2, 9) == 2
    assert compare.smaller(5, -1) == -1
    assert compare.smaller(3, 3) == 3


def test_magnitude():
    assert compare.magnitude(-4) == 4
    assert compare.magnitude(6) == 6
    assert compare.magnitude(0) == 0


def test_clamp():
    assert compare.clamp(5, 0, 9) == 5
    assert compare.clamp(-2, 0, 9) == 0
    assert compare.clamp(12, 0, 9) == 9
