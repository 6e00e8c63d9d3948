"""Intervals and bookings."""
