from arith import basic


def test_add():
    assert basic.add(2, 3) == 5
    assert basic.add(-4, 1) == -3
    assert basic.add(0.5, 0.25) == 0.75


def test_subtract():
    assert basic.subtract(7, 3) == 4
    assert basic.subtract(1, 6) == -5
    assert basic.subtract(2, 2) == 0


def test_multiply():
    assert basic.multiply(2, 3) == 6
    assert basic.multiply(-4, 5) == -20
    assert basic.multiply(9, 0) == 0


def test_divide():
    assert basic.divide(8, 2) == 4
    assert basic.divide(1, 4) == 0.25
    assert basic.divide(-9, 3) == -3


def test_remainder():
    assert basic.remainder(7, 3) == 1
    assert basic.remainder(12, 4) == 0
    assert basic.remainder(19, 10) == 9


def test_power():
    assert basic.power(2, 5) == 32
    assert basic.power(3, 2) == 9
    assert basic.power(7, 0) == 1


def test_negate():
    assert basic.negate(3) == -3
    assert basic.negate(-8) == 8
    assert basic.negate(0) == 0


def test_double():
    assert basic.double(3) == 6
    assert basic.double(-5) == -10
    assert basic.double(0.5) == 1


def test_triple():
    assert basic.triple(2) == 6
    assert basic.triple(-5) == -15
    assert basic.triple(0) == 0


def test_half():
    assert basic.half(8) == 4
    assert basic.half(3) == 1.5
    assert basic.half(-2) == -1


def test_square():
    assert basic.square(3) == 9
    assert basic.square(-5) == 25
    assert basic.square(0.5) == 0.25


def test_increment():
    assert basic.increment(3) == 4
    assert basic.increment(-1) == 0
    assert basic.increment(99) == 100


def test_decrement():
    assert basic.decrement(3) == 2
    assert basic.decrement(0) == -1
    assert basic.decrement(100) == 99
