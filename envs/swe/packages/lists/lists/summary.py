"""One value from a list."""


def length(items):
    """Return the length of items."""
    return len(items)


def total(numbers):
    """Return the sum of numbers."""
    return sum(numbers)


def largest(numbers):
    """Return the maximum of numbers."""
    return max(numbers)


def smallest(numbers):
    """Return the minimum of numbers."""
    return min(numbers)


def mean(numbers):
    """Return the sum of numbers divided by their count."""
    return sum(numbers) / len(numbers)


def is_empty(items):
    """Return whether there are no items."""
    return len(items) == 0


def contains(items, x):
    """Return whether x is in items."""
    return x in items


def median(numbers):
    """Return the middle number, or the mean of the middle two."""
    ranked = sorted(numbers)
    middle = len(ranked) // 2
    if len(ranked) % 2:
        return ranked[middle]
    return (ranked[middle - 1] + ranked[middle]) / 2
