from bits import flags


def test_both():
    assert flags.both(12, 10) == 8
    assert flags.both(7, 5) == 5
    assert flags.both(1, 2) == 0


def test_either():
    assert flags.either(12, 10) == 14
    assert flags.either(1, 2) == 3
    assert flags.either(0, 0) == 0


def test_shift_left():
    assert flags.shift_left(1, 4) == 16
    assert flags.shift_left(5, 1) == 10
    assert flags.shift_left(3, 0) == 3


def test_set_bit():
    assert flags.set_bit(0, 3) == 8
    assert flags.set_bit(5, 0) == 5
    assert flags.set_bit(5, 1) == 7


def test_has_bit():
    assert flags.has_bit(5, 2) is True
    assert flags.has_bit(5, 1) is False
    assert flags.has_bit(5, 9) is False


def test_count_ones():
    assert flags.count_ones(0) == 0
    assert flags.count_ones(11) == 3
    assert flags.count_ones(255) == 8


def test_positions():
    assert flags.positions(0) == []
    assert flags.positions(11) == [0, 1, 3]
    assert flags.positions(64) == [6]
