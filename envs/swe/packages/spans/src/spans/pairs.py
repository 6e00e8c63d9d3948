"""Half-open intervals as (start, end) pairs."""


def start_of(span):
    """Return the first element of span."""
    return span[0]


def width(span):
    """Return the end of span minus its start."""
    return span[1] - span[0]


def holds(span, x):
    """Return whether x is at or after the start, and before the end."""
    return span[0] <= x < span[1]


def overlap(a, b):
    """Return the span that a and b share, or None if it is empty."""
    start, end = max(a[0], b[0]), min(a[1], b[1])
    return (start, end) if start < end else None


def merge(spans):
    """Join spans that overlap or touch, and return them in order."""
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def gaps(spans):
    """Return the uncovered spans between the first start and the last end."""
    merged = merge(spans)
    return [(left[1], right[0]) for left, right in zip(merged, merged[1:])]
