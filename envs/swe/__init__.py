"""`swe`: rebuild a function or a module so that its tests pass."""

from .env import Swe

__all__ = ["Swe"]
