"""Regrouping lists."""


def flatten(rows):
    """Return the items of all rows in one list."""
    return [item for row in rows for item in row]


def chunks(items, size):
    """Split items into lists of the given size. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def unique(items):
    """Return the items without repeats, in order of first appearance."""
    return list(dict.fromkeys(items))


def runs(items):
    """Return an (item, count) pair for each run of equal neighbours."""
    pairs = []
    for item in items:
        if pairs and pairs[-1][0] == item:
            pairs[-1] = (item, pairs[-1][1] + 1)
        else:
            pairs.append((item, 1))
    return pairs
