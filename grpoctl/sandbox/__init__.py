"""Confined places in which to run what a policy wrote."""
