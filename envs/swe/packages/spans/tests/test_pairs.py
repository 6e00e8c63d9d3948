from spans import pairs


def test_start_of():
    assert pairs.start_of((2, 5)) == 2
    assert pairs.start_of((-1, 0)) == -1


def test_width():
    assert pairs.width((2, 5)) == 3
    assert pairs.width((-4, 4)) == 8


def test_holds():
    assert pairs.holds((2, 5), 2) is True
    assert pairs.holds((2, 5), 5) is False
    assert pairs.holds((2, 5), 1) is False


def test_overlap():
    assert pairs.overlap((1, 5), (3, 9)) == (3, 5)
    assert pairs.overlap((1, 3), (3, 4)) is None
    assert pairs.overlap((0, 9), (2, 3)) == (2, 3)


def test_merge():
    assert pairs.merge([(5, 7), (1, 3), (3, 4)]) == [(1, 4), (5, 7)]
    assert pairs.merge([(0, 9), (2, 3)]) == [(0, 9)]
    assert pairs.merge([]) == []


def test_gaps():
    assert pairs.gaps([(8, 9), (1, 3), (2, 5)]) == [(5, 8)]
    assert pairs.gaps([(1, 2)]) == []
