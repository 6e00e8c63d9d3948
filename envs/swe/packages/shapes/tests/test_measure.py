from shapes import measure


def test_rectangle_area():
    assert measure.rectangle_area(3, 4) == 12
    assert measure.rectangle_area(5, 0.5) == 2.5


def test_rectangle_perimeter():
    assert measure.rectangle_perimeter(3, 4) == 14
    assert measure.rectangle_perimeter(1, 1) == 4


def test_square_perimeter():
    assert measure.square_perimeter(3) == 12
    assert measure.square_perimeter(0.5) == 2


def test_triangle_area():
    assert measure.triangle_area(3, 4) == 6
    assert measure.triangle_area(5, 1) == 2.5


def test_diameter():
    assert measure.diameter(3) == 6
    assert measure.diameter(0.5) == 1


def test_cube_volume():
    assert measure.cube_volume(2) == 8
    assert measure.cube_volume(5) == 125


def test_box_volume():
    assert measure.box_volume(2, 3, 4) == 24
    assert measure.box_volume(1, 5, 0.5) == 2.5
