from graphs import walk


def test_distances():
    assert walk.distances({1: [2, 3], 2: [3], 3: [4], 4: [1]}, 1) == {1: 0, 2: 1, 3: 1, 4: 2}
    assert walk.distances({1: [2], 2: []}, 2) == {2: 0}


def test_reaches():
    assert walk.reaches({1: [2], 2: [3], 3: []}, 1, 3) is True
    assert walk.reaches({1: [2], 2: []}, 2, 1) is False


def test_layers():
    assert walk.layers({2: [3], 1: [3, 4], 3: [4], 4: []}) == [[1, 2], [3], [4]]
    assert walk.layers({0: [1], 1: [2], 2: [1]}) is None
    assert walk.layers({}) == []
