"""Passes that are tuned for a CPU."""
