from graphs import build


def test_size():
    assert build.size({1: [2], 2: []}) == 2
    assert build.size({}) == 0


def test_successors():
    assert build.successors({1: [2, 3], 2: [], 3: []}, 1) == [2, 3]
    assert build.successors({1: [2], 2: []}, 2) == []


def test_from_edges():
    assert build.from_edges([(1, 2), (1, 3), (3, 2)]) == {1: [2, 3], 2: [], 3: [2]}
    assert build.from_edges([]) == {}


def test_roots():
    assert build.roots({3: [2], 1: [2], 2: []}) == [1, 3]
    assert build.roots({1: [1]}) == []
