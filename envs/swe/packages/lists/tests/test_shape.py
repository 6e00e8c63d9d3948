from lists import shape


def test_flatten():
    assert shape.flatten([[1, 2], [], [3]]) == [1, 2, 3]
    assert shape.flatten([[[1]], [2]]) == [[1], 2]


def test_chunks():
    assert shape.chunks([1, 2, 3, 4, 5], 2) == [[1, 2], [3, 4], [5]]
    assert shape.chunks([], 3) == []
    assert shape.chunks([1, 2], 2) == [[1, 2]]


def test_unique():
    assert shape.unique([3, 1, 3, 2, 1]) == [3, 1, 2]
    assert shape.unique([]) == []


def test_runs():
    assert shape.runs("aabca") == [("a", 2), ("b", 1), ("c", 1), ("a", 1)]
    assert shape.runs([]) == []
    assert shape.runs([7, 7, 7]) == [(7, 3)]
