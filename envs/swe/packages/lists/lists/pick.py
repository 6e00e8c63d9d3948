"""Parts of a list."""


def first(items):
    """Return the first item."""
    return items[0]


def second(items):
    """Return the second item."""
    return items[1]


def last(items):
    """Return the last item."""
    return items[-1]


def rest(items):
    """Return all items but the first."""
    return items[1:]


def take(items, n):
    """Return the first n items."""
    return items[:n]


def drop(items, n):
    """Return the items after the first n."""
    return items[n:]


def reverse(items):
    """Return the items in reverse order."""
    return items[::-1]


def ordered(items):
    """Return the items sorted."""
    return sorted(items)
