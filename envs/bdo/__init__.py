"""A district officer's budget, under hidden fraud."""

from .env import Bdo

__all__ = ["Bdo"]
