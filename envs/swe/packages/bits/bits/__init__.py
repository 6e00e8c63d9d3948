"""Bit twiddling."""
