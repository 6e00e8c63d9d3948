"""Bookings of one room."""

from .pairs import overlap


class Diary:
    def __init__(self):
        """Start with `bookings`, a sorted list of spans, empty."""
        self.bookings = []

    def is_free(self, span):
        """Return whether span overlaps no booking."""
        return not any(overlap(span, booking) for booking in self.bookings)

    def book(self, span):
        """Add span if it is free, keeping the bookings sorted. Return whether it was added."""
        if not self.is_free(span):
            return False
        self.bookings = sorted([*self.bookings, span])
        return True

    def first_free(self, length, earliest=0):
        """Return the first free span of this length that starts at or after earliest."""
        start = earliest
        for booking in self.bookings:
            if overlap((start, start + length), booking):
                start = booking[1]
        return start, start + length
