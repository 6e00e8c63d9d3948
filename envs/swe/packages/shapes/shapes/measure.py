"""Areas, perimeters and volumes."""


def rectangle_area(width, height):
    """Return width times height."""
    return width * height


def rectangle_perimeter(width, height):
    """Return twice the sum of width and height."""
    return 2 * (width + height)


def square_perimeter(side):
    """Return 4 times side."""
    return 4 * side


def triangle_area(base, height):
    """Return base times height, divided by 2."""
    return base * height / 2


def diameter(radius):
    """Return 2 times radius."""
    return 2 * radius


def cube_volume(side):
    """Return side to the power of 3."""
    return side**3


def box_volume(a, b, c):
    """Return the product of a, b and c."""
    return a * b * c
