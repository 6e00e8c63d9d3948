"""Points as (x, y) pairs, and polygons as lists of points."""


def distance(p, q):
    """Return the straight-line distance between two points."""
    return ((p[0] - q[0]) ** 2 + (p[1] - q[1]) ** 2) ** 0.5


def midpoint(p, q):
    """Return the point halfway between two points."""
    return (p[0] + q[0]) / 2, (p[1] + q[1]) / 2


def bounds(points):
    """Return (min x, min y, max x, max y)."""
    xs, ys = zip(*points)
    return min(xs), min(ys), max(xs), max(ys)


def area(polygon):
    """Return the area of a simple polygon, whichever way round its points go."""
    twice = 0
    for (x1, y1), (x2, y2) in zip(polygon, polygon[1:] + polygon[:1]):
        twice += x1 * y2 - x2 * y1
    return abs(twice) / 2
