"""Clocks and calendars."""
