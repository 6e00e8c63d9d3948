"""Plane and solid geometry."""
