from shapes import plane


def test_distance():
    assert plane.distance((0, 0), (3, 4)) == 5
    assert plane.distance((1, 1), (-4, 13)) == 13


def test_midpoint():
    assert plane.midpoint((0, 0), (4, 6)) == (2, 3)
    assert plane.midpoint((-1, 2), (2, 2)) == (0.5, 2)


def test_bounds():
    assert plane.bounds([(1, 5), (3, -2), (0, 4)]) == (0, -2, 3, 5)
    assert plane.bounds([(2, 7)]) == (2, 7, 2, 7)


def test_area():
    assert plane.area([(0, 0), (4, 0), (0, 3)]) == 6
    assert plane.area([(1, 1), (1, 3), (6, 3), (6, 1)]) == 10
