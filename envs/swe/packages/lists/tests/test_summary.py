from lists import summary


def test_length():
    assert summary.length([4, 5, 6]) == 3
    assert summary.length([]) == 0


def test_total():
    assert summary.total([4, 5, 6]) == 15
    assert summary.total([]) == 0
    assert summary.total([-2, 1]) == -1


def test_largest():
    assert summary.largest([4, 9, 6]) == 9
    assert summary.largest([-2, -7]) == -2


def test_smallest():
    assert summary.smallest([4, 1, 6]) == 1
    assert summary.smallest([-2, -7]) == -7


def test_mean():
    assert summary.mean([1, 2, 9]) == 4
    assert summary.mean([1, 2]) == 1.5


def test_is_empty():
    assert summary.is_empty([]) is True
    assert summary.is_empty([0]) is False


def test_contains():
    assert summary.contains([1, 2], 2) is True
    assert summary.contains([1, 2], 3) is False


def test_median():
    assert summary.median([9, 1, 2]) == 2
    assert summary.median([4, 1, 3, 10]) == 3.5
    assert summary.median([7]) == 7
