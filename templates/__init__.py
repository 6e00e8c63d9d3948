"""Recipes and text templates."""
