from lists import pick


def test_first():
    assert pick.first([4, 5, 6]) == 4
    assert pick.first(["b", "a"]) == "b"


def test_second():
    assert pick.second([4, 5, 6, 7]) == 5
    assert pick.second(["b", "a"]) == "a"


def test_last():
    assert pick.last([4, 5, 6]) == 6
    assert pick.last(["b", "a"]) == "a"


def test_rest():
    assert pick.rest([4, 5, 6]) == [5, 6]
    assert pick.rest([1]) == []


def test_take():
    assert pick.take([4, 5, 6], 2) == [4, 5]
    assert pick.take([1], 3) == [1]
    assert pick.take([1, 2], 0) == []


def test_drop():
    assert pick.drop([4, 5, 6], 2) == [6]
    assert pick.drop([1], 3) == []
    assert pick.drop([1, 2], 0) == [1, 2]


def test_reverse():
    assert pick.reverse([4, 9, 6]) == [6, 9, 4]
    assert pick.reverse([]) == []


def test_ordered():
    assert pick.ordered([9, 4, 6]) == [4, 6, 9]
    assert pick.ordered(["b", "a", "b"]) == ["a", "b", "b"]
